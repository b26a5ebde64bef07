"""Softmax, attention and their masks."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, builtin
from ...ops import aten
from ..shapes import HIDDEN, indicator, scalar

MARGIN = 16.0  # a masked score lies this far under the least one, so its weight is under 1.2e-7


def hide(scores: Tensor, visible: Tensor, quantized: bool) -> Tensor:
    """Replaces the scores that are not visible with minus infinity.

    If quantized, it takes a value under the least score instead, as infinity would take the whole range.
    """
    return torch.where(
        visible, scores, scores.amin(-1, keepdim=True) - MARGIN if quantized else scalar(-math.inf, scores)
    )


def _stored_mask(call: Call) -> Tensor | None:
    """A large one is stored only as far as its `expand`."""
    expand = call.producer("attn_mask", [aten.expand.default])
    return expand.constant(0) if expand else call.constant("attn_mask")


def _hides_nothing(stored: Tensor | None) -> bool:
    return stored is not None and bool(stored.all() if stored.dtype == torch.bool else not stored.any())


def _hides_whole_rows(call: Call) -> bool:
    """Whether its mask may leave a query no key, by false or by -inf, where PyTorch gives zeros."""
    mask, stored = call["attn_mask"], _stored_mask(call)
    if stored is not None:
        return not (stored if stored.dtype == torch.bool else stored > -math.inf).any(-1).all()
    is_infinite = mask is not None and not call.quantized and call.bounds("attn_mask").sentinel == math.inf
    return mask is not None and (mask.dtype == torch.bool or is_infinite)


def _operands(call: Call) -> tuple[Any, ...]:
    """A mask that was repeated for each query is read from before that."""
    expand = call.producer("attn_mask", [aten.expand.default])
    has_every_key = expand is not None and expand.x.shape[-1:] == expand.out.shape[-1:]
    operands = call.operands | ({"attn_mask": expand.operand(0)} if expand and has_every_key else {})
    if _hides_nothing(_stored_mask(call)):
        operands["attn_mask"] = None
    return *operands.values(), _hides_whole_rows(call), call.masks_take_the_range, call.quantized


@builtin(aten.scaled_dot_product_attention, operands=_operands)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    hides_rows: bool,
    masks_take_the_range: bool,
    quantized: bool,
) -> Tensor:
    """Stock's decomposition builds causal masks on the CPU and scales both operands.

    Before: scaled_dot_product_attention(q, k, v, mask)
    After:  softmax((q * scale) @ k.mT + mask) @ v
    """
    if dropout:
        raise Decline("it has dropout: call model.eval() before exporting")
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    if causal:
        scores = hide(scores, torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), masks_take_the_range)
    if mask is not None and mask.dtype == torch.bool and hides_rows and quantized:
        # A quantized select is slow. A row with no key sees all, so that a product can clear it.
        has_keys = mask.any(-1, keepdim=True)
        result = hide(scores, mask | ~has_keys, masks_take_the_range).softmax(-1) @ value
        return result * indicator(has_keys, result.dtype)
    if mask is not None:
        scores = hide(scores, mask, masks_take_the_range) if mask.dtype == torch.bool else scores + mask
    result = scores.softmax(-1) @ value
    if mask is None or not hides_rows:
        return result
    visible = mask if mask.dtype == torch.bool else mask > -HIDDEN
    return torch.where(visible.any(-1, keepdim=True), result, scalar(0, result))
