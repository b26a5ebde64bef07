"""Routers of experts. A small error in their scores picks another expert, which is a large error in that token."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from ... import origin
from ...engine import Call, Editor, builtin, graph_rule
from ...internals import OpOverload
from ...ops import ELEMENTWISE, MOVES, PRODUCTS, aten, is_float
from ...precision import A16W8
from ...qdq import is_dequantize
from ..checks import behind, is_plain_sum
from ..shapes import idle_clamp

_CHOICES = aten.topk.default, aten.argmax.default
_SCORING = ELEMENTWISE | MOVES | {aten.softmax.int}
_COPIES = MOVES | {aten._to_copy.default}
_FUSED_THROUGH = MOVES | {aten.add.Tensor}
_COARSE_WHEN_FUSED = aten.silu.default, aten.gelu.default, aten.sigmoid.default
_LONGEST_ROW = 2**14  # fp16 must hold the square of a 128th of its sum
_LONGEST = 8  # operators from a router's layer to its choice


def _is_used(index: Node) -> bool:
    """In the graph, and not only returned as a class beside its probability."""
    readers = (each for each in index.users if each.op != "output" and not _reads_probability(each))
    return any(_is_used(each) if each.target in _COPIES and each.args[0] is index else True for each in readers)


def _reads_probability(node: Node) -> bool:
    return node.target is aten.gather.default and "rank_logits" in origin.rules_of(node)


def _choices(graph: Graph) -> list[Node]:
    return [node for op in _CHOICES for node in graph.find_nodes(op="call_function", target=op)]


def _router(choice: Call | None) -> list[Call]:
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
    for node in _choices(editor.graph):
        path = _router(Call.of(node, editor))
        if path and all(each.precision.activation_bits == 8 and not is_dequantize(each.operand(0)) for each in path):
            for each in path:
                origin.stamp(each.node, precision=A16W8)
            editor.fired("router_in_16_bits", node)


def _is_before_router(call: Call) -> bool:
    later = (each for each in _choices(call.node.graph) if each > call.node)
    return not call.quantized and any(_router(call.call_of(each)) for each in later)


def _attends_before_router(call: Call) -> bool:
    is_attention = any(each and each.op in PRODUCTS for each in call.consumers)
    return is_attention and call.x.shape[call["dim"]] <= _LONGEST_ROW and _is_before_router(call)


@builtin(aten.softmax.int, when=_attends_before_router)
def attention_before_router(scores: Tensor, dim: int, dtype: Any) -> Tensor:
    """The HTP's fp16 softmax makes most of the error that reaches a router: writes it out."""
    terms = (scores - scores.amax(dim, keepdim=True)).exp()
    total = terms.sum(dim, keepdim=True) * 2**-7
    return terms * ((total * total).rsqrt() * 2**-7)  # a quotient is 0.03 % too small on average


def _activates_before_router(call: Call) -> bool:
    layer = behind(call.producer(), _FUSED_THROUGH)
    is_fused = is_plain_sum(call.producer()) or (layer is not None and layer.op in PRODUCTS | {aten.linear.default})
    return is_fused and _is_before_router(call)


@builtin(_COARSE_WHEN_FUSED, when=_activates_before_router, once=True)
def activation_before_router(x: Tensor, *, op: OpOverload, **keywords: Any) -> Tensor:
    """Fused into a layer, it triples the error that reaches a router: gives the layer an idle clamp to fuse instead."""
    return op(idle_clamp(x), **keywords)
