"""Faults of operators that move data."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, builtin, fault
from ...internals import OpOverload
from ...ops import ELEMENTWISE, MERGES, MOVES, PRODUCTS, RESHAPES, RESHAPES_AND_PERMUTES, aten, is_barrier
from ...precision import INT8, INT16
from ..checks import first_operand, only_reshapes, wants_channels_last
from ..decompose.indexing import wrap
from ..decompose.scatter import is_plain_put
from ..shapes import along, around, barrier, cat_with_barriers, indices, within_limit

_LONGEST_TOPK = 1 << 16


def _scatter_is_at_risk(call: Call) -> bool:
    """It stays for the usual cache, and where the table of a select would be large."""
    if call["accumulate"] or not is_plain_put(call):
        return False
    axis = len(call[1]) - 1
    leading, longest = call.x.shape[:axis].numel(), max(call.x.shape[axis + 1 :], default=0)
    if call.is_mutable_buffer(0) or call.x.shape[axis] * len(call[1][-1]) > 1 << 20:
        return leading > 128 or longest > 1024 or axis == 3
    return True


@fault(
    "Assignment by index fails or is wrong on many shapes",
    "x = randn(2, 4, 2, 9); i = tensor([3, -1]); y = randn(2, 4, 2, 2); x.index_copy(3, i.abs(), y)",
)
@builtin(aten.index_put.default, when=_scatter_is_at_risk, moves_data=True)
def put_by_select(x: Tensor, index: Sequence[Any], values: Tensor, accumulate: bool) -> Tensor:
    """Stock's ScatterNd fails or is wrong on many shapes: selects, up to a limit.

    Before: x[index] = values
    After:  where(is_written, values[writer of each row], x)
    """
    axis, count = len(index) - 1, len(index[-1])
    within_limit(x.shape[axis] * count, "the one-hot table")
    hits = indices(x.shape[axis])[:, None] == wrap(index[-1], x.shape[axis])[None]
    writer = torch.where(hits, indices(count)[None], -1).amax(1)
    values = values.index_select(axis, writer.clamp(min=0)) if count > 1 else values
    return torch.where(along(writer >= 0, axis, x.dim()), values, x)


def _gathers_from_odd_rows(call: Call) -> bool:
    if call.rank < 2 or call["dim"] % call.rank != call.rank - 1 or not call.x.is_floating_point():
        return False
    return call.x.shape[-1] % 2 == 1 and call.x.shape[:-1].numel() > 1 and call["index"].numel() >= 256


@fault(
    "256 or more values gathered from rows of an odd length are wrong, as in a 1-D resize",
    "x = randn(1, 3, 101); F.interpolate(x, 333)",
    INT8,
)
@builtin(aten.index_select.default, when=_gathers_from_odd_rows, moves_data=True)
def gather_from_odd_rows(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """In 8 bits that kernel misreads a row that begins at an odd byte: adds a column.

    Before: x.index_select(-1, index)
    After:  cat([x, x[..., :1]], -1).index_select(-1, index)
    """
    return torch.cat([x, x[..., :1]], -1).index_select(dim, index)


def _is_plane(x: Tensor) -> bool:
    return x.dim() == 5 and x.shape[0] == x.shape[1] == x.shape[4] == 1 and x.is_floating_point()


def _makes_column_of_plane(call: Call) -> bool:
    if call.out.dim() not in (2, 3, 4) or call.out.shape[-1] != 1:
        return False
    joins_pairs = call.x.shape[3:] == (2, 1) and call.out.shape[-2] > 1 and call.x.is_floating_point()
    return joins_pairs or (_is_plane(call.x) and call.out.shape[0] > 1)


def _makes_matrix_of_column(call: Call) -> bool:
    is_column = call.x.dim() == 5 and call.x.shape[0] == call.x.shape[4] == 1 and call.x.is_floating_point()
    return is_column and call.out.dim() in (2, 3) and call.out.shape[-1] == call.x.shape[3] > 1


def _makes_plane_of_image(call: Call) -> bool:
    return _is_plane(call.out) and call.x.dim() == 4 and call.x.shape[3] == 1 and wants_channels_last(call.producer())


@fault(
    "The compiler fails on a reshape from a plane at rank 5 to a column",
    "x = randn(1, 1, 5, 2, 1); x.sigmoid().reshape(10, 1) + randn(10, 1)",
    when=_makes_column_of_plane,
)
@fault(
    "The same from a convolution's result of one column to such a plane",
    "x = randn(1, 12, 7, 1); nn.Conv2d(12, 12, 1)(x).unsqueeze(1)",
    INT8 + INT16,
    when=_makes_plane_of_image,
)
@fault(
    "The same from one column of a volume to a matrix, before a product",
    "x = randn(1, 16, 2, 4, 7); nn.Linear(4, 4)(x[..., 3].reshape(32, 4))",
    INT8 + INT16,
    when=_makes_matrix_of_column,
)
@builtin(RESHAPES, when=lambda call: call.rank == 5, operands=first_operand)
def column_of_plane(x: Tensor, *, out: Tensor) -> Tensor:
    """The compiler takes this reshape for a Transpose that it cannot create: goes by way of a vector, and a barrier.

    Before: plane.reshape(-1, 1)
    After:  barrier(plane.flatten()).reshape(-1, 1)
    """
    return barrier(x.flatten()).reshape(out.shape)


def _makes_plane_of_two_rows(call: Call) -> bool:
    is_rows = call.x.shape == call.out.shape[2:4]
    return _is_plane(call.out) and call.out.shape[2] == 2 and call.out.shape[3] % 32 == 0 and not is_rows


@fault(
    "The simulator crashes on a reshape to such a plane if it has two rows of 32, 64 or more such values",
    "x = randn(128); x.sin().reshape(1, 1, 2, 64, 1)",
)
@builtin(RESHAPES, when=_makes_plane_of_two_rows, operands=first_operand)
def plane_of_two_rows(x: Tensor, *, out: Tensor) -> Tensor:
    """Reshapes by way of a matrix of those two rows, and a barrier.

    Before: x.reshape(1, 1, 2, 64, 1)
    After:  barrier(x.reshape(2, 64)).reshape(1, 1, 2, 64, 1)
    """
    return barrier(x.reshape(2, -1)).reshape(out.shape)


def _regroups_a_square_signal(call: Call) -> bool:
    layout = call.producer(0, [aten.permute.default])
    if layout is None or layout.rank not in (3, 4) or only_reshapes(layout) or not call.out.is_floating_point():
        return False
    channels, height, width = layout.x.shape[-3:]
    return height == 1 and channels == width and call.out.shape[-2:] != (width, width)


@fault(
    "A transpose of a signal with as many channels as steps is dropped if a reshape follows",
    "x = randn(1, 16, 1, 16); x.permute(0, 2, 3, 1).flatten().sin()",
)
@builtin(RESHAPES, when=_regroups_a_square_signal, operands=first_operand, moves_data=True)
def reshape_of_square_signal(x: Tensor, *, out: Tensor) -> Tensor:
    """The compiler takes the reshape for the inverse transpose: puts a barrier between them.

    Before: x.permute(order).flatten()
    After:  barrier(x.permute(order)).flatten()
    """
    return barrier(x).reshape(out.shape)


@fault(
    "The indices of `topk` wrap at 65,536",
    "x = (ramp(1, 70000) == 69000) * 2.0 + (ramp(1, 70000) == 7); x.topk(2)[1]",
)
@builtin(
    aten.topk.default,
    when=lambda call: call.x.shape[-1:].numel() > _LONGEST_TOPK and call.uses_output(1),
    moves_data=True,
)
def long_topk(x: Tensor, k: int, dim: int, largest: bool, ordered: bool) -> tuple[Tensor, Tensor]:
    """TopK counts in 16 bits: takes the best of each piece, and the best of those.

    Before: topk(x, k)
    After:  topk(cat([topk(piece, k) for each piece of 65,536]), k)
    """
    pieces = x.split(_LONGEST_TOPK, -1)
    if sum(min(k, piece.shape[-1]) for piece in pieces) > _LONGEST_TOPK:
        raise Decline(f"the best {k:,} of each piece are more than {_LONGEST_TOPK:,} together: ask for fewer")
    best = [piece.topk(min(k, piece.shape[-1]), -1, largest) for piece in pieces]
    places = torch.cat([index.int() + number * _LONGEST_TOPK for number, (_, index) in enumerate(best)], -1)
    values, among = torch.cat([top for top, _ in best], -1).topk(k, -1, largest)
    return values, places.gather(-1, among)


def _has_rows_of_whole_vectors(call: Call) -> bool:
    size = call.x.shape[-1:].numel()
    return call["k"] > 64 and size > 512 and size % 64 == 0 and call.x.numel() > size and call.x.is_floating_point()


@fault(
    "A `topk` of more than 64 among 576, 640, 704 and so on is right only in the first row",
    "x = randn(2, 1024); x.topk(100)[0]",
    INT16,
)
@builtin(aten.topk.default, when=_has_rows_of_whole_vectors)
def topk_of_whole_vectors(x: Tensor, k: int, dim: int, largest: bool, ordered: bool) -> tuple[Tensor, Tensor]:
    """Puts a copy of the worst value before each row. Of equal values that kernel takes the later.

    Before: topk(x, k)
    After:  topk(cat([amin(x), x], -1), k), with each index less 1
    """
    worst = x.amin(-1, keepdim=True) if largest else x.amax(-1, keepdim=True)
    values, places = torch.cat([worst, x], -1).topk(k, -1, largest)
    return values, (places.int() - 1).clamp(min=0)


_PICKS = {aten.amax.default, aten.amin.default, aten.upsample_nearest2d.vec}
_COPY_INTEGERS = (MOVES - RESHAPES_AND_PERMUTES) | MERGES | _PICKS


def _cannot_rescale(call: Call) -> bool:
    if call.op not in ELEMENTWISE:
        return call.op in _COPY_INTEGERS or call.op is aten.upsample_bilinear2d.vec
    return call.out.dim() == 5 or (call.out.dim() == 1 and not is_barrier(call.node))


def _trail(call: Call, piece: Any) -> tuple[Any, bool]:
    """The value whose encoding a piece has, and whether a rescaling would reach an operator that cannot take it."""
    move, root, is_moved, is_at_risk = call.call_of(piece), None, False, False
    while move and (move.op in MOVES or _only_rescales(move)):
        root = root or (None if move.op in MOVES else piece)
        is_at_risk |= (is_moved and _cannot_rescale(move)) or (move.op is aten.index_select.default and move.rank == 5)
        piece, is_moved = move.source(0), is_moved or move.op is not aten.slice.Tensor
        move = call.call_of(piece)
    cannot_rescale = _cannot_rescale(move) if move else piece.target is operator.getitem
    is_at_risk |= move is not None and _needs_own_encoding(move)
    return root or piece, is_at_risk or (is_moved and cannot_rescale)


def _needs_own_encoding(call: Call) -> bool:
    if call.op in (aten.clamp.default, aten.hardtanh.default):
        return True  # the compiler leaves the clamp to the ends of the encoding
    if call.op in (aten.hardsigmoid.default, aten.where.self):
        return call.precision.activation_bits == 16
    if call.op in _PICKS or call.op is aten.cat.default:
        return call.rank == 5  # as if a reshape came after it
    if call.op in PRODUCTS:
        return call[1].dim() > 2 and call.out.shape[:-2].numel() > 4  # it computes those in pieces
    return call.op in (aten.log.default, aten.softmax.int)


def _only_rescales(call: Call) -> bool:
    """The compiler takes a positive factor for a change of encoding."""
    return call.op in (aten.mul.Tensor, aten.div.Tensor) and (call.number(call.operand(1)) or 0) > 0


def _with_moved_slices(call: Call) -> tuple[Any, ...] | None:
    """Pieces of one tensor share its encoding, and need no rescaling."""
    roots, flags = zip(*(_trail(call, piece) for piece in call.operand(0)), strict=True)
    is_wrong = any(flags) and len(set(roots)) > 1 and call.out.is_floating_point()
    return (call.operand(0), call["dim"], flags) if is_wrong else None


@fault(
    "A `cat` does not rescale a slice that was reshaped or moved, as in an interleaved rotary embedding",
    "x = randn(64, 16); y = randn(64, 8); torch.stack([y * 3, x[:, ::2]], -1)",
    INT16 + INT8,
)
@fault(
    "The same after a transpose", "x = randn(64, 16); y = randn(8, 64); torch.cat([y * 3, x[:, ::2].T])", INT8 + INT16
)
@fault(
    "The same for a reshaped maximum",
    "x = randn(64, 4, 6); y = randn(32, 12); torch.cat([x.amax(1).view(32, 12), y * 3], 1)",
    INT8 + INT16,
)
@fault(
    "The same for a maximum over a volume's depth, before a convolution or a pool",
    "x = randn(2, 2, 16, 12, 8); y = randn(2, 2, 12, 8); F.max_pool2d(torch.cat([x.amax(2), y * 3]), 2)",
    INT8 + INT16,
)
@fault(
    "The same for a reshaped function of a vector",
    "x = randn(480); torch.cat([x.view(1, 2, 240), x.sin().view(1, 2, 240)], 1)",
    INT8 + INT16,
)
@fault(
    "The same for a reshaped `cat`, if a piece of that was multiplied by a number",
    "x = randn(1, 32, 4, 12); (lambda y: torch.stack([y, y * 3], 1))(torch.cat([x, x.sin() * 3], 1))",
    INT8 + INT16,
)
@fault(
    "The same for what was flipped, expanded or shuffled",
    "x = randn(1, 16, 4, 16); (lambda y: torch.stack([y, y * 3], 3))(x.flip(1))",
    INT8 + INT16,
)
@fault(
    "The same for what was gathered at rank 5, before a ReLU",
    "x = randn(1, 16, 8, 8, 14); (lambda y: torch.cat([y, y.sin() * 3], 2).relu())(x.index_select(2, tensor([2, 0])))",
    INT16 + INT8,
)
@fault(
    "A `cat` gives a logarithm its own step, at which that may be a constant",
    "x = randn(2, 18); torch.cat([x.relu(), (x.abs() + 1).log()], 1)",
    INT16,
)
@fault(
    "It drops a clamp or a ReLU6 before it if another piece has a wider range",
    "x = randn(1, 8, 8, 8); torch.cat([x, nn.Conv2d(8, 8, 1)(x).clamp(-0.5, 0.8)], 1)",
    INT16,
)
@fault(
    "The same for a ReLU6 that stays under 6",
    "x = randn(1, 16, 7, 7); torch.cat([x, F.relu6(nn.Conv2d(16, 16, 3, 1, 1)(x))], 1)",
    INT8,
)
@fault("The same for `hardsigmoid`", "x = randn(2, 16, 8, 8); torch.cat([F.hardsigmoid(x), x.exp()], 1)", INT16)
@fault(
    "It does not rescale a batch of 8 or more matrix products",
    "x = randn(1, 8, 16, 32); y = randn(1, 8, 32, 32); torch.cat([x @ y, x * 30], 3)",
    INT16 + INT8,
)
@fault(
    "Nor a reshaped resize of gathered values",
    "x = randn(1, 1, 1, 8); (lambda y: torch.stack([y, -y], 3))(F.interpolate(x, 11))",
    INT16 + INT8,
)
@fault(
    "The compiler crashes on a `cat` of a `where` and a sum with it",
    "x = randn(1, 8, 7, 8); (lambda y: torch.cat([y, y + y.amax(3, True)], 1))(x.where(x > 0.3, x * 0.5 + 0.15))",
    INT16,
)
@builtin(aten.cat.default, when=_with_moved_slices, operands=_with_moved_slices, moves_data=True)
def cat_of_moved_slices(tensors: Sequence[Tensor], dim: int, flags: Sequence[bool]) -> Tensor:
    """The compiler moves the rescaling up to the slice, and drops it there: puts a barrier before the cat.

    Before: cat([y, x[:, ::2].T])
    After:  cat([y, barrier(x[:, ::2].T)])
    """
    return cat_with_barriers(tensors, dim, flags)


def _gathers_short_rows(call: Call) -> bool:
    """By their elements, as the width of a quantized type is not always known."""
    is_table, is_float = call.op is aten.embedding.default, call.x.is_floating_point()
    if call[1 if is_table else 2].numel() < 32 or (is_float and not call.quantized) or not call.x.dim():
        return False
    row = call.x.shape[1 if is_table else call["dim"] % call.x.dim() + 1 :]
    return row.numel() in ((4, 8, 16, 32) if is_float else (2, 4, 8))


@fault(
    "32 or more gathered rows of 8, 16 or 32 bytes are wrong",
    "x = randn(2, 64, 8); x.index_select(1, 63 - torch.arange(40))",
    INT8 + INT16,
)
@fault("The same for integers", "x = ramp(2, 64, 4).int(); x.index_select(1, torch.arange(40))")
@fault("The same for an embedding", "x = torch.arange(64)[None]; nn.Embedding(64, 8)(x)", INT16)
@builtin(aten.index_select.default, aten.embedding.default, when=_gathers_short_rows, moves_data=True)
def gather_short_rows(x: Tensor, *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Rows of these sizes have a kernel of their own: makes them one value longer.

    Before: x.index_select(1, index)
    After:  cat([x, x[..., :1]], -1).index_select(1, index)[..., :-1]
    """
    if op is aten.embedding.default:
        return aten.embedding(torch.cat([x, x[:, :1]], 1), args[0])[..., :-1]
    dim, index = args
    rows = around(x, dim)
    return torch.cat([rows, rows[..., :1]], 2).index_select(1, index)[..., :-1].reshape(out.shape)


