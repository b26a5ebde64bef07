"""Bitwise operators on integers. The HTP has them for booleans only, and divides exactly."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import aten, overloads
from ..shapes import as_tensor, within_limit

_COMBINE = {
    **dict.fromkeys(overloads(aten.bitwise_and), lambda x, y, both: both),
    **dict.fromkeys(overloads(aten.bitwise_or), lambda x, y, both: x - both + y),
    **dict.fromkeys(overloads(aten.bitwise_xor), lambda x, y, both: (x - both) + (y - both)),
}


def _with_width(call: Call) -> tuple[Any, ...]:
    """The operands, and how many low bits they can have in common. None is all, with the sign."""
    widths = [int(bounds.high).bit_length() for key in (0, 1) if (bounds := call.bounds(key)).within(0, 2**30 - 1)]
    return call.operand(0), call.operand(1), min(widths, default=None)


@builtin(_COMBINE, when=lambda call: call.out.dtype in (torch.int32, torch.int64), operands=_with_width)
def bitwise(x: Any, y: Any, width: int | None, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP has no bitwise operators on integers: takes the operands apart into bits, up to a limit.

    Before: x & y
    After:  sum((x // 2 ** i % 2) * (y // 2 ** i % 2) * 2 ** i for each bit i)
    """
    is_low_mask = isinstance(y, int) and y > 0 and y & (y + 1) == 0 and y < 2**30
    x, y = (as_tensor(operand, out).int() for operand in (x, y))
    if is_low_mask or width == 1:
        return _COMBINE[op](x, y, x % (y + 1) if is_low_mask else (x % 2) * (y % 2))
    within_limit(out.numel() * (width or 31), "the table of bits")
    places = 2 ** torch.arange(width or 31, dtype=torch.int32)
    first, second = (operand.expand(out.shape).reshape(-1, 1) // places % 2 for operand in (x, y))
    terms = first * second * places
    both = sum((terms[:, index] for index in range(1, len(places))), terms[:, 0]).reshape(out.shape)
    return _COMBINE[op](x, y, both if width else torch.where((x < 0) & (y < 0), both - (2**31 - 1) - 1, both))


@builtin(
    [[op.Tensor, op.Scalar] for op in (aten.__lshift__, aten.__rshift__)],
    [[op.Tensor, op.Tensor_Scalar] for op in (aten.bitwise_left_shift, aten.bitwise_right_shift)],
    when=lambda call: call.is_static(1) and call.bounds(1).within(0, 30),
)
def shift(x: Tensor, places: Any, *, op: OpOverload) -> Tensor:
    """The HTP has no shifts: multiplies or divides. A left shift must not leave int32.

    Before: x << 3, x.bitwise_right_shift(3)
    After:  x * 8, x // 8
    """
    return x * 2**places if "lshift" in op.__name__ or "left" in op.__name__ else x // 2**places
