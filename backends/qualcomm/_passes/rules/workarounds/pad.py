"""Faults of the Pad operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...engine.layout_analysis import LAYOUT_SENSITIVE
from ...internals import OpOverload
from ...ops import ARITHMETIC, CONSTANT_PADS, ELEMENTWISE, PRODUCTS, RESHAPES, aten
from ...precision import FP16, INT8, INT16
from ..checks import behind, first_operand, folds_a_signal
from ..decompose.pad import TILE, fill_value, pad_amounts, pad_mode
from ..shapes import around, barrier, part, resized
from .views import fill_of

_WIDE = 256  # columns. The fault has shown from 512 on
_MANY_ROWS = 8192
_SHORT_ROW = 32  # columns, up to which the compiler leaves a row as it is


def _may_be_innermost(call: Call, axis: int) -> bool:
    """In memory, where stock holds what touches a convolution or a pool channels-last."""
    beside = {neighbour.op for neighbour in call.neighbours}
    if call.rank >= 4 and (axis == 1 or beside & LAYOUT_SENSITIVE):
        return axis == 1
    if call.rank == 3 and axis == 1 and beside & RESHAPES:  # a 1-D convolution lies behind a reshape
        return True
    return axis == call.rank - 1 or aten.permute.default in beside  # the compiler moves a pad across a transpose


def _has_many_rows(x: Tensor, axis: int) -> bool:
    """In another shape each row would take a tile of its own, which keeps the compiler busy for minutes."""
    return x.shape[:axis].numel() > _MANY_ROWS


def _off_innermost(x: Tensor, axis: int) -> Tensor:
    """Another shape, with the axis second to last."""
    if x.dim() == 4 and axis % 4 == 2 and len(x) == 1:  # it would come back to this shape
        return x.reshape(-1, 1, *x.shape[2:]) if x.shape[1] > 1 else x.reshape(x.shape[2:])
    return around(x, axis).unsqueeze(0)


def _are_channels_of_a_line(x: Tensor, axis: int) -> bool:
    """Of one row or one column, where the compiler sees through the change of shape."""
    return axis % x.dim() == 1 and (x.dim() == 3 or 1 in x.shape[2:])


def _innermost_end(call: Call) -> tuple[Any, ...] | None:
    """The rule's arguments, if the innermost axis is padded at its end only."""
    if pad_mode(call) != "constant" or call.symbolic or not call.x.is_floating_point():
        return None
    axes = [
        axis
        for axis, (before, after) in pad_amounts(call.x, call[1]).items()
        if before == 0 < after and _may_be_innermost(call, axis)
    ]
    if not axes:
        return None
    pads_steps = folds_a_signal(call)  # of a signal that it holds channels-last
    is_line = _are_channels_of_a_line(call.x, axes[0]) and not (pads_steps and call.rank == 3)
    return call.operand(0), call[1], fill_value(call), axes[0], is_line


@fault(
    "A constant pad of only the end of the innermost axis is not filled",
    "x = randn(1, 2); F.pad(x, (0, 1), value=1.5) @ randn(3, 8)",
    FP16,
)
@fault("The same beside a pad of another axis", "x = randn(1, 3, 8, 9); F.pad(x, (0, 2, 1, 3))", INT8 + INT16)
@fault(
    "The same for the cropped channels of a single row",
    "x = randn(1, 16, 3, 12); nn.Conv2d(18, 18, 1)(F.pad(nn.Conv2d(16, 16, 3)(x), (0, 0, 0, 0, -1, 3)))",
    INT16 + INT8,
)
@fault(
    "The same for channels that are filled between two 1-D convolutions",
    "x = randn(1, 8, 107); nn.Conv1d(20, 3, 3, 2)(F.pad(nn.Conv1d(8, 16, 7)(x), (0, 0, 0, 4), value=1.5))",
    FP16,
)
@fault(
    "The same for zeros after a kernel of one",
    "x = randn(1, 16, 1000); nn.MaxPool1d(2)(F.pad(nn.Conv1d(16, 16, 1)(x), (0, 0, 0, 3)))",
    INT8 + INT16 + FP16,
)
@builtin(aten.pad.default, aten.constant_pad_nd, when=_innermost_end, operands=_innermost_end, moves_data=True)
def innermost_end_pad(x: Tensor, pad: Sequence[int], value: float, axis: int, is_line: bool) -> Tensor:
    """The compiler does not fill the end of the innermost axis when only that end is padded: pads it in another shape,
    or at both ends.

    Before: pad(x, [0, 3])
    After:  pad(x[..., None], [0, 0, 0, 3]).reshape(...)
    """
    others, at = list(pad), 2 * (x.dim() - 1 - axis) + 1
    if _has_many_rows(x, axis):
        others[at - 1] = 1
        return part(aten.constant_pad_nd(x, others, float(value)), axis, 1, x.shape[axis] + pad[at] + 1)
    others[at] = 0
    other = barrier(_off_innermost(x, axis)) if is_line else _off_innermost(x, axis)
    x = aten.constant_pad_nd(other, [0, 0, 0, pad[at]], float(value)).reshape(resized(x.shape, axis, -1))
    return aten.constant_pad_nd(x, others, float(value)) if any(others) else x


