"""The one inliner: splices a traced rule into the graph, in the dialect of the node that it replaces."""

from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .. import origin
from ..internals import OpOverload, is_edge
from ..ops import aten
from .editor import Editor, is_alive


def inline(
    editor: Editor, old: Node, rule: str | None, traced: Graph, inputs: list[Node], sizes: dict[str, Node]
) -> tuple[list[Node], Any]:
    """Copies `traced` in front of `old`. Returns the new nodes and the result.

    `sizes` holds the graph's earlier shape queries by their expression, so that none is asked twice.
    """
    copies: dict[Node, Node] = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    new: list[Node] = []
    for node in traced.nodes:
        value = node.meta.get("val")
        if node.op in ("placeholder", "output"):
            continue
        if isinstance(value, torch.SymInt) and str(value) in sizes and is_alive(sizes[str(value)]):
            copies[node] = sizes[str(value)]
            continue
        if node.op == "get_attr":
            copy = editor.add_constant(node.meta["data"].clone(), old)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            target = node.target
            if is_edge(old.target) and should_lower_to_edge(target):
                target, kwargs = in_edge_dialect(target, dict(kwargs))
            with editor.graph.inserting_before(old):
                copy = editor.graph.call_function(target, args, kwargs)
            copy.meta["val"] = editor.fake_like(value)
        origin.inherit(copy, old, rule)
        if isinstance(value, torch.SymInt):
            sizes[str(value)] = copy
        copies[node] = copy
        new.append(copy)
    # A query that only fed one which the graph had already.
    editor.erase_unused(made for made in new if isinstance(made.meta["val"], torch.SymInt))
    return new, map_arg(traced.output_node().args[0], copies.__getitem__)


def in_edge_dialect(op: OpOverload, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the edge operator and its keywords. Edge dialect has no views, and its copies take a dimension order."""
    name, overload = op.__name__.split(".")
    if op is aten._unsafe_view.default:
        op = aten.view_copy.default
    elif op.is_view:
        op = getattr(getattr(aten, f"{name}_copy"), overload)
    elif op is aten.clone.default:
        op, kwargs = torch.ops.dim_order_ops._clone_dim_order.default, {}
    elif op is aten._to_copy.default:
        op, kwargs = torch.ops.dim_order_ops._to_dim_order_copy.default, {"dtype": kwargs.get("dtype")}
    return aten_to_edge(op), kwargs