def _has_grouped_convolution(call: Call) -> bool:
    layers = map(call.call_of, call.node.graph.find_nodes(op="call_function", target=aten.conv2d.default))
    return any(layer and layer["groups"] > 1 and layer[1].shape[1] > 1 for layer in layers)


def _concatenates_stored_volume(call: Call) -> bool:
    is_stored = call.rank == 5 and any(call.data_of(piece) is not None for piece in call.operand(0))
    return is_stored and _has_grouped_convolution(call)


@fault(
    "The compiler crashes on a `cat` with a constant at rank 5, as in a pad, if any convolution has groups",
    "x = randn(1, 8, 8, 4, 4); y = randn(3, 96, 7, 7); "
    "torch.cat([randn(1, 8, 8, 4, 4), x * x], 2), nn.Conv2d(96, 96, 3, 1, 1, groups=4)(y)",
    INT16 + INT8,
)
@builtin(aten.cat.default, when=_concatenates_stored_volume, moves_data=True)
def cat_of_stored_volume(tensors: Sequence[Tensor], dim: int, *, out: Tensor) -> Tensor:
    """The compiler crashes while it folds constants: concatenates at rank 3.

    Before: cat([stored, volume], dim)
    After:  cat(both reshaped to (before, size, after), 1).reshape(...)
    """
    return torch.cat([around(tensor, dim) for tensor in tensors], 1).reshape(out.shape)
