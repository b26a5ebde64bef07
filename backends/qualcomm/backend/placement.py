"""Where each operator of a lowered program runs."""

import operator
from dataclasses import dataclass

from torch.fx import Node

from .._passes import origin
from .._passes.internals import tree_leaves
from .._passes.origin import Origin
from .._passes.qdq import is_dequantize, is_quantize
from ..capture.inputs import describe


@dataclass(frozen=True)
class Placement:
    """One operator of the final graph. `reason` is None on the HTP."""

    op: str
    origin: Origin
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rules: tuple[str, ...]
    reason: str | None


def is_operator(node: Node) -> bool:
    return (
        node.op == "call_function"
        and node.target is not operator.getitem
        and not is_quantize(node)
        and not is_dequantize(node)
    )


def placement(node: Node, reason: str | None) -> Placement:
    inputs = tuple(describe(each.meta.get("val")) for each in node.all_input_nodes)
    outputs = tuple(map(describe, tree_leaves(node.meta.get("val"))))
    if reason is not None:
        reason = origin.record(node).get("refusal", reason)
    return Placement(
        origin.op_name(node), origin.origin_of(node), inputs, outputs, tuple(origin.rules_of(node)), reason
    )
