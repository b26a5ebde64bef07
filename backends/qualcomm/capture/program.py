"""From what the user passes to an ExportedProgram that records where each node came from."""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from .._passes import origin
from .._passes.functional import functional_program, updates_statistics
from .._passes.internals import tree_flatten, tree_map_only
from .._passes.program import copy_program, symbolic_dimensions
from ..errors import QnnPassesError, first_line
from ..host import quietly
from .inputs import as_arguments, checked_inputs
from .state import own_state

aten = torch.ops.aten


@dataclass(frozen=True)
class Captured:
    """A functional program that shares only weights with the model, and a copy of its flat example inputs.

    Its first `written_inputs` outputs are the new values of the inputs that the model writes to.
    """

    program: ExportedProgram
    inputs: list[Any]
    written_inputs: int = 0


def capture(model: Any, inputs: Any) -> Captured:
    if isinstance(model, ExportedProgram):
        inputs = model.example_inputs if inputs is None else inputs
    elif not isinstance(model, torch.nn.Module):
        raise QnnPassesError(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.")
    if inputs is None:
        raise QnnPassesError("Example inputs are needed: call lower(model, (x,)).")
    inputs = tree_map_only(Tensor, torch.clone, as_arguments(inputs))
    with quietly():
        program = copy_program(model) if isinstance(model, ExportedProgram) else export(model, inputs)
        if dimensions := symbolic_dimensions(program):
            raise QnnPassesError(
                f"The HTP needs static shapes, and these are symbolic: {', '.join(dimensions)}. Export once "
                "for each size that you need."
            )
        _record_origins(program)
        program = functional_program(program)
        own_state(program)
        return Captured(program, checked_inputs(program, inputs), _return_written_inputs(program))


def _record_origins(program: ExportedProgram) -> None:
    user_inputs = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        if node.name in user_inputs and isinstance(value := node.meta.get("val"), Tensor):
            node.meta["val"] = value.contiguous()  # the delegate reads every input in row-major order
        if updates_statistics(node) or (node.target is aten.dropout.default and node.args[2] and node.args[1]):
            raise QnnPassesError(f"The model is in training mode ({origin.origin_of(node)}). Call model.eval() first.")
        if node.op == "call_function":
            origin.stamp(node)


def _return_written_inputs(program: ExportedProgram) -> int:
    """The runtime works on its own copy of each input, so writing back would only cost an operator on the CPU."""
    specs = program.graph_signature.output_specs
    written = [spec for spec in specs if spec.kind == OutputKind.USER_INPUT_MUTATION]
    for spec in written:
        spec.kind, spec.target = OutputKind.USER_OUTPUT, None
    if written:
        flatten_outputs(program, len(program.graph_signature.user_outputs))
    return len(written)


def flatten_outputs(program: ExportedProgram, count: int) -> None:
    program.module_call_graph[0].signature.out_spec = tree_flatten(tuple(range(count)))[1]


def export(
    module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None
) -> ExportedProgram:
    try:
        with quietly():
            return torch.export.export(module, arguments, keywords)
    except Exception as error:
        library = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(library)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
        branches = "DataDependent" in type(error).__name__
        cause = (
            "it branches on a tensor's value; use torch.where or torch.cond"
            if branches
            else first_line(error).rstrip(".")
        )
        raise QnnPassesError(f"torch.export cannot trace the model{place}: {cause}.") from error
