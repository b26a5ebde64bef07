"""Finds the tensors that hold the same channels, from the layers that write them to the layers that read them.

The basis of such a space is free: the writers' weights can change it, and the readers' weights change it back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from .._passes.engine import Call, Editor
from .._passes.ops import CONVOLUTIONS, NORMS, REDUCTIONS, RESHAPES, aten, is_barrier, is_float, overloads
from .._passes.origin import is_kept_on_cpu, stamp
from .._passes.rows import READ_ROWS
from .._passes.rules.shapes import axis_before_reshape
from ..capture.widened import changed_rows

_WINDOWS = overloads(aten.avg_pool2d.default, aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec)
_ALONG_AN_AXIS = overloads(aten.slice.Tensor, aten.index_select.default)
_KEEP_A_POSITIVE_FACTOR = overloads(aten.relu.default, aten.leaky_relu.default)

ChannelAxes = dict[Node, int]  # the axis of the channels in each tensor, counted from the end
Change = Callable[[Tensor], Tensor]  # of channels on the last axis


@dataclass
class Space:
    """The tensors that hold the same channels, with the layers and norms that read them.

    `written` has each stored operand that holds the channels: its call, its node and its axis.
    """

    axes: ChannelAxes = field(default_factory=dict)
    written: list[tuple[Node, Node, int]] = field(default_factory=list)
    readers: list[Call] = field(default_factory=list)
    norms: list[Call] = field(default_factory=list)


def spaces(editor: Editor, mixes: bool) -> Iterator[Space]:
    """Yields the spaces whose basis can change: by a rotation with `mixes`, and else by a positive factor per
    channel.
    """
    visited = set[Node]()
    for node in list(editor.graph.nodes):
        call = Call.of(node, editor)
        axis = call and (-1 if call.op in NORMS and not mixes else layer_axis(call))
        if axis and node not in visited:
            space = Space()
            is_closed = _grow(editor, space, node, axis, mixes)
            visited |= space.axes.keys()
            if is_closed and space.readers:
                yield space


def layer_axis(call: Call) -> int | None:
    """Returns the axis of the channels of a layer that does not share its weights, and else None."""
    if call.op not in CONVOLUTIONS | {aten.linear.default} or not _owns(call, *_stored_operands(call)):
        return None
    return 1 - call[1].dim() if call["bias"] is None or call["bias"].shape == call[1].shape[:1] else None


def change_writers(editor: Editor, space: Space, change: Change) -> None:
    """Applies the change of basis to every stored operand that writes the space."""
    for node in space.axes:
        stamp(node, has_other_basis=True)
    for call, operand, axis in space.written:
        change_channels(editor, call, operand, axis, change)


def change_channels(editor: Editor, call: Node, operand: Node, axis: int, change: Change) -> None:
    """Applies the change of basis to a stored operand, which has its channels on `axis`."""
    replace_data(
        editor, call, operand, changed_rows(data_of(editor, operand).movedim(axis, -1), change).movedim(-1, axis)
    )


def replace_data(editor: Editor, call: Node, operand: Node, data: Tensor) -> None:
    """Gives the call a new constant in place of a stored operand. The old tensor may be the caller's, so it stays as it
    is.
    """
    call.replace_input_with(operand, editor.add_constant(data.to(editor.value(operand).dtype), call))
    editor.erase_unused([operand])


def data_of(editor: Editor, operand: Node) -> Tensor:
    """Returns the data of a stored operand, in float32."""
    data = editor.constant(operand)
    assert data is not None
    return data.detach().float()


def _grow(editor: Editor, space: Space, start: Node, axis: int, mixes: bool) -> bool:
    """Whether all that writes or reads the space can follow a change."""
    waiting, is_closed = [(start, axis)], True
    while waiting:
        node, axis = waiting.pop()
        if node in space.axes:
            is_closed &= space.axes[node] == axis
            continue
        space.axes[node], call = axis, Call.of(node, editor)
        if call is None or call.symbolic or is_kept_on_cpu(node) or not call.quantized or not is_float(call.out):
            is_closed = False
            continue
        if (operands := _written_by(call, axis, mixes)) is None:
            operands = _carried_from(call, axis, mixes)
            space.norms += [call] * (call.op in NORMS)
        is_closed &= operands is not None
        for operand, operand_axis in (operands or {}).items():
            if editor.constant(operand) is None:
                waiting.append((operand, operand_axis))
            else:
                space.written.append((node, operand, operand_axis))
        for reader in call.consumers:
            if reader and layer_axis(reader) == axis and not (mixes and reader.get("groups", 1) > 1):
                space.readers.append(reader)
            elif reader and (later := _carried_to(reader, node, axis, mixes)):
                waiting.append((reader.node, later))
            else:
                is_closed = False
    return is_closed


def _stored_operands(call: Call) -> list[Node]:
    return [operand for name in ("weight", "bias") if (operand := call.operands.get(name)) is not None]


def _owns(call: Call, *operands: Node) -> bool:
    """Weights that other layers share would be stored twice."""
    is_stored = all(call.data_of(operand) is not None for operand in operands)
    return bool(operands) and is_stored and len(operands[0].users) == 1 and not is_kept_on_cpu(call.node)


def _written_by(call: Call, axis: int, mixes: bool) -> ChannelAxes | None:
    """The stored operands with a row for each channel, if the call makes its channels from them."""
    stored = _stored_operands(call)
    if layer_axis(call) == axis and not (mixes and call.get("groups", 1) > 1):
        return {operand: -call.value_of(operand).dim() for operand in stored}
    is_norm = call.op in NORMS and len(call[1]) == 1 and call["weight"] is not None and not mixes
    if axis == -1 and (is_norm or call.op is aten.embedding.default) and _owns(call, *stored):
        return dict.fromkeys(stored, -1)
    if axis == -1 and call.op is READ_ROWS and _owns(call, call.operand(0)):
        return {call.operand(0): -1}
    return None


def _carried_to(call: Call, operand: Node, axis: int, mixes: bool) -> int | None:
    axes = range(-call.out.dim(), 0) if is_float(call.out) and not call.symbolic else ()
    return next(
        (candidate for candidate in axes if (_carried_from(call, candidate, mixes) or {}).get(operand) == axis), None
    )


def _carried_from(call: Call, axis: int, mixes: bool) -> ChannelAxes | None:
    """The operands whose change of basis comes out of the call as it went in."""
    rank, first = call.out.dim(), call.node.args[0] if call.node.args else None
    if call.op in (aten.add.Tensor, aten.sub.Tensor, aten.cat.default):
        terms: Any = call.operand(0) if call.op is aten.cat.default else call.node.args[:2]
        is_along_channels = call.op is aten.cat.default and call["dim"] % rank == axis % rank
        is_whole = all(_has_channels(call, term, axis) for term in terms)
        return dict.fromkeys(terms, axis) if is_whole and not is_along_channels else None
    if call.op is aten.mul.Tensor:
        return _factor(call, axis, mixes)
    if not isinstance(first, Node):
        return None
    if call.op is aten.permute.default:
        return {first: call[1][axis] % rank - rank}
    if call.op in RESHAPES:
        return {first: before} if (before := axis_before_reshape(call.x.shape, call.out.shape, axis)) else None
    if call.op in REDUCTIONS and (not mixes or call.op in (aten.sum.dim_IntList, aten.mean.dim)):
        reduced = {dim % call.rank for dim in call["dim"] or range(call.rank)}
        kept = [dim for dim in range(call.rank) if call["keepdim"] or dim not in reduced]
        return None if kept[axis] in reduced else {first: kept[axis] - call.rank}
    keeps = (
        is_barrier(call.node)
        or (call.op in _KEEP_A_POSITIVE_FACTOR and not mixes)
        or (axis < -2 and (call.op in _WINDOWS or (call.op is aten.max_pool2d.default and not mixes)))
        or (call.op in _ALONG_AN_AXIS and call["dim"] % rank != axis % rank)
        or (call.op is aten.pad.default and not call["value"] and not any(call[1][-2 * axis - 2 : -2 * axis]))
        or (mixes and call.op in NORMS and axis == -1 and len(call[1]) == 1)
    )
    return {first: axis} if keeps else None


def _has_channels(call: Call, operand: object, axis: int) -> bool:
    value = call.value_of(operand) if isinstance(operand, Node) else None
    return is_float(value) and value.dim() >= -axis and value.shape[axis] == call.out.shape[axis]


def _factor(call: Call, axis: int, mixes: bool) -> ChannelAxes | None:
    """A rotation passes a factor that all channels share. A scale passes any, on the side that is no gate."""
    sides = [
        argument
        for argument in call.node.args[:2]
        if isinstance(argument, Node) and _has_channels(call, argument, axis)
    ]
    if len(sides) == 2 and (mixes or sides[0] is sides[1]):
        return None

    def preference(side: Node) -> tuple[int, bool]:
        writer = call.call_of(side)
        return call.value_of(side).numel(), writer is not None and layer_axis(writer) is not None

    return {max(sides, key=preference): axis} if sides else None
