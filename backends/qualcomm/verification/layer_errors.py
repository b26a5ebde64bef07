"""How the error of a quantized model grows along its layers, on the CPU."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from .._passes import origin
from .._passes.ops import MOVES, SOFTMAXES, aten, is_float
from .._passes.origin import Origin
from .._passes.qdq import is_dequantize, unquantized
from ..backend.placement import is_operator
from ..capture.evaluate import watch
from ..quantization.ranges import range_that_matters
from .metrics import sqnr_db

_KEPT = 8192  # values of each tensor, about
_MASKED = 1e4
_SATURATE_THEIR_INPUT = SOFTMAXES | {aten.exp.default}  # far below its greatest value


@dataclass(frozen=True)
class LayerError:
    """The error at one operator's result, which includes all the error before it."""

    origin: Origin
    sqnr_db: float


def errors_along(original: ExportedProgram, quantized: ExportedProgram, inputs: list[Any]) -> list[LayerError]:
    """Returns the error at each operator that computes, and whose result the rules have left the same."""
    wanted = _results(original, inputs, {})
    got, found = _results(quantized, inputs, {name: shape for name, (_, shape, _) in wanted.items()}), []
    for name, (node, shape, want) in wanted.items():
        is_clipped = bool(node.users) and all(user.target in _SATURATE_THEIR_INPUT for user in node.users)
        is_same = name in got and got[name][1] == shape and not origin.record(got[name][0]).has_other_basis
        if is_same and node.target not in MOVES and not is_clipped:
            ordinary, ends = want.abs() < _MASKED, range_that_matters(node)  # the rest is clipped on purpose
            want, result = (values[ordinary].clamp(*ends) for values in (want, got[name][2]))
            if math.isfinite(decibels := sqnr_db(want, result - want)):
                found.append(LayerError(origin.origin_of(node), decibels))
    return found


def _without_added_tokens(value: Tensor, shape: Any) -> Tensor:
    """Drops the tokens that a rule has added. In a single sequence they come last, however it is folded."""
    is_sequence = len(shape) == 3 and shape[0] == 1 and value.shape[-1] == shape[2] and value.numel() > shape.numel()
    return value.flatten()[: shape.numel()].view(shape) if is_sequence else value


def _results(
    program: ExportedProgram, inputs: list[Any], shapes: dict[str, Any]
) -> dict[str, tuple[Node, Any, Tensor]]:
    found = {}

    def see(node: Node, value: Any) -> Any:
        source = unquantized(node) if is_dequantize(node) else node
        if is_operator(source) and is_float(value) and value.numel() > 0:
            record = origin.record(source)
            unpadded = _without_added_tokens(value, shapes.get(record.node, ())) if record.has_added_tokens else value
            flat = unpadded.flatten()
            kept = flat if len(flat) <= _KEPT else flat[:: len(flat) // _KEPT | 1]
            found[record.node] = source, unpadded.shape, kept.double()
        return value

    watch(program, inputs, {}, see)
    return found
