"""Finds fp16 overflows inside a graph. The simulator saturates them, and from HTP v79 on a phone may give NaN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from .._passes import origin
from .._passes.ops import is_float
from .._passes.precision import planned_precision
from .._passes.qdq import is_encoding
from .._passes.rules.shapes import FP16_MAX
from ..capture.evaluate import watch
from ..capture.state import State

_ROUNDS_TO_INFINITY = FP16_MAX + 16


def overflow_in(program: ExportedProgram, inputs: Sequence[Any], state: State) -> str:
    """Describes the first overflow in the graph, if an output depends on one. Otherwise it returns "".

    An overflow that a select drops is harmless on any chip. To tell, the graph runs again with NaN for each overflow.
    """
    found, clean = _run(program, inputs, state, False) if any(map(_computes_in_fp16, program.graph.nodes)) else ("", ())
    if not found:
        return ""
    try:
        poisoned = _run(program, inputs, state, poisons=True)[1]
    except (IndexError, RuntimeError):  # NaN became an index
        return found
    return found if any(map(_differs, clean, poisoned)) else ""


def _computes_in_fp16(node: Node) -> bool:
    if node.op != "call_function" or is_encoding(node) or origin.is_kept_on_cpu(node):
        return False
    return bool(precision := planned_precision(node)) and not precision.is_quantized


def _run(program: ExportedProgram, inputs: Sequence[Any], state: State, poisons: bool) -> tuple[str, Sequence[Any]]:
    found, outputs, infinite = list[str](), list[Any](), set[Node]()

    def see(node: Node, value: Any) -> Any:
        if node.op == "output":
            outputs.extend(value)
        if not is_float(value) or not value.numel() or max(-value.min(), value.max()) < _ROUNDS_TO_INFINITY:
            return value
        # A value that comes from a fill or an infinite input is none, and neither is a division by zero.
        is_new = _computes_in_fp16(node) and infinite.isdisjoint(node.all_input_nodes) and not _takes_fill(node)
        beyond = (value.abs() >= _ROUNDS_TO_INFINITY) & (value.isfinite() | (node.target is torch.ops.aten.exp.default))
        if not is_new or not beyond.any():
            infinite.update([node] if (value.abs() >= _ROUNDS_TO_INFINITY).any() else [])
            return value
        size = float(value[beyond].abs().max())
        found.append(f"fp16 overflow in {origin.origin_of(node)}: it reaches {size:.3g}, and fp16 ends at {FP16_MAX:g}")
        return value.masked_fill(beyond, math.nan) if poisons else value

    with torch.random.fork_rng(devices=[]):
        watch(program, list(inputs), state, see)
    return next(iter(found), ""), outputs


def _takes_fill(node: Node) -> bool:
    """Whether a number among its arguments is a mask's fill."""
    is_fill = any(isinstance(argument, float) and abs(argument) > FP16_MAX for argument in node.args)
    return is_fill and node.target not in (torch.ops.aten.mul.Tensor, torch.ops.aten.clamp.default)


def _differs(clean: Any, poisoned: Any) -> bool:
    """Whether the NaN reached this output. An output that is itself too large is left to the comparison."""
    if not is_float(clean):
        return isinstance(clean, Tensor) and not torch.equal(clean, poisoned)
    return bool(((clean != poisoned) & (clean.abs() <= FP16_MAX)).any())
