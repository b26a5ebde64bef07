"""Reads, runs and rebuilds an ExportedProgram. A copy shares its weights."""

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Interpreter, Node

from .internals import row_major_fake, tree_flatten
from .ops import for_any_strides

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
            setattr(module, name, copied := GraphModule(child, _copy_graph(child.graph)))
            _own_subgraphs(copied)


def copy_program(program: ExportedProgram, verifier: Any = None) -> ExportedProgram:
    """Returns a copy with graphs of its own, the same node names and the same tensors."""
    signature, graph = copy.deepcopy(program.graph_signature), _copy_graph(program.graph)
    result = _rebuilt(program, program.graph_module, graph, signature, {}, verifier)
    _own_subgraphs(result.graph_module)
    return result


def _rebuilt(
    program: ExportedProgram, module: GraphModule, graph: Graph, signature: Any, added: Any, verifier: Any = None
) -> ExportedProgram:
    targets = {spec.target for spec in signature.input_specs}
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=signature,
        state_dict={name: data for name, data in (program.state_dict | added).items() if name in targets},
        range_constraints=dict(program.range_constraints),
        module_call_graph=copy.deepcopy(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants={name: data for name, data in program.constants.items() if name in targets},
        verifiers=[verifier] if verifier else program.verifiers,
    )


def assemble(
    like: ExportedProgram, graph: Graph, stored: Mapping[Node, tuple[str, Tensor]], outputs: list[Any], call: Any
) -> ExportedProgram:
    """Makes a program of a new graph. Each placeholder is an input, unless `stored` has the name and data of its
    buffer.
    """
    inputs = [_input_spec(node, *stored.get(node, ())[:1]) for node in graph.find_nodes(op="placeholder")]
    parts = graph, ExportGraphSignature(inputs, outputs), dict(stored.values()), dict(like.range_constraints), [call]
    return ExportedProgram(like.graph_module, *parts, verifiers=like.verifiers)


def _input_spec(node: Node, buffer: str | None = None) -> InputSpec:
    kind = InputKind.BUFFER if buffer else InputKind.USER_INPUT
    return InputSpec(kind, TensorArgument(node.name), buffer, persistent=True if buffer else None)


def placeholders(program: ExportedProgram) -> dict[Node, InputSpec]:
    """Returns each placeholder with its entry in the signature."""
    return dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))


def results_of(graph: Graph) -> list[Any]:
    """Returns what the graph returns, as a flat list."""
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def flatten_outputs(program: ExportedProgram) -> None:
    """Makes the program return a flat tuple, in place, after outputs were added or removed."""
    flat = tuple(range(len(program.graph_signature.user_outputs)))
    program.module_call_graph[0].signature.out_spec = tree_flatten(flat)[1]


def run_watched(module: GraphModule, arguments: Any, see: Callable[[Node, Any], Any], observers: bool = True) -> Any:
    """Runs the graph node by node, and passes each result through `see`. Without `observers`, submodules are
    skipped.
    """

    class Watch(Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            return for_any_strides(target)(*args, **kwargs)

        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            return super().call_module(target, args, kwargs) if observers else args[0]

        def run_node(self, node: Node) -> Any:
            return see(node, super().run_node(node))

    return Watch(module).run(*arguments, enable_io_processing=False)


def stored_tensors(program: ExportedProgram) -> dict[str, Tensor]:
    """The data of parameters, buffers and constants, by the name of their placeholder."""
    stored = program.state_dict | program.constants
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind in _STORED)
    return {spec.arg.name: stored[spec.target] for spec in specs if spec.target}


def graph_arguments(program: ExportedProgram, inputs: list[Any], state: Mapping[str, Tensor]) -> list[Any]:
    """Returns a value for each placeholder, from the inputs, the state and the stored tensors."""
    stored, supply = stored_tensors(program), iter(inputs)
    return [
        next(supply) if spec.kind == InputKind.USER_INPUT else state.get(str(spec.target), stored[spec.arg.name])
        for spec in program.graph_signature.input_specs
    ]


def row_major(program: ExportedProgram, inputs_too: bool = True) -> ExportedProgram:
    """Makes stored tensors and inputs contiguous, as a delegate reads all memory in row-major order.

    `program` must be the caller's own copy.
    """
    changed = False
    for node, spec in placeholders(program).items():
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
    if changed:
        for node in program.graph.nodes:
            node.target = for_any_strides(node.target)
        program.graph_module.recompile()
    return program


def lifted_constants(program: ExportedProgram) -> dict[str, Tensor | None]:
    """Returns the stored tensors by placeholder, with None for those that the program writes to."""
    signature = program.graph_signature
    written = {spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT}
    mutable = [spec.arg.name for spec in signature.input_specs if spec.target and spec.target in written]
    return {**stored_tensors(program), **dict.fromkeys(mutable)}


def finish(program: ExportedProgram, module: GraphModule | None = None) -> ExportedProgram:
    """Rebuilds a program after an edit, or around a new `module`.

    It lifts new constants to inputs, drops unused ones, and renames the outputs in the signature.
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
    leading = {node for node, spec in specs.items() if spec.kind in (InputKind.TOKEN, *_STORED[:2])}
    anchor, added = next(node for node in graph.nodes if node not in leading), {}
    taken = {*(node.name for node in graph.nodes), *program.state_dict, *program.constants}
    names = (name for number in itertools.count() if (name := f"b_qnn_constant{number}") not in taken)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(data := getattr(module, str(node.target), None), Tensor):
            with graph.inserting_before(anchor):
                lifted = graph.placeholder(next(names))
            lifted.target = lifted.name  # which differs if an erased node had that name
            lifted.meta["val"], added[lifted.name] = node.meta["val"], data
            specs[lifted] = _input_spec(lifted, lifted.name)
            node.replace_all_uses_with(lifted)
            anchor = anchor.next if anchor is node else anchor
            graph.erase_node(node)
    outputs = copy.deepcopy(signature.output_specs)
    for spec, result in zip(outputs, results_of(graph), strict=True):
        if isinstance(result, Node):
            spec.arg.name = result.name
    inputs = [specs[node] for node in graph.nodes if node.op == "placeholder"]
    return _rebuilt(program, module, graph, ExportGraphSignature(inputs, outputs), added)


def symbolic_dimensions(program: ExportedProgram) -> list[str]:
    """Describes each symbolic size of the inputs, as in "dimension 3 of input x"."""
    return [
        f"dimension {axis} of input {node.name}"
        for node in placeholders(program)
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    ]


def example_shape(value: Tensor) -> list[int]:
    """Returns the shape with each symbolic size as it was in the example. It adds no guard and no node."""
    return [cast(int, size.node.hint) if isinstance(size, torch.SymInt) else size for size in value.shape]
