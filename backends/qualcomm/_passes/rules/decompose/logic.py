"""Booleans, selects and bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, builtin
from ...internals import OpOverload
from ...ops import aten
from ..checks import is_integer
from ..shapes import as_tensor, indicator


def _clamps_oddly(call: Call) -> bool:
    if call.op is not aten.clamp.default:
        return True
    bounds = [limit for limit in (call["min"], call["max"]) if limit is not None]
    return bounds != sorted(bounds) or is_integer(call)


@builtin(
    aten.clamp,
    aten.clamp_min.Tensor,
    aten.clamp_max.Tensor,
    aten.clip.Tensor,
    when=_clamps_oddly,
    operands=lambda call: (call.operand(0), call.operands.get("min"), call.operands.get("max")),
)
def clamp_by_tensors(x: Tensor, low: Any, high: Any, *, out: Tensor) -> Tensor:
    """The HTP's clamp takes two ordered floats for bounds.

    Before: clamp(x, low, high)
    After:  minimum(maximum(x, low), high)
    """
    x = x.to(out.dtype)
    x = x if low is None else torch.maximum(x, as_tensor(low, out))
    return x if high is None else torch.minimum(x, as_tensor(high, out))


@builtin(aten.fmax, aten.fmin)
def extreme_ignoring_nan(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP has no `fmax` and no `fmin`.

    Before: fmax(x, y)
    After:  where((x >= y) | isnan(y), x, y)
    """
    return torch.where((x >= y if op is aten.fmax.default else x <= y) | y.isnan(), x, y)


def _has_no_negative_zero(call: Call) -> bool:
    if call.quantized and call.observed(int(call.op is aten.copysign.Tensor)).has_negative_zero:
        raise Decline("the samples hold -0.0, whose sign a quantized tensor loses")
    return True


@builtin(aten.signbit, when=_has_no_negative_zero)
def signbit(x: Tensor, *, quantized: bool) -> Tensor:
    """The HTP cannot read a sign bit, but the reciprocal of -0.0 is negative.

    Before: signbit(x)
    After:  (x < 0) | (1 / x < 0)
    """
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() and not quantized else x < 0


@builtin(
    aten.copysign.Tensor,
    aten.copysign.Scalar,
    when=lambda call: call.op is aten.copysign.Scalar or _has_no_negative_zero(call),
)
def copysign(x: Tensor, sign: Any, *, out: Tensor) -> Tensor:
    """The HTP cannot read a sign bit, nor copy one.

    Before: copysign(x, y)
    After:  where(signbit(y), -abs(x), abs(x))
    """
    size = x.to(out.dtype).abs()
    return torch.where(sign.signbit(), -size, size) if isinstance(sign, Tensor) else size * math.copysign(1, sign)


@builtin(aten.heaviside)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    """Stock builds PyTorch's decomposition with a missing input.

    Before: heaviside(x, at_zero)
    After:  where(x == 0, at_zero, where(x > 0, 1, 0))
    """
    return torch.where(x == 0, at_zero, indicator(x > 0, x.dtype))


@builtin(aten.isclose)
def isclose(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    """PyTorch's decomposition leaves scalar operators on the CPU.

    Before: isclose(x, y)
    After:  (x == y) | (abs(x - y) <= abs(y) * rtol + atol)
    """
    gap = (x - y).abs()
    close = (x == y) | (gap.isfinite() & (gap <= y.abs() * rtol + atol))
    return close | (x.isnan() & y.isnan()) if equal_nan else close
