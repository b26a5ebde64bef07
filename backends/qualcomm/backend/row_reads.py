"""Tables that stay on the CPU. It looks up the rows of a call, and the delegate takes those as an input."""

from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import should_lower_to_edge
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from .._passes.engine.editor import Editor
from .._passes.engine.inline import in_edge_dialect
from .._passes.exported_programs import copy_program, finish, lifted_constants, placeholders
from .._passes.internals import tree_flatten
from .._passes.rows import READ_ROWS, READS
from .._passes.rules.shapes import FP16_MAX
from ..capture.widened import as_stored
from .to_edge import decompositions


@dataclass(frozen=True)
class RowRead:
    """A look-up that the CPU does before the delegate runs. Among the `arguments` of `op`, a string names an input."""

    op: Any
    arguments: tuple[Any, ...]


def without_reads(program: ExportedProgram) -> tuple[ExportedProgram, list[RowRead]]:
    """Returns a copy with no tables, which takes their rows after its own inputs, and the look-ups."""
    if not any(node.target in READS for node in program.graph.nodes):
        return program, []
    program, reads = copy_program(program), []
    graph, stored = program.graph, lifted_constants(program)
    for node in [node for node in graph.nodes if node.target in READS]:
        table, *others = map_arg(node.args, lambda operand: _source(operand, stored))
        reads.append(RowRead(node.target, (_narrowed(table) if node.target is READ_ROWS else table, *others)))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            rows = graph.placeholder(f"table_rows{len(reads)}")
        rows.meta["val"] = node.meta["val"]
        program.graph_signature.input_specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(rows.name), None))
        node.replace_all_uses_with(rows)
    graph.eliminate_dead_code()
    _flatten_inputs(program)
    return finish(program), reads


def _narrowed(table: Any) -> Tensor:
    """An embedding that is not quantized needs no more bits than the HTP has."""
    fits = (table := as_stored(table)).dtype == torch.float32 and max(map(abs, table.aminmax())) <= FP16_MAX
    return table.half() if fits else table


def _source(operand: Node, stored: dict[str, Tensor | None]) -> Tensor | str:
    """The CPU takes an input as it came, before any cast or reshape."""
    while operand.op != "placeholder":
        operand = operand.all_input_nodes[0]
    data = stored.get(operand.name)
    return operand.name if data is None else data.detach()


def _flatten_inputs(program: ExportedProgram) -> None:
    flat = tuple(range(len(program.graph_signature.user_inputs)))
    program.module_call_graph[0].signature.in_spec = tree_flatten((flat, {}))[1]


def with_reads(program: ExportedProgram, reads: list[RowRead]) -> ExportedProgram:
    """Puts the look-ups back, in front of the delegates. It uses `program` up."""
    if not reads:
        return program
    editor, specs = Editor(program.graph_module), placeholders(program)
    inputs = {node.name: node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT}
    first = next(node for node in program.graph.nodes if node.op != "placeholder")
    for read, rows in zip(reads, list(inputs.values())[-len(reads) :], strict=True):
        rows.replace_all_uses_with(_add_lookup(editor, read, inputs, first))
        program.graph.erase_node(rows)
        program.graph_signature.input_specs.remove(specs[rows])
    _flatten_inputs(program)
    return finish(program)


def _add_lookup(editor: Editor, read: RowRead, inputs: dict[str, Node], before: Node) -> Node:
    def node_of(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return editor.add_constant(argument, before)
        return inputs[argument] if isinstance(argument, str) else argument

    def lookup(*values: Any) -> Tensor:
        flat = (
            value.flatten() if isinstance(argument, str) else value
            for argument, value in zip(read.arguments, values, strict=True)
        )
        return READS[read.op](*flat)

    arguments = tuple(map(node_of, read.arguments))
    with editor.fake_mode:
        traced = make_fx(lookup, decompositions())(*map_arg(arguments, editor.value)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), arguments, strict=True))
    for node in (node for node in traced.nodes if node.op == "call_function"):
        op, kwargs = (
            in_edge_dialect(node.target, dict(node.kwargs)) if should_lower_to_edge(node.target) else (node.target, {})
        )
        copies[node] = editor.add_call(op, map_arg(node.args, copies.__getitem__), kwargs, before, before)
    return copies[traced.output_node().all_input_nodes[0]]
