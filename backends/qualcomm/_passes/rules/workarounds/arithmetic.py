"""Faults of sums and products."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import ARITHMETIC, FLOAT_FUNCTIONS, PRODUCTS, RESHAPES, RESHAPES_AND_PERMUTES, aten
from ...precision import FP16, INT8, INT16
from ...qdq import output_encoding
from ..checks import behind, either_order, is_channels_last, largest_term, reaches, shapes_after
from ..shapes import (
    FP16_TINY,
    along,
    apply_matrix,
    as_rows,
    as_tensor,
    at_rank,
    barrier,
    from_rows,
    in_frames,
    pad_axis,
    part,
)
from .views import reads_a_pad

_BLOCK = 64  # terms of a cumulative sum


@fault(
    "Adding stored zeros at rank 5, as a fresh `BatchNorm3d` does, gives garbage",
    "x = randn(1, 4, 4, 6, 8); x.relu() + torch.full((1, 4, 1, 1, 1), 1e-9)",
    FP16,
)
@builtin(aten.add.Tensor, aten.sub.Tensor, when=lambda call: largest_term(call) < FP16_TINY)
def vanishing_term(x: Any, y: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """At rank 5 the compiler makes garbage of adding a constant that is zero in fp16: adds it at rank 4.

    Before: volume + 1e-9
    After:  (volume as a batch of frames + 1e-9), reshaped back
    """
    return in_frames(op, (x, y), out)


def _slice_behind(call: Call | None) -> Call | None:
    if call is not None and call.op in RESHAPES:
        return _slice_behind(call.producer())
    return call if call is not None and call.op is aten.slice.Tensor else None


def _multiplies_halves(call: Call) -> bool:
    """Whether both factors are slices of one tensor, and the first begins earlier."""
    first, second = (_slice_behind(call.producer(index)) for index in (0, 1))
    if first is None or second is None or first.source(0) is not second.source(0):
        return False
    starts = [slice(cut["start"], None).indices(cut.x.shape[cut["dim"]])[0] for cut in (first, second)]
    return starts[0] < starts[1]


@fault(
    "The first half of a tensor times its second is wrong from 256 values on",
    "x = randn(2, 1024); x[:, :512] * x[:, 512:]",
    FP16,
)
@builtin(aten.mul.Tensor, when=_multiplies_halves)
def product_of_halves(first: Tensor, second: Tensor) -> Tensor:
    """In fp16 the first half of a tensor times its second is wrong from 256 values on. The other order is right.

    Before: x[:, :half] * x[:, half:]
    After:  x[:, half:] * x[:, :half]
    """
    return second * first


@fault("A cumulative sum is wrong", "x = randn(2, 600); x.abs().cumsum(-1)", INT8)
@builtin(aten.cumsum.default, when=lambda call: call.x.is_floating_point() and call.rank)
def quantized_cumulative_sum(x: Tensor, dim: int) -> Tensor:
    """An 8-bit CumulativeSum can be wrong: multiplies by a triangle of ones, and a long one in blocks.

    Before: cumsum(x)
    After:  x @ triu(ones)
    """
    if (size := x.shape[dim]) > 4 * _BLOCK:
        return long_cumulative_sum(x, dim)
    return apply_matrix(x, dim, torch.ones(size, size).triu())


@fault("A long cumulative sum stalls, as it adds in fp16", "x = torch.rand(1, 20000); x.cumsum(-1)", FP16)
@builtin(
    aten.cumsum.default,
    when=lambda call: call.x.is_floating_point() and call.rank and call.x.shape[call["dim"]] > 4 * _BLOCK,
)
def long_cumulative_sum(x: Tensor, dim: int) -> Tensor:
    """Sums within blocks, and adds the running total of the blocks before, which ReduceSum keeps in a wider type.

    Before: cumsum(x)
    After:  cumsum(blocks of 64) + the total of the blocks before each
    """
    rows = as_rows(x, dim)
    blocks = pad_axis(rows, 1, 0, -rows.shape[1] % _BLOCK).reshape(len(rows), -1, _BLOCK)
    before = pad_axis(blocks.sum(2).cumsum(1), 1, 1, -1)
    return from_rows(part((blocks.cumsum(2) + before[..., None]).flatten(1), 1, 0, rows.shape[1]), x, dim)


def _scales_and_shifts_after_reshape(call: Call) -> bool:
    def is_reshaped(before: Call | None) -> bool:
        is_permute = before is not None and before.op is aten.permute.default
        return before is not None and (before.op in RESHAPES or (is_permute and is_reshaped(before.producer())))

    shifts = any(consumer and consumer.op is aten.add.Tensor and consumer.is_static(1) for consumer in call.consumers)
    return (
        shifts and call.rank <= 4 and call.is_static(1) and call.x.is_floating_point() and is_reshaped(call.producer())
    )


@fault(
    "A scale and a shift after a reshape are wrong where the shift leaves the width of the range as it is",
    "x = randn(16, 20, 32); x.tanh().view(4, 4, 20, 32) * tensor([5.0] + [1] * 31) + tensor([2.0] + [0.3] * 31)",
    INT8,
)
@builtin(aten.mul.Tensor, when=_scales_and_shifts_after_reshape)
def affine_after_reshape(x: Tensor, scale: Any) -> Tensor:
    """In 8 bits the compiler loses the shift when it moves the two across the reshape: puts a barrier between them.

    Before: x.reshape(shape) * scale + shift
    After:  barrier(x.reshape(shape) * scale) + shift
    """
    return barrier(x * scale)


def _refolds_rows(call: Call) -> bool:
    """The compiler folds the rows of one matrix into 8 for these kernels, and moves that reshape up the graph."""
    return call.op in PRODUCTS or call.op in (aten.cumsum.default, aten.tanh.default)


def _shifts_a_matrix(call: Call) -> bool:
    rows = call.out.shape[-2:-1].numel()
    is_matrix = call.out.is_floating_point() and call.out.shape[:-1].numel() == rows > 8 and rows % 8 == 0
    adds_a_number = not (_has_several_values(call[0]) and _has_several_values(call[1]))
    return is_matrix and adds_a_number and reaches(call, _refolds_rows)


@fault(
    "A number that is added to one matrix of 16, 24 or more such rows is lost before a product with it",
    "x = randn(32, 64); y = randn(64, 32); (F.elu(x) + 1) @ y",
    INT8,
)
@fault("The same before a cumulative sum", "x = randn(32, 64); (x + 1).cumsum(-1)", INT8)
@fault("The same before `tanh`, as in `erf`", "x = randn(32, 64); nn.Linear(64, 8)((x.cos() + 1).tanh())", INT8)
@builtin(aten.add.Tensor, when=_shifts_a_matrix)
def shift_before_product(x: Any, y: Any) -> Tensor:
    """The compiler keeps the shift in the encoding alone, and drops it at a reshape: puts a barrier after it.

    Before: (x + 1) @ y
    After:  barrier(x + 1) @ y
    """
    return barrier(x + y)


def _subtracted_number(call: Call) -> tuple[Any, float] | None:
    number = call.number(call.operand(1))
    is_plain = call.x.is_floating_point() and call.x.shape == call.out.shape and call["alpha"] == 1
    return (call.operand(0), number) if number and is_plain else None


def _may_cancel(call: Call) -> bool:
    """It shows from about four times the result's range on, and only a quantized graph has that range yet."""
    if not (operands := _subtracted_number(call)) or not (encoding := output_encoding(call.node)):
        return bool(operands)
    scale, _, least, greatest, _ = encoding
    return abs(operands[1]) > 2 * scale * (greatest - least)


