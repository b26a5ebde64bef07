"""A ranking of probabilities is that of their logits, which rounding does not make equal as soon."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import ARG_REDUCTIONS, LAYERS, RESHAPES, aten
from ..checks import behind


def _without_zero_term(call: Call | None) -> Call | None:
    """Routers add a bias, which is zero unless training balanced their experts by it."""
    term = call.constant(1) if call and call.op is aten.add.Tensor and call.x.shape == call.out.shape else None
    return call.producer() if call and term is not None and not term.any() else call


def _with_logits(call: Call) -> tuple[Any, ...] | None:
    """Only those of a layer, as others may hold a mask's fill, which would take a quantized range."""
    curve = _without_zero_term(call.producer())
    if curve is None or call["dim"] is None or (call.op is aten.topk.default and not call.uses_output(1)):
        return None
    is_along = curve.op is aten.softmax.int and (curve["dim"] - call["dim"]) % max(curve.rank, 1) == 0
    layer = behind(curve.producer(), RESHAPES) if is_along or curve.op is aten.sigmoid.default else None
    return (curve.operand(0), *call.operands.values()) if layer and layer.op in LAYERS else None


@builtin(ARG_REDUCTIONS, aten.topk.default, when=_with_logits, operands=_with_logits)
def rank_logits(logits: Tensor, probabilities: Tensor, *args: Any, op: OpOverload) -> Any:
    """In 8 bits all but the first classes of a softmax are zero, and in fp16 a router's experts tie: ranks the
    logits.
    """
    if op is not aten.topk.default:
        return op(logits, *args)
    places = op(logits, *args)[1]
    return probabilities.gather(args[1], places), places
