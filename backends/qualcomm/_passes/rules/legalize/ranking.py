"""A ranking of probabilities is that of their logits, which rounding does not make equal as soon."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import ARG_REDUCTIONS, LAYERS, RESHAPES, aten

_FACTORS = aten.mul.Tensor, aten.div.Tensor


def _without_zero_term(call: Call | None) -> Call | None:
    """Routers add a bias, which is zero unless training balanced their experts by it."""
    term = call.constant(1) if call and call.op is aten.add.Tensor and call.x.shape == call.out.shape else None
    return call.producer() if call and term is not None and not term.any() else call


def _is_layer_output(call: Call | None) -> bool:
    """Also in another shape, or times a number such as a temperature."""
    if call and (call.op in RESHAPES or (call.op in _FACTORS and call.number(call.operand(1)) is not None)):
        return _is_layer_output(call.producer())
    return call is not None and call.op in LAYERS


def _with_logits(call: Call) -> tuple[Any, ...] | None:
    """Only those of a layer, as others may hold a mask's fill, which would take a quantized range."""
    scores = _without_zero_term(call.producer())
    crop = scores if scores and scores.op is aten.slice.Tensor else None  # as where some experts are always on
    curve = crop.producer() if crop else scores
    if curve is None or call["dim"] is None or (call.op is aten.topk.default and not call.uses_output(1)):
        return None
    is_along = curve.op is aten.softmax.int and (curve["dim"] - call["dim"]) % max(curve.rank, 1) == 0
    keeps_order = is_along or curve.op is aten.sigmoid.default
    if not (keeps_order and _is_layer_output(curve.producer())):
        return None
    return curve.operand(0), list(crop.operands.values())[1:] if crop else [], *call.operands.values()


@builtin(ARG_REDUCTIONS, aten.topk.default, when=_with_logits, operands=_with_logits)
def rank_logits(logits: Tensor, crop: list[Any], probabilities: Tensor, *args: Any, op: OpOverload) -> Any:
    """In 8 bits all but the first classes of a softmax are zero, and in fp16 a router's experts tie: ranks the logits.

    Before: argmax(softmax(logits))
    After:  argmax(logits)
    """
    logits = aten.slice(logits, *crop) if crop else logits
    if op is not aten.topk.default:
        return op(logits, *args)
    places = op(logits, *args)[1]
    return probabilities.gather(args[1], places), places
