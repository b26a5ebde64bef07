"""Routers of experts. A small error in their scores picks another expert, which is a large error in that token."""

from torch.fx import Graph, Node

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...ops import ELEMENTWISE, MOVES, aten, is_float
from ...precision import A16W8
from ...qdq import is_dequantize

CHOICES = aten.topk.default, aten.argmax.default
_SCORING = ELEMENTWISE | MOVES | {aten.softmax.int}
COPIES = MOVES | {aten._to_copy.default}
_LONGEST = 8  # operators from a router's layer to its choice


def _is_used(index: Node) -> bool:
    """In the graph, and not only returned as a class beside its probability."""
    readers = (each for each in index.users if each.op != "output" and not _reads_probability(each))
    return any(_is_used(each) if each.target in COPIES and each.args[0] is index else True for each in readers)


def _reads_probability(node: Node) -> bool:
    return node.target is aten.gather.default and "rank_logits" in origin.rules_of(node)


def choices(graph: Graph) -> list[Node]:
    return [node for op in CHOICES for node in graph.find_nodes(op="call_function", target=op)]


def router_of(choice: Call | None) -> list[Call]:
    """The operators from a choice back to its linear layer. Empty if it is no router."""
    if choice is None:
        return []
    is_pair = choice.op is aten.topk.default
    if not any(map(_is_used, [item for item in choice.node.users if item.args[1] == 1] if is_pair else [choice.node])):
        return []
    path = [choice]
    while len(path) <= _LONGEST and (path[-1] is choice or path[-1].op in _SCORING):
        scores = [each for each in path[-1].producers if each and is_float(each.out)]
        if not scores:
            break
        path.append(scores[0])
    return path if path[-1].op is aten.linear.default else []


@graph_rule
def router_in_16_bits(editor: Editor) -> None:
    """In 8 bits the scores of experts often tie: a router's one small layer and its choice get 16."""
    for node in choices(editor.graph):
        path = router_of(Call.of(node, editor))
        if path and all(each.precision.activation_bits == 8 and not is_dequantize(each.operand(0)) for each in path):
            for each in path:
                origin.stamp(each.node, precision=A16W8)
            editor.fired("router_in_16_bits", node)
