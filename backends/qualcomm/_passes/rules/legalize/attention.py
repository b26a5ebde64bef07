"""Masks that neither fp16 nor a quantized range can hold."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import ARG_REDUCTIONS, COMPARISONS, MOVES, RESHAPES, aten
from ...origin import rules_of
from ..decompose.attention import MARGIN, hide
from ..shapes import FILL, FP16_MAX, HIDDEN

MASKED = -1e4  # a score at or below this is meant to vanish
LEAST_FILL = 1e3  # a smaller constant is an ordinary term
ABSORBING = 2.0**26  # in float32, a term this large leaves nothing of a score


def ends_in_softmax(call: Call) -> bool:
    """Whether only softmaxes along the last axis read the result, perhaps after reshapes."""
    return all(
        consumer is not None
        and (
            (consumer.op is aten.softmax.int and consumer["dim"] in (-1, consumer.rank - 1))
            or (
                consumer.op in RESHAPES
                and consumer.out.shape[-1:] == consumer.x.shape[-1:]
                and ends_in_softmax(consumer)
            )
        )
        for consumer in call.consumers
    )


def _hides_by_constant(call: Call) -> bool:
    mask = call.constant(1) if call.masks_take_the_range and call.get("alpha", 1) == 1 else None
    if mask is None or not mask.is_floating_point() or not ends_in_softmax(call):
        return False
    return bool((mask <= MASKED).any() if call.op is aten.add.Tensor else (mask <= MASKED).all())


@builtin(aten.add.Tensor, when=_hides_by_constant)
def quantized_additive_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """A huge negative mask before a softmax would take the whole quantized range.

    Before: softmax(scores + stored mask)
    After:  softmax(where(visible, scores, amin(scores) - 16))
    """
    visible = mask > MASKED
    return hide(scores + torch.where(visible, mask, 0.0), visible, quantized=True)


@builtin(aten.where.self, when=_hides_by_constant)
def quantized_masked_fill(hidden: Tensor, fill: Tensor, scores: Tensor) -> Tensor:
    """A huge negative fill before a softmax would take the whole quantized range.

    Before: softmax(where(hidden, -inf, scores))
    After:  softmax(where(hidden, amin(scores) - 16, scores))
    """
    return torch.where(hidden, scores.amin(-1, keepdim=True) - MARGIN, scores)


def _fill(call: Call, position: int) -> float:
    """The size of an operand's fill. That of an input is the one that calibration sees."""
    is_calibrated = call.quantized and _is_input(call, position)
    return max(-call.observed(position).low, 0) if is_calibrated else call.bounds(position).sentinel


def _is_input(call: Call, position: int) -> bool:
    if move := call.producer(position, MOVES):
        return _is_input(move, 0)
    return call.operand(position).op == "placeholder" and not call.is_static(position)


def _mask_of_whole_rows(call: Call) -> tuple[Any, ...] | None:
    """The scores, the mask and the sizes of their fills, if the mask may hide a whole row."""
    is_settled = {"mask_as_term", "pair_of_masks"} & set(rules_of(call.node))
    if not call.out.is_floating_point() or is_settled:
        return None
    if not ends_in_softmax(call) or not all(isinstance(call[index], Tensor) for index in (0, 1)):
        return None
    if not call.quantized and call[1].dim() and _is_input(call, 1) and call.bounds(0).sentinel < LEAST_FILL:
        return call.operand(0), call.operand(1), 0.0, None
    index = max((0, 1), key=lambda position: _fill(call, position))
    fill, stored = _fill(call, index), call.constant(index)
    spares_each_row = stored is not None and stored.dim() and bool((stored.amax(-1) > -LEAST_FILL).all())
    if fill < LEAST_FILL or spares_each_row or not call[index].dim():
        return None
    if call.quantized and fill >= ABSORBING:  # it saturates, which weights the row evenly
        return None
    return call.operand(1 - index), call.operand(index), call.bounds(1 - index).sentinel, fill


@builtin(aten.add.Tensor, when=_mask_of_whole_rows, operands=_mask_of_whole_rows, once=True)
def fully_masked_row(scores: Tensor, mask: Tensor, other_fill: float, fill: float | None) -> Tensor:
    """Where a mask hides a whole row, PyTorch weights it evenly, or under a small fill as if there were no mask.

    Where `pair_of_masks` did not take an earlier mask, what the deeper one hides stays under the rest, and if they are
    equal what both hide.

    Before: softmax(scores + mask)
    After:  softmax(clamp(scores + mask, min=-12288)), or softmax(scores + (mask - amax(mask))) for a small fill
    """
    if fill is None:  # the mask is an input, and may bring either kind
        top = mask.amax(-1, keepdim=True).clamp(min=-HIDDEN)
        return (scores + (mask - torch.where(top > -HIDDEN, top, 0.0))).clamp(min=-HIDDEN)
    if fill < ABSORBING:
        return scores + (mask - mask.amax(-1, keepdim=True))
    level = (scores + mask).clamp(min=-HIDDEN)
    if other_fill < ABSORBING:
        return level
    deepest = torch.maximum(scores, mask) if other_fill == fill else mask
    return level + (deepest.clamp(-FILL, -HIDDEN) + HIDDEN)


def _orders_sentinels(call: Call) -> bool:
    if call.quantized or not call.x.is_floating_point():
        return False
    is_test_for_infinity = call.op in COMPARISONS and (
        call.operand(0) is call.operand(1) or {"classify", "nan_to_num"} & set(rules_of(call.node))
    )
    if is_test_for_infinity or (call.op is aten.topk.default and call.uses_output(0)):
        return False
    return any(call.bounds(key).sentinel > FP16_MAX for key in range(2 if call.op in COMPARISONS else 1))


@builtin(COMPARISONS, ARG_REDUCTIONS, aten.sign, aten.topk.default, when=_orders_sentinels, once=True)
def order_sentinels(x: Tensor, *args: Any, op: OpOverload) -> Any:
    """On the HTP a fill beyond fp16's range fails every comparison: brings it to the end of that range.

    Before: argmax(x.masked_fill(mask, -inf))
    After:  argmax(clamp(x.masked_fill(mask, -inf), -65504, 65504))
    """

    def in_range(value: Any) -> Any:
        return value.clamp(-FP16_MAX, FP16_MAX) if isinstance(value, Tensor) else min(max(value, -FP16_MAX), FP16_MAX)

    return op(in_range(x), *(map(in_range, args) if op in COMPARISONS else args))
