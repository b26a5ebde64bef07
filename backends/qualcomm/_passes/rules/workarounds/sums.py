"""Sums that outgrow the HTP's accumulator."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import aten
from ...precision import INT8, INT16
from ..shapes import barrier, pad_axis

_MOST_TERMS = 2**15  # of 16 bits each, in 31
_BLOCK = 1024


def _has_many_terms(call: Call) -> bool:
    return call.x.is_floating_point() and call.x.numel() > _MOST_TERMS * call.out.numel()


@fault(
    "A sum or a mean of more than 32,768 values overflows",
    "x = torch.rand(1, 2, 256, 256) + 1; x.mean((2, 3))",
    INT16,
)
@builtin(aten.sum.dim_IntList, aten.mean.dim, when=_has_many_terms)
def long_sum(x: Tensor, dim: Sequence[int] | None, keepdim: bool, *, op: OpOverload, out: Tensor) -> Tensor:
    """In 16 bits a sum of more than 32,768 values overflows: reduces one axis at a time, and a long one in blocks."""
    for axis in sorted({each % x.dim() for each in dim or range(x.dim())}, reverse=True):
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
    """A quantized average over a large window overflows or clips: pools the columns, and then the rows."""
    stride = stride or kernel
    x = barrier(aten.avg_pool2d(x, [kernel[0], 1], [stride[0], 1], [padding[0], 0], *args))
    return aten.avg_pool2d(x, [1, kernel[-1]], [1, stride[-1]], [0, padding[-1]], *args)


def _before_transpose(call: Call) -> tuple[Any, ...] | None:
    before = call.producer(0, [aten.permute.default]) if call.x.dim() == 2 and call.out.dim() == 1 else None
    return (before.operand(0), before[1][call["dim"][0]]) if before else None


@fault("The compiler fails on the sums of a transposed matrix of 8 rows or fewer", "x = randn(4, 8); x.T.sum(1)", INT16)
@builtin(aten.sum.dim_IntList, when=_before_transpose, operands=_before_transpose)
def sum_of_transposed(x: Tensor, axis: int) -> Tensor:
    """Sums along the other axis, with no transpose."""
    return x.sum(axis)
