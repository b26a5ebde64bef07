"""Removes what other rules leave behind."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ... import origin
from ...engine import Call, Editor, builtin, graph_rule
from ...internals import OpOverload
from ...ops import ELEMENTWISE, NATIVE, RESHAPES, aten
from ..checks import broadcasts_both, first_operand, only_reshapes
from ..legalize.complex import made_of
from ..shapes import at_rank, part

_PERMUTE = [aten.permute.default]


def _source(call: Call) -> Any:
    before = call.producer()
    assert before is not None
    return before.operand(0)


@builtin(
    RESHAPES,
    when=lambda call: call.producer(0, RESHAPES),
    operands=lambda call: (_source(call), list(call.out.shape)),
    moves_data=True,
)
def merge_reshapes(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Merges two reshapes.

    Before: x.reshape(a).reshape(b)
    After:  x.reshape(b)
    """
    return x if list(x.shape) == shape else x.reshape(shape)


def _combined_order(call: Call) -> tuple[Any, ...]:
    before = call.producer()
    assert before is not None
    return before.operand(0), [before[1][axis] % call.rank for axis in call[1]]


@builtin(_PERMUTE, when=lambda call: call.producer(0, _PERMUTE), operands=_combined_order, moves_data=True)
def merge_permutes(x: Tensor, order: list[int]) -> Tensor:
    """Merges two permutes.

    Before: x.permute(a).permute(b)
    After:  x.permute([a[axis] for axis in b])
    """
    return x if order == sorted(order) else x.permute(order)


@builtin(
    _PERMUTE,
    when=lambda call: call.x.shape == call.out.shape and only_reshapes(call),
    operands=first_operand,
    moves_data=True,
)
def idle_permute(x: Tensor) -> Tensor:
    """Drops a permute that only swaps axes of size 1, as of one head and one token.

    Before: x.permute(0, 2, 1, 3), for a shape of (1, 1, 1, 64)
    After:  x
    """
    return x


def _only_spreads(call: Call) -> list[Any] | None:
    """The call's arguments without the expands that broadcasting makes needless, if there are any."""
    found = [call.producer(index, [aten.expand.default]) for index in range(len(call.node.args))]
    if not any(found) or len(call.inputs) < 2:
        return None
    shapes = [
        producer.x.shape if producer else getattr(call[index], "shape", ()) for index, producer in enumerate(found)
    ]
    if torch.broadcast_shapes(*shapes) != call.out.shape or broadcasts_both(call, shapes):
        return None
    return [
        producer.operand(0) if producer else argument for producer, argument in zip(found, call.node.args, strict=True)
    ]


@builtin(ELEMENTWISE, when=lambda call: not call.node.kwargs and _only_spreads(call), operands=_only_spreads)
def drop_expands(*args: Any, op: Any) -> Tensor:
    """Drops an expand before an elementwise operator, which broadcasts by itself.

    Before: x + y.expand(x.shape)
    After:  x + y
    """
    return op(*args)


@graph_rule
def share_repeats(editor: Editor) -> None:
    """Computes a repeated slice, reshape or other call once.

    Before: f(x[:4]), g(x[:4])
    After:  y = x[:4]; f(y), g(y)
    """
    seen: dict[Any, Node] = {}
    for node in list(editor.graph.nodes):
        call = Call.of(node, editor)
        if (
            not call
            or call.op not in NATIVE
            or not isinstance(call.out, Tensor)
            or not call.inputs
            or None in call.consumers
        ):
            continue
        # Each use of a mask has its own symbol for its count. If they share the mask, the next trace never ends.
        is_counted = any(user.meta.get("unbacked_bindings") for user in node.users)
        if torch.Tag.nondeterministic_seeded not in call.op.tags and not (is_counted or origin.is_kept_on_cpu(node)):
            first = seen.setdefault((call.op, call.precision, repr((node.args, node.kwargs))), node)
            if first is not node:
                editor.replace(node, first)


def operands_before(call: Call) -> tuple[Any, ...]:
    """For `operands=`: the arguments of the call that computes the first argument."""
    return call.operand(0).args


@builtin(aten.real, aten.imag, when=made_of, operands=operands_before, moves_data=True)
def complex_parts(real: Tensor, imag: Tensor, *, op: OpOverload, out: Tensor) -> Tensor:
    """Takes a part of a complex value from where it was made.

    Before: complex(a, b).real
    After:  a
    """
    return (real if op is aten.real.default else imag).expand(out.shape)


@builtin(aten.expand.default, when=lambda call: call.x.dim() < call.out.dim(), moves_data=True)
def expand_rank(x: Tensor, size: Sequence[int], *, out: Tensor) -> Tensor:
    """Gives an expand's input the rank of its output.

    Before: x.expand(2, 3, 4), for x of rank 1
    After:  x.reshape(1, 1, 4).expand(2, 3, 4)
    """
    return at_rank(x, out.dim()).expand(out.shape)


def _pieces_kept(call: Call) -> tuple[Any, ...] | None:
    """The parts of an assignment's pieces that a slice keeps."""
    joined = call.producer(0, [aten.cat.default])
    if not joined or "slice_assignment" not in origin.rules_of(joined.node) or call["step"] != 1:
        return None
    axis = call["dim"] % call.rank
    if joined["dim"] % call.rank != axis or not call.out.numel():
        return None
    start, stop, _ = slice(call["start"], call["end"]).indices(call.x.shape[axis])
    pieces, offset = [], 0
    for piece in joined.operand(0):
        size = call.value_of(piece).shape[axis] if call.value_of(piece).numel() else 0
        if max(start - offset, 0) < min(stop - offset, size):
            pieces.append((piece, max(start - offset, 0), min(stop - offset, size)))
        offset += size
    return pieces, axis


@builtin(
    aten.slice.Tensor,
    when=_pieces_kept,
    operands=_pieces_kept,
    moves_data=True,
    measure=lambda call: call.bounds(0).depth,
)
def slice_of_assignment(pieces: Sequence[tuple[Tensor, int, int]], axis: int) -> Tensor:
    """Reads a slice from the values that were assigned, so that several assignments are one cat.

    Before: cat([a, b, c])[: len(a)]
    After:  a
    """
    parts = [part(piece, axis, start, stop) for piece, start, stop in pieces]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _both_pads(call: Call) -> tuple[Any, ...] | None:
    first = call.producer(0, [aten.pad.default])
    if not first or first.symbolic or not first["mode"] == call["mode"] == "constant":
        return None
    if (first["value"] or 0) != (call["value"] or 0) or min(*first[1], *call[1]) < 0:
        return None
    return first.operand(0), list(map(sum, itertools.zip_longest(first[1], call[1], fillvalue=0))), call["value"]


@builtin(aten.pad.default, when=_both_pads, operands=_both_pads, moves_data=True)
def merge_pads(x: Tensor, amounts: list[int], value: float | None) -> Tensor:
    """Merges two constant pads that have the same fill.

    Before: pad(pad(x, [1, 0]), [0, 2])
    After:  pad(x, [1, 2])
    """
    return aten.pad(x, amounts, "constant", value)
