"""Rank lowering. Each rule reshapes into the HTP's ranks and back; `cleanup` then cancels the reshapes that meet."""

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import ELEMENTWISE, MAX_RANK, REDUCTIONS, RESHAPES, aten, rank_limit
from ..checks import first_operand, is_channels_last, wants_channels_last
from ..shapes import around, at_rank, axes_of, channels_first, channels_last, resized

_DEEP = 16  # values of the last axis, from which its rows fill tiles better than one long row


def is_too_high(call: Call) -> bool:
    """Whether the call is above the HTP's rank, or at rank 5 with a batch, which is very slow."""
    high = [tensor for tensor in call.tensors if tensor.dim() > 4]
    is_slow = any(len(sizes) > 1 for sizes in high) and not is_channels_last(call)  # a batch, by 100 times in fp16
    return is_slow or call.rank > rank_limit(call.op, high)


def _runs(shape: Sequence[int], kinds: Sequence[Hashable]) -> list[list[int]]:
    """Neighbouring axes of one kind, which can merge. Axes of size 1 belong to none."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]


def _with_last_axes_apart(runs: list[list[int]]) -> list[list[int]]:
    """As far as rank 4 allows."""
    spare, split = 4 - len(runs), list[list[int]]()
    for run in reversed(runs):
        kept = len(run) - max(min(spare, len(run) - 1), 0)
        split, spare = [run[:kept], *([axis] for axis in run[kept:]), *split], spare - (len(run) - kept)
    return split


def _for_tiles(runs: list[list[int]], shape: Sequence[int]) -> list[list[int]]:
    return _with_last_axes_apart(runs) if shape[-1] >= _DEEP else runs


def _merged(x: Tensor, runs: Sequence[Sequence[int]]) -> Tensor:
    return x.reshape([math.prod(x.shape[axis] for axis in run) for run in runs] or [1])


def _runs_beside(axis: int, rank: int) -> tuple[list[list[int]], int]:
    """At most four, of which this axis is one, and its place among them."""
    axis %= rank
    runs = _with_last_axes_apart([list(run) for run in (range(axis), [axis], range(axis + 1, rank)) if run])
    return runs, runs.index([axis])


def _map_tensors(args: Sequence[Any], function: Any) -> list[Any]:
    return [function(argument) if isinstance(argument, Tensor) and argument.dim() else argument for argument in args]


@builtin(ELEMENTWISE, when=is_too_high)
def elementwise_rank(*args: Any, op: OpOverload, out: Tensor, **kwargs: Any) -> Tensor:
    """Merges the axes that broadcast alike. If too many remain, expands operands until they do.

    Before: x + y, at rank 6
    After:  (x.reshape(rank 4) + y.reshape(rank 4)).reshape(rank 6)
    """
    operands = _map_tensors(args, lambda operand: at_rank(operand, out.dim()))
    while True:
        tensors = [operand for operand in operands if isinstance(operand, Tensor) and operand.dim()]
        runs = _runs(out.shape, [tuple(tensor.shape[axis] == 1 for tensor in tensors) for axis in range(out.dim())])
        if len(runs) <= 4:
            merged = functools.partial(_merged, runs=_for_tiles(runs, out.shape))
            return op(*_map_tensors(operands, merged), **kwargs).reshape(out.shape)
        leading = runs[1][-1] + 1
        operands = _map_tensors(
            operands, lambda operand, leading=leading: operand.expand(*out.shape[:leading], *operand.shape[leading:])
        )


@builtin(aten.expand.default, when=is_too_high, moves_data=True)
def expand_rank_down(x: Tensor, size: Sequence[int], *, out: Tensor) -> Tensor:
    """Merges axes, and expands one run of them at a time if too many remain.

    Before: x.expand(rank 6)
    After:  x.reshape(rank 4).expand(...).reshape(rank 6)
    """
    x = at_rank(x, out.dim())
    runs = _for_tiles(_runs(out.shape, [size == 1 for size in x.shape]), out.shape)
    x, sizes = _merged(x, runs), [math.prod(out.shape[axis] for axis in run) for run in runs]
    if len(runs) <= 4:
        return x.expand(sizes or [1]).reshape(out.shape)
    for axis, wanted in enumerate(sizes):
        x = around(x, axis).expand(-1, wanted, -1).reshape(resized(x.shape, axis, wanted))
    return x.reshape(out.shape)


def _reduces_too_high(call: Call) -> bool:
    """At rank 5 the compiler fails on maxima and minima over the first axis, or over several. A sum over the first
    stalls in fp16.
    """
    axes = axes_of(call.x, call["dim"])
    if call.op in (aten.amax.default, aten.amin.default):
        return is_too_high(call) or (call.rank == 5 and axes not in ([1], [2], [3], [4]))
    return is_too_high(call) or (call.rank == 5 and 0 in axes)


@builtin(REDUCTIONS, when=_reduces_too_high)
def reduction_rank(x: Tensor, dim: Any, keepdim: bool, *, op: OpOverload, out: Tensor) -> Tensor:
    """Merges axes, and reduces one run of them at a time if too many remain.

    Before: x.sum(dim), at rank 6
    After:  x.reshape(rank 4).sum(merged dim).reshape(...)
    """
    axes = axes_of(x, dim)
    runs = _runs(x.shape, [axis in axes for axis in range(x.dim())])
    runs = _for_tiles(runs, x.shape) if len(axes) == 1 else runs
    x, reduced = _merged(x, runs), [index for index, run in enumerate(runs) if run[0] in axes]
    if reduced and len(runs) <= 4:
        return op(x, reduced, True).reshape(out.shape)
    for axis in reduced:
        x = op(around(x, axis), [1], True).reshape(resized(x.shape, axis, 1))
    return x.reshape(out.shape)


def _is_too_high_for_its_axis(call: Call) -> bool:
    """At rank 5 the compiler fails on a Gather along the first axis."""
    return is_too_high(call) or (call.op is aten.index_select.default and call.rank == 5 and call["dim"] in (0, -5))


@builtin(aten.slice.Tensor, aten.index_select.default, when=_is_too_high_for_its_axis, moves_data=True)
def one_axis_rank(x: Tensor, dim: int, *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Merges the axes before and after the one that it works on.

    Before: slice(x, dim), at rank 6
    After:  slice(x.reshape(before, size, after), 1).reshape(...)
    """
    runs, axis = _runs_beside(dim, x.dim())
    return op(_merged(x, runs), axis, *args).reshape(out.shape)


