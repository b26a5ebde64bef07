"""Softmax, attention and their masks."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..internals import OpOverload
from ..ops import RESHAPES, SOFTMAXES, aten
from ..rule import Decline, builtin
from ..shapes import as_rows, from_rows, scalar

MASKED = -1e4  # a score at or below this is meant to vanish
MARGIN = 16.0  # a masked score lies this far under the least one, so its weight is under 1.2e-7


@builtin(aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default, tidy=True)
def softmax(x: Tensor, dim: int, *unused: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Spells a softmax in the form that the quantizer annotates."""
    return (torch.log_softmax if op is aten._log_softmax.default else torch.softmax)(x.to(out.dtype), dim)


def _is_off_last_axis(call: Call) -> bool:
    return not call.rank or call.rank > 4 or call["dim"] % call.rank != call.rank - 1 or call.x.dtype != call.out.dtype


@builtin(SOFTMAXES, when=_is_off_last_axis)
def softmax_on_last_axis(x: Tensor, dim: int, dtype: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP's softmax covers the last axis only."""
    x = x.to(out.dtype)
    return (
        op(x.movedim(dim, -1), -1).movedim(-1, dim) if 1 <= x.dim() <= 4 else from_rows(op(as_rows(x, dim), -1), x, dim)
    )


def _hide(scores: Tensor, visible: Tensor, quantized: bool) -> Tensor:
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
        scores = _hide(scores, torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), quantized)
    if mask is not None:
        scores = _hide(scores, mask, quantized) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ value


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


@builtin(aten.add.Tensor, when=_hides_by_constant, stage="late")
def quantized_additive_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """A huge negative mask before a softmax would take the whole quantized range."""
    visible = mask > MASKED
    return _hide(scores + torch.where(visible, mask, 0.0), visible, quantized=True)


@builtin(aten.where.self, when=_hides_by_constant, stage="late")
def quantized_masked_fill(hidden: Tensor, fill: Tensor, scores: Tensor) -> Tensor:
    """A huge negative fill before a softmax would take the whole quantized range."""
    return torch.where(hidden, scores.amin(-1, keepdim=True) - MARGIN, scores)
