"""Finds the first operator at fault by lowering ever shorter beginnings of the model.

A beginning ends at one operator and returns every value that is still needed. Operators inside it stay free to fuse,
so a fault that needs two of them together shows at the second.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from .. import progress
from .._passes import origin, qdq
from .._passes.origin import Origin
from .._passes.program import copy_program, rebuild
from ..capture.program import Captured, flatten_outputs
from ..errors import NativeError, QnnPassesError
from ..lowering.placement import placement


@dataclass(frozen=True)
class Fault:
    """The first operator whose result is wrong. `keep_on_cpu` is the name to give that argument of `lower`."""

    origin: Origin
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    problem: str
    compilations: int

    @property
    def keep_on_cpu(self) -> str:
        return f"node:{self.origin.node}"

    def __str__(self) -> str:
        code = f"\n  {self.origin.code}" if self.origin.code else ""
        return (
            f"The first operator at fault is {self.origin}{code}\n  {', '.join(self.inputs)} -> "
            f"{', '.join(self.outputs)}: {self.problem}\n"
            f"  To run it on the CPU, lower with keep_on_cpu=[{self.keep_on_cpu!r}] (--keep-on-cpu {self.keep_on_cpu})."
        )


def locate(captured: Captured, problem_of: Callable[[Captured], str], problem: str) -> Fault | None:
    """`problem_of` says what is wrong with a program, or nothing. The whole one has `problem`."""
    cuts = _cuts(captured.program)
    if not cuts:
        return None
    good, bad, count = -1, len(cuts) - 1, 0
    with progress.stage("Looking for the operator at fault", math.ceil(math.log2(len(cuts)))) as advance:
        while bad - good > 1:
            middle, count = (good + bad) // 2, count + 1
            if found := problem_of(Captured(_beginning(captured.program, cuts[middle][1]), captured.inputs)):
                bad, problem = middle, found
            else:
                good = middle
            advance()
    where = placement(cuts[bad][0], None)
    return Fault(where.origin, where.inputs, where.outputs, problem, count)


def with_culprit(error: NativeError, captured: Captured, attempt: Callable[[Captured], object]) -> NativeError:
    """The same error, with the operator from which on `attempt` fails."""

    def problem_of(part: Captured) -> str:
        try:
            attempt(part)
        except NativeError as again:
            return str(again).split(". ")[0]
        except QnnPassesError:
            pass
        return ""

    fault = locate(captured, problem_of, str(error).split(". ")[0])
    return NativeError(f"{error}\n{fault}", error.log) if fault else error


def _dependent(program: ExportedProgram) -> set[Node]:
    """The calls that depend on an input."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    reached = {node for node, spec in pairs if spec.kind == InputKind.USER_INPUT}
    for node in program.graph.nodes:
        if any(each in reached for each in node.all_input_nodes):
            reached.add(node)
    return {node for node in reached if node.op == "call_function"}


def _cuts(program: ExportedProgram) -> list[tuple[Node, str]]:
    """Each operator, with the name of the last node that belongs to it: its getitems, its Q and DQ."""
    dependent = _dependent(program)
    cuts: list[tuple[Node, str]] = []
    for node in program.graph.nodes:
        if node not in dependent or not node.users:
            continue
        if origin.op_name(node) == "getitem" or qdq.is_quantize(node) or qdq.is_dequantize(node):
            if cuts:
                cuts[-1] = cuts[-1][0], node.name
        elif _is_comparable(node) or isinstance(node.meta.get("val"), list | tuple):
            cuts.append((node, node.name))
    return cuts


def _is_comparable(node: Node) -> bool:
    value = node.meta.get("val")
    return (
        isinstance(value, Tensor)
        and not value.is_complex()
        and value.numel() > 0
        and all(isinstance(size, int) for size in value.shape)
    )


def _beginning(program: ExportedProgram, last: str) -> ExportedProgram:
    program = copy_program(program)
    graph, dependent, nodes = program.graph, _dependent(program), list(program.graph.nodes)
    inside = set(nodes[: [node.name for node in nodes].index(last) + 1])
    live = [node for node in nodes if node in inside and node in dependent and not inside.issuperset(node.users)]
    live = [next(iter(node.users)) if qdq.is_quantize(node) else node for node in live]
    results = list(dict.fromkeys(filter(_is_comparable, live)))
    graph.output_node().args = (tuple(results),)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    flatten_outputs(program, len(results))
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in results]
    return rebuild(
        program, program.graph_module, ExportGraphSignature(program.graph_signature.input_specs, outputs), {}
    )
