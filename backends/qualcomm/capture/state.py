"""Mutable buffers: the state that a model keeps from call to call, and shares between its methods."""

import collections
import itertools
from collections.abc import Container, Hashable, Iterable, Mapping

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from .._passes.exported_programs import copy_program, placeholders, results_of
from .._passes.ops import aten, overloads

State = dict[str, Tensor]  # by the name of the buffer
# Each element of their result is the first operand's at the same place, or does not depend on that operand.
_OVERWRITES = overloads(
    [op.default for op in (aten.copy, aten.index_copy, aten.index_put, aten.select_scatter, aten.slice_scatter)],
    [aten.fill.Scalar, aten.fill.Tensor, aten.index_fill.int_Scalar, aten.masked_fill.Scalar],
    [aten.scatter.src, aten.scatter.value],
)


def written_buffers(program: ExportedProgram) -> State:
    """Returns the state of a functional program."""
    stored = program.state_dict | program.constants
    return {name: stored[name] for name in program.graph_signature.buffers_to_mutate.values()}


def put_state(program: ExportedProgram, state: Mapping[str, Tensor]) -> None:
    """Gives the program's state those values, in place."""
    for name in written_buffers(program).keys() & state.keys():
        (program.state_dict if name in program.state_dict else program.constants)[name] = state[name]


def with_state(program: ExportedProgram, state: Mapping[str, Tensor]) -> ExportedProgram:
    """Returns a copy of the program with that state, or the program itself if it has none."""
    if written_buffers(program):
        put_state(program := copy_program(program), state)
    return program


def first_state(programs: Iterable[ExportedProgram]) -> State:
    """Returns a copy of the state of all those programs."""
    return {name: data.detach().clone() for program in programs for name, data in written_buffers(program).items()}


def state_ends(program: ExportedProgram) -> dict[str, tuple[Node, Node]]:
    """The old and the new value of each buffer that is written to."""
    old = {spec.target: node for node, spec in placeholders(program).items()}
    pairs = zip(program.graph_signature.output_specs, results_of(program.graph), strict=True)
    return {str(spec.target): (old[spec.target], new) for spec, new in pairs if spec.kind == OutputKind.BUFFER_MUTATION}


def only_read(program: ExportedProgram) -> set[str]:
    """Returns the state that this program only reads, and other methods write."""
    return {name for name, (old, new) in state_ends(program).items() if old is new}


def hold_state(program: ExportedProgram, names: Container[object]) -> None:
    """Lists those buffers as written with their own value, so that no pass takes them for constants. It works
    in place.
    """
    specs, pairs = program.graph_signature.output_specs, placeholders(program).items()
    if held := {spec.target: node for node, spec in pairs if spec.kind == InputKind.BUFFER and spec.target in names}:
        kept = [pair for pair in zip(specs, results_of(program.graph), strict=True) if pair[0].target not in held]
        mutations = [
            (OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(n.name), name), n) for name, n in held.items()
        ]
        specs[:], results = zip(*mutations, *kept, strict=True)
        program.graph.output_node().args = (results,)
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()


def overwritten(program: ExportedProgram) -> set[str]:
    """The state whose new value may be written over the old one while the program runs, in any order."""
    return {name for name, (old, new) in state_ends(program).items() if old is not new and _is_overwritten(old, new)}


def _is_overwritten(old: Node, new: Node) -> bool:
    while old is not new and old.users:
        # Assignment to a slice reads it first, only to replace it.
        if not (users := [user for user in old.users if not _is_discarded(user)]):
            return True
        if len(users) > 1 or not _overwrites(users[0], old):
            return False
        old = users[0]
    return True


def _overwrites(node: Node, old: Node) -> bool:
    if node.target is aten.where.self:
        return old is not node.args[0] and old.meta["val"].shape == node.meta["val"].shape
    accumulates = node.target is aten.index_put.default and any((*node.args[3:], *node.kwargs.values()))
    return node.target in _OVERWRITES and node.args[0] is old and old not in node.args[1:] and not accumulates


def _is_discarded(view: Node) -> bool:
    readers = (user for user in view.users if user.target is not aten.copy.default or user.args[1] is view)
    return view.target in (aten.slice.Tensor, aten.select.int) and all(map(_is_discarded, readers))


def share_state(programs: Mapping[str, ExportedProgram], identities: Mapping[str, Mapping[str, Hashable]]) -> None:
    """Gives each tensor that any method writes to one name in all of them, which no other tensor has. It works in
    place.

    `identities` tell, for each method, which of its stored tensors are the same in the caller's model.
    """
    owners = collections.defaultdict(set)
    for table in identities.values():
        for name, identity in table.items():
            owners[name].add(identity)
    names: dict[Hashable, str] = {}
    for method, program in programs.items():
        for name in written_buffers(program):
            identity, choices = identities[method].get(name), (f"{name}_{n}" if n else name for n in itertools.count())
            if identity is not None and identity not in names:
                names[identity] = next(choice for choice in choices if owners[choice] <= {identity})
                owners[names[identity]].add(identity)
    for method, program in programs.items():
        renamed = {name: names[identity] for name, identity in identities[method].items() if identity in names}
        _rename(program, renamed)
        hold_state(program, set(renamed.values()) - written_buffers(program).keys())
    state = first_state(programs.values())
    for program in programs.values():
        put_state(program, state)


def _rename(program: ExportedProgram, names: Mapping[str, str]) -> None:
    for spec in (*program.graph_signature.input_specs, *program.graph_signature.output_specs):
        spec.target = names.get(str(spec.target), spec.target)
    for table in (program.state_dict, program.constants):
        table.update({names[name]: table.pop(name) for name in list(table) if name in names})
