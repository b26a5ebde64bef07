"""Where each operator of a lowered program runs."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from .._passes import origin
from .._passes.internals import is_edge, tree_leaves
from .._passes.origin import Origin
from .._passes.qdq import is_encoding
from .._passes.refusal import Refusal, refusal_of
from ..capture.inputs import describe

_DYNAMIC = Refusal(
    "its shape depends on the data, and the HTP needs static shapes", "Keep the full shape and mask with torch.where."
)


@dataclass(frozen=True)
class Placement:
    """One operator of the final graph. `refusal` is None on the HTP.

    Without `has_kernel`, ExecuTorch cannot even write a call of it on the CPU.
    """

    op: str
    origin: Origin
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    refusal: Refusal | None
    has_kernel: bool


def is_operator(node: Node) -> bool:
    """Whether the node counts as an operator: a call that is neither a `getitem` nor a Q or DQ node."""
    return node.op == "call_function" and node.target is not operator.getitem and not is_encoding(node)


def placement(node: Node, refusal: Refusal | None) -> Placement:
    """Describes a node of the final graph. `refusal` is None if it runs on the HTP."""
    inputs, outputs = [operand.meta.get("val") for operand in node.all_input_nodes], tree_leaves(node.meta.get("val"))
    if refusal:
        sizes = (size for value in (*inputs, *outputs) for size in getattr(value, "shape", ()))
        refusal = _DYNAMIC if any(isinstance(size, torch.SymInt) for size in sizes) else refusal_of(node) or refusal
    given, results = (tuple(map(describe, values)) for values in (inputs, outputs))
    has_kernel = not refusal or _has_kernel(node)
    return Placement(origin.op_name(node), origin.origin_of(node), given, results, refusal, has_kernel)


def _has_kernel(node: Node) -> bool:
    try:
        return not is_edge(node.target) or bool(node.target.to_out_variant())  # type: ignore[union-attr]
    except RuntimeError:
        return False
