"""Faults of norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import origin
from ...engine import Call, Editor, builtin, fault, graph_rule
from ...internals import OpOverload, aten_op
from ...ops import ELEMENTWISE, RESHAPES, RESHAPES_AND_PERMUTES, aten, is_barrier
from ...precision import FP16, INT8, INT16, QUANTIZED
from ...qdq import is_dequantize
from ..checks import as_given, behind, follows_a_broadcast
from ..decompose.norm import affine
from ..decompose.pad import TILE
from ..shapes import along, axes_of, barrier, channels_first, channels_last, part

_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_STRAY_STEPS = 64  # of 16 bits, by which a product may miss zero
_UNDER_FAINTEST = 4


def _with_stray_size(call: Call) -> tuple[Any, ...] | None:
    """If some sample has a computed blank row. A graph that is already quantized has no ranges for the test."""
    source = behind(call.producer(), RESHAPES_AND_PERMUTES)
    if source is None or source.op is aten.embedding.default or is_dequantize(call.operand(0)):
        return None
    if len(call["normalized_shape"]) > 1 or not (seen := call.observed(0)).has_blank_row or not seen.size:
        return None
    step = seen.span / 2**16
    return min(_STRAY_STEPS * step, seen.faintest_row / _UNDER_FAINTEST), *as_given(call)


@fault(
    "A product of zeros, as of masked tokens, is a few steps off, and a norm makes that as large as any token",
    "x = randn(1, 16, 64) * tensor([9.0, 0] * 8)[:, None]; nn.RMSNorm(64, 1e-6)(x @ x.mT @ randn(16, 64))",
    INT16,
)
@builtin(_NORMS, when=_with_stray_size, operands=_with_stray_size)
def blank_row(stray: float, x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """Clears the rows that are within the HTP's rounding of zero, and far under every other row of the samples."""
    return op(torch.where(x.abs().amax(-1, keepdim=True) > stray, x, 0.0), *args)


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
    """An RmsNorm over few values or few rows can be wrong, except on a matrix."""
    return aten.rms_norm(x.flatten(0, -2), *args).reshape(x.shape)


