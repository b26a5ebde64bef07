"""Attention with several heads, from its projections to where the heads are concatenated."""

import functools
import math

from torch.fx import Node
from torch.fx.node import map_arg

from ...engine import Call, Editor, graph_rule
from ...engine.editor import is_alive
from ...ops import RESHAPES, RESHAPES_AND_PERMUTES, aten, is_barrier
from ..checks import behind, repeats_blocks
from ..conv_geometry import TILE_DEPTH
from ..shapes import resized
from .fused_layers import can_be_split, layer_of_features
from .independent_axes import ALONG_AN_AXIS, Axes, operand_axes

_MOVES_FEATURES = RESHAPES_AND_PERMUTES | {aten.slice.Tensor}
_TILE_WIDTH = 4
_LONG, _LONG_IN_8_BITS = 768, 48  # tokens, from which fp16 and 8 bits gain too
_WINDOWS, _WINDOWS_IN_16_BITS = 16, 4  # a batch from which any length gains


def _repetition(reshape: Call, axis: int) -> list[Call]:
    """The expand and the reshape before it, if they repeat each head of keys or values for a group of queries."""
    expand, shape = reshape.producer(0, [aten.expand.default]), reshape.out.shape
    split = expand and expand.producer(0, RESHAPES)
    if not expand or not split or split.x.dim() != len(shape):
        return []
    repeats_heads = repeats_blocks(expand, shape[axis:][1:].numel())
    is_own = expand.has_one_consumer and split.has_one_consumer
    return [expand, split] if repeats_heads and is_own and resized(split.x.shape, axis) == resized(shape, axis) else []


def _reshaped_from(reshape: Call, axis: int) -> Axes | None:
    before, after = reshape.x.shape, reshape.out.shape
    layer = behind(reshape.producer(), _MOVES_FEATURES)
    if layer and layer.op is aten.linear.default:  # up to here, one axis may hold the heads and their features
        holding = (
            candidate
            for candidate in range(-len(before), 0)
            if math.prod(before[candidate:]) == math.prod(after[axis:])
        )
        if (before_axis := max(holding, default=0)) and before[before_axis] % after[axis] == 0:
            return {reshape.operand(0): before_axis}
    if moves := _repetition(reshape, axis):
        return {moves[-1].operand(0): axis}
    return operand_axes(reshape, axis)


def _operand_axes(call: Call, axis: int) -> Axes | None:
    """Of the operands that differ by head. None if the call mixes its heads, or may."""
    if call.op is aten.linear.default:
        return {} if axis == -1 and can_be_split(call) else None
    if call.op in RESHAPES:
        return _reshaped_from(call, axis)
    are_rows = call.op is aten.matmul.default and axis == -2
    return None if are_rows or is_barrier(call.node) else operand_axes(call, axis)


def _region(last: Call, axis: int) -> Axes | None:
    """All that leads to `last` head by head, if it starts at linear layers and constants and nothing else reads it."""
    axes, waiting, inside = {last.node: axis}, [last.node], {last.node}
    while waiting:
        node = waiting.pop()
        if last.data_of(node) is not None:
            continue
        call = last.call_of(node)
        is_plain = call is not None and not call.symbolic and call.precision == last.precision
        operands = _operand_axes(call, axes[node]) if call and is_plain else None
        if operands is None or any(
            axes.get(operand, operand_axis) != operand_axis for operand, operand_axis in operands.items()
        ):
            return None
        waiting += [operand for operand in operands if operand not in axes]
        axes |= operands
        moves = _repetition(call, axes[node]) if call and call.op in RESHAPES else []
        inside |= {node, *(move.node for move in moves)}
    computed = (node for node in axes if node is not last.node and last.data_of(node) is None)
    return axes if all(user in inside for node in computed for user in node.users) else None