def _ends_in_fill(call: Call) -> bool:
    pieces = call.operand(0)
    if not call.out.is_floating_point() or call.data_of(pieces[0]) is not None:
        return False
    fill = fill_of(call, pieces[-1])
    return fill is not None and (call.quantized or not fill) and _may_be_innermost(call, call["dim"] % call.rank)


@fault(
    "A `cat` that ends in a uniform constant becomes that pad",
    "x = randn(5, 6, 7); nn.Linear(10, 6)(torch.cat([x[:, :3], torch.zeros(5, 3, 3)], 2))",
    INT8 + INT16 + FP16,
)
@fault(
    "The same for channels that are filled between two 1-D convolutions",
    "x = randn(1, 8, 107); nn.Conv1d(20, 3, 3, 2)(F.pad(nn.Conv1d(8, 16, 7)(x), (0, 0, 0, 4), value=1.5))",
    INT8 + INT16,
)
@builtin(aten.cat.default, when=_ends_in_fill, moves_data=True)
def innermost_end_fill(tensors: Sequence[Tensor], dim: int, *, out: Tensor) -> Tensor:
    """The compiler takes a cat that ends in a uniform constant for a pad of the innermost axis: uses another shape.

    Before: cat([x, zeros], -1)
    After:  cat([x[..., None], zeros[..., None]], -2).reshape(...)
    """
    if _has_many_rows(out, dim):
        return torch.cat([tensors[-1], *tensors], dim).narrow(dim, tensors[-1].shape[dim], out.shape[dim])
    first, *rest = (_off_innermost(tensor, dim) for tensor in tensors if tensor.numel())
    return torch.cat([barrier(first) if _are_channels_of_a_line(out, dim) else first, *rest], -2).reshape(out.shape)


def _rewraps_wide_rows(call: Call) -> bool:
    old, new = call.x.shape, call.out.shape
    if len(old) not in (3, 4) or not 2 <= len(new) <= 4 or old[-1] != new[-1] or old[-2] == new[-2] or old[-2] <= _WIDE:
        return False
    before = call.producer(0, CONSTANT_PADS | {aten.cat.default})
    if before is None or not call.x.is_floating_point():
        return False
    return before.op is not aten.cat.default or any(before.data_of(piece) is not None for piece in before.operand(0))


@fault(
    "A reshape that changes the length of wide rows is wrong after a pad",
    "x = randn(1, 14, 512, 16); F.pad(x, (0, 0, 0, 0, 2, 2)).reshape(1, 288, 32, 16)",
    INT8,
)
@builtin(RESHAPES, when=_rewraps_wide_rows, operands=first_operand, moves_data=True)
def reshape_after_pad(x: Tensor, *, out: Tensor) -> Tensor:
    """In 8 bits the compiler loses the pad's offset: puts a barrier between them.

    Before: pad(x).reshape(shape)
    After:  barrier(pad(x)).reshape(shape)
    """
    return barrier(x).reshape(out.shape)


def _pads_the_batch(call: Call) -> bool:
    is_constant = call.rank == 4 and pad_mode(call) == "constant" and call.x.is_floating_point()
    return is_constant and max(pad_amounts(call.x, call[1]).get(0, (0, 0))) > 0


