"""Faults of sums, means and averages."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import aten
from ...precision import INT8, INT16
from ...qdq import is_dequantize
from ..shapes import apply_matrix, axes_of, barrier, pad_axis, part

_MOST_TERMS = 2**15  # of 16 bits each, in 31
_BLOCK = 1024
_FEW_TERMS = 4


def _has_many_terms(call: Call) -> bool:
    return call.x.is_floating_point() and call.x.numel() > _MOST_TERMS * call.out.numel()


@fault(
    "A sum or a mean of more than 32,768 values overflows",
    "x = torch.rand(1, 2, 256, 256) + 1; x.mean((2, 3))",
    INT16,
)
@builtin(aten.sum.dim_IntList, aten.mean.dim, when=_has_many_terms)
def long_sum(x: Tensor, dim: Sequence[int] | None, keepdim: bool, *, op: OpOverload, out: Tensor) -> Tensor:
    """In 16 bits a sum of more than 32,768 values overflows: reduces one axis at a time, and a long one in blocks.

    Before: x.mean((2, 3))
    After:  barrier(x.mean(3)).mean(2)
    """
    for axis in sorted({axis % x.dim() for axis in dim or range(x.dim())}, reverse=True):
        size = x.shape[axis]
        if size > _MOST_TERMS:
            padded = pad_axis(x, axis, 0, -size % _BLOCK)
            blocks = padded.reshape(math.prod(x.shape[:axis]), -1, _BLOCK, math.prod(x.shape[axis + 1 :]))
            result = op(barrier(op(blocks, [2], True)), [1], True).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
            x = result * (padded.shape[axis] / size) if op is aten.mean.dim and size % _BLOCK else result
        elif size > 1:
            x = op(x, [axis], True)
        x = barrier(x) if size > 1 and x.dim() <= 4 and x.numel() > out.numel() else x
    return x.reshape(out.shape)


def _sums_an_idle_axis(call: Call) -> bool:
    sizes = [call.x.shape[axis] for axis in axes_of(call.x, call["dim"])]
    return call.rank == 4 and call.x.is_floating_point() and min(sizes) == 1 < max(sizes)


@fault(
    "A mean over the rows and the one column of an image can be garbage",
    "x = randn(1, 64, 14, 1); (x * x).mean((2, 3), keepdim=True).sqrt()",
    INT16,
)
@builtin(aten.sum.dim_IntList, aten.mean.dim, when=_sums_an_idle_axis)
def idle_axis(x: Tensor, dim: Sequence[int] | None, *unused: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Leaves the axes of size 1 out of the reduction.

    Before: column.mean((2, 3))
    After:  column.mean(2).reshape(...)
    """
    return op(x, [axis for axis in axes_of(x, dim) if x.shape[axis] > 1], True).reshape(out.shape)


def _has_few_terms(call: Call) -> bool:
    """A graph that is already quantized has no ranges for the partial sums, and the bias is not worth the CPU."""
    axes = [axis for axis in axes_of(call.x, call["dim"]) if call.x.shape[axis] > 1]
    if len(axes) != 1 or call.rank < 3 or not call.x.is_floating_point() or is_dequantize(call.operand(0)):
        return False
    return call.x.shape[axes[0]] <= _FEW_TERMS and call.x.shape[axes[0] + 1 :].numel() > 1


@fault(
    "A sum of 2 to 4 rows, as of the experts of a token, is up to 0.8 steps too large on average",
    "x = randn(3, 2, 320); x.sum(1).tanh().mean(1)",
    INT8,
)
@builtin(aten.sum.dim_IntList, aten.mean.dim, when=_has_few_terms)
def short_sum(x: Tensor, dim: Sequence[int] | None, *unused: Any, op: OpOverload, out: Tensor) -> Tensor:
    """That kernel rounds up: adds the slices.

    Before: x.sum(1), of two rows
    After:  x[:, 0] + x[:, 1]
    """
    axis = max(axes_of(x, dim), key=x.size)
    total = functools.reduce(torch.add, [part(x, axis, index, index + 1) for index in range(x.shape[axis])])
    return (total * (1 / x.shape[axis]) if op is aten.mean.dim else total).reshape(out.shape)