def _heads(editor: Editor, last: Call, axes: Axes) -> list[Node]:
    """What `last` gives for each head, with no axis for the heads."""
    place = last.node

    @functools.cache
    def shared(node: Node, axis: int) -> Node:
        shape = editor.value(node).shape
        if len(shape) < -axis:
            return node
        if (data := editor.constant(node)) is not None:
            return editor.add_constant(data.squeeze(axis), place)
        return editor.chain(node, [(aten.reshape.default, resized(shape, axis))], place, node)

    @functools.cache
    def head(node: Node, index: int, count: int) -> Node:
        axis, call = axes[node], Call.of(node, editor)
        if call is None:
            return editor.add_constant(last.data_of(node).select(axis, index), place)  # type: ignore[union-attr]
        if call.op is aten.linear.default:
            features = len(call[1]) // count
            return layer_of_features(editor, call, slice(index * features, (index + 1) * features))
        rank, by_head = call.out.dim(), _operand_axes(call, axis) or {}
        left = [call.out.shape[axis] // count] * (call.out.shape[axis] > count)  # of an axis that has features too
        if call.op in RESHAPES:
            [(source, head_axis)] = by_head.items()
            groups = editor.value(source).shape[head_axis] if _repetition(call, axis) else count
            piece, shape = head(source, index * groups // count, groups), resized(call.out.shape, axis, *left)
            is_same = list(editor.value(piece).shape) == shape
            return piece if is_same else editor.chain(piece, [(aten.reshape.default, shape)], place, node)
        args = list(
            map_arg(
                node.args, lambda operand: head(operand, index, count) if operand in by_head else shared(operand, axis)
            )
        )
        if call.op is aten.permute.default and not left:
            kept = [dim % rank for dim in resized(call[1], axis)]
            args[1] = [sorted(kept).index(dim) for dim in kept]
            if kept == sorted(kept):
                return args[0]  # type: ignore[return-value]
        elif call.op in ALONG_AN_AXIS and not left:
            args[1:2] = [call[1] % rank - (call[1] % rank > axis % rank)]
        return editor.add_call(node.target, tuple(args), dict(node.kwargs), place, node)

    count = last.out.shape[-2]
    return [head(last.node, index, count) for index in range(count)]


def _merges_heads(permute: Call) -> bool:
    if permute.symbolic or permute.rank != 4:
        return False
    return [dim % 4 for dim in permute[1]] == [0, 2, 1, 3] and permute.out.shape[2] > 1 and permute.out.numel() > 0


def _usually_pays(merged: Call, axes: Axes) -> bool:
    batch, queries, _, width = merged.out.shape
    keys = max((merged.value_of(node).shape[-1] for node in axes if node.target is aten.softmax.int), default=0)
    gains = merged.precision.activation_bits == 16 or min(queries, keys) >= (
        _LONG_IN_8_BITS if merged.quantized else _LONG
    )
    has_windows = batch >= (_WINDOWS_IN_16_BITS if merged.precision.activation_bits == 16 else _WINDOWS)
    return width % TILE_DEPTH == 0 and (has_windows or (queries % _TILE_WIDTH == 0 and gains))


@graph_rule
def heads_apart(editor: Editor) -> None:
    """Each head gets its own projections and products, so that only its keys are transposed.

    Before: attention(split_heads(q(x)), ...).transpose(1, 2).flatten(2)
    After:  cat([attention(q_h(x), k_h(x), v_h(x)) for each head h], -1)
    """
    for node in editor.graph.find_nodes(op="call_function", target=aten.permute.default):
        merged = Call.of(node, editor) if is_alive(node) else None
        axes = _region(merged, -2) if merged and _merges_heads(merged) else None
        attends = any(node.target is aten.matmul.default for node in axes or ())
        if merged and axes and attends and merged.pays("heads_apart", _usually_pays(merged, axes)):
            editor.fired("heads_apart", node)
            side_by_side = editor.add_call(aten.cat.default, (_heads(editor, merged, axes), 2), {}, node, node)
            split = aten.reshape.default, list(merged.out.shape)
            editor.replace(node, editor.chain(side_by_side, [split], node, node))
