"""Reads quantize (Q) and dequantize (DQ) nodes."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .internals import aten_op

Encoding = tuple[Any, ...]  # scale, zero point, least, greatest, dtype
QUANTIZE: Any = torch.ops.quantized_decomposed.quantize_per_tensor.default
DEQUANTIZE: Any = torch.ops.quantized_decomposed.dequantize_per_tensor.default


def _is_named(node: object, prefix: str | tuple[str, ...]) -> bool:
    op = aten_op(node.target) if isinstance(node, Node) else None
    return op is not None and op.namespace in ("quantized_decomposed", "torchao") and op.__name__.startswith(prefix)


def is_quantize(node: object) -> bool:
    """Whether it is a Q node."""
    return _is_named(node, "quantize_")


def is_dequantize(node: object) -> bool:
    """Whether it is a DQ node."""
    return _is_named(node, "dequantize_")


def is_encoding(node: object) -> bool:
    """Whether it is a Q or a DQ node."""
    return _is_named(node, ("quantize_", "dequantize_"))


def has_encodings(graph: Graph) -> bool:
    """Whether the graph is already quantized."""
    return any(map(is_dequantize, graph.nodes))


def unquantized(node: Node) -> Node:
    """The value behind any Q and DQ nodes."""
    while is_encoding(node):
        node = node.all_input_nodes[0]
    return node


def real_users(node: Node) -> list[Node]:
    """The users behind any Q and DQ nodes."""
    return [real for user in node.users for real in (real_users(user) if is_encoding(user) else [user])]


def encoding_of(node: Node) -> Encoding | None:
    """The arguments of a per-tensor Q or DQ node."""
    return tuple(node.args[1:6]) if aten_op(node.target) in (QUANTIZE, DEQUANTIZE) else None


def input_encodings(node: Node) -> list[Encoding | None]:
    """One entry for each dequantized input; None where its encoding is not per tensor."""
    return [encoding_of(source) for source in node.all_input_nodes if is_dequantize(source)]


def output_encoding(node: Node) -> Encoding | None:
    """Returns the encoding of the first Q node that reads the result."""
    return next((encoding_of(user) for user in node.users if is_quantize(user)), None)
