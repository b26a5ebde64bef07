"""Rows that are sorted by expert, split by counts that are read with `tolist()`, and concatenated again."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...internals import tree_leaves
from ...ops import READ_A_NUMBER, aten
from ..decompose.experts import dense_cost


@graph_rule
def split_by_counts(editor: Editor) -> None:
    """The HTP has no shapes that depend on data: every expert computes all rows, and each row keeps its own result.

    Before: cat([linear(rows, w) for rows, w in zip(x.split(counts.tolist()), weights)])
    After:  where(row < counts[0], linear(x, weights[0]), where(...))
    """
    cats = [Call.of(node, editor) for node in editor.graph.find_nodes(op="call_function", target=aten.cat.default)]
    changed = False
    for concat in cats:
        if concat and (split := _split_behind(concat)) and not origin.is_kept_on_cpu(concat.node):
            editor.fired("split_by_counts", concat.node)
            editor.context.journal.costs[origin.origin_of(concat.node)] = dense_cost(len(concat.operand(0)))
            editor.replace(concat.node, _selected(editor, concat, split))
            _refresh_shapes(editor)
            changed = True
    if changed:
        _drop_counts(editor)


def _split_behind(concat: Call) -> Call | None:
    layers = [concat.call_of(piece) for piece in concat.operand(0)]
    if concat["dim"] != 0 or not all(
        layer and layer.op is aten.linear.default and layer.x.dim() == 2 for layer in layers
    ):
        return None
    pieces = [layer.operand(0) for layer in layers if layer]
    split = concat.call_of(pieces[0].args[0]) if pieces[0].target is operator.getitem else None
    if not split or split.op is not aten.split_with_sizes.default or split["dim"] != 0:
        return None
    is_in_order = [piece.args for piece in pieces] == [(split.node, index) for index in range(len(split[1]))]
    is_counted = all(isinstance(count, Node) and count.target in READ_A_NUMBER for count in split.operand(1))
    return split if is_in_order and is_counted and isinstance(split.x.shape[0], int) else None


def _selected(editor: Editor, concat: Call, split: Call) -> Node:
    def add(op: Any, *args: Any) -> Node:
        return editor.add_call(op, args, {}, before=concat.node, like=concat.node)

    first, *others = (add(aten.linear.default, split.operand(0), *layer.args[1:]) for layer in concat.operand(0))
    # Each row's distance from the first row of the next expert.
    past = editor.add_constant(torch.arange(len(split.x))[:, None], concat.node)
    for count, result in zip(split.operand(1), others, strict=False):
        past = add(aten.sub.Tensor, past, add(aten.reshape.default, count.args[0], [1, 1]))
        first = add(aten.where.self, add(aten.ge.Scalar, past, 0), result, first)
    return first


def _refresh_shapes(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and node.target not in READ_A_NUMBER and editor.has_symbols(node):
            editor.refresh(node)


def _drop_counts(editor: Editor) -> None:
    """Erases the counts and the assertions about them, where no tensor needs them any more."""
    numbers: set[Node] = set()
    for node in reversed(editor.graph.nodes):
        holds_tensor = any(isinstance(value, Tensor) for value in tree_leaves(editor.value(node)))
        is_about_numbers = node.target is aten._assert_scalar.default or editor.has_symbols(node)
        if node.op == "call_function" and not holds_tensor and is_about_numbers and numbers.issuperset(node.users):
            numbers.add(node)
    editor.erase_unused(sorted(numbers))
