"""More accurate forms of the fp16 kernels whose error reaches a router of experts."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import MOVES, PRODUCTS, RESHAPES, aten, is_float
from ...origin import rules_of
from ..checks import behind, is_plain_sum
from ..shapes import FP16_MAX, idle_clamp
from ..workarounds import arithmetic
from .routers import CHOICES, COPIES, choices, router_of

_FUSED_THROUGH = MOVES | {aten.add.Tensor}
_LONGEST_ROW = 2**14  # fp16 must hold the square of a 128th of its sum
_LEAST_STEP = 2.0**-24  # of fp16. Weights from bfloat16 lose no more
_MOST_EXPERTS = 512  # a layer with more outputs is a vocabulary, too large to run three times
_LARGEST_TERM = 2**10  # a larger one masks an expert, and could overflow in a layer


def _routers(call: Call) -> Iterator[list[Call]]:
    """Those of its graph, if it is in fp16."""
    paths = () if call.quantized else (router_of(call.call_of(choice)) for choice in choices(call.node.graph))
    return filter(None, paths)


def _is_before_router(call: Call) -> bool:
    return any(choice.node > call.node for choice, *_ in _routers(call))


def _attends_before_router(call: Call) -> bool:
    is_attention = any(consumer and consumer.op in PRODUCTS for consumer in call.consumers)
    return is_attention and call.x.shape[call["dim"]] <= _LONGEST_ROW and _is_before_router(call)


@builtin(aten.softmax.int, when=_attends_before_router)
def attention_before_router(scores: Tensor, dim: int, dtype: Any) -> Tensor:
    """The HTP's fp16 softmax makes most of the error that reaches a router: writes it out.

    Before: softmax(scores)
    After:  e * rsqrt(sum(e) ** 2), where e = exp(scores - amax(scores))
    """
    terms = (scores - scores.amax(dim, keepdim=True)).exp()
    total = terms.sum(dim, keepdim=True) * 2**-7
    return terms * ((total * total).rsqrt() * 2**-7)  # a quotient is 0.03 % too small on average


def _holds_logits(scores: Node, in_routers: set[Node]) -> bool:
    """All those of a router, or the chosen ones. After `exact_choice` they are beside the router, and not in it."""
    if scores in in_routers or any("exact_choice" in rules_of(reader) for reader in (scores, *scores.users)):
        return True
    is_handed_on = scores.target is operator.getitem or scores.target in COPIES
    return is_handed_on and _holds_logits(scores.all_input_nodes[0], in_routers)


def _weighs_experts(call: Call) -> bool:
    in_routers = {member.node for router in _routers(call) for member in router}
    is_short = call.rank > 0 and call.x.shape[call["dim"]] <= _MOST_EXPERTS
    return bool(in_routers) and is_short and _holds_logits(call.operand(0), in_routers)


@builtin(aten.softmax.int, when=_weighs_experts)
def weights_of_experts(scores: Tensor, dim: int, dtype: Any) -> Tensor:
    """The HTP's fp16 softmax would make what the experts give 0.1% too small: writes it out. A layer then finds by how
    much the weights miss a total of 1, before it rounds, and that is taken off.

    Before: softmax(logits)
    After:  w - w * linear(w, ones, -1), where w is the softmax written out
    """
    scores = scores.movedim(dim, -1)
    terms = (scores - scores.amax(-1, keepdim=True)).exp()
    weights = terms / terms.sum(-1, keepdim=True)
    excess = aten.linear(weights, torch.ones(1, scores.shape[-1]), -torch.ones(1))
    return (weights - weights * excess).movedim(-1, dim)


def _sums_before_router(call: Call) -> bool:
    """An infinite term would reach the earlier sums too, as its product with zero."""
    if not call.rank or not is_float(call.x) or not _is_before_router(call):
        return False
    return not call.bounds(0).sentinel and not call.bounds(0).whole


@builtin(aten.cumsum.default, when=_sums_before_router)
def running_sum_before_router(x: Tensor, dim: int) -> Tensor:
    """The HTP's fp16 running sum rounds up at every step, and a product with a triangle of ones rounds once.

    Before: cumsum(x)
    After:  x @ triu(ones)
    """
    return arithmetic.quantized_cumulative_sum(x, dim)


@builtin(aten.silu.default, when=_is_before_router)
def silu_before_router(x: Tensor) -> Tensor:
    """The HTP's fp16 SiLU has twice the error of rounding, and fused into a layer 15 times: takes it by `tanh`.

    Before: silu(x)
    After:  x / 2 + x / 2 * tanh(x / 2)
    """
    half = x * 0.5
    return half + half * half.tanh()


def _activates_before_router(call: Call) -> bool:
    layer = behind(call.producer(), _FUSED_THROUGH)
    is_fused = is_plain_sum(call.producer()) or (layer is not None and layer.op in PRODUCTS | {aten.linear.default})
    return is_fused and _is_before_router(call)


@builtin(aten.gelu.default, aten.sigmoid.default, when=_activates_before_router, once=True)
def activation_before_router(x: Tensor, *, op: OpOverload, **keywords: Any) -> Tensor:
    """Fused into a layer, it triples the error that reaches a router: gives the layer an idle clamp to fuse instead.

    Before: gelu(linear(x))
    After:  gelu(clamp(linear(x), min=-65504))
    """
    return op(idle_clamp(x), **keywords)


def _rounded(weight: Tensor) -> Tensor:
    return weight.clamp(-FP16_MAX, FP16_MAX).half().to(weight.dtype)


def _in_two_parts(weight: Tensor) -> Tensor:
    """What fp16 keeps of it, beside the rest. A layer that gets its input twice adds both before it rounds."""
    rounded = _rounded(weight)
    return torch.cat([rounded, weight - rounded], -1)


def _loses_digits_before_router(call: Call) -> bool:
    """Only beside experts that all compute every row, which makes the other layers a small part of the time."""
    weight, rules = call.constant("weight"), {"grouped_product", "exact_choice"}
    if weight is None or len(call.operand("weight").users) > 1 or rules & set(rules_of(call.node)):
        return False
    layers = call.node.graph.find_nodes(op="call_function", target=aten.linear.default)
    if not _is_before_router(call) or not any("grouped_product" in rules_of(layer) for layer in layers):
        return False
    return bool(((weight - _rounded(weight)).abs() > _LEAST_STEP).any())


@builtin(aten.linear.default, when=_loses_digits_before_router, once=True)
def weights_before_router(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Rounding float32 weights makes a fifth of the noise that reaches a router: keeps the rest of each as well.

    Before: linear(x, weight)
    After:  linear(cat([x, x]), cat([weight.half(), weight - weight.half()]))
    """
    return aten.linear(torch.cat([x, x], -1), _in_two_parts(weight), *([] if bias is None else [bias]))


