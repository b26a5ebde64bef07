"""Functions built from exp, log, atan and tanh, in forms that neither cancel nor overflow in fp16.

Each is within 1e-3 of the true value, relative to the larger of that value and 1, before rounding.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...engine import builtin, fault
from ...internals import OpOverload
from ...ops import aten
from ...precision import FP16
from ..shapes import FP16_TINY, scalar

SMALL = 0.125  # below this a short series beats a formula that subtracts


def _near_zero(x: Tensor, series: Callable[[Tensor], Tensor], elsewhere: Tensor, quantized: bool) -> Tensor:
    """A quantized value has a fixed step, so a series gains nothing there."""
    return elsewhere if quantized else torch.where(x.abs() < SMALL, series(x.clamp(-SMALL, SMALL)), elsewhere)


@builtin(aten.log1p.default)
def log1p(x: Tensor, *, quantized: bool) -> Tensor:
    """Stock's log(1 + x) loses small values.

    Before: log1p(x)
    After:  where(abs(x) < 0.125, a short series, log(1 + x))
    """
    return _near_zero(x, lambda t: t * (1 + t * (t * (1 / 3) - 0.5)), (x + 1).log(), quantized)


@builtin(aten.expm1.default)
def expm1(x: Tensor, *, quantized: bool) -> Tensor:
    """Stock's exp(x) - 1 loses small values.

    Before: expm1(x)
    After:  where(abs(x) < 0.125, a short series, exp(x) - 1)
    """
    return _near_zero(x, lambda t: t * (1 + t * (t * (1 / 6) + 0.5)), x.exp() - 1, quantized)


@builtin(aten.exp2)
def exp2(x: Tensor) -> Tensor:
    """The HTP has the natural exponential only.

    Before: exp2(x)
    After:  exp(x * ln 2)
    """
    return (x * math.log(2)).exp()


@builtin(aten.logaddexp)
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    """PyTorch's decomposition leaves scalar operators on the CPU.

    Before: logaddexp(x, y)
    After:  maximum(x, y) + log1p(exp(-abs(x - y)))
    """
    return torch.maximum(x, y) + (-torch.where(x == y, 0.0, x - y).abs()).exp().log1p()


@builtin(aten.asin.default)
def asin(x: Tensor, *, quantized: bool) -> Tensor:
    """The HTP has no fp16 asin. The half-angle form never divides by zero.

    Before: asin(x)
    After:  2 * atan(x / (1 + sqrt(1 - x ** 2)))
    """
    return _near_zero(
        x, lambda t: t * (1 + t * t * (1 / 6)), (x / (((1 - x) * (1 + x)).sqrt() + 1)).atan() * 2, quantized
    )


@builtin(aten.acos.default)
def acos(x: Tensor) -> Tensor:
    """The quarter-angle form neither divides by zero nor cancels near 1.

    Before: acos(x)
    After:  4 * atan(sqrt(1 - x) / (sqrt(1 + x) + sqrt(2)))
    """
    return ((1 - x).sqrt() / ((1 + x).sqrt() + math.sqrt(2))).atan() * 4


@builtin(aten.atan2.default)
def atan2(y: Tensor, x: Tensor, *, out: Tensor, quantized: bool) -> Tensor:
    """Takes the angle in the first octant, where the ratio cannot overflow, and reflects it.

    Before: atan2(y, x)
    After:  atan(smaller side / larger side), and three selects
    """
    rise, run = y.abs(), x.abs()
    small, large = torch.minimum(rise, run), torch.maximum(rise, run)
    if not quantized:  # the HTP divides by way of a reciprocal, which must fit fp16
        lift = torch.where(large < 1, scalar(4096, out), scalar(1, out))
        small, large = small * lift, large * lift
    angle = (small / large.clamp(min=1e-30 if quantized else FP16_TINY)).atan()
    angle = torch.where(rise > run, math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(y < 0, -angle, angle)


@builtin(aten.sinh.default, aten.cosh.default)
def sinh_or_cosh(x: Tensor, *, op: OpOverload, quantized: bool) -> Tensor:
    """Stock's forms overflow early, and cancel near zero.

    Before: cosh(x)
    After:  exp(x / 2) / 2 * exp(x / 2) + exp(-x / 2) / 2 * exp(-x / 2)
    """
    rising, falling = (x * 0.5).exp(), (x * -0.5).exp()
    up, down = rising * 0.5 * rising, falling * 0.5 * falling
    return (
        up + down
        if op is aten.cosh.default
        else _near_zero(x, lambda t: t * (1 + t * t * (1 / 6)), up - down, quantized)
    )


@fault("`asinh` of a negative value cancels", "x = tensor([-8.0, -30, -100, 30]); x.asinh()", FP16)
@builtin(aten.asinh.default)
def asinh(x: Tensor, *, out: Tensor, quantized: bool) -> Tensor:
    """Stock's form cancels for negative values and overflows from 256.

    Before: asinh(x)
    After:  sign(x) * (log(r) + log(1 + abs(x) / r)), where r = hypot(x, 1)
    """
    size = x.to(out.dtype).abs()
    root = torch.hypot(size, scalar(1, out))
    return _near_zero(
        x, lambda t: t * (1 - t * t * (1 / 6)), x.sign() * (root.log() + (size / root + 1).log()), quantized
    )


@builtin(aten.acosh.default)
def acosh(x: Tensor) -> Tensor:
    """Stock's form overflows from 256.

    Before: acosh(x)
    After:  log(x) + log1p(sqrt(x - 1) * sqrt(x + 1) / x)
    """
    return x.log() + ((x - 1).sqrt() * (x + 1).sqrt() / x).log1p()


@builtin(aten.atanh.default)
def atanh(x: Tensor) -> Tensor:
    """Stock's form loses small values.

    Before: atanh(x)
    After:  (log1p(x) - log1p(-x)) / 2
    """
    return (x.log1p() - (-x).log1p()) * 0.5


@builtin(aten.erf.default, aten.erfc.default)
def erf(x: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP has no erf: tanh of an odd polynomial, within 2e-4 of it.

    Before: erf(x)
    After:  tanh(a * x + b * x ** 3 + c * x ** 5)
    """
    t = x.clamp(-3.5, 3.5)
    square = t * t
    inner = t * (1.128143 + square * (0.104353 + square * -0.001899))
    return inner.tanh() if op is aten.erf.default else 2 / ((inner * 2).clamp(max=11.0).exp() + 1)


@builtin(aten.logit.default)
def logit(x: Tensor, eps: float | None) -> Tensor:
    """In fp16 `1 - eps` is 1, and the odds overflow: bounds each side by itself, and subtracts their logarithms.

    Before: logit(x, eps)
    After:  log(clamp(x, min=eps)) - log(clamp(1 - x, min=eps))
    """
    if eps is None or eps < 0:
        return x.log() - (1 - x).log()
    if eps > 0.5:  # The bounds cross. Unlike clamp, logit then takes the lower one first, which makes a step.
        bound = torch.where(x < eps, eps, 1 - eps)
        return bound.log() - (1 - bound).log()
    return x.clamp(eps, 1 - eps).log() - (1 - x).clamp(eps, 1 - eps).log()
