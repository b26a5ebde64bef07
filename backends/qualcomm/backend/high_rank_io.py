"""Inputs and outputs of high rank. The delegate sees them at a lower rank, in the same memory."""

import operator
from collections.abc import Set

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from executorch.exir.passes.spec_prop_pass import make_spec
from torch.export import ExportedProgram
from torch.fx import Node

from .._passes.internals import aten_op

_VIEW = torch.ops.aten.view_copy.default


def cast_below_rank_5(program: ExportedProgram) -> None:
    """Reshapes around each cast of a high rank. Stock casts int64 inputs and outputs, which there crashes the
    compiler.
    """
    graph, view = program.graph, aten_to_edge(_VIEW)
    casts = [node for node in graph.nodes if aten_op(node.target) is torch.ops.aten._to_copy.default]
    for cast in [node for node in casts if node.meta["val"].dim() > 4]:
        source, value = cast.all_input_nodes[0], cast.meta["val"]
        with graph.inserting_before(cast):
            flat = graph.call_function(view, (source, [value.numel()]))
            converted = graph.call_function(cast.target, (flat,), cast.kwargs)
        if source.target is view and len(source.users) == 2:
            flat.replace_input_with(source, source.all_input_nodes[0])
        flat.meta, converted.meta = (cast.meta | {"val": tensor.flatten()} for tensor in (source.meta["val"], value))
        cast.target, cast.args, cast.kwargs = view, (converted, list(value.shape)), {}
        for user in [user for user in cast.users if user.target is view]:
            user.replace_input_with(cast, converted)
        for node in (cast, source):
            if not node.users and node.op == "call_function":
                graph.erase_node(node)


def _is_last_reshape(node: Node) -> bool:
    source = node.all_input_nodes[0] if aten_op(node.target) is _VIEW else None
    return source is not None and len(source.users) == 1 and all(user.op == "output" for user in node.users)


def is_free_reshape(node: Node, delegated: Set[Node]) -> bool:
    """Whether a reshape left outside the delegate will cost no operator."""
    if aten_op(node.target) is not _VIEW:
        return False
    if _is_last_reshape(node):
        return node.all_input_nodes[0] in delegated
    return all(user.op != "output" for user in node.users)  # ExecuTorch turns these into views


def drop_output_reshapes(program: ExportedProgram) -> None:
    """Lets a delegate write straight into an output of high rank, where ExecuTorch would copy it on the CPU."""
    for node in list(program.graph.nodes):
        if _is_last_reshape(node) and (item := node.all_input_nodes[0]).target is operator.getitem:
            delegate = item.all_input_nodes[0]
            if delegate.target is torch.ops.higher_order.executorch_call_delegate:
                # Specs are what the .pte records; values are recomputed on the way there.
                specs = list(delegate.meta.get("spec") or map(make_spec, delegate.meta["val"]))
                specs[item.args[1]] = make_spec(node.meta["val"].contiguous())
                delegate.meta["spec"] = specs
                program.graph_signature.replace_all_uses(node.name, item.name)
                node.replace_all_uses_with(item)
                program.graph.erase_node(node)
    program.graph_module.recompile()
