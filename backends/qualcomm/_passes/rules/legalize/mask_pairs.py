"""Two masks on the same scores, such as a causal one and that of padding on the left.

Together they may hide a whole row. PyTorch then weights the keys that are hidden least deeply in float32: by their
scores if something is left of those, and else evenly.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ..shapes import FILL, HIDDEN, scalar
from .attention import ABSORBING, LEAST_FILL, ends_in_softmax

_STEP = FILL / 3  # between the four depths that two masks can give


class _Mask(NamedTuple):
    """`scores` is the position of the operand that it hides. A select has its fill in the other one."""

    scores: int
    fill: float
    is_select: bool


def _masks(call: Call | None) -> list[_Mask]:
    """Each way in which it may be a mask. Either term of a sum may hold a fill."""
    if call is None or call.op not in (aten.add.Tensor, aten.where.self) or call.get("alpha", 1) != 1:
        return []
    if call.op is aten.where.self:
        masks = [_Mask(scores, call.number(call.operand(3 - scores)) or 0, True) for scores in (1, 2)]
    else:
        masks = [_Mask(scores, -call.bounds(1 - scores).sentinel, False) for scores in (0, 1) if len(call.inputs) == 2]
    return [mask for mask in masks if mask.fill <= -LEAST_FILL and call[mask.scores].shape == call.out.shape]


def _pair(call: Call) -> tuple[Any, ...] | None:
    """The scores, the condition or the term of each mask, and how each applies."""
    if call.quantized or not call.out.is_floating_point() or not call.out.dim() or not ends_in_softmax(call):
        return None
    for second in _masks(call):
        before = call.producer(second.scores)
        for first in _masks(before):
            is_finite = max(first.fill, second.fill) > -math.inf  # or a hidden row is NaN
            if before and is_finite and before.has_one_consumer and before.bounds(first.scores).sentinel < LEAST_FILL:
                steps = (before, first), (call, second)
                operands = [step.operand(0 if mask.is_select else 1 - mask.scores) for step, mask in steps]
                return before.operand(first.scores), operands, [tuple(first), tuple(second)]
    return None


def _level(hiding: Sequence[_Mask]) -> float:
    """What these masks make of a score of zero in float32, where two of the lowest floats overflow."""
    level = 0.0
    for mask in hiding:
        level = mask.fill if mask.is_select else level + mask.fill
    return ctypes.c_float(level).value


def _hidden_by(mask: _Mask, operand: Tensor) -> Tensor:
    if mask.is_select:
        return operand if mask.scores == 2 else ~operand
    return operand < max(mask.fill / 2, -HIDDEN)


@builtin(aten.add.Tensor, aten.where.self, when=_pair, operands=_pair, once=True)
def pair_of_masks(scores: Tensor, operands: list[Tensor], kinds: list[tuple[int, float, bool]]) -> Tensor:
    """fp16 cannot tell the depths of two fills and their sum apart: spaces them evenly, from the top of each row.

    Before: softmax(scores + causal mask + padding mask)
    After:  softmax(scores + (depth - amax(depth)) * 8192), where depth ranks the four cases
    """
    masks = [_Mask(*kind) for kind in kinds]
    first, second = hidden = [_hidden_by(*pair) for pair in zip(masks, operands, strict=True)]
    cases = [list(itertools.compress(masks, flags)) for flags in itertools.product((False, True), repeat=2)]
    levels, zero = [_level(case) for case in cases], scalar(0, scores)
    neither, only_second, only_first, both = (
        scalar(-sum(other > level for other in set(levels)), scores) for level in levels
    )
    depth = torch.where(first, torch.where(second, both, only_first), torch.where(second, only_second, neither))

    def unless_lost(x: Tensor, later: int, known: Sequence[Tensor] = ()) -> Tensor:
        """Zero where a mask from `later` on replaces it, or any leaves nothing of it."""
        flags = [
            hidden[index]
            for index, mask in enumerate(masks)
            if (index >= later and mask.is_select) or -mask.fill >= ABSORBING
        ]
        return torch.where(functools.reduce(torch.logical_or, [*known, *flags]), zero, x) if known or flags else x

    term = (depth - depth.amax(-1, keepdim=True)) * _STEP
    for index, mask in enumerate(masks):
        if not mask.is_select:  # it may also hold a bias
            term = term + unless_lost(operands[index], index + 1, [hidden[index]])
    return unless_lost(scores, 0) + term
