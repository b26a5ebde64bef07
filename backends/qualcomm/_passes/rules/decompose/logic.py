"""Booleans, selects and bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import aten
from ..checks import is_integer
from ..shapes import as_tensor, indicator, scalar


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
    # That value is unequal to all and fails every other comparison, also a negated one. A quarter of it is ordinary.
    unusual, quarter = (x != x) | (x.abs() == math.inf), x * 0.25
    return unusual & (quarter == quarter) if op is aten.isinf.default else ~unusual


@builtin(aten.nan_to_num.default)
def nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None, *, quantized: bool) -> Tensor:
    """The HTP has one value for NaN and +inf. It becomes `posinf` if that is given, and else `nan`."""
    if quantized or not x.is_floating_point():
        return x
    limits, unusual, signed = torch.finfo(x.dtype), ~x.isfinite(), x.clamp(-1.0, 1.0)
    result = torch.where(x.isnan(), scalar(nan or 0, x), torch.where(unusual, scalar(limits.max, x), x))
    result = result if high is None else torch.where(unusual & (signed > 0), scalar(high, x), result)
    return torch.where(unusual & (signed < 0), scalar(limits.min if low is None else low, x), result)


@builtin(aten.isposinf, aten.isneginf)
def infinity_with_sign(x: Tensor, *, op: OpOverload) -> Tensor:
    """Infinity fails every comparison on the HTP, but keeps its sign through a clamp."""
    signed = x.clamp(-1, 1)
    return x.isinf() & (signed > 0 if op is aten.isposinf.default else signed < 0)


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
