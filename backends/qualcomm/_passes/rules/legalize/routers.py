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
    readers = (user for user in index.users if user.op != "output" and not _reads_probability(user))
    return any(_is_used(reader) if reader.target in COPIES and reader.args[0] is index else True for reader in readers)


def _reads_probability(node: Node) -> bool:
    return node.target is aten.gather.default and "rank_logits" in origin.rules_of(node)


def choices(graph: Graph) -> list[Node]:
    """Returns the graph's calls of `topk` and `argmax`."""
    return [node for op in CHOICES for node in graph.find_nodes(op="call_function", target=op)]


def router_of(choice: Call | None) -> list[Call]:
    """Returns the operators from a choice back to its linear layer, or none if it is not a router."""
    if choice is None:
        return []
    is_pair = choice.op is aten.topk.default
    if not any(map(_is_used, [item for item in choice.node.users if item.args[1] == 1] if is_pair else [choice.node])):
        return []
    path = [choice]
    while len(path) <= _LONGEST and (path[-1] is choice or path[-1].op in _SCORING):
        scores = [producer for producer in path[-1].producers if producer and is_float(producer.out)]
        if not scores:
            break
        path.append(scores[0])
    return path if path[-1].op is aten.linear.default else []


@graph_rule
def router_in_16_bits(editor: Editor) -> None:
    """In 8 bits the scores of experts often tie: a router's one small layer and its choice get 16.

    Before: topk(softmax(linear(x))), in 8a8w
    After:  the same in 16a8w
    """
    for node in choices(editor.graph):
        path = router_of(Call.of(node, editor))
        if path and all(step.precision.activation_bits == 8 and not is_dequantize(step.operand(0)) for step in path):
            for step in path:
                origin.stamp(step.node, precision=A16W8)
            editor.fired("router_in_16_bits", node)
