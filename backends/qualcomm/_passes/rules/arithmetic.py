"""Arithmetic with scalars, powers, rounding and division."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..checks import is_integer
from ..internals import OpOverload
from ..ops import RESHAPES, ROUNDINGS, aten
from ..rule import builtin
from ..shapes import FP16_EXACT, FP16_MAX, FP16_TINY, in_frames, scalar

_TENSOR_FORMS = {op.Scalar: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)}
_INT32_MAX = 2**31 - 1


def as_tensor(value: Any, like: Tensor) -> Tensor:
    return value.to(like.dtype) if isinstance(value, Tensor) else scalar(value, like)


@builtin(_TENSOR_FORMS, tidy=True)
def scalar_overload(x: Tensor, other: float, alpha: float = 1, *, op: OpOverload) -> Tensor:
    """Spells arithmetic with a number in the tensor overload."""
    return _TENSOR_FORMS[op](x, other * alpha)


@builtin(aten.add.Tensor, aten.sub.Tensor, when=lambda call: call["alpha"] != 1, tidy=True)
def scaled_term(x: Tensor, other: Any, alpha: float = 1, *, op: OpOverload) -> Tensor:
    """Multiplies by alpha first."""
    return op(x, other * alpha)


@builtin(aten.rsub, tidy=True)
def reversed_subtraction(x: Tensor, other: Any, alpha: float = 1, *, out: Tensor) -> Tensor:
    """Spells `1 - x` as a subtraction."""
    return torch.sub(as_tensor(other, out), x, alpha=alpha)


@builtin(aten.reciprocal, tidy=True)
def reciprocal(x: Tensor, *, out: Tensor) -> Tensor:
    """Spells a reciprocal as a division."""
    return scalar(1, out) / x


def _has_factor_outside_fp16(call: Call) -> bool:
    factor = call[1]
    return (
        isinstance(factor, int | float)
        and not call.quantized
        and call.out.is_floating_point()
        and 0 < abs(factor) < math.inf
        and not FP16_TINY <= abs(factor) <= FP16_MAX
    )


@builtin(aten.mul.Tensor, aten.div.Tensor, when=_has_factor_outside_fp16)
def factor_outside_fp16(x: Tensor, factor: float, *, op: OpOverload) -> Tensor:
    """A factor that fp16 rounds to zero or infinity is applied as two square roots."""
    root = min(max(math.sqrt(abs(factor)), FP16_TINY), FP16_MAX)
    return op(op(x, root), math.copysign(root, factor))


def _largest_term(call: Call) -> float:
    """Of the constant operand of a sum at rank 5; infinity if there is none."""
    if call.rank != 5 or not call.out.is_floating_point():
        return math.inf
    terms = [call.constant(index) if isinstance(call[index], Tensor) else torch.tensor(call[index]) for index in (0, 1)]
    return min((float(each.detach().abs().max()) for each in terms if each is not None), default=math.inf)


def _adds_zero(call: Call) -> bool:
    return _largest_term(call) == 0 and call.constant(0) is None and call.x.shape == call.out.shape


@builtin(aten.add.Tensor, aten.sub.Tensor, when=_adds_zero, operands=lambda call: (call.operand(0),))
def drop_zero_term(x: Tensor) -> Tensor:
    """At rank 5 the compiler turns the addition of zeros into garbage."""
    return x


@builtin(aten.add.Tensor, aten.sub.Tensor, when=lambda call: not call.quantized and _largest_term(call) < FP16_TINY)
def vanishing_term(x: Any, y: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """The same goes for a constant that fp16 rounds to zero: adds it at rank 4."""
    return in_frames(op, (x, y), out)


def broadcasts_both(call: Call, shapes: Any) -> bool:
    return call.quantized and call.op is aten.mul.Tensor and all(math.prod(each) < call.out.numel() for each in shapes)


@builtin(
    aten.mul.Tensor,
    when=lambda call: (
        len(call.inputs) == 2 and call.rank <= 5 and broadcasts_both(call, [each.shape for each in call.inputs])
    ),
    stage="late",
)
def outer_product(x: Tensor, y: Tensor, *, out: Tensor) -> Tensor:
    """A quantized Multiply can be wrong when both operands broadcast: expands one of them."""
    return x.expand(out.shape) * y


def _slice_behind(call: Call | None) -> Call | None:
    if call is not None and call.op in RESHAPES:
        return _slice_behind(call.producer())
    return call if call is not None and call.op is aten.slice.Tensor else None


def _multiplies_halves(call: Call) -> bool:
    """Whether both factors are slices of one tensor, and the first begins earlier."""
    first, second = (_slice_behind(call.producer(index)) for index in (0, 1))
    if call.quantized or first is None or second is None or first.operand(0) is not second.operand(0):
        return False
    starts = [slice(each["start"], None).indices(each.x.shape[each["dim"]])[0] for each in (first, second)]
    return starts[0] < starts[1]


@builtin(aten.mul.Tensor, when=_multiplies_halves, stage="late")
def product_of_halves(first: Tensor, second: Tensor) -> Tensor:
    """In fp16 the first half of a tensor times its second is wrong from 256 values on. The other order is right."""
    return second * first


@builtin(aten.neg, aten.sign, aten.relu, ROUNDINGS, aten.trunc, when=is_integer)
def integer_unary(x: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP has these for floats only."""
    if op is aten.neg.default:
        return x * -1
    return x.clamp(-1, 1) if op is aten.sign.default else x.clamp(min=0) if op is aten.relu.default else x


