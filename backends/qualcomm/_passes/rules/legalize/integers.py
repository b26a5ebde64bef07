"""64-bit integers, which the HTP takes only as a graph's inputs and outputs."""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from ... import origin
from ...engine import Editor, fault, graph_rule
from ...ops import NATIVE, aten


@fault(
    "The indices of `topk` and `sort` are int32 data in an int64 tensor",
    "x = tensor([[1.0, 4, 2, 3], [8, 5, 7, 6]]); x.topk(2)[1]",
)
@graph_rule
def int32_indices(editor: Editor) -> None:
    """Stock cannot store int64 constants, and writes TopK's int32 indices into an int64 tensor: computes in int32.

    Before: topk(x).indices + stored int64
    After:  (topk(x).indices.int() + stored int32).long()
    """
    nodes = [node for node in editor.graph.nodes if _is_long(editor, node)]
    culprits = [node for node in nodes if _trips_stock(editor, node)]
    if not culprits:
        return
    for node in culprits:
        editor.fired("int32_indices", node if node.op == "call_function" else next(iter(node.users)))
    narrow: dict[Node, Node] = {}  # for each value that was int64, the same in int32
    was_long = set(nodes)
    for node in list(editor.graph.nodes):
        takes_int32 = node.target in NATIVE and not origin.is_kept_on_cpu(node)
        sources = [source for source in node.all_input_nodes if source in was_long]
        for source in sources:
            if takes_int32 or _is_topk_index(source) or not _is_long(editor, source):
                if source not in narrow:
                    narrow[source] = _as_int32(editor, source, node)
                node.replace_input_with(
                    source, narrow[source] if takes_int32 else _cast(editor, narrow[source], torch.int64, node)
                )
        if takes_int32 and node in was_long and node.target is aten._to_copy.default:
            node.kwargs = {"dtype": torch.int32}
        if takes_int32 and (sources or node in was_long):
            editor.refresh(node)
    for node in list(editor.graph.find_nodes(op="call_function", target=aten._to_copy.default)):
        if editor.value(node).dtype == editor.value(node.all_input_nodes[0]).dtype:
            editor.replace(node, node.all_input_nodes[0])
    editor.erase_unused(nodes)


def _is_long(editor: Editor, node: Node) -> bool:
    value = editor.value(node) if node.op != "output" else None
    return isinstance(value, Tensor) and value.dtype == torch.int64


def _is_topk_index(node: Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].target is aten.topk.default


def _trips_stock(editor: Editor, node: Node) -> bool:
    if _is_topk_index(node):
        return any(
            user.target is not aten._to_copy.default or user.kwargs["dtype"] != torch.int32 for user in node.users
        )
    return editor.constant(node) is not None and any(
        user.target in NATIVE and not origin.is_kept_on_cpu(user) for user in node.users
    )


def _as_int32(editor: Editor, node: Node, before: Node) -> Node:
    if (data := editor.constant(node)) is not None:
        limits = torch.iinfo(torch.int32)
        return editor.add_constant(data.clamp(limits.min, limits.max).int(), before)
    return _cast(editor, node, torch.int32, before) if _is_long(editor, node) else node


def _cast(editor: Editor, node: Node, dtype: torch.dtype, before: Node) -> Node:
    return editor.add_call(
        aten._to_copy.default, (node,), {"dtype": dtype}, before, like=before if node.op != "call_function" else node
    )
