"""The phase of an oscillator: a running sum of frequencies, which reaches thousands of turns."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ..shapes import as_rows, at_rank, between_fills, from_rows, part
from . import periodic
from .periodic import only_turns, split_constant, turns_of
from .segment_sums import Views, viewed

_UNIT = 2.0**11  # fp16's digits
_LARGEST_TOTAL = 2.0**27  # on the samples, which leaves room in int32
_BLOCK = 256  # terms of 16 bits, whose cumulative sum the HTP has exactly
Constants = list[tuple[Any, int]]


def _behind_constants(call: Call, axis: int | None = None, whole: bool = False) -> tuple[Call, int, Constants]:
    """The call and its operand at which a chain of products with constants begins, and those constants.

    With `axis` they must be the same along it. With `whole`, whole numbers may be dropped, so `% 1` changes nothing.
    """
    key, constants = 0, Constants()
    while before := call.producer(key):
        if whole and not constants and before.op is aten.remainder.Scalar and before[1] == 1:
            call, key = before, 0
            continue
        if not (found := split_constant(before)):
            break
        data = call.data_of(found[1])
        if axis is not None and data is not None and at_rank(data, before.rank).shape[axis] > 1:
            break
        call, key = before, found[0]
        constants.append(found[1:])
    return call, key, constants


def _running_phase(call: Call) -> tuple[Any, ...] | None:
    if not call.out.is_floating_point() or not call.out.dim() or not only_turns(call):
        return None
    total, after, views = call, Constants(), Views()
    while found := split_constant(total):
        after.append(found[1:])
        before, views = viewed(total, found[0])
        if before is None or (views and before.op is not aten.cumsum.default):
            return None
        total = before
    if total.op is not aten.cumsum.default or not total.x.is_floating_point() or not total.x.dim():
        return None
    axis = total["dim"] % total.rank
    turns = turns_of([(factor if (data := call.data_of(factor)) is None else data, power) for factor, power in after])
    first, key, before_sum = _behind_constants(total, axis, bool(((turns - turns.round()).abs() < 1e-6).all()))
    size, length = first.observed(key).size, total.x.shape[axis]
    has_tables = any(call.number(factor) is None for factor, _ in before_sum)
    if not size or first[key].dim() != total.rank or first[key].shape[axis] != length or (views and has_tables):
        return None
    if views and first[key].shape != total.x.shape:
        return None
    scale = 2.0 ** math.floor(math.log2(min(_UNIT, _LARGEST_TOTAL / length) / size))
    return first.operand(key), scale, axis, views, [*before_sum, *after]


def _exact_totals(terms: Tensor, axis: int) -> Tensor:
    """The HTP's cumulative sum of integers is exact up to 2 ** 24 only, and its addition always."""
    rows = as_rows(terms, axis)
    if (length := rows.shape[1]) <= _BLOCK:
        return from_rows(rows.cumsum(1).int(), terms, axis)
    blocks = between_fills(rows, 1, 0, -length % _BLOCK, 0).reshape(len(rows), -1, _BLOCK).cumsum(2).int()
    block_totals = totals = part(blocks, 2, _BLOCK - 1, _BLOCK).flatten(1)
    for level in range((totals.shape[1] - 1).bit_length()):
        totals = totals + between_fills(part(totals, 1, 0, -(1 << level)), 1, 1 << level, 0, 0)
    return from_rows(part((blocks + (totals - block_totals)[..., None]).flatten(1), 1, 0, length), terms, axis)


@builtin(
    aten.mul.Tensor,
    aten.div.Tensor,
    aten.cumsum.default,
    when=lambda call: not call.quantized and _running_phase(call),
    operands=_running_phase,
)
def accumulated_phase(
    x: Tensor, scale: float, axis: int, views: Views, constants: Sequence[tuple[Any, int]], *, out: Tensor
) -> Tensor:
    """A running phase outgrows fp16: sums the whole parts and the fractions in integers, and drops whole turns.

    Before: sin(cumsum(x) * c)
    After:  sin(phase of cumsum(whole parts) + phase of cumsum(fractions))
    """
    scaled = x * scale
    whole, angles = scaled.round(), []
    for terms, unit in ((whole, scale), (((scaled - whole) * _UNIT).round(), scale * _UNIT)):
        totals = _exact_totals(terms.int(), axis)
        for view, arguments in views:
            totals = view(totals, *arguments)
        angles.append(
            periodic.angle_of_position(totals, totals.shape, [*constants, (unit, -1)], out=out, quantized=False)
        )
    return angles[0] + angles[1]