_SHORT_POWERS = {
    0: torch.ones_like,
    1: lambda x: x,
    2: lambda x: x * x,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
}


@builtin(
    aten.pow.Tensor_Scalar,
    aten.square,
    when=lambda call: call.get("exponent", 2) in _SHORT_POWERS or not call.out.is_floating_point(),
)
def short_power(x: Tensor, exponent: Any = 2, *, out: Tensor) -> Tensor:
    """The compiler fuses `sin(x).pow(2)` into something else, and has no power of integers."""
    x = x.to(out.dtype)
    if exponent in _SHORT_POWERS:
        return _SHORT_POWERS[exponent](x)
    return (x * x).pow(exponent // 2) * x if exponent % 2 else (x * x).pow(exponent // 2)


@builtin(aten.pow.Scalar, when=lambda call: call[0] > 0 and call.out.is_floating_point())
def power_of_number(base: float, exponent: Tensor) -> Tensor:
    """Stock does not quantize an exponent."""
    return (exponent * math.log(base)).exp()


@builtin(aten.pow.Scalar, tidy=True)
def power_of_constant(base: float, exponent: Tensor, *, out: Tensor) -> Tensor:
    """Spells the base as a tensor."""
    return scalar(base, out).pow(exponent)


def _has_one_exponent(call: Call) -> bool:
    exponent = call.constant(1)
    return (
        exponent is not None
        and exponent.numel() == 1
        and call.x.shape == call.out.shape
        and exponent.item() in _SHORT_POWERS
    )


@builtin(
    aten.pow.Tensor_Tensor,
    when=_has_one_exponent,
    operands=lambda call: (call.operand(0), call.constant(1).item()),
    tidy=True,
)
def stored_exponent(x: Tensor, exponent: float) -> Tensor:
    """Spells a constant exponent as a number."""
    return x.pow(exponent)


@builtin(
    aten.pow.Tensor_Tensor, when=lambda call: call.quantized and not call.is_static(1) and call.out.is_floating_point()
)
def quantized_power(x: Tensor, exponent: Tensor) -> Tensor:
    """Stock does not quantize an exponent. A negative base keeps its sign for odd exponents."""
    size = (x.abs().clamp(min=FP16_TINY).log() * exponent).exp()
    return torch.where(x < 0, size * (exponent * math.pi).cos(), size)


@builtin(aten.trunc, aten.fix)
def truncate(x: Tensor) -> Tensor:
    """The HTP does not round towards zero."""
    return x.sign() * x.abs().floor()


@builtin(aten.round.decimals)
def round_to_decimals(x: Tensor, decimals: int = 0, *, quantized: bool) -> Tensor:
    """The HTP rounds to whole numbers only. A value with no finer digits in fp16 stays, as scaling would overflow
    it.
    """
    if decimals == 0:
        return x.round()
    rounded = (x * 10.0**decimals).round() / 10.0**decimals
    return rounded if quantized or decimals < 0 else torch.where(x.abs() < FP16_EXACT / 10.0**decimals, rounded, x)


def _divide_integers(x: Tensor, y: Tensor, floors: bool) -> tuple[Tensor, Tensor]:
    """Long division, bit by bit: through fp16 the quotient would be wrong above 2,048."""
    x, y = x.int(), y.int()
    rest, divisor, quotient = x.abs(), y.abs(), torch.zeros((), dtype=torch.int32)
    for bit in reversed(range(31)):
        room = _INT32_MAX >> bit
        step = torch.where(divisor <= room, divisor.clamp(max=room) * (1 << bit), _INT32_MAX)
        fits = (rest >= step).int()
        rest, quotient = rest - fits * step, quotient + fits * (1 << bit)
    sign = x.sign() * y.sign()
    quotient = quotient * sign - (((rest != 0) & (sign < 0)).int() if floors else 0)
    return quotient, x - quotient * y


def _divide(x: Any, y: Any, floors: bool, out: Tensor) -> tuple[Tensor, Tensor]:
    x, y = as_tensor(x, out), as_tensor(y, out)
    if not out.is_floating_point():
        return _divide_integers(x, y, floors)
    quotient = (x / y).floor() if floors else (x / y).trunc()
    return quotient, x - quotient * y


@builtin(aten.floor_divide, aten.div.Tensor_mode, aten.div.Scalar_mode)
def rounded_division(x: Tensor, y: Any, rounding_mode: str | None = "floor", *, out: Tensor) -> Tensor:
    """Stock divides integers as fp16, which is wrong above 2,048."""
    return x / y if rounding_mode is None else _divide(x, y, rounding_mode == "floor", out)[0]


@builtin(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, aten.fmod.Tensor, aten.fmod.Scalar)
def remainder(x: Any, y: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP has no remainder."""
    return _divide(x, y, op.overloadpacket is aten.remainder, out)[1]


@builtin(aten.lerp)
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """Exact at both ends, without the branch of PyTorch's decomposition."""
    return start * (1 - weight) + end * weight


@builtin(aten.hypot, stage="late")
def hypot(x: Tensor, y: Tensor, *, quantized: bool) -> Tensor:
    """Scales by the larger side, as squares overflow fp16 from 256."""
    if quantized:
        return (x * x + y * y).sqrt()
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = small / large.clamp(FP16_TINY, FP16_MAX)
    return large * (ratio * ratio + 1).sqrt()


@builtin(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(start: Any, end: Any, steps: int, *, out: Tensor) -> Tensor:
    """With tensors for ends, a blend by constant weights."""
    weight = torch.linspace(0, 1, steps)
    return (1 - weight) * start + weight * end
