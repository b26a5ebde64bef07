"""Ids, counts and positions that a model holds in floats. fp16 is exact up to 2,048, and ends at 65,504."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, Wholeness, builtin
from ...internals import OpOverload
from ...ops import COMPARISONS, EXTREMES, MOVES, ROUNDINGS, aten, overloads
from ..shapes import FP16_EXACT, FP16_MAX
from .dtypes import casts_between

_CAST = aten._to_copy.default
_KEEP_WHOLE = overloads(
    [MOVES, EXTREMES, aten.cat.default, aten.where.self, aten.add.Tensor, aten.sub.Tensor],
    [aten.mul.Tensor, aten.sum.dim_IntList, aten.cumsum.default],
    [op.default for op in (aten.neg, aten.abs, aten.relu, aten.clamp, aten.amax, aten.amin)],
)
_HIGH = 1 << 15  # the unit of the upper half of an int32


def _is_exact(call: Call, key: int) -> bool:
    return call.bounds(key).whole is Wholeness.EXACT


def _divides_integers(call: Call | None) -> bool:
    return call is not None and call.op is aten.div.Tensor and _is_exact(call, 0) and _is_exact(call, 1)


def _in_integers(call: Call) -> tuple[Any, ...] | None:
    """The operator before a cast to integers, if it can work on integers."""
    before = call.producer() if casts_between(2, 1)(call) and call.out.dtype.itemsize >= 4 else None
    if before is None:
        return None
    bounds = call.bounds(0)
    if before.op is _CAST and not before.x.is_floating_point():
        return _CAST, (before.operand(0),), {"dtype": call.out.dtype}
    if _divides_integers(before):
        return aten.div.Tensor_mode, before.node.args, {"rounding_mode": "trunc"}
    if before.op is aten.floor.default and (quotient := before.producer()) and _divides_integers(quotient):
        return aten.div.Tensor_mode, quotient.node.args, {"rounding_mode": "floor"}
    if before.op in ROUNDINGS and _is_exact(before, 0):
        return aten.alias.default, before.node.args, {}
    computes = bounds.whole is Wholeness.ROUNDED and bounds.size > FP16_EXACT and not call.quantized
    if before.op in _KEEP_WHOLE and (bounds.whole is Wholeness.EXACT or (computes and not _only_moves_rounded(before))):
        return before.op, before.node.args, {}
    return None


def _only_moves_rounded(call: Call | None) -> bool:
    return call is not None and (call.op in ROUNDINGS or (call.op in MOVES and _only_moves_rounded(call.producer())))


def _as_integer(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.int() if value.is_floating_point() else value
    return int(value) if isinstance(value, float) else value


@builtin(_CAST, when=_in_integers, operands=_in_integers)
def compute_in_integers(before: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Whole numbers that end as integers are computed as integers, one operator at a time."""
    return before(
        *(list(map(_as_integer, each)) if isinstance(each, list) else _as_integer(each) for each in args), **kwargs
    )


def _compares_large_numbers(call: Call) -> bool:
    if not torch.result_type(call[0], call[1]).is_floating_point or not _is_exact(call, 0):
        return False
    number = call.number(call.operand(1))
    comparable = _is_exact(call, 1) if number is None else abs(number) < 2**31 - 1
    return comparable and max(call.bounds(0).size, call.bounds(1).size) > FP16_EXACT


def _with_number(call: Call) -> tuple[Any, Any]:
    number = call.number(call.operand(1))
    return call.operand(0), call.operand(1) if number is None else number


@builtin(COMPARISONS, when=_compares_large_numbers, operands=_with_number)
def compare_as_integers(x: Tensor, y: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """An id is compared exactly, also with a float."""
    compare = op.overloadpacket
    if isinstance(y, Tensor):
        return compare(x.int(), y.int())
    if y % 1 and compare in (aten.eq, aten.ne):
        return torch.full(out.shape, compare is aten.ne)
    return compare(x.int(), math.ceil(y) if compare in (aten.lt, aten.ge) else math.floor(y)).reshape(out.shape)


def _shrunk(call: Call) -> tuple[Any, ...] | None:
    """With no bound, a small factor is the sign of large numbers."""
    if call.quantized or not call.out.is_floating_point():
        return None
    for index in (0, 1) if call.op is aten.mul.Tensor else (0,):
        number, bounds = call.number(call.operand(1 - index)), call.bounds(index)
        if number and isinstance(call[index], Tensor) and _is_exact(call, index) and bounds.size > FP16_MAX:
            factor = number if call.op is aten.mul.Tensor else 1 / number
            if abs(factor) <= (2**-8 if math.isinf(bounds.size) else FP16_MAX / bounds.size) and _fits_int32(
                bounds.size
            ):
                return call.operand(index), factor
    return None


def _fits_int32(size: float) -> bool:
    return size < 2**31 or math.isinf(size)


@builtin(aten.mul.Tensor, aten.div.Tensor, when=_shrunk, operands=_shrunk)
def scale_large_integer(x: Tensor, factor: float, *, out: Tensor) -> Tensor:
    """A count or an id above 65,504 comes into range in two halves."""
    x = x.int()
    high = torch.div(x, _HIGH, rounding_mode="trunc")
    low = (x - high * _HIGH).clamp(-_HIGH, _HIGH).to(out.dtype)
    return (high.clamp(-65504, 65504).to(out.dtype) * (factor * _HIGH) + low * factor).reshape(out.shape)


def _counts_past_fp16(call: Call, key: int | None) -> bool:
    bounds = call.bounds(key)
    return bounds.whole is Wholeness.EXACT and bounds.counted and bounds.sentinel < FP16_MAX < bounds.size < math.inf


def _ratio_of_counts(call: Call) -> tuple[Any, ...] | None:
    if call.quantized or not _divides_integers(call) or not all(isinstance(call[key], Tensor) for key in (0, 1)):
        return None
    size = max(call.bounds(key).size for key in (0, 1))
    return (*call.node.args, 2.0 ** math.floor(math.log2(_HIGH / size))) if FP16_MAX < size < 2**28 else None


@builtin(aten.div.Tensor, when=_ratio_of_counts, operands=_ratio_of_counts)
def ratio_of_counts(x: Tensor, y: Tensor, factor: float) -> Tensor:
    """Both counts are scaled into fp16's range first."""
    return (x * factor) / (y * factor)


def _holds_large_count(call: Call) -> bool:
    if call.quantized or not isinstance(call.out, Tensor):
        return False
    keys = [
        key for key in range(len(call.node.args)) if isinstance(call[key], Tensor) and call[key].is_floating_point()
    ]
    return any(_counts_past_fp16(call, key) for key in [*keys, *[None] * call.out.is_floating_point()])


@builtin(when=_holds_large_count, operands=lambda call: ())
def count_past_fp16() -> None:
    """A float that counts more than 65,504 things stays on the CPU."""
    raise Decline(
        f"by the shapes it may count past {FP16_MAX:,.0f}, where fp16 ends: keep it an integer, or take a mean"
    )


def _is_own_remainder(call: Call) -> bool:
    divisor = call.number(call.operand(1))
    return bool(divisor and call.x.dtype == call.out.dtype and call.bounds(0).within(0, divisor - 1))


@builtin(aten.remainder.Scalar, when=_is_own_remainder, operands=lambda call: (call.operand(0),))
def needless_remainder(x: Tensor) -> Tensor:
    """A value that is known to lie under the divisor is its own remainder."""
    return x
