"""From what the user passes to an ExportedProgram that records where each node came from."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from .._passes import origin
from .._passes.functional import functional_program, inline_wrappers, updates_statistics
from .._passes.internals import tree_flatten
from .._passes.program import copy_program, row_major, symbolic_dimensions
from ..errors import QnnPassesError
from ..support.host import quietly
from .export import export_call, with_forward
from .inputs import checked_inputs, own_copy, positional_names
from .state import share_state, written_buffers

aten = torch.ops.aten
FORWARD = "forward"


@dataclass(frozen=True)
class Captured:
    """A functional program that shares only weights with the model, and a copy of its flat example inputs.

    Its first `written_inputs` outputs are the new values of the inputs that the model writes to. `structure` is that
    of the model's result, `positional` has the parameters of its `forward`, and `dropped` the types left out of it.
    """

    program: ExportedProgram
    inputs: list[Any]
    written_inputs: int = 0
    structure: Any = None
    positional: Sequence[str] = ()
    dropped: Sequence[str] = ()
    method: str = FORWARD
    shares_weights: bool = False


def capture(model: Any, inputs: Any) -> Captured:
    return capture_methods({FORWARD: (model, inputs)})[FORWARD]


def capture_methods(calls: Mapping[str, tuple[Any, Any]]) -> dict[str, Captured]:
    """From the model and the example inputs of each."""
    found, identities = dict[str, Captured](), dict[str, dict[str, Hashable]]()
    for method, (model, inputs) in calls.items():
        try:
            found[method], identities[method] = _capture(model, inputs)
        except QnnPassesError as error:
            error.args = (f"{error}" + f" That is in method {method}." * (len(calls) > 1),)
            raise
    written = {identities[name].get(each) for name in found for each in written_buffers(found[name].program)}
    weights = [set(each.values()) - written for each in identities.values()]
    shares = len(set().union(*weights)) < sum(map(len, weights))
    share_state({method: each.program for method, each in found.items()}, identities)
    return {method: replace(each, method=method, shares_weights=shares) for method, each in found.items()}


def _capture(model: Any, inputs: Any) -> tuple[Captured, dict[str, Hashable]]:
    if inspect.ismethod(model) and isinstance(model.__self__, torch.nn.Module):
        model = with_forward(model.__self__, model.__func__)
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise QnnPassesError(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.")
    if inputs is None and not (isinstance(model, ExportedProgram) and model.example_inputs):
        raise QnnPassesError("Example inputs are needed: call lower(model, (x,)).")
    with quietly():
        if isinstance(model, ExportedProgram):
            program, dropped = copy_program(model), list[str]()
            arguments: Any = model.example_inputs if inputs is None else (inputs, {})
        else:
            program, arguments, dropped = export_call(model, own_copy(inputs))
        if dimensions := symbolic_dimensions(program):
            raise QnnPassesError(
                f"The HTP needs static shapes, and these are symbolic: {', '.join(dimensions)}. Name each size that "
                "you need with shapes=[...], or --shape, and they go into one .pte."
            )
        inline_wrappers(program.graph_module, program.graph_signature.replace_all_uses)
        _record_origins(program)
        stored = (program.state_dict | program.constants).items()
        identities: dict[str, Hashable] = {
            name: (data.data_ptr(), data.shape, data.dtype) for name, data in stored if isinstance(data, torch.Tensor)
        }
        program = functional_program(row_major(program))
        flat, structure = checked_inputs(program, *arguments), program.call_spec.out_spec
        written = _return_written_inputs(program)
        return Captured(program, flat, written, structure, positional_names(model), dropped), identities


def _record_origins(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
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