@fault("The compiler fails on RMSNorm over one value", "x = randn(2, 4, 7, 1); nn.RMSNorm(1, 1e-5)(x)", QUANTIZED)
@fault("The same for one value past a multiple of 256", "x = randn(1, 4, 257); nn.RMSNorm(257, 1e-5)(x)", QUANTIZED)
@builtin(aten.rms_norm, when=lambda call: call.x.shape[-1] % 256 == 1 and call["weight"] is not None)
def rms_norm_of_one_value(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """The compiler cuts the rows into pieces of 256, and fails on a piece of one value: takes it over two copies."""
    width = x.shape[-1]
    return part(aten.rms_norm(torch.cat([x, x], -1), [2 * width], weight.repeat(2), eps), -1, 0, width)


@fault(
    "RMSNorm rounds down, so it is 0.44 steps too small on average",
    "x = randn(4, 8, 512); nn.RMSNorm(512, 1e-5)(x).tanh().mean(-1)",
    INT8,
)
@graph_rule
def round_rms_norm(editor: Editor) -> None:
    """A quantized RmsNorm rounds down: gives it a bias of half a step, which costs no cycles."""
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
    """Quantized, their sums overflow: writes the norm out."""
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
    """In 8 bits the mean is a 64th of a step too low there: raises `eps` to what rounding hides anyway."""
    return aten.layer_norm(x, *args)


_NEAR = 32  # calls looked at, which keeps a sweep linear


def _repeats_rows(call: Call) -> bool:
    """Whether an operand has several rows, and is broadcast over more."""
    rows = call.out.shape[:-1].numel()
    return call.out.is_floating_point() and any(1 < each.shape[:-1].numel() < rows for each in call.inputs)


def _reaches_a_norm(call: Call) -> bool:
    """Through the operators that the compiler moves the norm's reshape across. A mean ends a norm written out."""
    queue, seen = [call], {call.node}
    for each in queue:
        for user in each.consumers:
            if user is None or user.node in seen or is_barrier(user.node):
                continue
            if user.op in _NORMS or (user.op is aten.mean.dim and axes_of(user.x, user["dim"]) == [user.rank - 1]):
                return True
            seen.add(user.node)
            if (user.op in ELEMENTWISE or user.op in RESHAPES) and len(queue) < _NEAR:
                queue.append(user)
    return False


@fault(
    "A table that is broadcast over the batch before LayerNorm reaches the first row only",
    "x = randn(4, 32, 384); nn.LayerNorm(384)(x + randn(1, 32, 384))",
    FP16 + INT16,
)
@fault("The same before RMSNorm", "x = randn(4, 32, 384); nn.RMSNorm(384, 1e-5)(x + randn(1, 32, 384))")
@builtin(aten.add.Tensor, aten.mul.Tensor, when=lambda call: _repeats_rows(call) and _reaches_a_norm(call))
def broadcast_before_norm(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """A norm regroups its rows, and with them those of a sum or product before it, whose broadcast is then lost."""
    return barrier(op(x, y))


_DEPTH = 32  # channels of a tile


def _has_deep_groups(call: Call) -> bool:
    return call.rank == 4 and call.x.shape[1] // call["num_groups"] > _DEPTH


@fault(
    "Group norm with more than 32 channels in a group can take garbage into its mean",
    "x = randn(1, 96, 8, 8); nn.GroupNorm(2, 96)(x * randn(96, 1, 1) + x)",
    INT8 + INT16,
)
@builtin(aten.group_norm.default, when=_has_deep_groups)
def deep_group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *unused: Any) -> Tensor:
    """Folds the channels of a group into its pixels, down to the depth of one tile."""
    (batch, channels, height, width), per_group = x.shape, x.shape[1] // groups
    depth = max(size for size in range(1, _DEPTH + 1) if per_group % size == 0)
    if groups == 1:  # channels-last, this needs no Transpose
        result = aten.group_norm(channels_first(channels_last(x).reshape(batch, height, -1, depth)), 1, None, None, eps)
        result = channels_first(channels_last(result).reshape(batch, height, width, channels))
    else:
        result = aten.group_norm(x.reshape(batch, groups * depth, -1, width), groups, None, None, eps).reshape(x.shape)
    return affine(result, *(vector if vector is None else along(vector, 1, 4) for vector in (weight, bias)))


def _has_groups_across_tiles(call: Call) -> bool:
    channels = call.x.shape[1]
    size = channels // call["num_groups"]
    return call.rank == 4 and size < _DEPTH and _DEPTH % size > 0 and channels > _DEPTH and channels % 64 > 0


@fault(
    "Group norm of 96, 224, 288 and more such channels is wrong if the size of its groups does not divide 32",
    "x = randn(1, 96, 8, 8); nn.GroupNorm(32, 96)(F.avg_pool2d(x, 2) * x[..., ::2, ::2])",
    INT8 + INT16,
    when=lambda call: call.x.shape[1] >= 3 * _DEPTH,
)
@fault(
    "The same from 33 channels on, in an image of 8 rows or fewer",
    "x = randn(1, 40, 8, 8); nn.GroupNorm(2, 40)(x.sigmoid())",
    INT8,
    (81,),
    when=lambda call: call.rank == 4 and call.x.shape[2] <= TILE,
)
@builtin(aten.group_norm.default, when=_has_groups_across_tiles)
def uneven_group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *unused: Any) -> Tensor:
    """Takes up to two tiles of channels at a time, or one of fewer than three."""
    size, tiles = x.shape[1] // groups, 2 if x.shape[1] >= 3 * _DEPTH else 1
    step, pieces = tiles * _DEPTH // size * size, []
    for start in range(0, x.shape[1], step):
        vectors = (vector if vector is None else vector[start : start + step] for vector in (weight, bias))
        piece = x[:, start : start + step]
        pieces.append(aten.group_norm(piece, piece.shape[1] // size, *vectors, eps))
    return torch.cat(pieces, 1)


def _has_few_rows_after_broadcast(call: Call) -> bool:
    return call.x.shape[-2] < TILE and follows_a_broadcast(call.producer(), lambda row: row.shape[-1:].numel() > 1)


@fault(
    "Group norm of under 8 rows is wrong, or crashes, after a row was added or multiplied",
    "x = randn(1, 16, 4, 8); nn.GroupNorm(2, 16)(x + randn(8))",
    INT16,
)
@builtin(aten.group_norm.default, when=_has_few_rows_after_broadcast, operands=as_given)
def group_norm_after_broadcast(x: Tensor, *args: Any) -> Tensor:
    """The norm reads the rest of the tile, which that kernel does not write: puts a barrier between them."""
    return aten.group_norm(barrier(x), *args)
