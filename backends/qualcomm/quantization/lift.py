"""Makes a program of a converted module with no tracing, which would take a third of a quantized lowering."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from .._passes.engine.editor import Editor
from .._passes.exported_programs import assemble
from .._passes.internals import OpOverload, schema, tree_leaves
from .._passes.ops import aten, for_any_strides
from ..capture.inputs import input_values
from ..capture.state import written_buffers


def can_lift(module: GraphModule, like: ExportedProgram) -> bool:
    """Whether the module has only plain operators on tensors. Anything else, such as control flow, needs
    torch.export.
    """

    def is_plain(node: Node) -> bool:
        if node.op == "call_function" and isinstance(node.target, OpOverload):
            return _written(node) in state or not schema(node.target).is_mutable
        return not node.op.startswith("call_") or node.target is operator.getitem

    state, results = written_buffers(like), tree_leaves(module.graph.output_node().args)
    are_tensors = all(isinstance(value, Tensor) for value in input_values(like).values())
    return (
        are_tensors and all(isinstance(result, Node) for result in results) and all(map(is_plain, module.graph.nodes))
    )


def _written(node: Node) -> Any:
    is_write = node.target is aten.copy_.default and not node.users and node.all_input_nodes[0].op == "get_attr"
    return node.all_input_nodes[0].target if is_write else None


def _cut_ties(node: Node) -> None:
    """The quantizer's notes point into the old graph, which would stay alive with its weights."""
    node.meta.pop(Q_ANNOTATION_KEY, None)
    if sources := node.meta.get("source_fn_stack"):
        node.meta["source_fn_stack"] = [(str(name), function) for name, function in sources]


def lift(module: GraphModule, like: ExportedProgram) -> ExportedProgram:
    """Returns `module` as a program. It must come from `like.module()`, and have the same inputs, outputs and state."""
    old, graph, editor = module.graph, Graph(), Editor(module)
    stored, state = dict[Any, Node](), written_buffers(like)
    copies, data = dict[Node, Node](), dict[Node, tuple[str, Tensor]]()
    for target in dict.fromkeys([*state, *(node.target for node in old.find_nodes(op="get_attr") if node.users)]):
        stored[target] = node = graph.placeholder(f"b_stored{len(stored)}")
        name, tensor = (target, state[target]) if target in state else (node.name, operator.attrgetter(target)(module))
        data[node], node.meta["val"] = (name, tensor.detach()), editor.fake_like(tensor)
    for node, value in zip(old.find_nodes(op="placeholder"), input_values(like).values(), strict=True):
        copies[node] = placeholder = graph.placeholder(node.name)
        placeholder.target, placeholder.meta["val"] = placeholder.name, editor.fake_like(value)
    new = {name: stored[name] for name in state}
    with editor.fake_mode, torch.no_grad():
        for node in old.nodes:
            if node.op == "get_attr" and node.users:
                copies[node] = stored[node.target]
            elif name := _written(node):
                new[name] = copies[node.all_input_nodes[-1]]
            elif node.op == "call_function":
                copies[node] = call = graph.node_copy(node, copies.__getitem__)
                call.target = for_any_strides(node.target)
                _cut_ties(call)
                args, kwargs = map_arg((call.args, call.kwargs), lambda operand: operand.meta["val"])
                call.meta["val"] = call.target(*args, **kwargs)
    results, outputs = iter(tree_leaves(old.output_node().args)), copy.deepcopy(like.graph_signature.output_specs)
    ends = [
        copies[next(results)] if output.kind == OutputKind.USER_OUTPUT else new[str(output.target)]
        for output in outputs
    ]
    for spec, node in zip(outputs, ends, strict=True):
        spec.arg = TensorArgument(node.name)
    graph.output(tuple(ends))
    graph.eliminate_dead_code()
    return assemble(like, graph, data, outputs, copy.deepcopy(like.module_call_graph[0]))