@fault(
    "Subtracting a number that is far larger than the result gives a constant, beside a layer, a pool or a norm",
    "x = randn(1, 8, 24, 24); F.max_pool2d(x + 60, 2) - 60",
    INT16,
    when=_may_cancel,
)
@builtin(aten.sub.Tensor, when=_subtracted_number, operands=_subtracted_number)
def add_the_negative(x: Tensor, number: float) -> Tensor:
    """The HTP's 16-bit kernel for subtracting one value saturates where the two nearly cancel, and that for adding does
    not.

    Before: x - 60
    After:  x + -60
    """
    return x + -number


_LONGEST_SIGNAL = 2**14


def _idle_height(call: Call) -> tuple[Any, ...] | None:
    """Beside a convolution, the HTP's height and width are the last two axes."""
    shape = call.out.shape
    is_batch = len(shape) == 4 and shape[0] > 1 and call.out.is_floating_point()
    axes = [axis for axis in (1, 2) if is_batch and shape[axis] == 1 and shape[axis + 1] > _LONGEST_SIGNAL]
    return (axes[0], *call.node.args) if axes and not call.node.kwargs else None


@fault(
    "A product, a quotient or SiLU is garbage on a batch of signals of more than 16,384 steps at rank 4",
    "x = randn(2, 1, 16392, 1); x * x.tanh()",
)
@fault("The same for `tanh`", "x = randn(2, 1, 16392, 1); x.tanh()", INT8 + INT16)
@builtin(ARITHMETIC, FLOAT_FUNCTIONS, when=_idle_height, operands=_idle_height)
def batch_of_long_signals(axis: int, *operands: Any, op: OpOverload) -> Tensor:
    """Computes an elementwise operator on a batch of long signals at rank 3.

    Before: x * y, for a shape of (n, 1, steps, c)
    After:  (x.squeeze(1) * y.squeeze(1)).unsqueeze(1)
    """
    squeezed = (at_rank(operand, 4).squeeze(axis) if isinstance(operand, Tensor) else operand for operand in operands)
    return op(*squeezed).unsqueeze(axis)


