"""`target="reference"`: the graphs that go to the compiler, run by PyTorch."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from .._passes.exported_programs import copy_program, lifted_constants
from .._passes.ops import CONVERT, LAYERS, RESHAPES_AND_PERMUTES, aten, is_barrier
from .._passes.qdq import encoding_of, is_dequantize, is_quantize
from ..capture.calls import MethodCall
from ..capture.evaluate import evaluate
from ..capture.samples import digest
from ..capture.state import State
from ..core.formats import Format, Formats, converted
from .target import Outputs

REFERENCE = "reference"
_KEEP_VALUES = RESHAPES_AND_PERMUTES | {aten.slice.Tensor, aten.max_pool2d.default}
_ALLOCATE = LAYERS | {aten.add.Tensor, aten.mul.Tensor, aten.relu.default, aten.hardtanh.default, aten.matmul.default}


class Reference:
    """Runs programs in PyTorch, with the interface of an Executable and of a Runner.

    It rounds inputs and outputs as their `formats` would.
    """

    def __init__(self, programs: Mapping[str, ExportedProgram], formats: Mapping[str, Formats] | None = None) -> None:
        self._programs, self._formats = programs, formats or {}
        self.state: State = {}

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        """Runs one call, and keeps the state that it leaves."""
        formats = self._formats.get(method, Formats())
        inputs = converted(inputs, formats.inputs, Format.round_trip)
        outputs, self.state = evaluate(self._programs[method], list(inputs), self.state)
        return Outputs(converted(outputs, formats.outputs, Format.round_trip))

    def run_calls(self, calls: Iterable[MethodCall]) -> Generator[Outputs, None, None]:
        """Runs calls in order from the initial state."""
        runner = self.open()
        return (runner.run(*call) for call in calls)

    def open(self) -> "Reference":
        """Returns another Reference, at the initial state."""
        return Reference(self._programs, self._formats)

    def reset(self) -> None:
        """Goes back to the initial state."""
        self.state = {}

    close = reset


def fake_quantized(programs: Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    """Returns copies that give the same values several times faster, and can only be run.

    Weights are dequantized once, and each pair of Q and DQ becomes one rounding in floats.
    """
    copies, weights = {name: copy_program(program) for name, program in programs.items()}, dict[str, Tensor]()
    for program in copies.values():
        stored = {name: data for name, data in lifted_constants(program).items() if data is not None}
        for node in list(program.graph.nodes):
            if node.target is CONVERT or is_barrier(node):
                node.replace_all_uses_with(node.all_input_nodes[0])
            elif is_dequantize(node) and all(operand.name in stored for operand in node.all_input_nodes):
                _fold(program, node, stored, weights)
            elif is_quantize(node) and all(is_dequantize(dq) and dq.args[1:] == node.args[1:] for dq in node.users):
                _fuse(node)
        program.graph.eliminate_dead_code()
        for node in program.graph.find_nodes(op="call_function", target=_round):
            source = node.all_input_nodes[0]
            node.kwargs = {"in_place": source.target in _ALLOCATE and len(source.users) == 1}
        program.graph_module.recompile()
    return copies


@torch.no_grad()
def _fold(program: ExportedProgram, node: Node, stored: Mapping[str, Tensor], weights: dict[str, Tensor]) -> None:
    call: Any = map_arg((node.args, node.kwargs), lambda operand: stored[operand.name])
    args, kwargs = call
    # Methods hold a weight's integers once, and each has its own scales.
    key = repr((args[0].data_ptr(), args[0].shape, digest(args[1:])))
    if key not in weights:
        weights[key] = node.target(*args, **kwargs)  # type: ignore[operator]
    setattr(program.graph_module, f"{node.name}_data", weights[key])
    with program.graph.inserting_before(node):
        node.replace_all_uses_with(program.graph.create_node("get_attr", f"{node.name}_data"), propagate_meta=True)


def _fuse(quantize: Node) -> None:
    if not (encoding := encoding_of(quantize)) or quantize.all_input_nodes[0].meta["val"].dtype != torch.float32:
        return
    scale, zero_point, least, greatest, _ = encoding
    source = before = quantize.all_input_nodes[0]
    while before.target in _KEEP_VALUES:
        before = before.all_input_nodes[0]
    with quantize.graph.inserting_before(quantize):
        steps = scale, least - zero_point, greatest - zero_point
        is_rounded = before.target is _round and before.args[1:] == steps
        result = source if is_rounded else quantize.graph.call_function(_round, (source, *steps))
    result.meta.setdefault("val", source.meta["val"])
    for dequantize in list(quantize.users):
        dequantize.replace_all_uses_with(result)


def _round(x: Tensor, scale: float, least: int, greatest: int, in_place: bool) -> Tensor:
    return (x.mul_ if in_place else x.mul)(1.0 / scale).round_().clamp_(least, greatest).mul_(scale)
