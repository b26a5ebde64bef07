"""Arithmetic with scalars, powers, rounding and division."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import builtin, fault
from ...internals import OpOverload
from ...ops import DIVIDE_INTEGERS, aten
from ...precision import FP16, QUANTIZED
from ..shapes import FP16_EXACT, FP16_MAX, FP16_TINY, as_tensor

SHORT_POWERS = {
    0: torch.ones_like,
    1: lambda x: x,
    2: lambda x: x * x,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
}


@fault("`sin(x).pow(2)` is wrong for small values", "x = randn(1, 8, 256); (x * 0.01).sin().pow(2)", FP16)
@builtin(
    aten.pow.Tensor_Scalar,
    aten.square,
    when=lambda call: call.get("exponent", 2) in SHORT_POWERS or not call.out.is_floating_point(),
)
def short_power(x: Tensor, exponent: Any = 2, *, out: Tensor) -> Tensor:
    """The compiler fuses `sin(x).pow(2)` into something else, and has no power of integers.

    Before: x ** 2, x ** 0.5
    After:  x * x, sqrt(x)
    """
    x = x.to(out.dtype)
    if exponent in SHORT_POWERS:
        return SHORT_POWERS[exponent](x)
    return (x * x).pow(exponent // 2) * x if exponent % 2 else (x * x).pow(exponent // 2)


@builtin(
    aten.pow.Scalar,
    when=lambda call: call[0] > 0 and call.out.is_floating_point(),
)
def power_of_number(base: float, exponent: Tensor) -> Tensor:
    """Stock does not quantize an exponent.

    Before: 3 ** x
    After:  exp(x * ln 3)
    """
    return (exponent * math.log(base)).exp()


@fault("An exponent is not quantized", "x = ramp(2, 8) / 8; tensor(3.0) ** x", QUANTIZED)
@builtin(
    aten.pow.Tensor_Tensor, when=lambda call: call.quantized and not call.is_static(1) and call.out.is_floating_point()
)
def quantized_power(x: Tensor, exponent: Tensor) -> Tensor:
    """Stock does not quantize an exponent. A negative base keeps its sign for odd exponents.

    Before: x ** y
    After:  exp(log(abs(x)) * y), times cos(pi * y) where x < 0
    """
    size = (x.abs().clamp(min=FP16_TINY).log() * exponent).exp()
    return torch.where(x < 0, size * (exponent * math.pi).cos(), size)


@builtin(aten.trunc, aten.fix)
def truncate(x: Tensor) -> Tensor:
    """The HTP does not round towards zero.

    Before: trunc(x)
    After:  sign(x) * floor(abs(x))
    """
    return x.sign() * x.abs().floor()


@builtin(aten.round.decimals)
def round_to_decimals(x: Tensor, decimals: int = 0, *, quantized: bool) -> Tensor:
    """The HTP rounds to whole numbers only. A value with no finer digits in fp16 stays, as scaling would overflow it.

    Before: round(x, decimals=2)
    After:  round(x * 100) / 100
    """
    if decimals == 0:
        return x.round()
    rounded = (x * 10.0**decimals).round() / 10.0**decimals
    return rounded if quantized or decimals < 0 else torch.where(x.abs() < FP16_EXACT / 10.0**decimals, rounded, x)


def _divide_integers(x: Tensor, y: Tensor, floors: bool) -> tuple[Tensor, Tensor]:
    """Through fp16 the quotient would be wrong above 2,048. No step overflows, as the HTP saturates there."""
    x, y = x.int(), y.int()
    quotient = DIVIDE_INTEGERS(x, y)
    rest = x - quotient * y
    if not floors:  # by a power of two the compiler shifts, which floors
        rounded_down = (rest * x.sign() < 0).int()
        return quotient + rounded_down, rest - rounded_down * y
    rounded_up = (rest * y.sign() < 0).int()
    return quotient - rounded_up, rest + rounded_up * y


def _divide(x: Any, y: Any, floors: bool, out: Tensor) -> tuple[Tensor, Tensor]:
    x, y = as_tensor(x, out), as_tensor(y, out)
    if not out.is_floating_point():
        return _divide_integers(x, y, floors)
    quotient = (x / y).floor() if floors else (x / y).trunc()
    return quotient, x - quotient * y


@fault(
    "Integers are divided in fp16, which is wrong above 2,048",
    "x = tensor([4999, -4999, 70001]).int(); y = tensor([3]).int(); x // y",
    FP16,
)
@builtin(aten.floor_divide, aten.div.Tensor_mode, aten.div.Scalar_mode)
def rounded_division(x: Tensor, y: Any, rounding_mode: str | None = "floor", *, out: Tensor) -> Tensor:
    """Stock divides integers as fp16, which is wrong above 2,048.

    Before: x // y
    After:  divide_integers(x, y), corrected by the sign of the remainder
    """
    return x / y if rounding_mode is None else _divide(x, y, rounding_mode == "floor", out)[0]


@builtin(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, aten.fmod.Tensor, aten.fmod.Scalar)
def remainder(x: Any, y: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP has no remainder.

    Before: x % y
    After:  x - (x // y) * y
    """
    return _divide(x, y, op.overloadpacket is aten.remainder, out)[1]


@builtin(aten.lerp)
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """Interpolates exactly at both ends, without the branch of PyTorch's decomposition.

    Before: lerp(start, end, weight)
    After:  start * (1 - weight) + end * weight
    """
    return start * (1 - weight) + end * weight


@builtin(aten.hypot)
def hypot(x: Tensor, y: Tensor, *, quantized: bool) -> Tensor:
    """Scales by the larger side, as squares overflow fp16 from 256.

    Before: hypot(x, y)
    After:  large * sqrt(1 + (small / large) ** 2)
    """
    if quantized:
        return (x * x + y * y).sqrt()
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = small / large.clamp(FP16_TINY, FP16_MAX)
    return large * (ratio * ratio + 1).sqrt()


@builtin(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(start: Any, end: Any, steps: int, *, out: Tensor) -> Tensor:
    """Blends ends that are tensors by constant weights.

    Before: linspace(start, end, n)
    After:  (1 - weights) * start + weights * end
    """
    weight = torch.linspace(0, 1, steps)
    return (1 - weight) * start + weight * end