def _adds_to_itself(call: Call) -> bool:
    """The compiler makes one of two equal slices."""
    first, second = (call.producer(index, [aten.slice.Tensor]) for index in (0, 1))
    is_same_slice = first is not None and second is not None and first.node.args == second.node.args
    return (is_same_slice or call.source(0) is call.source(1)) and call.x.is_floating_point()


@fault(
    "The compiler fails on a padded tensor that is added to itself",
    "x = randn(1, 16, 12, 16); nn.Conv2d(16, 16, 1)((lambda y: y + y)(F.pad(x, (3, 3))))",
    INT8,
)
@fault("A slice that is added to itself loses its offset", "x = randn(1, 64, 128); x[:, 1:] + x[:, 1:]", FP16)
@builtin(aten.add.Tensor, when=_adds_to_itself)
def sum_with_itself(x: Tensor, same: Tensor) -> Tensor:
    """One tensor as both operands can fail: doubles it.

    Before: x + x
    After:  x * 2
    """
    return x * 2


def _is_fragile_at_rank_5(call: Call) -> bool:
    if call.rank != 5 or not call.out.is_floating_point() or not (call.is_static(0) or call.is_static(1)):
        return False
    shape = getattr(call[0 if call.is_static(0) else 1], "shape", ())
    spans_depth = math.prod(shape[-3:-2]) > 1 and is_channels_last(call)
    is_joined = any(user and user.op is aten.cat.default for user in call.consumers)
    return shape == (1,) * 5 or spans_depth or is_joined or reads_a_pad(call)


