"""Memory in the .pte. State is initialized, in one arena for all methods, and written in place where that is safe."""

import operator
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph, GraphModule, Node

from ..capture.state import state_ends

SEGMENT_ALIGNMENT = 256  # bytes, as stock has it for the context binaries
Overwritten = Mapping[str, Set[str]]  # by method, the state that a delegate may write in place
Amend = Callable[[str, Graph, ExportGraphSignature], None]


class MemoryPlanner(MemoryPlanningPass):
    """Plans memory so that delegates write state in place. Afterwards `copied` has the state that the CPU still copies.

    `amend` gets each method's graph last of all, when no pass will check or retrace it. With `shared_buffer` the caller
    brings the memory of inputs and outputs, as the runtime would otherwise copy them to memory of its own.
    """

    def __init__(
        self, programs: Mapping[str, ExportedProgram], overwritten: Overwritten, amend: Amend, shared_buffer: bool
    ) -> None:
        self._amend = amend
        self._has_state = any(program.graph_signature.buffers_to_mutate for program in programs.values())
        planned = {"alloc_graph_input": not shared_buffer, "alloc_graph_output": not shared_buffer}
        super().__init__(share_mutable_buffers=self._has_state, **planned)
        # In ExecuTorch's order.
        self._waiting = [
            (name, overwritten.get(name, set()), _stored_values(program)) for name, program in programs.items()
        ]
        self.copied: dict[str, list[str]] = {}

    def config(self) -> ExecutorchBackendConfig:
        """Returns the configuration for `to_executorch` that uses this planner."""
        passes = [InitializedMutableBufferPass([""])] * self._has_state
        return ExecutorchBackendConfig(passes=passes, memory_planning_pass=self, segment_alignment=SEGMENT_ALIGNMENT)

    def run(self, graph_module: GraphModule, graph_signature: ExportGraphSignature) -> Any:
        """Removes the copies to state that are not needed, and plans the next method."""
        (method, overwritten, stored), graph = self._waiting.pop(0), graph_module.graph
        self.copied[method], inputs = [], {node.target: node for node in graph.find_nodes(op="placeholder")}
        for old, new in stored:
            with graph.inserting_before(graph.output_node()):
                copy = graph.call_function(torch.ops.aten.copy_.default, (inputs[old], inputs[new]))
            copy.meta.update({key: inputs[old].meta[key] for key in ("val", "spec")})
        for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            old, new = copy.args[:2]
            if (name := graph_signature.inputs_to_buffers.get(old.target)) is None:
                continue
            if name in overwritten and _redirect(new, old):
                graph_signature.replace_all_uses(copy.name, old.name)
                copy.replace_all_uses_with(old)
                graph.erase_node(copy)
            else:
                self.copied[method].append(name)
        self._amend(method, graph, graph_signature)
        graph_module.recompile()
        return super().run(graph_module, graph_signature)


def _stored_values(program: ExportedProgram) -> list[tuple[Any, Any]]:
    """ExecuTorch takes a new value that is another buffer, such as a constant, for written already."""
    buffers = program.graph_signature.inputs_to_buffers
    ends = state_ends(program).values()
    return [(old.target, new.target) for old, new in ends if new is not old and new.target in buffers]


def _redirect(result: Node, buffer: Node) -> bool:
    """Has the delegate write that result into the buffer's memory, if it is a delegate's and has no other use."""
    if result.target is not operator.getitem or len(result.users) > 1:
        return False
    delegate, spec, wanted = result.all_input_nodes[0], result.meta["spec"], buffer.meta["spec"]
    is_alone = sum(user.args[1:] == result.args[1:] for user in delegate.users) == 1
    if delegate.target is not torch.ops.higher_order.executorch_call_delegate or not is_alone:
        return False
    if (spec.dtype, list(spec.shape), spec.dim_order) != (wanted.dtype, list(wanted.shape), wanted.dim_order):
        return False
    specs = list(delegate.meta["spec"])
    specs[result.args[1]] = result.meta["spec"] = wanted  # type: ignore[index]
    delegate.meta["spec"] = specs
    return True
