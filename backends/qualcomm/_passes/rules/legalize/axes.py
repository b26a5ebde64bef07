"""Operators that the HTP has at some ranks or on one axis only."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import ARG_REDUCTIONS, ARITHMETIC, ELEMENTWISE, SOFTMAXES, aten
from ...qdq import is_dequantize
from ..conv_geometry import ALL_CONVOLUTIONS
from ..shapes import around, as_image, as_rows, at_rank, from_image, from_rows, part, per_axis


def _is_abbreviated(call: Call) -> bool:
    lists = [operand for operand in call.operands.values() if isinstance(operand, list)]
    return call.x.dim() < call[1].dim() or any(len(sizes) != call[1].dim() - 2 for sizes in lists)


@builtin(ALL_CONVOLUTIONS, when=_is_abbreviated)
def conv_in_full(x: Tensor, weight: Tensor, *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Stock needs a batch axis, and one stride, padding and dilation for each dimension.

    Before: conv2d(image with no batch, weight, stride=[2])
    After:  conv2d(image[None], weight, stride=[2, 2])[0]
    """
    args = tuple(per_axis(argument, weight.dim() - 2) if isinstance(argument, list) else argument for argument in args)
    return op(x.reshape(-1, *x.shape[1 - weight.dim() :]), weight, *args).reshape(out.shape)