@fault(
    "A `cat` of a sum with a constant at rank 5 is wrong, or crashes the compiler",
    "x = randn(1, 16, 7, 18, 27); F.pad(F.pad(x + randn(1, 16, 1, 1, 1), (0, 0, 0, 0, 0, 1), 'reflect'), "
    "(0, 0, 0, 0, 3, 0), 'circular')",
    INT8 + INT16,
)
@fault(
    "The same for such a sum of a padded volume, before a 3-D convolution",
    "x = randn(1, 32, 4, 9, 17); nn.ConvTranspose3d(32, 3, 2)(nn.Conv3d(32, 32, 1, 1, 1)(x))",
    INT8 + INT16,
)
@fault(
    "The same for a constant along the depth, beside such a convolution",
    "x = randn(2, 4, 4, 6, 4); nn.Conv3d(4, 32, 1)(x + randn(4, 1, 1))",
    INT8 + INT16,
)
@fault(
    "The compiler crashes on a sum with one value of rank 5",
    "x = randn(1, 64, 12, 4); x.unsqueeze(2) + randn(1, 1, 1, 1, 1)",
    INT8 + INT16,
)
@builtin(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, when=_is_fragile_at_rank_5)
def constant_before_cat(x: Any, y: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """Quantized, a constant operand at rank 5 has several faults: computes the result at rank 4.

    Before: volume + constant
    After:  (volume as a batch of frames + constant), reshaped back
    """
    return in_frames(op, (x, y), out)


def _has_several_values(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.numel() > 1


def _is_scaled(call: Call) -> bool:
    """By one number, also past moves that the compiler may cancel."""
    users = list(filter(None, call.consumers))
    moves = [user for user in users if user.op in RESHAPES_AND_PERMUTES]
    factors = [user[key] for user in users if user.op is aten.mul.Tensor for key in (0, 1)]
    return not all(map(_has_several_values, factors)) or any(map(_is_scaled, moves))


def _adds_stored_tensor(call: Call) -> bool:
    is_stored = call.is_static(1) and not call.is_static(0)
    return is_stored and call.out.is_floating_point() and _has_several_values(call[1])


@fault(
    "A stored tensor that is added before a product with one number counts as its first element throughout",
    "x = randn(4, 16); (x + randn(16)) * 0.25",
    FP16,
)
@builtin(aten.add.Tensor, when=lambda call: _adds_stored_tensor(call) and _is_scaled(call))
def term_before_factor(x: Tensor, term: Tensor) -> Tensor:
    """The compiler takes the term for a number in a sum, but not in a difference.

    Before: (x + stored) * 0.25
    After:  (x - negated stored) * 0.25
    """
    return x - (-term)


@either_order
def _number_before_volume(call: Call, tensor: int, factor: int) -> bool:
    if call.rank >= 5 or not call.out.is_floating_point() or call.out.numel() == 1:
        return False
    return call.number(call.operand(factor)) is not None and any(len(shape) >= 5 for shape in shapes_after(call))


@fault(
    "The compiler fails on a product with one number that is reshaped to rank 5",
    "x = randn(4, 56); (x * 3).reshape(1, 1, 4, 4, 14)",
    FP16,
)
@builtin(aten.mul.Tensor, when=_number_before_volume, operands=_number_before_volume)
def factor_before_rank_5(x: Tensor, factor: Any) -> Tensor:
    """The compiler moves the product behind the reshape, and has no kernel there: repeats the number along an axis.

    Before: (x * 3).reshape(rank 5)
    After:  (x * full([width], 3)).reshape(rank 5)
    """
    axis = max(axis for axis, size in enumerate(x.shape) if size > 1)
    return x * along(as_tensor(factor, x).reshape(1).repeat(x.shape[axis]), axis, x.dim())


def _selects_a_short_sum(call: Call) -> bool:
    """Also times a factor, as the scores of attention are before v73."""
    total = behind(call.producer(1), RESHAPES | {aten.mul.Tensor})
    is_sum = total is not None and total.op is aten.add.Tensor and total.out.is_floating_point()
    return is_sum and call[1].shape[:-1].numel() in (8, 16)


@fault(
    "A `where` that takes a sum of 8 or 16 rows, as of masked tokens, fails when it runs",
    "x = randn(1, 16, 32); torch.where(x[..., :1] > 0, x + x.sin(), 0.0)",
    INT16,
)
@builtin(aten.where.self, when=_selects_a_short_sum)
def select_after_sum(condition: Tensor, total: Tensor, other: Tensor) -> Tensor:
    """The compiler refolds the rows of the sum, and not those of the condition: puts a barrier between them.

    Before: where(mask, a + b, c)
    After:  where(mask, barrier(a + b), c)
    """
    return torch.where(condition, barrier(total), other)