@fault(
    "The compiler fails on a layer norm after a convolution of images that a pad added to the batch",
    "x = randn(3, 67, 5, 6); "
    "nn.LayerNorm(67)(nn.Conv2d(67, 67, 3, 2, groups=67)(F.pad(x, (0,) * 6 + (1, 2))).movedim(1, 3))",
    FP16,
)
@builtin(aten.pad.default, when=_pads_the_batch, moves_data=True)
def batch_pad(x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Tensor:
    """The compiler folds the added images into constants: pads the batch as the rows of a matrix.

    Before: pad(x, along the batch)
    After:  pad(x.flatten(1), along the rows).unflatten(1, ...)
    """
    x = aten.pad(x, pad[:6], mode, value) if any(pad[:6]) else x
    return aten.pad(x.flatten(1), [0, 0, *pad[6:]], mode, value).unflatten(1, x.shape[1:])


def _surrounds_a_transpose(call: Call) -> bool:
    """Before a signal, the transpose may be the one that stock puts after a convolution or a pool."""
    amounts = list(call[1])[:4]
    if len(amounts) < 4 or min(amounts) < 1 or (call.x.shape[-1] - amounts[0]) % TILE or pad_mode(call) != "constant":
        return False
    move = behind(call.producer(), ELEMENTWISE | RESHAPES)
    is_transposed = move is not None and move.op is aten.permute.default and move[1][-2] % move.rank == move.rank - 1
    return is_transposed or call.x.shape[1:-2].numel() == 1


@fault(
    "A pad on all sides of a transposed matrix is wrong if its columns, less the first amount, fill whole tiles",
    "x = randn(1, 33, 32); F.pad(x.sin().mT, (1, 1, 3, 3))",
    INT8 + INT16 + FP16,
)
@builtin(aten.pad.default, when=_surrounds_a_transpose, moves_data=True)
def pad_around_transpose(x: Tensor, pad: Sequence[int], *rest: Any) -> Tensor:
    """The compiler moves the pad before the transpose, where its kernel is wrong: pads the rows, and then the columns.

    Before: pad(x.mT, [1, 1, 3, 3])
    After:  pad(barrier(pad(x.mT, [0, 0, 3, 3])), [1, 1])
    """
    return aten.pad(barrier(aten.pad(x, [0, 0, *pad[2:]], *rest)), pad[:2], *rest)


def _follows_a_pad(call: Call | None, depth: int = 6) -> bool:
    if call and depth and call.op in ELEMENTWISE | RESHAPES:
        return any(_follows_a_pad(producer, depth - 1) for producer in call.producers)
    if call and call.op is aten.conv2d.default:  # with a stride and a dilation it acts like one
        return max(call["stride"]) > 1 and max(call["dilation"]) > 1
    return call is not None and call.op in CONSTANT_PADS


@fault(
    "The compiler fails on the least value of padded rows, after a product or a select",
    "x = randn(4, 16); (F.pad(x, (1, 2)) * x[:, :1]).amin(-1, True)",
    FP16,
)
@fault(
    "The same after a convolution with a stride and a dilation",
    "x = randn(2, 64, 58); (lambda y: (y * y.amin(1, True)).flatten(0, 1))(nn.Conv1d(64, 8, 4, 2, 2, 2)(x))",
    FP16,
)
@builtin(aten.amin.default, when=lambda call: call.x.is_floating_point() and _follows_a_pad(call.producer()))
def least_after_pad(x: Tensor, *args: Any) -> Tensor:
    """Only the kernel for the greatest takes the offset of the pad: negates twice.

    Before: amin(pad(x) * y)
    After:  -amax(-(pad(x) * y))
    """
    return -aten.amax(-x, *args)


def _shifts_a_long_axis(before: Call | None) -> bool:
    """A pad in front by part of a 16-bit tile, or a cat that the compiler takes for one."""
    if (before := behind(before, RESHAPES | {aten.slice.Tensor})) is None:
        return False
    if before.op is aten.cat.default and fill_of(before, before.operand(0)[0]) is not None:
        leads = {before["dim"]: before[0][0].shape[before["dim"]]}
    else:
        amounts = pad_amounts(before.x, before[1]) if before.op in CONSTANT_PADS else {}
        leads = {axis: lead for axis, (lead, _) in amounts.items()}
    return any(lead % (TILE // 2) and before.out.shape[axis] > _SHORT_ROW for axis, lead in leads.items())


def _with_shifted_operands(call: Call) -> tuple[Any, ...] | None:
    is_of_tensors = all(isinstance(operand, Tensor) and operand.numel() > 1 for operand in (call[0], call[1]))
    if not is_of_tensors or call.node.kwargs or not call.out.is_floating_point():
        return None
    shifted = [_shifts_a_long_axis(call.producer(index)) for index in (0, 1)]
    return (shifted, call.operand(0), call.operand(1)) if any(shifted) else None


@fault(
    "Tokens that are padded in front, as in a token shift, are misplaced in a sum or a product with a layer's result",
    "x = randn(1, 77, 64); nn.Linear(64, 64)(x) - F.pad(x.cos(), (0, 0, 1, -1))",
    INT16,
)
@fault(
    "The compiler fails on such tokens in a matrix product, or with a table of positions, as in YOLOS",
    "x = randn(1, 77, 64); nn.Linear(64, 64)(x) + (F.pad(x.cos(), (0, 0, 1, -1)) + randn(77, 64))",
    INT16,
)
@fault(
    "The same after a class token that rounds to zeros, as in timm's ViT",
    "x = randn(1, 196, 384); (lambda y: y + nn.Linear(384, 384)(nn.LayerNorm(384)(y)))"
    "(torch.cat([randn(1, 1, 384) * 1e-6, x], 1) + randn(1, 197, 384) * 0.02)",
    INT16,
)
@builtin(ARITHMETIC, PRODUCTS, when=_with_shifted_operands, operands=_with_shifted_operands)
def arithmetic_after_shift(shifted: Sequence[bool], *operands: Tensor, op: OpOverload) -> Tensor:
    """The compiler refolds the rows of both operands, and loses the pad's offset: puts a barrier after the pad.

    Before: y + pad(x, [0, 0, 1, -1])
    After:  y + barrier(pad(x, [0, 0, 1, -1]))
    """
    return op(
        *(barrier(operand) if is_shifted else operand for operand, is_shifted in zip(operands, shifted, strict=True))
    )
