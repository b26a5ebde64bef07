"""Indices and flags that rounding may change, as the scores that they come from are all but equal."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._passes.engine import Call, Editor
from .._passes.ops import ARG_REDUCTIONS, CASTS, COMPARISONS, COPIES, RESHAPES, ROUNDINGS, aten, is_float, overloads
from ..capture.evaluate import watch
from ..capture.inputs import output_nodes
from ..capture.method import Method

_PAIRS = overloads(aten.topk.default, aten.sort.default, aten.sort.stable, aten.max.dim, aten.min.dim)
_INDICES = ARG_REDUCTIONS | _PAIRS | overloads(aten.argsort.default, aten.argsort.stable)
_MASKED = 1e4


def near_tie(scores: Tensor, axis: int, quantized: bool) -> Tensor:
    """Returns the largest gap between two scores that counts as a tie.

    It is a quarter of their standard deviation, but at most 1 % of the largest score (10 % if quantized). It is never
    below what the number format resolves at that size.
    """
    visible = scores.abs() < _MASKED
    visible |= ~visible.any(axis, keepdim=True) | (visible.double().mean() < 0.01)
    scores, count = scores.double().where(visible, 0), visible.sum(axis, keepdim=True)
    size = scores.abs().amax(axis, keepdim=True)
    centred = (scores - scores.sum(axis, keepdim=True) / count).where(visible, 0)
    spread = (centred.square().sum(axis, keepdim=True) / count).sqrt()
    return (size * (0.1 if quantized else 0.01)).minimum(spread / 4).maximum(size * (0.004 if quantized else 0.002))


def chosen_by_floats(method: Method) -> list[bool]:
    """Says for each of the model's outputs whether it depends on a float."""
    reached: set[Node] = set()
    for node in method.exported.graph.nodes:
        if is_float(node.meta.get("val")) or not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return [node in reached for node in output_nodes(method.exported)[method.written_inputs :]]


def without_ties(method: Method, got: list[Any], want: list[Any], quantized: bool) -> list[Any]:
    """Returns the outputs `got`, with PyTorch's integers wherever the two differ only by a near tie."""
    program, nodes = method.exported, output_nodes(method.exported)[method.written_inputs :]
    editor, choices = Editor(program.graph_module), {}
    for index, (node, ours, theirs) in enumerate(zip(nodes, got, want, strict=True)):
        is_whole = isinstance(theirs, Tensor) and not theirs.is_floating_point() and not theirs.is_complex()
        differs = is_whole and getattr(ours, "shape", None) == theirs.shape and bool((ours != theirs).any())
        if differs and (call := _choice(node, editor)):
            choices[index] = call
    values, wanted = dict[Node, Any](), {source for call in choices.values() for source in call.node.all_input_nodes}
    if choices:
        watch(program, method.inputs, method.state, lambda node, v: values.setdefault(node, v) if node in wanted else v)
    tied = {index: _is_tied(call, values, got[index], want[index], quantized) for index, call in choices.items()}
    return [want[index].where(tied[index], value) if index in tied else value for index, value in enumerate(got)]


def _choice(node: Any, editor: Editor) -> Call | None:
    """Returns the operator that turns floats into these integers."""
    if getattr(node, "target", None) is operator.getitem:
        node = node.args[0]
    if not (call := Call.of(node, editor)) or not call.node.all_input_nodes:
        return None
    if is_float(call.x):
        return call if call.op in _INDICES | COMPARISONS | CASTS else None
    return _choice(call.operand(0), editor) if call.op in RESHAPES | COPIES | CASTS else None


def _is_tied(call: Call, values: dict[Node, Tensor], got: Tensor, want: Tensor, quantized: bool) -> Tensor:
    scores = torch.atleast_1d(values[call.operand(0)])
    if call.op not in _INDICES:
        gap = near_tie(scores.flatten(), 0, quantized) / 4
        if call.op in COMPARISONS:
            return ((scores - values.get(call.operand(1), call.operand(1))).abs() <= gap).reshape(want.shape)
        is_rounded = call.producer(0, ROUNDINGS) is not None or bool((scores != scores.round()).any())
        return (got.double() - want.double()).abs() <= gap.ceil() * (is_rounded and want.dtype != torch.bool)
    axis = call["dim"]
    scores, axis = (scores.flatten(), 0) if axis is None else (scores, axis % scores.dim())
    shape = [-1 if dim == axis else size for dim, size in enumerate(scores.shape)]
    ours, theirs = (indices.long().reshape(shape) for indices in (got, want))
    inside = ours.clamp(0, scores.shape[axis] - 1)
    is_near = (scores.gather(axis, inside) - scores.gather(axis, theirs)).abs() <= near_tie(scores, axis, quantized)
    repeats = (ours.sort(axis).values.diff(dim=axis) == 0).any(axis, keepdim=True)
    return (is_near & (inside == ours) & ~repeats).reshape(want.shape)
