"""Rewrites in a graph that is already quantized, where every new value must take an encoding that exists."""

from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch.fx import Graph, Node

from ..internals import aten_op, is_edge
from ..ops import MERGES, MOVES, is_barrier, is_float
from ..qdq import DEQUANTIZE, QUANTIZE, encoding_of, input_encodings, is_dequantize, output_encoding, unquantized
from .call import Call
from .editor import Editor
from .rule import Rule

NEEDS_RANGES = "the graph is already quantized and the rewrite needs new ranges: quantize with qnn_passes.Quantizer"


def reads_encoded(node: Node) -> bool:
    """Whether the node reads a DQ node."""
    return any(map(is_dequantize, node.all_input_nodes))


def obstacle(rule: Rule, call: Call, traced: Graph, inputs: list[Node]) -> str:
    """Returns why a rewrite's new values would have no encodings, or "" if they do.

    They have them if the rewrite only moves data, alone or around the same call.
    """
    if rule.moves_data:
        return "its input is not quantized per tensor" if None in input_encodings(call.node) else ""
    computing = [node for node in traced.nodes if node.op == "call_function" and not _only_moves(node)]
    if [node.target for node in computing] not in ([], [call.op]) or traced.find_nodes(op="get_attr"):
        return NEEDS_RANGES
    for inner, outer in zip(traced.find_nodes(op="placeholder"), inputs, strict=True):
        is_stored = unquantized(outer).op != "call_function" and call.data_of(outer) is not None
        if is_dequantize(outer) and (is_stored or not encoding_of(outer)) and set(inner.users) - set(computing):
            return NEEDS_RANGES
    return ""


def _only_moves(node: Node) -> bool:
    return aten_op(node.target) in MOVES or aten_op(node.target) in MERGES or is_barrier(node)


def insert_encodings(editor: Editor, old: Node, new: list[Node], results: list[Node]) -> None:
    """Puts Q and DQ after each new float value, as stock only encodes a node that a Q consumes.

    A moved value keeps the encoding of its inputs. Any other, or one whose inputs differ, takes the output's.
    """
    output = output_encoding(old)
    pair = QUANTIZE, DEQUANTIZE
    quantize, dequantize = map(aten_to_edge, pair) if is_edge(old.target) else pair
    for node in new:
        if node in results or not is_float(node.meta["val"]):
            continue
        encodings = set(input_encodings(node))
        if node.target is old.target and not _only_moves(node):
            encoding = output
        elif len(encodings) == 1:
            encoding = encodings.pop()
        else:
            encoding = output or next(iter(encodings or input_encodings(old)))
        if encoding:
            steps = (quantize, *encoding), (dequantize, *encoding)
            editor.reroute(node, list(node.users), editor.chain(node, steps, node.next, node))
