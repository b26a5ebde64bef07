"""Scores of attention so large that fp16 loses the differences between them, which are all that a softmax reads.

A row is the scores that one softmax takes together. Its axis is counted from the end, so that no broadcast moves it.
"""

import torch
from torch.fx import Node

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...ops import PRODUCTS, RESHAPES, aten, is_barrier
from ..shapes import axes_of, resized
from .attention import MASKED

_COARSE = 64.0  # from here on, rounding a score moves its probability by up to 3%
_LONGEST = 12  # operators from a product to its softmax


def _hides(call: Call, operand: object) -> bool:
    return (call.number(operand) or 0) <= MASKED


def _is_greatest_of_rows(call: Call | None, scores: Node, axis: int) -> bool:
    is_greatest = call is not None and call.op is aten.amax.default and call.operand(0) is scores
    return bool(call and is_greatest and call["keepdim"] and axes_of(call.x, call["dim"]) == [call.rank + axis])


def _cancels_shift(reader: Call | None, scores: Node, axis: int) -> bool:
    """A softmax, or either half of the first step of one that is written out."""
    if reader is None:
        return False
    if reader.op is aten.softmax.int:
        return reader["dim"] in (axis, reader.rank + axis)
    if reader.op is aten.amax.default:
        return all(
            consumer and consumer.op is aten.sub.Tensor and _cancels_shift(consumer, scores, axis)
            for consumer in reader.consumers
        )
    is_difference = reader.op is aten.sub.Tensor and reader.operand(0) is scores and reader["alpha"] == 1
    return is_difference and _is_greatest_of_rows(reader.producer(1), scores, axis)


def _reads_only_fills(reader: Call | None) -> bool:
    """As `fully_masked_row` does, to find what two masks both hide."""
    if reader is None or reader.op is not aten.maximum.default:
        return False
    return all(
        consumer and consumer.op is aten.clamp.default and _hides(consumer, consumer["max"])
        for consumer in reader.consumers
    )


def _slope(reader: Call, scores: Node) -> float:
    """By how much its result moves when all scores of a row move by one. Zero if they would not move alike."""
    if reader.op in (aten.mul.Tensor, aten.div.Tensor):
        factor = reader.number(reader.operand(1)) or 0
        return 0 if factor <= 0 else factor if reader.op is aten.mul.Tensor else 1 / factor
    if reader.op is aten.where.self:
        is_hidden_after = "pair_of_masks" in origin.rules_of(reader.node)
        return is_hidden_after or _hides(reader, reader.operand(2 if reader.operand(1) is scores else 1))
    if reader.op is aten.clamp.default:
        return _hides(reader, reader["min"]) and (reader["max"] is None or _hides(reader, -reader["max"]))
    return reader.op in RESHAPES | {aten.add.Tensor, aten.sub.Tensor, aten.permute.default} or is_barrier(reader.node)


def _axis_after(reader: Call, axis: int) -> int | None:
    """None if the rows do not stay whole."""
    if reader.op is aten.permute.default:
        return [axis % reader.rank for axis in reader[1]].index(reader.rank + axis) - reader.rank
    return None if reader.op in RESHAPES and reader.out.shape[axis:] != reader.x.shape[axis:] else axis


def _gain(call: Call, axis: int, reach: int = _LONGEST) -> float:
    """The factor on its result by the time that a softmax reads it. Zero if a shift of a row would show anywhere."""

    def through(reader: Call | None) -> float:
        if _cancels_shift(reader, call.node, axis):
            return 1
        if reader is None or not reach or not (slope := _slope(reader, call.node)):
            return 0
        onward = _axis_after(reader, axis)
        return 0 if onward is None else slope * _gain(reader, onward, reach - 1)

    return min((through(consumer) for consumer in call.consumers if not _reads_only_fills(consumer)), default=0)


def _axis_of_large_rows(call: Call) -> int | None:
    is_shifted = "shift_large_scores" in origin.rules_of(call.node)
    if is_shifted or call.quantized or call.symbolic or origin.is_kept_on_cpu(call.node):
        return None
    for axis, other in ((-1, call[0]), (-2, call[1])):
        fits = min(call[0].dim(), call[1].dim()) >= 2 and other.shape[:-2] == call.out.shape[:-2]
        if fits and (gain := _gain(call, axis)) and gain * call.observed().size > _COARSE:
            return axis
    return None


def _less_greatest(editor: Editor, product: Call, axis: int) -> Node:
    """`[queries, greatest] @ [keys, -1]`, so that the difference is taken before anything is rounded."""

    def add(op: object, *args: object) -> Node:
        node = editor.add_call(op, args, {}, product.node, product.node)
        origin.inherit(node, product.node, "shift_large_scores")
        return node

    def widened(index: int, inner: int) -> Node:
        shape, dtype = resized(product[index].shape, inner, 1), product[index].dtype
        more = greatest if inner == axis else editor.add_constant(torch.full(shape, -1, dtype=dtype), product.node)
        return add(aten.cat.default, [product.operand(index), more], inner)

    greatest = add(aten.amax.default, add(product.op, *product.node.args), [axis], True)
    return add(product.op, widened(0, -1), widened(1, -2))


@graph_rule
def shift_large_scores(editor: Editor) -> None:
    """Where the samples take attention's scores past 64 in fp16, computes them again, less the greatest of each row.

    Before: softmax(q @ k)
    After:  softmax(cat([q, amax(q @ k)], -1) @ cat([k, -1], -2))
    """
    calls = (Call.of(node, editor) for node in editor.graph.nodes if node.target in PRODUCTS)
    if large := [(call, axis) for call in calls if call and (axis := _axis_of_large_rows(call))]:
        for product, axis in large:
            editor.fired("shift_large_scores", product.node)
            editor.replace(product.node, _less_greatest(editor, product, axis))
        editor.forget_ranges()
