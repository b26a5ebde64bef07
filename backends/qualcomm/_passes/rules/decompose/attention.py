"""Softmax, attention and their masks."""

import math

import torch
from torch import Tensor

from ...engine import Decline, builtin
from ...ops import aten
from ..shapes import scalar

MARGIN = 16.0  # a masked score lies this far under the least one, so its weight is under 1.2e-7


def hide(scores: Tensor, visible: Tensor, quantized: bool) -> Tensor:
    """Infinity would take the whole quantized range."""
    return torch.where(
        visible, scores, scores.amin(-1, keepdim=True) - MARGIN if quantized else scalar(-math.inf, scores)
    )


@builtin(aten.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    quantized: bool,
) -> Tensor:
    """Stock's decomposition builds causal masks on the CPU and scales both operands."""
    if dropout:
        raise Decline("it has dropout: call model.eval() before exporting")
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    if causal:
        scores = hide(scores, torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), quantized)
    if mask is not None:
        scores = hide(scores, mask, quantized) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ value
