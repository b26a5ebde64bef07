"""Masks of attention in the form that the compiler fuses with the softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ..legalize.attention import MASKED, ends_in_softmax
from ..shapes import HIDDEN, scalar

_LARGEST_SCORE = HIDDEN / 4  # under it, a fill that is added hides as surely as one that is selected


def _spares_each_row(call: Call, is_visible: bool) -> bool:
    stored = call.constant(0)
    return stored is not None and stored.dim() > 0 and bool((stored == is_visible).any(-1).all())


def _masked_scores(call: Call) -> tuple[Any, ...] | None:
    """The condition, whether it marks the visible scores, and the scores.

    A finite fill weights a wholly hidden row evenly, which no term does.
    """
    is_shared = call.is_static(0) or call.x.numel() < call.out.numel()
    if not is_shared or call.masks_take_the_range or call.precision.activation_bits == 8 or not ends_in_softmax(call):
        return None
    for scores, is_visible in ((1, True), (2, False)):
        fill = call.number(call.operand(3 - scores))
        if (
            fill is None
            or fill > MASKED
            or (call[scores].shape, call[scores].dtype) != (call.out.shape, call.out.dtype)
        ):
            continue
        is_ordinary = not call.bounds(scores).sentinel and call.observed(scores).size < _LARGEST_SCORE
        if is_ordinary and (fill == -math.inf or _spares_each_row(call, is_visible)):
            return call.operand(0), is_visible, call.operand(scores)
    return None


@builtin(aten.where.self, when=_masked_scores, operands=_masked_scores)
def mask_as_term(condition: Tensor, is_visible: bool, scores: Tensor) -> Tensor:
    """A select among the scores takes up to half of an attention layer's time, and a sum before the softmax none.

    Before: softmax(where(mask, scores, -inf))
    After:  softmax(scores + where(mask, 0, -inf))
    """
    choices = scalar(0, scores), scalar(-math.inf, scores)
    return scores + torch.where(condition, *(choices if is_visible else choices[::-1]))
