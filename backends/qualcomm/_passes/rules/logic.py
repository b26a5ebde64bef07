"""Booleans, selects and bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..checks import is_integer
from ..internals import OpOverload
from ..ops import aten
from ..rule import builtin, overloads
from ..shapes import indicator
from .arithmetic import as_tensor

_LOGICAL = {
    aten.logical_and.default: torch.bitwise_and,
    aten.logical_or.default: torch.bitwise_or,
    aten.logical_xor.default: torch.bitwise_xor,
}
_ON_BOOLS = {
    **dict.fromkeys(overloads(aten.add.Tensor, aten.maximum, aten.bitwise_or.Scalar), lambda x, y: x | y),
    **dict.fromkeys(overloads(aten.mul.Tensor, aten.minimum, aten.bitwise_and.Scalar), lambda x, y: x & y),
    **dict.fromkeys(overloads(aten.ne.Tensor, aten.ne.Scalar, aten.bitwise_xor.Scalar), lambda x, y: x ^ y),
    **dict.fromkeys(overloads(aten.eq.Tensor, aten.eq.Scalar), lambda x, y: ~(x ^ y)),
    **dict.fromkeys(overloads(aten.gt.Tensor, aten.gt.Scalar), lambda x, y: x & ~y),
    **dict.fromkeys(overloads(aten.lt.Tensor, aten.lt.Scalar), lambda x, y: ~x & y),
    **dict.fromkeys(overloads(aten.ge.Tensor, aten.ge.Scalar), lambda x, y: x | ~y),
    **dict.fromkeys(overloads(aten.le.Tensor, aten.le.Scalar), lambda x, y: ~x | y),
}


@builtin(_LOGICAL)
def logical(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP's logic takes booleans only."""
    return _LOGICAL[op](x.bool(), y.bool())


@builtin(
    aten.logical_not,
    aten.bitwise_not,
    when=lambda call: call.op is aten.bitwise_not.default or call.x.dtype != torch.bool,
)
def negation(x: Tensor, *, op: OpOverload) -> Tensor:
    """Stock has no bitwise not, and its logical not takes booleans only."""
    if x.dtype == torch.bool:
        return x.logical_not()
    return x == 0 if op is aten.logical_not.default else -1 - x


@builtin(
    _ON_BOOLS,
    when=lambda call: all(getattr(call[index], "dtype", type(call[index])) in (torch.bool, bool) for index in (0, 1)),
)
def arithmetic_on_bools(x: Tensor, y: Any, *, op: OpOverload) -> Tensor:
    """The HTP neither adds nor compares booleans."""
    return _ON_BOOLS[op](x, as_tensor(y, x))


def _only_branch(call: Call) -> tuple[Any] | None:
    condition = call.constant(0)
    if condition is None or (condition.any() and not condition.all()):
        return None
    return (call.operand(1 if condition.any() else 2),)


@builtin(aten.where.self, when=_only_branch, operands=_only_branch, tidy=True)
def constant_select(x: Tensor, *, out: Tensor) -> Tensor:
    """Drops a branch that is never taken. It may hold NaN, which cannot be calibrated."""
    return x.expand(out.shape)


@builtin(aten.where.self, when=lambda call: call.out.dtype == torch.bool)
def select_bools(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The HTP's Select takes no booleans."""
    return (condition & x) | (~condition & y)


@builtin(aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther, tidy=True)
def select_numbers(condition: Tensor, x: Any, y: Any, *, out: Tensor) -> Tensor:
    """Spells the numbers of a select as tensors."""
    return torch.where(condition, as_tensor(x, out), as_tensor(y, out))


@builtin(aten.masked_fill, tidy=True)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    """Spells a masked fill as a select."""
    return torch.where(mask, as_tensor(value, x), x)


@builtin(aten.clamp_min.default, aten.clamp_max.default, aten.relu6, aten.clip.default, tidy=True)
def clamp(x: Tensor, *bounds: Any, op: OpOverload) -> Tensor:
    """Spells a bound by a number as a clamp."""
    return x.clamp(None, *bounds) if op is aten.clamp_max.default else x.clamp(*(bounds or (0.0, 6.0)))


def _clamps_oddly(call: Call) -> bool:
    if call.op is not aten.clamp.default:
        return True
    bounds = [each for each in (call["min"], call["max"]) if each is not None]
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
    """The HTP's clamp takes two ordered floats for bounds."""
    x = x.to(out.dtype)
    x = x if low is None else torch.maximum(x, as_tensor(low, out))
    return x if high is None else torch.minimum(x, as_tensor(high, out))


@builtin(aten.max.other, aten.min.other, tidy=True)
def extreme_of_two(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """Spells the binary max and min as maximum and minimum."""
    return torch.maximum(x, y) if op is aten.max.other else torch.minimum(x, y)


@builtin(aten.isnan.default, aten.isinf.default, aten.isfinite.default)
def classify(x: Tensor, *, op: OpOverload, quantized: bool) -> Tensor:
    """By comparisons, as the compiler fails on IsInf. The HTP has one value for NaN and infinity, which both tests
    find.

    Integers and quantized values are all finite.
    """
    if quantized or not x.is_floating_point():
        return torch.full(x.shape, op is aten.isfinite.default)
    if op is aten.isnan.default:
        return x != x
    finite, quarter = x.abs() < math.inf, x * 0.25
    # That value fails every comparison, but a quarter of it is an ordinary number.
    return ~finite & (quarter == quarter) if op is aten.isinf.default else finite


@builtin(aten.fmax, aten.fmin)
def extreme_ignoring_nan(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP has no such operator."""
    return torch.where((x >= y if op is aten.fmax.default else x <= y) | y.isnan(), x, y)


@builtin(aten.signbit)
def signbit(x: Tensor) -> Tensor:
    """The HTP cannot read a sign bit, so -0.0 counts as positive."""
    return x < 0


@builtin(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Tensor, sign: Any, *, out: Tensor) -> Tensor:
    """The HTP cannot read a sign bit, so -0.0 counts as positive."""
    size = x.to(out.dtype).abs()
    return torch.where(sign < 0, -size, size) if isinstance(sign, Tensor) else size * math.copysign(1, sign)


@builtin(aten.heaviside)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    """Stock builds PyTorch's decomposition with a missing input."""
    return torch.where(x == 0, at_zero, indicator(x > 0, x.dtype))


@builtin(aten.isclose)
def isclose(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    """PyTorch's decomposition leaves scalar operators on the CPU."""
    gap = (x - y).abs()
    close = (x == y) | (gap.isfinite() & (gap <= y.abs() * rtol + atol))
    return close | (x.isnan() & y.isnan()) if equal_nan else close
