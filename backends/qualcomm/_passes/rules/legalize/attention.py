"""Masks that no quantized range can hold."""

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import RESHAPES, aten
from ..decompose.attention import MARGIN, hide

MASKED = -1e4  # a score at or below this is meant to vanish


def _ends_in_softmax(call: Call) -> bool:
    """Only along the last axis, which `_hide` takes the least score of."""
    return all(
        each is not None
        and (
            (each.op is aten.softmax.int and each["dim"] in (-1, each.rank - 1))
            or (each.op in RESHAPES and each.out.shape[-1:] == each.x.shape[-1:] and _ends_in_softmax(each))
        )
        for each in call.consumers
    )


def _hides_by_constant(call: Call) -> bool:
    mask = call.constant(1) if call.quantized and call.get("alpha", 1) == 1 else None
    if mask is None or not mask.is_floating_point() or not _ends_in_softmax(call):
        return False
    return bool((mask <= MASKED).any() if call.op is aten.add.Tensor else (mask <= MASKED).all())


@builtin(aten.add.Tensor, when=_hides_by_constant)
def quantized_additive_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """A huge negative mask before a softmax would take the whole quantized range."""
    visible = mask > MASKED
    return hide(scores + torch.where(visible, mask, 0.0), visible, quantized=True)


@builtin(aten.where.self, when=_hides_by_constant)
def quantized_masked_fill(hidden: Tensor, fill: Tensor, scores: Tensor) -> Tensor:
    """A huge negative fill before a softmax would take the whole quantized range."""
    return torch.where(hidden, scores.amin(-1, keepdim=True) - MARGIN, scores)
