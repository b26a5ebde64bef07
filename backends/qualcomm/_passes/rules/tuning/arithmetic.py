"""Cheaper arithmetic."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...ops import RESHAPES, aten, is_float
from ..canonical.cleanup import operands_before
from ..checks import largest_term
from ..legalize.attention import ends_in_softmax

_LARGEST_ENTRY = 64  # a larger term may be there to round, or to mask
_LARGEST_TABLE = 1 << 20  # values


def _adds_zero(call: Call) -> bool:
    return largest_term(call) == 0 and call.constant(0) is None and call.x.shape == call.out.shape


@builtin(aten.add.Tensor, aten.sub.Tensor, when=_adds_zero, operands=lambda call: (call.operand(0),))
def drop_zero_term(x: Tensor) -> Tensor:
    """At rank 5 adding zeros needs a work-around, and not adding them is free.

    Before: x + zeros
    After:  x
    """
    return x


def _tables(call: Call) -> tuple[Any, ...] | None:
    view = call.producer(0, RESHAPES)
    inner = (view if view and view.has_one_consumer else call).producer(0, [aten.add.Tensor])
    if not (inner and inner.has_one_consumer and is_float(call.out) and call["alpha"] == inner["alpha"] == 1):
        return None
    first, second = inner.constant(1), call.constant(1)
    if first is None or second is None or not first.dtype == second.dtype == call.out.dtype:
        return None
    if min(first.numel(), second.numel()) < 2:
        return None
    if view or first.shape != second.shape:
        # The merged table is as large as the sum, which in fp16 costs more than adding twice.
        is_small = not call.symbolic and inner.x.numel() == call.out.numel() <= _LARGEST_TABLE
        if not (call.quantized and is_small and ends_in_softmax(call)):
            return None
    may_mask = ends_in_softmax(call) and call.precision.activation_bits == 16
    if max(first.abs().max(), (second if may_mask else second.abs()).max()) > _LARGEST_ENTRY:
        return None
    return inner.operand(0), inner.operand(1), call.operand(1), list(view.out.shape) if view else None


@builtin(aten.add.Tensor, when=_tables, operands=_tables)
def merge_tables(x: Tensor, first: Tensor, second: Tensor, view: list[int] | None, *, out: Tensor) -> Tensor:
    """Two stored terms, such as the tables of positions and token types or a window's bias and mask, add as one.

    Before: x + positions + token_types
    After:  x + stored sum of the two
    """
    if view is None:
        return x + (first + second)
    return (x + (first.expand(x.shape).reshape(view) + second).reshape(x.shape)).reshape(out.shape)


def _magnitude(call: Call) -> Call | None:
    return call.producer(0, [aten.hypot.default]) if call.get("exponent", 2) == 2 else None


@builtin(aten.pow.Tensor_Scalar, aten.square, when=_magnitude, operands=operands_before)
def power_spectrum(real: Tensor, imag: Tensor) -> Tensor:
    """A squared magnitude needs no root.

    Before: hypot(real, imag) ** 2
    After:  real * real + imag * imag
    """
    return real * real + imag * imag


def _gate_comes_first(call: Call) -> bool:
    is_computed = len(call.inputs) == 2 and not (call.is_static(0) or call.is_static(1))
    if not is_computed or call.quantized or not is_float(call.out) or call[1].shape != call.out.shape:
        return False
    return call.x.dim() == call.rank == 4 and call.x.shape[2:].numel() == 1 < call.out.shape[2:].numel()


@builtin(aten.mul.Tensor, when=_gate_comes_first)
def image_before_gate(gate: Tensor, image: Tensor) -> Tensor:
    """In fp16 a factor for each channel, as in squeeze-and-excitation, is far cheaper as the second operand.

    Before: gate * image
    After:  image * gate
    """
    return image * gate