def _logits_and_term(scores: Call) -> tuple[Call, Node | None]:
    """Takes off a stored term for each expert, as the bias that balances their load."""
    for place in (0, 1) if scores.op is aten.add.Tensor else ():
        term, logits = scores.constant(place), scores.producer(1 - place)
        if term is None or logits is None or logits.out.shape != scores.out.shape or term.dtype != logits.out.dtype:
            continue
        if term.shape[-1:] == scores.out.shape[-1:] == (term.numel(),) and (term.abs() < _LARGEST_TERM).all():
            return logits, scores.operand(place)
    return scores, None


def _with_layer(call: Call) -> tuple[Any, ...] | None:
    """For a choice among the very outputs of a router's layer, or those plus a stored term: that layer's operands,
    the term, the outputs, and then the choice's other operands.
    """
    if call.quantized or not (router := router_of(call)):
        return None
    logits, term = _logits_and_term(router[1])
    layer = behind(logits, RESHAPES)
    if layer is None or layer.op is not aten.linear.default or layer.quantized or layer.constant("weight") is None:
        return None
    is_among_outputs = call["dim"] in (-1, call.x.dim() - 1) and call.x.shape[-1:] == layer.out.shape[-1:]
    fits = is_among_outputs and call.x.shape[-1] <= _MOST_EXPERTS and layer.x.dtype == torch.float32
    operands = *layer.operands.values(), term, logits.node, *list(call.operands.values())[1:]
    return operands if fits and call.get("largest", True) else None


@builtin(CHOICES, when=_with_layer, operands=_with_layer, once=True)
def exact_choice(
    x: Tensor, weight: Tensor, bias: Tensor | None, term: Tensor | None, logits: Tensor, *args: Any, op: OpOverload
) -> Any:
    """Experts that nearly tie are told apart by less than fp16 keeps of a router's weights and logits: ranks them by a
    second layer, which holds the rest of each weight and takes off the last chosen logit before it rounds.

    Before: topk(linear(x, weight), k)
    After:  topk(linear(cat([x, x, kth logit]), cat([weight.half(), rest of weight, -1])), k)
    """
    if term is not None:
        logits, bias = logits + term, term.flatten() if bias is None else bias + term.flatten()
    last = (op(logits, *args)[0].amin if op is aten.topk.default else logits.amax)(-1, keepdim=True)
    margins = aten.linear(
        torch.cat([x, x, last.reshape(*x.shape[:-1], 1)], -1),
        torch.cat([_in_two_parts(weight), torch.full((len(weight), 1), -1.0)], -1),
        *([] if bias is None else [bias]),
    ).reshape(logits.shape)
    if op is not aten.topk.default:
        return op(margins, *args)
    places = op(margins, *args)[1]
    return logits.gather(-1, places), places