@fault(
    "Group norm at rank 3 with a batch is wrong",
    "x = randn(2, 4, 6); nn.GroupNorm(2, 4)(x)",
    when=lambda call: call.rank == 3 and len(call.x) > 1,
)
@builtin(aten.group_norm, when=lambda call: call.rank != 4)
def group_norm_at_rank_4(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor:
    """GroupNorm refuses rank 5, and is wrong at rank 3 with a batch.

    Before: group_norm(volume)
    After:  group_norm(volume as an image), reshaped back
    """
    image = as_image(x, x.shape[0], math.prod(x.shape[2:-1]), -1)
    return from_image(aten.group_norm(image, groups, weight, bias, eps), x.shape[0], *x.shape[2:])


def _normalizes_other_axes(call: Call) -> bool:
    if call.op is aten.layer_norm.default and call.rank == 4 and not is_dequantize(call.operand(0)):
        return len(call[1]) > 1 or call.layouts.may_be_read_channels_last(call.node)
    return len(call[1]) > 1 or not 2 <= call.rank <= 4 or call["eps"] is None


@builtin(aten.layer_norm, aten.rms_norm, when=_normalizes_other_axes)
def norm_over_last_axis(x: Tensor, shape: Sequence[int], *args: Any, op: OpOverload) -> Tensor:
    """LayerNorm and RmsNorm cover one axis and stop at rank 4, and stock's layout pass fails on a LayerNorm before a
    convolution.

    Before: layer_norm(x, [h, w])
    After:  layer_norm(x.flatten(-2), [h * w]).reshape(x.shape)
    """
    outer = list(x.shape[: x.dim() - len(shape)]) or [1]
    # The HTP takes the first of three axes for a batch, and works on one item at a time.
    kept = (
        [math.prod(outer[1:])] * bool(outer[1:]) if op is aten.layer_norm.default and x.dim() == 4 else outer[1:][-2:]
    )
    rows = x.reshape(-1, *kept, math.prod(shape))
    args = tuple(argument.flatten() if isinstance(argument, Tensor) else argument for argument in args)
    if op is aten.rms_norm.default and args[1] is None:
        args = args[0], torch.finfo(x.dtype).eps
    return op(rows, [math.prod(shape)], *args).reshape(x.shape)


def _is_off_last_axis(call: Call) -> bool:
    return not call.rank or call.rank > 4 or call["dim"] % call.rank != call.rank - 1 or call.x.dtype != call.out.dtype


@builtin(SOFTMAXES, when=_is_off_last_axis)
def softmax_on_last_axis(x: Tensor, dim: int, dtype: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP's softmax covers the last axis only.

    Before: softmax(x, 1)
    After:  softmax(x.movedim(1, -1), -1).movedim(-1, 1)
    """
    x = x.to(out.dtype)
    return (
        op(x.movedim(dim, -1), -1).movedim(-1, dim) if 1 <= x.dim() <= 4 else from_rows(op(as_rows(x, dim), -1), x, dim)
    )


@builtin(aten.pixel_shuffle, aten.pixel_unshuffle, when=lambda call: call.rank != 4, moves_data=True)
def pixel_shuffle_at_rank_4(x: Tensor, factor: int, *, op: OpOverload, out: Tensor) -> Tensor:
    """DepthToSpace and SpaceToDepth take rank 4 only.

    Before: pixel_shuffle(x, factor)
    After:  pixel_shuffle(x.reshape(-1, c, h, w), factor).reshape(...)
    """
    return op(x.reshape(-1, *x.shape[-3:]), factor).reshape(out.shape)


def _is_off_rows(call: Call) -> bool:
    return not 1 <= call.rank <= 3 or call["dim"] % call.rank != call.rank - 1


@builtin(aten.topk.default, when=_is_off_rows, moves_data=True)
def topk_on_rows(x: Tensor, k: int, dim: int, largest: bool, ordered: bool) -> list[Tensor]:
    """TopK covers the last axis only, which stock moves beside a convolution.

    Before: topk(x, k, 1)
    After:  topk(x as rows with that axis last, k), moved back
    """
    return [from_rows(result, x, dim) for result in as_rows(x, dim).topk(k, -1, largest)]


@builtin(
    aten.index_select.default,
    when=lambda call: call.x.dim() == 0 or call[2].dim() == 0,
    moves_data=True,
)
def index_select_of_scalars(x: Tensor, dim: int, index: Tensor, *, out: Tensor) -> Tensor:
    """Gather needs an axis on both operands.

    Before: x.index_select(0, scalar)
    After:  x.index_select(0, scalar.reshape(1)).reshape(...)
    """
    return torch.atleast_1d(x).index_select(dim, index.reshape(-1)).reshape(out.shape)


@builtin(
    ARG_REDUCTIONS,
    when=lambda call: call["dim"] is None or not call.out.dim() or call.rank > 4 or call.x.dtype == torch.bool,
)
def arg_reduce(x: Tensor, dim: int | None, keepdim: bool, *, op: OpOverload, out: Tensor) -> Tensor:
    """Argmax needs an axis, stops at rank 4 and cannot reduce to rank 0.

    Before: x.argmax()
    After:  x.reshape(1, -1).argmax(1, keepdim=True).reshape([])
    """
    x = x.int() if x.dtype == torch.bool else x
    return op(x.reshape(1, -1) if dim is None else around(x, dim), 1, True).reshape(out.shape)


@builtin(
    aten.cumsum.default,
    when=lambda call: (
        not 1 <= call.rank <= 4
        or call.x.dtype == torch.bool
        or call.x.is_floating_point() != call.out.is_floating_point()
    ),
)
def cumulative_sum(x: Tensor, dim: int, *, out: Tensor) -> Tensor:
    """CumulativeSum stops at rank 4 and does not cast.

    Before: cumsum(x, dim)
    After:  cumsum(x.to(dtype).reshape(before, size, after), 1).reshape(x.shape)
    """
    return around(x.to(out.dtype if out.is_floating_point() else torch.int32), dim).cumsum(1).reshape(x.shape)


def _is_irregular(call: Call) -> bool:
    left, right = call[0], call[1]
    return (
        min(left.dim(), right.dim()) < 2 or call.rank > 4 or (right.dim() > 2 and left.shape[:-2] != right.shape[:-2])
    )


@builtin(aten.matmul, aten.mv, aten.dot, aten.vdot, when=_is_irregular)
def matmul_of_matrices(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    """MatMul takes neither vectors, nor high ranks, nor every broadcast.

    Before: matrix @ vector
    After:  (matrix @ vector[:, None]).reshape(...)
    """
    right = right.unsqueeze(-1) if right.dim() == 1 else right
    if math.prod(right.shape[:-2]) == 1:
        return (left.reshape(-1, left.shape[-1]) @ right.reshape(right.shape[-2:])).reshape(out.shape)
    left = at_rank(left, max(left.dim(), 2))
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (operand.expand(*batch, -1, -1).reshape(-1, *operand.shape[-2:]) for operand in (left, right))
    return (left @ right).reshape(out.shape)


def _bounds(call: Call) -> tuple[int, int, int]:
    return slice(call["start"], call["end"], call["step"]).indices(call.x.shape[call["dim"]])


def _has_odd_bounds(call: Call) -> bool:
    size = call.x.shape[call["dim"]]
    return call["dim"] < 0 or len(call.node.args) < 3 or (call["start"] or 0) < -size


@builtin(
    aten.slice.Tensor,
    when=_has_odd_bounds,
    operands=lambda call: (call.operand(0), call["dim"], *_bounds(call)),
    moves_data=True,
)
def slice_bounds(x: Tensor, dim: int, start: int, stop: int, step: int) -> Tensor:
    """Stock's slice is refused with a start before the beginning, or with a negative axis beside a convolution.

    Before: slice(x, -1, -100, None)
    After:  slice(x, 3, 0, size)
    """
    return part(x, dim, start, stop, step)


def _mixes_ranks(call: Call) -> bool:
    ranks = {value.dim() for value in call.inputs if value.dim()}
    return call.out.dim() >= 4 and ranks != {call.out.dim()}


@builtin(ELEMENTWISE - ARITHMETIC, when=_mixes_ranks)
def broadcast_ranks(*args: Any, op: OpOverload, out: Tensor, **kwargs: Any) -> Tensor:
    """Beside a convolution stock permutes each operand by its own rank, so that they no longer line up.

    Before: maximum(image, row)
    After:  maximum(image, row.reshape(1, 1, 1, -1))
    """
    return op(
        *(
            at_rank(argument, out.dim()) if isinstance(argument, Tensor) and argument.dim() else argument
            for argument in args
        ),
        **kwargs,
    )
