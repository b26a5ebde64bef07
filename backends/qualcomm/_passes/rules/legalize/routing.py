"""A loop over experts that picks each one's rows by `where` or a mask, and writes the results back by index."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...engine.editor import is_alive
from ...internals import tree_leaves
from ...ops import CASTS, COPIES, ELEMENTWISE, RESHAPES, aten, overloads
from ..shapes import resized

_FINDS = overloads(aten.where.default, aten.nonzero_numpy.default, aten.nonzero.default)
_LOOKS_UP = overloads(aten.index.Tensor, aten.index_select.default, aten.embedding.default)
_WRITES = overloads(aten.index_add.default, aten.index_put.default)
_ON_LAST_AXIS = overloads(aten.linear.default, aten.matmul.default, aten.mm.default, aten.layer_norm, aten.rms_norm)
_ON_NAMED_AXES = overloads(
    [aten.slice.Tensor, aten.select.int, aten.chunk, aten.split.Tensor, aten.split_with_sizes, aten.unbind.int],
    [aten.cat.default, aten.softmax.int, aten.sum.dim_IntList, aten.mean.dim],
)
_ON_EACH_VALUE = ELEMENTWISE | CASTS | COPIES | {aten.dropout.default}
COST = "every expert computes all rows, and those that were not routed to it are dropped after"


@graph_rule
def dense_routing(editor: Editor) -> None:
    """The HTP has no shapes that depend on data. If each picked row is computed by itself, computes them all.

    Before: rows, = where(mask); y.index_add(0, rows, expert(x[rows]))
    After:  y + where(mask, expert(x), 0)
    """
    _spell_masks_alike(editor)
    starts: dict[Node, list[Call]] = {}
    for node in editor.graph.nodes:
        if (
            (call := Call.of(node, editor))
            and call.op not in _WRITES
            and (mask := _mask_of(call))
            and not editor.has_symbols(mask)
        ):
            starts.setdefault(mask, []).append(call)
    for first, *others in starts.values():
        mask = _mask_of(first)
        if (
            mask
            and (picked := _picked(editor, [call.node for call in (first, *others)]))
            and _can_be_dense(editor, picked, mask)
        ):
            editor.fired("dense_routing", first.node)
            editor.context.journal.costs[origin.origin_of(first.node)] = COST
            _make_dense(editor, picked, mask)


def _spell_masks_alike(editor: Editor) -> None:
    """`~mask` is one node however often it is written, and `masked_scatter` of picked rows is an assignment."""
    negations: dict[Node, Node] = {}
    counted: dict[Node, str] = {}  # for a mask, the symbol of its number of rows
    for node in list(editor.graph.nodes):
        if not (call := Call.of(node, editor)):
            continue
        if call.op in (aten.bitwise_not.default, aten.logical_not.default) and call.x.dtype == torch.bool:
            if (first := negations.setdefault(call.operand(0), node)) is not node:
                editor.replace(node, first)
        elif call.op is aten.masked_scatter.default and _row_axis(call[2]) == 0 and (mask := _mask_of_rows(call)):
            rows = str(call[2].shape[0])
            if found := next(
                (other_mask for other_mask in counted if counted[other_mask] == rows and _same_mask(other_mask, mask)),
                None,
            ):
                write = editor.add_call(
                    aten.index_put.default, (call.operand(0), [found], call.operand(2)), {}, node, node
                )
                editor.replace(node, write)
        elif call.op is aten.index.Tensor and call.operand(1)[0] is not None and _mask_of(call):
            counted[call.operand(1)[0]] = str(call.out.shape[0])


def _mask_of_rows(call: Call) -> tuple[Node, bool] | None:
    """The mask behind a `masked_scatter` of whole rows, and whether it is negated."""
    mask, is_negated = call.operand(1), False
    if call[1].shape[:-1] != call.x.shape[:-1] or call[1].shape[-1] != 1 or call[2].shape[1:] != call.x.shape[-1:]:
        return None
    while mask.target in (aten.unsqueeze.default, aten.bitwise_not.default):
        mask, is_negated = mask.args[0], is_negated ^ (mask.target is aten.bitwise_not.default)
    return (mask, is_negated) if call.value_of(mask).shape == call.x.shape[:-1] else None


def _same_mask(node: Node, mask: tuple[Node, bool]) -> bool:
    return mask == ((node.args[0], True) if node.target is aten.bitwise_not.default else (node, False))


def _mask_of(call: Call) -> Node | None:
    if call.op in _FINDS:
        return call.node.all_input_nodes[0]
    takes_indices = call.op in (aten.index.Tensor, aten.index_put.default)
    given = [index for index in call.operand(1) if index is not None] if takes_indices else []
    return given[0] if len(given) == 1 and call.value_of(given[0]).dtype == torch.bool else None


def _picked(editor: Editor, starts: list[Node]) -> list[Node]:
    """Those that have the picked rows or their count, and those that read them."""
    found = set(queue := list(starts))
    for node in queue:
        if editor.has_symbols(node):
            queue += (new := [user for user in node.users if user not in found])
            found.update(new)
    return sorted(found)


def _row_axis(value: Any) -> int | None:
    """The one axis whose size is the count of picked rows."""
    axes = [axis for axis, size in enumerate(getattr(value, "shape", ())) if not isinstance(size, int)]
    return axes[0] if len(axes) == 1 and value.shape[axes[0]].node.expr.is_symbol else None


def _only_checks_count(editor: Editor, node: Node) -> bool:
    return node.op != "output" and not any(isinstance(leaf, Tensor) for leaf in tree_leaves(editor.value(node)))


def _can_be_dense(editor: Editor, picked: list[Node], mask: Node) -> bool:
    inside = set(picked)
    for node in picked:
        if origin.is_kept_on_cpu(node) or any(
            editor.has_symbols(source) and source not in inside for source in node.all_input_nodes
        ):
            return False
        if node.target is operator.getitem or _only_checks_count(editor, node):
            continue
        call = Call.of(node, editor)
        counts = [source for source in node.all_input_nodes if source in inside and _only_checks_count(editor, source)]
        if not call or (
            counts and (call.op not in RESHAPES or any(count.target is not aten.sym_size.int for count in counts))
        ):
            return False
        if not _keeps_rows_apart(call, mask):
            return False
    return editor.value(mask).dim() > 0


def _keeps_rows_apart(call: Call, mask: Node) -> bool:
    axis = _row_axis(call.inputs[0])
    if call.op in _WRITES:
        return (
            axis is None
            and _mask_of(call) in (None, mask)
            and call.x.dtype != torch.bool
            and _target_axis(call) is not None
        )
    if None in [_row_axis(leaf) for leaf in tree_leaves(call.out)]:
        return False
    if call.op in _FINDS or call.op in _LOOKS_UP:
        return axis is None and _mask_of(call) in (None, mask)
    if call.op in RESHAPES:
        return axis is not None and call.x.shape[:axis].numel() == call.out.shape[: _row_axis(call.out)].numel()
    if call.op in _ON_LAST_AXIS:
        normed = len(call[1]) if isinstance(call[1], list) else 1
        return (
            axis is not None
            and axis < call.x.dim() - normed
            and all(_row_axis(value) is None for value in call.inputs[1:])
        )
    if call.op in _ON_NAMED_AXES:
        named = tree_leaves(call["dim"])
        return (
            axis is not None
            and None not in named
            and axis not in [dim % call.inputs[0].dim() for dim in named or [axis]]
        )
    return call.op in _ON_EACH_VALUE or torch.Tag.pointwise in call.op.tags


def _target_axis(call: Call) -> int | None:
    """Where the written values have their rows, counted from the end."""
    values = call["source" if call.op is aten.index_add.default else "values"]
    axis = _row_axis(values)
    return None if axis is None else axis - values.dim()


def _make_dense(editor: Editor, picked: list[Node], mask: Node) -> None:
    cells = torch.ones(editor.value(mask).shape).nonzero()
    axes = {node: _target_axis(call) for node in picked if (call := Call.of(node, editor)) and call.op in _WRITES}
    valid = editor.add_call(aten.ne.Scalar, (mask, 0), {}, before=picked[0], like=picked[0])
    checks = [node for node in picked if _only_checks_count(editor, node)]
    for node in picked:
        if node not in checks:
            node.args = map_arg(node.args, lambda operand: len(cells) if operand in checks else operand)
    for node in reversed(checks):
        editor.graph.erase_node(node)
    for node in picked:
        if not is_alive(node):
            continue
        call = Call.of(node, editor)
        if call and _mask_of(call):
            columns = [
                editor.add_constant(positions, node)
                for positions in ([cells] if call.op is aten.nonzero.default else cells.unbind(1))
            ]
            if call.op in _FINDS:
                editor.replace(node, columns[0] if call.op is aten.nonzero.default else columns)
                continue
            node.update_arg(1, [*[None] * call.operand(1).index(mask), *columns])
        node.target = aten.reshape.default if node.target is aten.view.default else node.target
        editor.refresh(node)
        if axis := axes.get(node):
            _write_picked_rows(editor, node, valid, axis)


def _write_picked_rows(editor: Editor, node: Node, valid: Node, axis: int) -> None:
    def add(op: Any, *args: Any) -> Node:
        return editor.add_call(op, args, {}, before=node, like=node)

    def masked(values: Node) -> Node:
        return add(aten.where.ScalarOther, valid, values, 0)

    valid = add(aten.reshape.default, valid, resized([1] * -axis, 0, -1))
    position = 3 if node.target is aten.index_add.default else 2
    values: Any = node.args[position]
    if position == 3 or any(node.args[3:]):
        node.update_arg(position, masked(values))
        return
    # A row that was not picked may aim at the same place as one that was, so they are added up.
    zeros = add(aten.zeros_like.default, node.args[0])
    total, hits = (
        add(aten.index_put.default, zeros, node.args[1], masked(updates), True)
        for updates in (values, add(aten.ones_like.default, values))
    )
    editor.replace(node, add(aten.where.self, add(aten.gt.Scalar, hits, 0.5), total, node.args[0]))
