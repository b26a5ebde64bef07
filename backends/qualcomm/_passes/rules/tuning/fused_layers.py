"""Layers that compute several results at once, as a `qkv` projection or the gate and value of an MLP do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...engine import Call, Editor, graph_rule
from ...ops import RESHAPES, RESHAPES_AND_PERMUTES, aten
from ..shapes import resized

_FEATURE_AXIS = {aten.linear.default: -1, aten.conv2d.default: -3}
_NARROWEST = 32  # features; a layer with fewer leaves its tiles partly empty


class _Piece(NamedTuple):
    """A slice that keeps some features of a layer, and each reshape or permute before it with what it would give."""

    cut: Call
    features: Tensor
    moves: list[tuple[Call, list[int]]]


def _kept_before_reshape(reshape: Call, axis: int, kept: Tensor) -> tuple[int, Tensor] | None:
    """The axis of its input that holds `axis` of its output, and the positions on it that are `kept` there."""
    shape, leading = reshape.out.shape, math.prod(reshape.out.shape[:axis])
    for source, size in enumerate(reshape.x.shape):
        outer, rest = divmod(leading, math.prod(reshape.x.shape[:source]))
        if outer and not rest and size % (outer * shape[axis]) == 0:
            return source, torch.arange(size).view(outer, shape[axis], -1)[:, kept].flatten()
    return None


def _piece(layer: Call, path: Sequence[Call], cut: Call) -> _Piece | None:
    """Follows a slice back along the moves of `path`. None unless it selects along the layer's features."""
    axis = cut["dim"] % cut.rank
    kept = torch.arange(cut.x.shape[axis])[cut["start"] : cut["end"] : cut["step"]]
    moves: list[tuple[Call, list[int]]] = []
    for move in reversed(path):
        moves.insert(0, (move, resized(move.out.shape, axis, len(kept))))
        if move.op not in RESHAPES:
            axis = move[1][axis] % move.rank
        elif before := _kept_before_reshape(move, axis, kept):
            axis, kept = before
        else:
            return None
    return _Piece(cut, kept, moves) if axis - layer.out.dim() == _FEATURE_AXIS[layer.op] else None


def _pieces(layer: Call, path: Sequence[Call] = ()) -> list[_Piece | None]:
    """One for each reader past the moves. None stands for one that is no such slice."""
    found: list[_Piece | None] = []
    for reader in (path[-1] if path else layer).consumers:
        is_plain = reader and not reader.symbolic and reader.precision == layer.precision
        if reader and is_plain and reader.op in RESHAPES_AND_PERMUTES:
            found += _pieces(layer, [*path, reader])
        else:
            found.append(
                _piece(layer, path, reader) if reader and is_plain and reader.op is aten.slice.Tensor else None
            )
    return found


def can_be_split(layer: Call) -> bool:
    """Whether the layer's weights are stored and its own. Weights that another layer shares would be stored twice."""
    is_stored = all(layer.operand(name) is None or layer.constant(name) is not None for name in ("weight", "bias"))
    is_own = len(layer.operand("weight").users) == 1
    return is_stored and is_own and layer.get("groups", 1) == 1 and not layer.symbolic and layer.out.numel() > 0


def _usually_pays(layer: Call, pieces: Sequence[_Piece]) -> bool:
    """A slice of a convolution's channels is free, unless they were regrouped into heads."""
    is_regrouped = all(piece.cut.x.shape[piece.cut["dim"]] < len(layer[1]) for piece in pieces)
    is_wide = all(len(piece.features) >= _NARROWEST for piece in pieces)
    return is_wide and (is_regrouped or layer.op is aten.linear.default)


def layer_of_features(editor: Editor, layer: Call, features: Tensor | slice) -> Node:
    """Adds a copy of the layer that computes only those output features."""
    args = list(layer.node.args)
    for position, data in ((1, layer.constant("weight")), (2, layer.constant("bias"))):
        if data is not None:
            args[position] = editor.add_constant(data.detach()[features], layer.node)
    return editor.add_call(layer.node.target, tuple(args), dict(layer.node.kwargs), layer.node, layer.node)


def _own_layer(editor: Editor, layer: Call, piece: _Piece) -> Node:
    """What the slice gives, from a layer of its features alone."""
    node = layer_of_features(editor, layer, piece.features)
    for move, shape in piece.moves:
        step = (aten.reshape.default, shape) if move.op in RESHAPES else (aten.permute.default, move[1])
        node = editor.chain(node, [step], piece.cut.node, move.node)
    return node


@graph_rule
def split_layer(editor: Editor) -> None:
    """A layer whose result is only taken apart becomes one layer for each part, so that nothing is sliced.

    Before: q, k, v = linear(x, weight).chunk(3, -1)
    After:  q, k, v = linear(x, weight_q), linear(x, weight_k), linear(x, weight_v)
    """
    for node in [node for op in _FEATURE_AXIS for node in editor.graph.find_nodes(op="call_function", target=op)]:
        layer = Call.of(node, editor)
        readers = _pieces(layer) if layer and can_be_split(layer) else []
        pieces = [piece for piece in readers if piece]
        if layer is None or not pieces or len(pieces) < len(readers):
            continue
        widths = [len(piece.features) for piece in pieces]
        if min(widths) and sum(widths) <= len(layer[1]) and layer.pays("split_layer", _usually_pays(layer, pieces)):
            editor.fired("split_layer", node)
            for piece in pieces:
                editor.replace(piece.cut.node, _own_layer(editor, layer, piece))
