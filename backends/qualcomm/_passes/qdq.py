"""Quantize and dequantize nodes around a rewritten operator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch import Tensor, ops
from torch.fx import Node

from .internals import aten_op, is_edge

if TYPE_CHECKING:
    from .editor import Editor

Encoding = tuple[Any, ...]  # scale, zero point, least, greatest, dtype


def _is_named(node: object, prefix: str) -> bool:
    op = aten_op(node.target) if isinstance(node, Node) else None
    return op is not None and op.namespace in ("quantized_decomposed", "torchao") and op.__name__.startswith(prefix)


def is_quantize(node: object) -> bool:
    return _is_named(node, "quantize_")


def is_dequantize(node: object) -> bool:
    return _is_named(node, "dequantize_")


def unquantized(node: Node) -> Node:
    """The value behind any Q and DQ nodes."""
    while is_dequantize(node) or is_quantize(node):
        node = node.all_input_nodes[0]
    return node


def real_users(node: Node) -> list[Node]:
    """The users behind any Q and DQ nodes."""
    return [
        each
        for user in node.users
        for each in (real_users(user) if is_quantize(user) or is_dequantize(user) else [user])
    ]


def encoding_of(node: Node) -> Encoding | None:
    """The arguments of a per-tensor Q or DQ node."""
    per_tensor = _is_named(node, "quantize_per_tensor.default") or _is_named(node, "dequantize_per_tensor.default")
    return tuple(node.args[1:6]) if per_tensor else None


def input_encodings(node: Node) -> list[Encoding | None]:
    """One entry for each dequantized input; None where its encoding is not per tensor."""
    return [encoding_of(each) for each in node.all_input_nodes if is_dequantize(each)]


def output_encoding(node: Node) -> Encoding | None:
    return next((encoding_of(user) for user in node.users if is_quantize(user)), None)


def encode_moved_data(editor: Editor, old: Node, new: list[Node], results: list[Node]) -> None:
    """Puts Q and DQ after each new float value, as stock only encodes a node that a Q consumes.

    A value keeps the encoding of its inputs. Where they differ, or where it is a fill value, it takes the output's.
    """
    fallback = output_encoding(old) or input_encodings(old)[0]
    pair = [
        ops.quantized_decomposed.quantize_per_tensor.default,
        ops.quantized_decomposed.dequantize_per_tensor.default,
    ]
    quantize, dequantize = map(aten_to_edge, pair) if is_edge(old.target) else pair
    for node in new:
        value = node.meta["val"]
        if node in results or not (isinstance(value, Tensor) and value.is_floating_point()):
            continue
        own = set(input_encodings(node))
        encoding = (own.pop() if len(own) == 1 else fallback) or ()
        users, anchor = list(node.users), node.next
        quantized = editor.add_call(quantize, (node, *encoding), {}, anchor, node)
        restored = editor.add_call(dequantize, (quantized, *encoding), {}, anchor, node)
        for user in users:
            user.replace_input_with(node, restored)
