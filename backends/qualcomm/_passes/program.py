"""Copies of an ExportedProgram that share its weights, and its constants."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Node

from .internals import row_major_fake

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def _copy_graph(graph: Graph) -> Graph:
    result, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = result.node_copy(node, copies.__getitem__)
        copies[node].name = node.name  # a copy would rename `input`, which the signature refers to
    return result


def _own_subgraphs(module: GraphModule) -> None:
    for name, child in list(module.named_children()):
        if isinstance(child, GraphModule):
            setattr(module, name, own := GraphModule(child, _copy_graph(child.graph)))
            _own_subgraphs(own)


def copy_program(program: ExportedProgram, verifier: Any = None) -> ExportedProgram:
    """With graphs of its own, the same node names and the same tensors."""
    result = rebuild(
        program, program.graph_module, copy.deepcopy(program.graph_signature), {}, _copy_graph(program.graph), verifier
    )
    _own_subgraphs(result.graph_module)
    return result


def rebuild(
    program: ExportedProgram,
    module: GraphModule,
    signature: ExportGraphSignature,
    added: dict[str, Tensor],
    graph: Graph | None = None,
    verifier: Any = None,
) -> ExportedProgram:
    targets = {spec.target for spec in signature.input_specs}
    return ExportedProgram(
        root=module,
        graph=graph or module.graph,
        graph_signature=signature,
        state_dict={name: data for name, data in (program.state_dict | added).items() if name in targets},
        range_constraints=dict(program.range_constraints),
        module_call_graph=copy.deepcopy(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants={name: data for name, data in program.constants.items() if name in targets},
        verifiers=[verifier] if verifier else program.verifiers,
    )


def stored_tensors(program: ExportedProgram) -> dict[str, Tensor]:
    """The data of parameters, buffers and constants, by the name of their placeholder."""
    stored = program.state_dict | program.constants
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind in _STORED)
    return {spec.arg.name: stored[spec.target] for spec in specs if spec.target}


def graph_arguments(program: ExportedProgram, inputs: list[Any], state: Mapping[str, Tensor]) -> list[Any]:
    stored, supply = stored_tensors(program), iter(inputs)
    return [
        next(supply) if spec.kind == InputKind.USER_INPUT else state.get(str(spec.target), stored[spec.arg.name])
        for spec in program.graph_signature.input_specs
    ]


def row_major(program: ExportedProgram, inputs_too: bool = True) -> ExportedProgram:
    """A delegate reads all memory in row-major order, also channels_last weights. `program` must be a copy."""
    changed = False
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or not (inputs_too or spec.kind in _STORED):
            continue
        if value.stride() != (plain := row_major_fake(value)).stride():
            node.meta["val"], changed = plain, True
            for table in (program.state_dict, program.constants):
                if spec.target in table:
                    data = table[spec.target].detach().clone(memory_format=torch.contiguous_format)
                    is_parameter = isinstance(table[spec.target], torch.nn.Parameter)
                    table[spec.target] = torch.nn.Parameter(data, data.is_floating_point()) if is_parameter else data
    if changed:  # a view insists on the strides that it was traced with
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        program.graph_module.recompile()
    return program


def lifted_constants(program: ExportedProgram) -> dict[str, Tensor | None]:
    """The stored tensors, with None for those that the program writes to."""
    signature = program.graph_signature
    written = {spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT}
    mutable = [spec.arg.name for spec in signature.input_specs if spec.target and spec.target in written]
    return {**stored_tensors(program), **dict.fromkeys(mutable)}


def finish(program: ExportedProgram, module: GraphModule | None = None) -> ExportedProgram:
    """After its graph was edited, or replaced by `module`: lifts new constants to inputs, drops unused ones and
    renames the outputs.
    """
    module = module or program.graph_module
    graph, signature = module.graph, program.graph_signature
    unused = {name for name, data in lifted_constants(program).items() if data is not None}
    specs: dict[Node, InputSpec] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if node.name in unused and not node.users:
            graph.erase_node(node)
        else:
            specs[node] = spec
    later = (
        node for node in graph.nodes if node not in specs or specs[node].kind not in (InputKind.TOKEN, *_STORED[:2])
    )
    anchor, added = next(later), {}
    names = _fresh_names([*(node.name for node in graph.nodes), *program.state_dict, *program.constants])
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(data := getattr(module, str(node.target), None), Tensor):
            with graph.inserting_before(anchor):
                lifted = graph.placeholder(next(names))
            lifted.meta["val"], added[lifted.name] = node.meta["val"], data
            specs[lifted] = InputSpec(InputKind.BUFFER, TensorArgument(lifted.name), lifted.name, persistent=True)
            node.replace_all_uses_with(lifted)
            anchor = anchor.next if anchor is node else anchor
            graph.erase_node(node)
    outputs = copy.deepcopy(signature.output_specs)
    for spec, result in zip(outputs, graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(result, Node):
            spec.arg.name = result.name
    inputs = [specs[node] for node in graph.nodes if node.op == "placeholder"]
    return rebuild(program, module, ExportGraphSignature(inputs, outputs), added)


def _fresh_names(taken: Iterable[str]) -> Iterator[str]:
    used = set(taken)
    return (name for number in itertools.count() if (name := f"b_qnn_constant{number}") not in used)


def symbolic_dimensions(program: ExportedProgram) -> list[str]:
    """Such as "dimension 3 of input x"."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    return [
        f"dimension {axis} of input {name}"
        for name, value in values.items()
        if isinstance(value, Tensor)
        for axis, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    ]


def example_shape(value: Tensor) -> list[int]:
    """With each symbolic size as it was in the example. Reading it adds no guard and no node."""
    return [cast(int, size.node.hint) if isinstance(size, torch.SymInt) else size for size in value.shape]
