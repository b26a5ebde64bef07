"""Sums of segments that a model takes as differences of one running total, as state-space models do."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...ops import RESHAPES, aten
from ..algebra import DIFFERENCES, bare, seen

_VIEWS = RESHAPES | {aten.slice.Tensor, aten.select.int, aten.expand.default, aten.permute.default, aten.transpose.int}
Views = list[tuple[Any, tuple[Any, ...]]]


def viewed(call: Call, key: int) -> tuple[Call | None, Views]:
    """Returns the call behind an operand's views, and those views in their order."""
    found, views = seen(call, bare(call, call.operand(key))), Views()
    while found and found.op in _VIEWS:
        views.insert(0, (aten.reshape.default if found.op is aten.view.default else found.op, found.node.args[1:]))
        found = seen(call, bare(call, found.operand(0)))
    return found, views


def _segments(call: Call) -> tuple[Any, ...] | None:
    if call.quantized or not seen(call, call.node):
        return None
    (total, ends), (same, starts) = viewed(call, 0), viewed(call, 1)
    is_one_total = total and same and total.node is same.node and total.op is aten.cumsum.default
    return (total.operand(0), total["dim"], ends, starts) if total and is_one_total else None


@builtin(DIFFERENCES, when=_segments, operands=_segments)
def segment_sum(x: Tensor, dim: int, ends: Views, starts: Views) -> Tensor:
    """Two large totals cancel in fp16. Those of the whole parts are exact up to 2,048, and the rest stays small.

    Before: cumsum(x)[i] - cumsum(x)[j]
    After:  that difference for round(x), plus the same for x - round(x)
    """

    def difference(terms: Tensor) -> Tensor:
        sides = [terms.cumsum(dim)] * 2
        for side, views in enumerate((ends, starts)):
            for view, arguments in views:
                sides[side] = view(sides[side], *arguments)
        return sides[0] - sides[1]

    whole = x.round()
    return difference(whole) + difference(x - whole)
