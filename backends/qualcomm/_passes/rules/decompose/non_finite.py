"""Tests for NaN and infinity. The HTP has one value for both, which keeps its sign, and integers have neither."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, builtin
from ...internals import OpOverload
from ...ops import aten, overloads
from ...origin import rules_of
from ..causes import Cause, cause_of, flags_of
from ..shapes import scalar

TESTS = overloads([op.default for op in (aten.isnan, aten.isinf, aten.isfinite, aten.isposinf, aten.isneginf)])


def _cause(call: Call) -> Cause | None:
    """Where the graph shows none, the HTP's one value must stand for only one thing."""
    observed = call.observed(0)
    if (cause := cause_of(call, call.operand(0))) or not (observed.has_nan or observed.has_infinity):
        return cause
    if call.quantized:
        raise Decline("the samples hold NaN or infinity there, and a quantized tensor cannot")
    if call.op is aten.nan_to_num.default:
        is_confused = observed.has_nan if call["posinf"] is not None else observed.has_plus_infinity
        is_confused = is_confused and call["posinf"] != (call["nan"] or 0)
    else:
        is_confused = observed.has_infinity if call.op is aten.isnan.default else observed.has_nan
    if is_confused and call.op is not aten.isfinite.default:
        raise Decline("the samples need NaN and infinity told apart, and the HTP has one value for both")
    return None


def _is_unusual(x: Tensor) -> Tensor:
    """That value is unequal to all and fails every other comparison, also a negated one."""
    return (x != x) | (x.abs() == math.inf)


def _is_infinite(x: Tensor) -> Tensor:
    """On the HTP a quarter of that value is ordinary."""
    quarter = x * 0.25
    return _is_unusual(x) & (quarter == quarter)


@builtin(TESTS, operands=lambda call: (call.operand(0), _cause(call)))
def classify(x: Tensor, cause: Cause | None, *, op: OpOverload, quantized: bool) -> Tensor:
    """The compiler fails on IsInf. Compares the operands that would cause such a value, or else the value itself.

    Before: isnan(a / b), isnan(x)
    After:  (a == 0) & (b == 0), x != x
    """
    if cause or quantized or not x.is_floating_point():
        flags = flags_of(cause)
        answers = {"isnan": flags.nan, "isinf": flags.infinite, "isposinf": flags.above, "isneginf": flags.below}
        return answers.get(op.overloadpacket.__name__, ~(flags.nan | flags.infinite)).expand(x.shape)
    if op is aten.isnan.default:
        return x != x
    if op is aten.isfinite.default:
        return ~_is_unusual(x)
    if op is aten.isinf.default:
        return _is_infinite(x)
    return _is_infinite(x) & (x * 0.25 > 0 if op is aten.isposinf.default else x * 0.25 < 0)


def _is_compared_with_itself(call: Call) -> bool:
    is_new = not {"classify", "nan_to_num", "infinite_operand"} & set(rules_of(call.node))
    return is_new and call.operand(0) is call.operand(1) and call.x.is_floating_point()


@builtin(aten.ne.Tensor, aten.eq.Tensor, when=_is_compared_with_itself)
def unequal_to_itself(x: Tensor, same: Tensor, *, op: OpOverload) -> Tensor:
    """Reads a comparison of a value with itself as a test for NaN.

    Before: x != x
    After:  isnan(x)
    """
    return x.isnan() if op is aten.ne.Tensor else ~x.isnan()


@builtin(
    aten.nan_to_num.default,
    operands=lambda call: (*call.operands.values(), _cause(call)),
)
def nan_to_num(x: Tensor, nan: Any, high: Any, low: Any, cause: Cause | None, *, quantized: bool) -> Tensor:
    """Where the graph shows no cause, the HTP's one value for NaN and +inf becomes `posinf` if given, or else `nan`.

    Before: nan_to_num(a / b)
    After:  where((a == 0) & (b == 0), 0, a / b), and likewise for each infinity
    """
    if not x.is_floating_point():
        return x
    limits, result = torch.finfo(x.dtype), x
    values = nan or 0, limits.max if high is None else high, limits.min if low is None else low
    if not quantized:
        unusual, quarter = _is_unusual(x), x * 0.25
        result = torch.where(x != x, scalar(values[0], x), torch.where(unusual, scalar(limits.max, x), x))
        result = result if high is None else torch.where(unusual & (quarter > 0), scalar(high, x), result)
        result = torch.where(unusual & (quarter < 0), scalar(values[2], x), result)
    for flag, value in zip(flags_of(cause), values, strict=True) if cause else ():
        if not quantized or abs(value) < limits.max:
            result = torch.where(flag, scalar(value, x), result)
    return result