@builtin(aten.cat.default, when=is_too_high, moves_data=True)
def cat_rank(tensors: Sequence[Tensor], dim: int, *, out: Tensor) -> Tensor:
    """Merges the axes before and after the one that it concatenates.

    Before: cat(tensors, dim), at rank 6
    After:  cat(each reshaped to (before, size, after), 1).reshape(...)
    """
    runs, axis = _runs_beside(dim, out.dim())
    return torch.cat([_merged(tensor, runs) for tensor in tensors], axis).reshape(out.shape)


@builtin(aten.flip.default, when=is_too_high, moves_data=True)
def flip_rank(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Flips one axis at a time.

    Before: x.flip(dims), at rank 6
    After:  x.reshape(before, size, after).flip(1).reshape(x.shape), for each axis
    """
    for dim in dims:
        runs, axis = _runs_beside(dim, x.dim())
        x = _merged(x, runs).flip(axis).reshape(x.shape)
    return x


def _blocks(order: Sequence[int]) -> list[list[int]]:
    """Runs of axes that stay side by side."""
    return [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(order), lambda pair: pair[1] - pair[0])]


@functools.cache
def _best_move(labels: tuple[int, ...], limit: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The cuts into at most `limit` pieces, and the order of those, that leave the fewest runs out of place."""

    def left_over(move: tuple[tuple[int, ...], tuple[int, ...]]) -> int:
        cuts, order = move
        return len(_blocks([label for piece in order for label in labels[cuts[piece] : cuts[piece + 1]]]))

    inner = itertools.combinations(range(1, len(labels)), min(limit, len(labels)) - 1)
    return min(
        (((0, *cuts, len(labels)), order) for cuts in inner for order in itertools.permutations(range(len(cuts) + 1))),
        key=left_over,
    )


def _permutes_too_high(call: Call) -> bool:
    """At rank 5 only changes of layout stay, as they cancel or merge with those of stock's layout pass."""
    order = [axis % call.rank for axis in call[1]]
    feeds_frames = call.producer() is None and all(
        consumer and consumer.op is aten.conv3d.default for consumer in call.consumers
    )
    changes_layout = order in ([0, 2, 3, 4, 1], [0, 4, 1, 2, 3]) or (order == [0, 2, 1, 3, 4] and feeds_frames)
    return call.rank > 4 and not (changes_layout and call.x.is_floating_point())


def _held_channels_last(beside: Sequence[Call | None], shape: Sequence[int], before: bool) -> list[int] | None:
    """The shape of the image or volume that a convolution on this side holds, also behind a reshape."""
    for neighbour in beside:
        if neighbour is not None and neighbour.op in RESHAPES:
            whole, further = (
                (neighbour.x.shape, [neighbour.producer()]) if before else (neighbour.out.shape, neighbour.consumers)
            )
        else:
            whole, further = shape, [neighbour]
        if len(whole) in (4, 5) and any(map(wants_channels_last, further)) and _last_order(shape, whole):
            return list(whole)
    return None


def _last_order(split: Sequence[int], whole: Sequence[int]) -> list[int]:
    """The axes of `split` with those that make up the channels of `whole` last. Empty if no axes do."""
    sizes = list(itertools.accumulate(split, operator.mul, initial=1))
    if whole[0] not in sizes or whole[0] * whole[1] not in sizes:
        return []
    start, stop = sizes.index(whole[0]), sizes.index(whole[0] * whole[1])
    return [*range(start), *range(stop, len(split)), *range(start, stop)]


def _with_layouts(call: Call) -> tuple[Any, ...]:
    if not call.x.is_floating_point():
        return call.operand(0), call[1], None, None
    source = _held_channels_last([call.producer()], call.x.shape, before=True)
    return call.operand(0), call[1], source, _held_channels_last(call.consumers, call.out.shape, before=False)


@fault(
    "A permute at rank 6 that resembles `pixel_unshuffle` is taken for one",
    "x = randn(1, 4, 8, 8); x.reshape(1, 4, 4, 2, 4, 2).permute(0, 2, 4, 3, 5, 1).reshape(1, -1, 4, 4).relu()",
)
@builtin(aten.permute.default, when=_permutes_too_high, operands=_with_layouts, moves_data=True)
def permute_rank(
    x: Tensor, dims: Sequence[int], source: Sequence[int] | None, target: Sequence[int] | None, *, out: Tensor
) -> Tensor:
    """Transpose refuses rank 6, and at rank 5 the compiler fails on some shapes. Merges the axes that move together.

    If over four remain, takes the transposes that each join the most. Beside a convolution it starts or ends
    channels-last.

    Before: x.permute(0, 1, 3, 2, 4, 5)
    After:  x.reshape(a * b, c, d, e * f).permute(0, 2, 1, 3).reshape(...)
    """
    order = [axis % x.dim() for axis in dims]
    if source:
        last = _last_order(x.shape, source)
        x = channels_last(x.reshape(source)).reshape([x.shape[axis] for axis in last])
        order = [last.index(axis) for axis in order]
    if not target:
        return _transposed(x, order)
    x = _transposed(x, [order[axis] for axis in _last_order(out.shape, target)])
    return channels_first(x.reshape(target[0], *target[2:], target[1])).reshape(out.shape)


def _transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    shape, wanted = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] != 1]
    axes = [(wanted.index(axis), x.shape[axis]) for axis in sorted(wanted)]  # each is labelled with its final place
    while len(runs := _blocks([label for label, _ in axes])) > 1:
        sizes, firsts = dict(axes), sorted(run[0] for run in runs)
        axes = [(firsts.index(run[0]), math.prod(sizes[label] for label in run)) for run in runs]
        cuts, move = _best_move(tuple(label for label, _ in axes), 4)
        pieces = [axes[start:stop] for start, stop in itertools.pairwise(cuts)]
        x = x.reshape([math.prod(size for _, size in piece) for piece in pieces]).permute(move)
        axes = [axis for piece in move for axis in pieces[piece]]
    return x.reshape(shape)


@builtin(aten.unsqueeze.default, when=lambda call: call.rank > MAX_RANK, operands=first_operand, moves_data=True)
def unsqueeze_rank(x: Tensor, *, out: Tensor) -> Tensor:
    """Past the HTP's ranks only a reshape costs no operator.

    Before: x.unsqueeze(0), at rank 5
    After:  x.reshape(1, *x.shape)
    """
    return x.reshape(out.shape)
