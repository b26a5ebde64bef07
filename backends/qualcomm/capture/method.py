"""From one model to an ExportedProgram that records where each node came from."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from .._passes import origin
from .._passes.exported_programs import copy_program, flatten_outputs, row_major, symbolic_dimensions
from .._passes.functional import functional_program, inline_wrappers, updates_statistics
from ..errors import QnnPassesError
from ..support.host import quietly
from .detections import with_static_detections
from .diagnosis import naming_the_traceable_part
from .export import export_call
from .inputs import checked_inputs, own_copy, positional_names
from .state import State

FORWARD = "forward"


@dataclass(frozen=True)
class Method:
    """A functional program that shares only weights with the model, and a copy of its flat example inputs.

    Its first `written_inputs` outputs are the new values of the inputs that the model writes to. `structure` is that
    of the model's result, `positional` has the parameters of its `forward`, and `dropped` the types left out of it.
    `state` has the buffers as they are when `inputs` arrive, if that is not the first call. `normalized` has the mean
    and the deviation of each input that the program normalizes, and that the model's caller has normalized already.
    """

    exported: ExportedProgram
    inputs: list[Any]
    written_inputs: int = 0
    structure: Any = None
    positional: Sequence[str] = ()
    dropped: Sequence[str] = ()
    name: str = FORWARD
    state: State = field(default_factory=dict)
    normalized: Mapping[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def from_model(self, inputs: list[Any]) -> list[Any]:
        """Returns the program's flat inputs for the model's, by undoing any normalization that the program has taken
        over.
        """
        raw = {index: inputs[index] * std + mean for index, (mean, std) in self.normalized.items()}
        return [raw.get(index, value) for index, value in enumerate(inputs)]


def capture_method(name: str, model: Any, inputs: Any, nms_candidates: int) -> tuple[Method, Mapping[str, Hashable]]:
    """Exports one method. Also returns a key for each stored tensor, which is equal where methods share that tensor."""
    if not isinstance(model.__self__ if inspect.ismethod(model) else model, torch.nn.Module | ExportedProgram):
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
        identities = {
            path: (tensor.data_ptr(), tensor.shape, tensor.dtype) for path, tensor in stored if torch.is_tensor(tensor)
        }
        with naming_the_traceable_part(model, *arguments):
            program = with_static_detections(functional_program(row_major(program)), nms_candidates)
        flat, structure = checked_inputs(program, *arguments), program.call_spec.out_spec
        written = return_written_inputs(program)
        return Method(program, flat, written, structure, positional_names(model), dropped, name), identities


def _record_origins(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        if updates_statistics(node) or (
            node.target is torch.ops.aten.dropout.default and node.args[2] and node.args[1]
        ):
            raise QnnPassesError(f"The model is in training mode ({origin.origin_of(node)}). Call model.eval() first.")
        if node.op == "call_function":
            origin.stamp(node)


def return_written_inputs(program: ExportedProgram) -> int:
    """Makes the new value of each written input an output, and returns their number.

    The runtime works on its own copy of each input, so writing back would only cost an operator on the CPU.
    """
    specs = program.graph_signature.output_specs
    written = [spec for spec in specs if spec.kind == OutputKind.USER_INPUT_MUTATION]
    for spec in written:
        spec.kind, spec.target = OutputKind.USER_OUTPUT, None
    if written:
        flatten_outputs(program)
    return len(written)
