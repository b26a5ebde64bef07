"""Faults of layer norm and RMSNorm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import origin
from ...engine import Call, Editor, builtin, fault, graph_rule
from ...internals import OpOverload, aten_op
from ...ops import NORMS, PRODUCTS, RESHAPES_AND_PERMUTES, aten
from ...precision import FP16, INT8, INT16, QUANTIZED
from ...qdq import is_dequantize
from ...rows import READ_ROWS
from ..checks import as_given, behind, reaches
from ..decompose.movement import FEW
from ..decompose.norm import affine
from ..shapes import at_rank, axes_of, barrier, part

_STRAY_STEPS = 64  # of 16 bits, by which a product may miss zero
_UNDER_FAINTEST = 4


def _with_stray_size(call: Call) -> tuple[Any, ...] | None:
    """If some sample has a computed blank row. A graph that is already quantized has no ranges for the test."""
    source = behind(call.producer(), RESHAPES_AND_PERMUTES)
    if source is None or source.op in (aten.embedding.default, READ_ROWS) or is_dequantize(call.operand(0)):
        return None
    if len(call.get("normalized_shape", ())) > 1 or not (seen := call.observed(0)).has_blank_row or not seen.size:
        return None
    step = seen.span / 2**16
    return min(_STRAY_STEPS * step, seen.faintest_row / _UNDER_FAINTEST), *as_given(call)


def _follows_a_product(call: Call) -> bool:
    source = behind(call.producer(), RESHAPES_AND_PERMUTES)
    return source is not None and (source.op in PRODUCTS or source.op is aten.linear.default)


@fault(
    "A product of zeros, as of masked tokens, is a few steps off, and a norm makes that as large as any token",
    "x = randn(1, 16, 64) * tensor([9.0, 0] * 8)[:, None]; nn.RMSNorm(64, 1e-6)(x @ x.mT @ randn(16, 64))",
    INT16,
    when=lambda call: call.op in NORMS,
)
@fault(
    "The same for a blank image in a group norm",
    "x = randn(2, 4, 8, 4) * tensor([1.0, 0]).view(2, 1, 1, 1); nn.GroupNorm(2, 4, 1e-6)(x @ randn(4, 64))",
    INT16,
    when=_follows_a_product,
)
@builtin(NORMS, aten.group_norm.default, when=_with_stray_size, operands=_with_stray_size)
def blank_row(stray: float, x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """Clears the rows that are within the HTP's rounding of zero, and far under every other row of the samples.

    Before: rms_norm(x)
    After:  rms_norm(where(amax(abs(x), -1) > a few steps, x, 0))
    """
    rows = x.reshape(len(x), args[0], -1) if op is aten.group_norm.default else x
    return op(torch.where(rows.abs().amax(-1, keepdim=True) > stray, rows, 0.0).reshape(x.shape), *args)


@fault(
    "RMSNorm over 32 values or fewer is wrong above rank 2",
    "x = randn(2, 32, 8); nn.RMSNorm(8, 1e-5)(x)",
    when=lambda call: call.x.shape[-1] <= 32,
)
@fault(
    "The same at any width past the last whole tile of rows, as for the heads of 9 to 12 tokens",
    "x = randn(1, 9, 4, 64); nn.RMSNorm(64, 1e-5)(x)",
    FP16 + INT8,
    when=lambda call: call.rank > 2 and call.x.shape[-3] > 4 and call.x.shape[-3] % 8,
)
@builtin(aten.rms_norm, when=lambda call: call.rank > 2)
def narrow_rms_norm(x: Tensor, *args: Any) -> Tensor:
    """An RmsNorm over few values or few rows can be wrong, except on a matrix.

    Before: rms_norm(x)
    After:  rms_norm(x.flatten(0, -2)).reshape(x.shape)
    """
    return aten.rms_norm(x.flatten(0, -2), *args).reshape(x.shape)


@fault("The compiler fails on RMSNorm over one value", "x = randn(2, 4, 7, 1); nn.RMSNorm(1, 1e-5)(x)", QUANTIZED)
@fault("The same for one value past a multiple of 256", "x = randn(1, 4, 257); nn.RMSNorm(257, 1e-5)(x)", QUANTIZED)
@builtin(aten.rms_norm, when=lambda call: call.x.shape[-1] % 256 == 1 and call["weight"] is not None)
def rms_norm_of_one_value(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """The compiler cuts the rows into pieces of 256, and fails on a piece of one value: takes it over two copies.

    Before: rms_norm(x)
    After:  rms_norm(cat([x, x], -1))[..., :width]
    """
    width = x.shape[-1]
    return part(aten.rms_norm(torch.cat([x, x], -1), [2 * width], weight.repeat(2), eps), -1, 0, width)


@fault(
    "RMSNorm rounds down, so it is 0.44 steps too small on average",
    "x = randn(4, 8, 512); nn.RMSNorm(512, 1e-5)(x).tanh().mean(-1)",
    INT8,
)
@graph_rule
def round_rms_norm(editor: Editor) -> None:
    """A quantized RmsNorm rounds down: gives it a bias of half a step, which costs no cycles.

    Before: rms_norm(x)
    After:  rms_norm(x) + half a step, in one operator
    """
    for node in editor.graph.nodes:
        call = Call.of(node, editor) if aten_op(node.target) is aten.rms_norm.default else None
        if call and call.precision.is_among(INT8) and not origin.record(node).adds_half_step:
            origin.stamp(node, adds_half_step=True)
            editor.fired("round_rms_norm", node)


_LONGEST = 2**15  # values under one norm


@fault("Layer norm of 65,536 values or more gives zeros", "x = randn(1, 65536); F.layer_norm(x, [65536])", INT8)
@fault(
    "RMSNorm of more than 65,536 values overflows", "x = randn(1, 98304); F.rms_norm(x, [98304], eps=1e-5)", QUANTIZED
)
@builtin(
    aten.layer_norm.default,
    aten.rms_norm.default,
    when=lambda call: math.prod(call["normalized_shape"]) > _LONGEST,
    operands=lambda call: (call.operand(0), call[1], call.operand("weight"), call.operands.get("bias"), call["eps"]),
)
def long_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, *, op: OpOverload) -> Tensor:
    """Quantized, the sums of a long norm overflow: writes the norm out.

    Before: rms_norm(x)
    After:  x * rsqrt(mean(barrier(x * x)) + eps)
    """
    axes = list(range(x.dim() - len(shape), x.dim()))
    x = x - x.mean(axes, keepdim=True) if op is aten.layer_norm.default else x
    spread = barrier(x * x).mean(axes, keepdim=True)  # or the compiler makes it one norm again
    return affine(x * (spread + eps).rsqrt(), weight, bias)


def _least_eps(call: Call) -> float:
    """The square of half a step of 8 bits, at a width whose reciprocal rounds down in fp32."""
    width = math.prod(call["normalized_shape"])
    if torch.tensor(1 / width, dtype=torch.float32).item() >= 1 / width or not (seen := call.observed(0)):
        return 0.0
    return (seen.span / 255 / 2) ** 2


@fault(
    "Layer norm blows up a constant row, as of padding, at widths such as 100, 200 and 800",
    "x = randn(1, 8, 100) * tensor([1.0, 0] * 4)[:, None]; nn.LayerNorm(100, 1e-12)(x)",
    INT8,
)
@builtin(
    aten.layer_norm.default,
    when=lambda call: call["eps"] < _least_eps(call),
    operands=lambda call: (*map(call.operand, range(4)), _least_eps(call)),
)
def constant_row(x: Tensor, *args: Any) -> Tensor:
    """In 8 bits the mean is a 64th of a step too low there: raises `eps` to what rounding hides anyway.

    Before: layer_norm(x, eps=1e-12)
    After:  layer_norm(x, eps=(step / 2) ** 2)
    """
    return aten.layer_norm(x, *args)


def _repeats_rows(call: Call) -> bool:
    """Whether an operand has several rows, and is broadcast over more."""
    rows = call.out.shape[:-1].numel()
    return call.out.is_floating_point() and any(1 < value.shape[:-1].numel() < rows for value in call.inputs)


def _with_table(call: Call) -> tuple[Any, ...]:
    """Its operands, and whether one is a table for each of a few sequences. A quantized one cannot be copied."""
    is_table = call.rank == 3 and len(call.out) <= FEW and call[0].shape[-2:-1] == call[1].shape[-2:-1]
    return call.operand(0), call.operand(1), is_table and not is_dequantize(call.operand(0))


def _is_norm(call: Call) -> bool:
    """A mean ends a norm written out."""
    return call.op in NORMS or (call.op is aten.mean.dim and axes_of(call.x, call["dim"]) == [call.rank - 1])


@fault(
    "A table that is broadcast over the batch before LayerNorm reaches the first row only",
    "x = randn(4, 32, 384); nn.LayerNorm(384)(x + randn(1, 32, 384))",
    FP16 + INT16,
)
@fault("The same before RMSNorm", "x = randn(4, 32, 384); nn.RMSNorm(384, 1e-5)(x + randn(1, 32, 384))")
@fault(
    "The same through a linear layer",
    "x = randn(4, 32, 128); nn.LayerNorm(384)(nn.Linear(128, 384)(x * (randn(32, 1) / 4 + 1)))",
    FP16 + INT16,
)
@builtin(
    aten.add.Tensor,
    aten.mul.Tensor,
    when=lambda call: _repeats_rows(call) and reaches(call, _is_norm, past=PRODUCTS | {aten.linear.default}),
    operands=_with_table,
)
def broadcast_before_norm(x: Tensor, y: Tensor, is_table: bool, *, op: OpOverload, out: Tensor) -> Tensor:
    """A norm regroups its rows, and with them those of a sum or product before it, whose broadcast is then lost.

    A table is copied for each of a few sequences, where a barrier can cost ten times as much.

    Before: layer_norm(x + table)
    After:  layer_norm(x + table.repeat(batch, 1, 1)), or layer_norm(barrier(x + table))
    """
    if is_table:
        x, y = (at_rank(operand, 3) for operand in (x, y))
        return op(*(operand.repeat(len(out) // len(operand), 1, 1) for operand in (x, y)))
    return barrier(op(x, y))
