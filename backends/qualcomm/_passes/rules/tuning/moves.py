"""A chain of reshapes and permutes is one permutation, also with the Transposes of stock's layout pass at its ends."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import RESHAPES_AND_PERMUTES, aten, is_float
from ..checks import wants_channels_last
from ..shapes import channels_first, channels_last

_LONGEST = 16  # moves
_WIDEST = 512  # channels of a shuffle, whose convolution grows with their square


class _Move(NamedTuple):
    """A permute of a value with this shape. With no order, a reshape."""

    shape: Sequence[int]
    order: Sequence[int] | None
    is_shared: bool = False  # others read its result, so it stays


class _AxisPart(NamedTuple):
    """A part of an axis, with its stride where the chain begins."""

    size: int
    stride: int


def _merged(factors: Sequence[_AxisPart]) -> list[_AxisPart]:
    merged: list[_AxisPart] = []
    for size, stride in factors:
        outer = merged.pop().size if merged and merged[-1].stride == size * stride else 1
        merged.append(_AxisPart(outer * size, stride))
    return merged


def _by_axis(factors: Sequence[_AxisPart], shape: Sequence[int]) -> list[list[_AxisPart]] | None:
    """None if an axis ends inside a factor that it does not divide."""
    waiting, axes = _merged(factors)[::-1], [list[_AxisPart]() for _ in shape]
    for axis, left in zip(axes, shape, strict=True):
        while left > 1:
            size, stride = waiting.pop()
            taken = min(size, left)
            if size % taken or left % taken:
                return None
            axis.append(_AxisPart(taken, stride * (size // taken)))
            waiting += [_AxisPart(size // taken, stride)] * (taken < size)
            left //= taken
    return axes


def _as_one(moves: Sequence[_Move]) -> tuple[list[int], list[int]] | None:
    """A shape to split the first value into, and the order of those axes that does it all."""
    factors = [_AxisPart(math.prod(moves[0].shape), 1)]
    for shape, order, _ in moves:
        if order:
            if (axes := _by_axis(factors, shape)) is None:
                return None
            factors = [factor for axis in order for factor in axes[axis]]
    factors = _merged(factors)
    at_first = sorted(factors, key=lambda factor: -factor.stride)
    return [factor.size for factor in at_first], [at_first.index(factor) for factor in factors]


def _transposes(moves: Sequence[_Move]) -> int:
    """That would go with the chain. Permutes that touch become one."""
    runs = [list(run) for is_permute, run in itertools.groupby(moves, lambda move: bool(move.order)) if is_permute]
    return sum(not run[-1].is_shared and len((_as_one(run) or ([], []))[1]) > 1 for run in runs)


def _is_image(value: Tensor, beside: Sequence[Call | None]) -> bool:
    return value.dim() in (4, 5) and any(map(wants_channels_last, beside))


class _Chain(NamedTuple):
    source: Any
    split: list[int]
    order: list[int]
    from_image: bool
    to_image: bool
    transposes: int  # as written


def _chain(last: Call) -> _Chain | None:
    """The moves that end in this one."""
    goes_on = all(consumer and consumer.op in RESHAPES_AND_PERMUTES for consumer in last.consumers)
    if goes_on or not is_float(last.out) or last.out.numel() < 2:
        return None
    calls, is_shared, moves = [last], False, list[_Move]()
    while len(calls) < _LONGEST and (before := calls[-1].producer(0, RESHAPES_AND_PERMUTES)) and not before.symbolic:
        calls.append(before)
    for call in calls:
        is_shared |= call is not last and not call.has_one_consumer
        moves.insert(0, _Move(call.x.shape, call[1] if call.op is aten.permute.default else None, is_shared))
    x, out = calls[-1].x, last.out
    if from_image := _is_image(x, [calls[-1].producer()]):
        moves.insert(0, _Move(channels_last(x).shape, [0, x.dim() - 1, *range(1, x.dim() - 1)]))
    if to_image := _is_image(out, last.consumers):
        moves.append(_Move(out.shape, [0, *range(2, out.dim()), 1]))
    one = _as_one(moves)
    return _Chain(calls[-1].operand(0), *one, from_image, to_image, _transposes(moves)) if one else None


def _shorter_chain(call: Call) -> tuple[Any, ...] | None:
    """Two Transposes of odd shapes may cost more than the three that a model wrote."""
    chain = _chain(call)
    return chain[:5] if chain and len(chain.order) <= 4 and (len(chain.order) > 1) < chain.transposes else None


@builtin(RESHAPES_AND_PERMUTES, when=_shorter_chain, operands=_shorter_chain, moves_data=True)
def merge_moves(
    x: Tensor, split: list[int], order: list[int], from_image: bool, to_image: bool, *, out: Tensor
) -> Tensor:
    """Merges a chain of reshapes and permutes into one Transpose. Between an image and its tokens it needs none.

    Before: x.permute(a).reshape(b).permute(c)
    After:  x.reshape(split).permute(order).reshape(...)
    """
    x = channels_last(x) if from_image else x
    x = x.reshape(split).permute(order) if len(order) > 1 else x
    return channels_first(x.reshape(len(out), *out.shape[2:], -1)) if to_image else x.reshape(out.shape)


def _shuffled_channels(call: Call) -> tuple[Any, ...] | None:
    chain = _chain(call) if call.out.dim() == 4 else None
    if not (chain and chain.from_image and chain.to_image and call.value_of(chain.source).shape == call.out.shape):
        return None
    channels = call.out.shape[1]
    if len(chain.order) < 3 or chain.order[0] or math.prod(chain.split[1:]) != channels:
        return None
    sources = torch.arange(channels).reshape(1, *chain.split[1:]).permute(chain.order).flatten().tolist()
    return (chain.source, sources) if call.pays("shuffle_as_convolution", channels <= _WIDEST) else None


@builtin(RESHAPES_AND_PERMUTES, when=_shuffled_channels, operands=_shuffled_channels)
def shuffle_as_convolution(x: Tensor, sources: list[int]) -> Tensor:
    """A Transpose of the innermost axis is slow: a 1 x 1 convolution picks each channel.

    Before: x.reshape(n, groups, -1, h, w).transpose(1, 2).reshape(x.shape)
    After:  conv2d(x, permutation matrix)
    """
    return aten.conv2d(x, torch.eye(len(sources), dtype=x.dtype)[sources][..., None, None])