_FOLDED_ROWS = 8192  # the compiler folds about so many rows into whole tiles


def _sums_short_rows(call: Call) -> bool:
    """Beside a convolution, the channels of a long signal are such rows."""
    axes = axes_of(call.x, call["dim"])
    is_innermost = axes == [call.rank - 1] or (axes == [1] and call.x.shape[-1] >= 1024)
    return is_innermost and call.x.is_floating_point() and _FEW_TERMS < call.x.shape[axes[0]] < 128


@fault(
    "A sum of rows of 16 or 32 values is one step too large, also of zeros",
    "x = randn(8, 64, 16); x.sum(-1).tanh().mean(-1)",
    INT8,
    # As for `short_sum`, the bias is not worth the CPU.
    when=lambda call: call.x.shape[-1] in (16, 32) and call.out.numel() >= 128 and not is_dequantize(call.operand(0)),
)
@fault(
    "A sum of about 8,192 short rows, or a multiple of that, is garbage",
    "x = randn(8192, 8); x.sum(-1)",
    INT8,
    when=lambda call: -call.out.numel() % _FOLDED_ROWS <= 128,
)
@builtin(aten.sum.dim_IntList, aten.mean.dim, when=_sums_short_rows)
def sum_of_short_rows(x: Tensor, dim: Sequence[int] | None, *unused: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Sums with a matrix product, which is also faster.

    Before: x.sum(-1)
    After:  x @ ones(width, 1)
    """
    (axis,) = axes_of(x, dim)
    width = x.shape[axis]
    return apply_matrix(x, axis, torch.full((width, 1), 1 / width if op is aten.mean.dim else 1.0)).reshape(out.shape)


def _has_large_window(call: Call) -> bool:
    kernel = call["kernel_size"]
    return kernel[0] * kernel[-1] > _MOST_TERMS and min(kernel) > 1


def _is_pooled_in_stages(call: Call) -> bool:
    kernel = call["kernel_size"]
    is_global = call.out.shape[-2:].numel() == 1 and list(call.x.shape[-2:]) == [kernel[0], kernel[-1]]
    return min(kernel) >= 4 and kernel[0] % 2 == kernel[-1] % 2 == 0 and not is_global


@fault(
    "An average over a window of more than 32,768 values overflows",
    "x = torch.rand(1, 2, 256, 256) + 3; F.avg_pool2d(x, (256, 200))",
    INT16,
    when=_has_large_window,
)
@fault(
    "An average over an even window of 4 x 4 or more clips its partial means to the range of the result",
    "x = randn(1, 24, 16, 16); F.avg_pool2d(x, 8)",
    INT16 + INT8,
    when=_is_pooled_in_stages,
)
@builtin(aten.avg_pool2d.default, when=lambda call: call["divisor_override"] is None)
def large_average(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], *args: Any
) -> Tensor:
    """A quantized average over a large window overflows or clips: pools the columns, and then the rows.

    Before: avg_pool2d(x, 8)
    After:  avg_pool2d(barrier(avg_pool2d(x, (8, 1))), (1, 8))
    """
    stride = stride or kernel
    x = barrier(aten.avg_pool2d(x, [kernel[0], 1], [stride[0], 1], [padding[0], 0], *args))
    return aten.avg_pool2d(x, [1, kernel[-1]], [1, stride[-1]], [0, padding[-1]], *args)


def _before_transpose(call: Call) -> tuple[Any, ...] | None:
    before = call.producer(0, [aten.permute.default]) if call.x.dim() == 2 and call.out.dim() == 1 else None
    return (before.operand(0), before[1][call["dim"][0]]) if before else None


@fault("The compiler fails on the sums of a transposed matrix of 8 rows or fewer", "x = randn(4, 8); x.T.sum(1)", INT16)
@builtin(aten.sum.dim_IntList, when=_before_transpose, operands=_before_transpose)
def sum_of_transposed(x: Tensor, axis: int) -> Tensor:
    """Sums along the other axis, with no transpose.

    Before: x.T.sum(1)
    After:  x.sum(0)
    """
    return x.sum(axis)
