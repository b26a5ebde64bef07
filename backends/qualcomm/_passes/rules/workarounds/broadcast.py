"""Faults of elementwise operators that broadcast."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import EXTREMES, RESHAPES, aten, is_barrier
from ...precision import FP16, INT8, INT16
from ..checks import behind, broadcasts_both, either_order, is_integer
from ..decompose.pad import TILE
from ..shapes import at_rank, barrier


@fault(
    "A product whose operands both broadcast is wrong",
    "x = randn(384); x[:192].reshape(4, 1, 48) * x[192:].reshape(1, 4, 48)",
    INT8 + INT16,
)
@builtin(
    aten.mul.Tensor,
    when=lambda call: (
        len(call.inputs) == 2 and call.rank <= 5 and broadcasts_both(call, [value.shape for value in call.inputs])
    ),
)
def outer_product(x: Tensor, y: Tensor, *, out: Tensor) -> Tensor:
    """A quantized Multiply can be wrong when both operands broadcast: expands one of them.

    Before: column * row
    After:  column.expand(shape) * row
    """
    return x.expand(out.shape) * y


@either_order
def _column_and_row(call: Call, column: int, row: int) -> bool:
    before, vector = behind(call.producer(column), [aten.expand.default]), call[row]
    if before is None or is_barrier(before.node) or not isinstance(vector, Tensor):
        return False
    rows = before.out.numel()
    is_column = before.out.shape[-2:] == (rows, 1) and rows % TILE == 0 and before.out.is_floating_point()
    return is_column and 1 < vector.numel() == vector.shape[-1]


@fault(
    "A computed column that meets a row is scrambled, as in a linear layer over one value of a time series",
    "x = randn(1, 16, 1); nn.Linear(1, 32)(x * 3 + 1)",
    INT16,
)
@builtin(aten.mul.Tensor, aten.add.Tensor, when=_column_and_row, operands=_column_and_row)
def column_before_row(column: Tensor, row: Tensor, *, op: OpOverload) -> Tensor:
    """The compiler refolds the column to fill a tile, and with it the result: puts a barrier between them.

    Before: column * row
    After:  barrier(column) * row
    """
    return op(barrier(column), row)


def _behind_reshapes(call: Call, key: int) -> Any:
    before = call.producer(key, RESHAPES)
    return _behind_reshapes(before, 0) if before else call.source(key)


def _multiplies_by_itself(call: Call) -> bool:
    both_broadcast = len(call.inputs) == 2 and all(value.numel() < call.out.numel() for value in call.inputs)
    return (
        both_broadcast
        and call.rank <= 4
        and is_integer(call)
        and _behind_reshapes(call, 0) is _behind_reshapes(call, 1)
    )


@fault(
    "The outer product of an integer tensor with itself, as of a padding mask, is its square",
    "x = (ramp(2, 16) % 5).int(); x[:, None] * x[:, :, None]",
)
@builtin(aten.mul.Tensor, when=_multiplies_by_itself)
def outer_square(x: Tensor, y: Tensor) -> Tensor:
    """The compiler looks through the reshapes and sees one operand twice: puts a barrier before one.

    Before: x[:, None] * x[None]
    After:  x[:, None] * barrier(x[None])
    """
    return x * barrier(y)


def _adds_all_pairs(call: Call) -> bool:
    """Of two computed tensors of one size, with no barrier before either."""
    if len(call.inputs) != 2 or not call.inputs[0].numel() == call.inputs[1].numel() < call.out.numel():
        return False
    sources = [behind(call.producer(key), RESHAPES) for key in (0, 1)]
    return call.rank <= 5 and all(source and not is_barrier(source.node) for source in sources)


@fault(
    "The sums of all pairs from two transposed tensors or feature maps are wrong",
    "x = randn(2, 8, 5, 6); [v := nn.Conv2d(8, 8, 3)(x).flatten(1), v[:, None] + v[None]][-1]",
)
@builtin(aten.add.Tensor, when=_adds_all_pairs)
def outer_sum(x: Tensor, y: Tensor, *, out: Tensor) -> Tensor:
    """The compiler adds before the transposes, where the two have one shape: puts a barrier before one.

    Before: x[:, None] + y[None]
    After:  x[:, None] + barrier(y[None])
    """
    return x + barrier(at_rank(y, out.dim()))


def _selects_scaled_planes(call: Call) -> bool:
    is_scaled = any(producer.op is aten.mul.Tensor for producer in call.producers)
    return call.op is aten.where.self and is_scaled and call.rank == 4 and call.out.shape[1] == 1


def _scales_narrow_planes(call: Call) -> bool:
    """Each by a row of its own: of the last axis, or of the channels beside a convolution."""
    if call.op is not aten.mul.Tensor or call.rank < 4:
        return False
    *batch, channels, rows, columns = call.out.shape
    factors = {tuple(value.shape) for value in call.inputs if value.numel() < call.out.numel()}
    is_plane = channels == 1 and columns < TILE and (*batch, 1, 1, columns) in factors
    return is_plane or (rows == 1 and channels < TILE and (*batch, channels, 1, 1) in factors)


@fault(
    "A select from a scaled batch of images of one channel fails when it runs",
    "x = randn(2, 1, 16, 8); torch.where(x > 0.3, x * 0.3, x)",
    INT16,
    when=_selects_scaled_planes,
)
@fault(
    "A batch of such images of under 8 columns, each times a row of its own, is wrong",
    "x = randn(2, 1, 5, 4); x * x.mean(2, keepdim=True)",
    FP16,
    when=_scales_narrow_planes,
)
@builtin(aten.where.self, aten.mul.Tensor, when=lambda call: call.out.shape[:-3].numel() > 1)
def batch_of_planes(*operands: Tensor, op: OpOverload, out: Tensor) -> Tensor:
    """The compiler reshapes one operand and not the others: computes without the axis of size 1.

    Before: x * y, for a shape of (n, 1, h, w)
    After:  (x.squeeze(1) * y.squeeze(1)).unsqueeze(1)
    """
    axis = -3 if out.shape[-3] == 1 else -2
    return op(*(at_rank(operand, out.dim()).squeeze(axis) for operand in operands)).unsqueeze(axis)


def _compares_an_extreme(call: Call) -> bool:
    sides = (index for index in (0, 1) if call.producer(index, EXTREMES))
    return any(not call[side].is_floating_point() and call[side].numel() < call.out.numel() for side in sides)


@fault(
    "A `where` does not compile if its condition broadcasts the least or the greatest of two integers",
    "x = torch.tensor([5]); torch.where(torch.arange(32) < torch.minimum(x, torch.arange(16)[:, None]), 0.0, -9.0)",
)
@builtin(
    aten.lt.Tensor,
    aten.le.Tensor,
    aten.gt.Tensor,
    aten.ge.Tensor,
    aten.eq.Tensor,
    aten.ne.Tensor,
    when=_compares_an_extreme,
)
def comparison_of_extreme(x: Tensor, y: Tensor, *, op: OpOverload, out: Tensor) -> Tensor:
    """Broadcasts both sides first, by a sum with zeros.

    Before: row < minimum(a, column)
    After:  (row + zeros) < (minimum(a, column) + zeros)
    """
    return op(*(side if side.shape == out.shape else side + side.new_zeros(out.shape) for side in (x, y)))
