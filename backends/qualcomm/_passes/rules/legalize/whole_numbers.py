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
_ROUNDED_AS = {aten.floor.default: "floor", aten.trunc.default: "trunc"}
_WITH_MODE = (aten.div.Tensor_mode, aten.div.Scalar_mode)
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
    if before.op is aten.sign.default and _is_exact(before, 0):
        return aten.clamp.default, (before.operand(0), -1, 1), {}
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


@builtin(_CAST, when=_in_integers, operands=_in_integers, measure=lambda call: call.bounds(0).depth)
def compute_in_integers(before: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Whole numbers that end as integers are computed as integers, one operator at a time.

    Before: (ids.float() * 3).int()
    After:  ids.int() * 3
    """
    return before(
        *(
            list(map(_as_integer, argument)) if isinstance(argument, list) else _as_integer(argument)
            for argument in args
        ),
        **kwargs,
    )


def _loses_units(call: Call, size: float) -> bool:
    """Whether two neighbouring whole numbers of that size may become one."""
    return size > (FP16_EXACT if not call.quantized else 2 ** (call.precision.activation_bits or 8) / 16)


def _integer_division(call: Call) -> tuple[Any, ...] | None:
    quotient = call.producer(0, [aten.div.Tensor]) if call.op in _ROUNDED_AS else call
    if quotient is None or not call.out.is_floating_point() or not (_is_exact(quotient, 0) and _is_exact(quotient, 1)):
        return None
    dividend, divisor, mode = (
        quotient.bounds(0),
        quotient.bounds(1),
        _ROUNDED_AS.get(call.op) or call.get("rounding_mode"),
    )
    if divisor.low <= 0 <= divisor.high or not _fits_int32(dividend.size) or (call.op in _WITH_MODE and not mode):
        return None
    if not call.quantized and not _loses_units(call, dividend.size):
        return None
    return (
        (aten.div if mode else call.op.overloadpacket),
        quotient.node.args[:2],
        {"rounding_mode": mode} if mode else {},
    )


@builtin(
    [aten.remainder, aten.fmod, aten.floor_divide, _WITH_MODE, _ROUNDED_AS],
    when=_integer_division,
    operands=_integer_division,
)
def divide_as_integers(divide: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """An index that passes through floats is taken apart exactly, as into its row and column.

    Before: floor(ids.float() / width)
    After:  (ids // width).float()
    """
    return divide(*map(_as_integer, args), **kwargs)


def _cancels_large_numbers(call: Call) -> bool:
    if not call.out.is_floating_point() or call["alpha"] != 1 or not (_is_exact(call, 0) and _is_exact(call, 1)):
        return False
    bounds = [call.bounds(key) for key in (0, 1)]
    if max(bound.sentinel for bound in bounds) > 2**24 or not all(_fits_int32(bound.size) for bound in bounds):
        return False
    is_known = _loses_units(call, max(call.observed(key).size for key in (0, 1)))
    may_be = (
        call.op is aten.sub.Tensor and not call.quantized and _loses_units(call, min(bound.size for bound in bounds))
    )
    return may_be or (is_known and call.observed().size < max(call.observed(key).size for key in (0, 1)) / 2)


@builtin(aten.sub.Tensor, aten.add.Tensor, when=_cancels_large_numbers)
def subtract_as_integers(x: Any, y: Any, *, op: OpOverload) -> Tensor:
    """The difference of two ids or times is exact, however large they are.

    Before: a.float() - b.float()
    After:  (a - b).float()
    """
    return op(_as_integer(x), _as_integer(y))


def _whole_and_number(call: Call) -> tuple[Any, ...] | None:
    """Zero is exact in every encoding."""
    number = call.number(call.operand(1))
    if not call.quantized or not call.x.is_floating_point() or not number or number % 1:
        return None
    observed = call.observed(0)
    is_whole = call.bounds(0).whole or (observed.is_whole and observed.low < observed.high)
    has_steps = observed.high - observed.low < 2 ** (call.precision.activation_bits or 8) * 0.6
    return (call.operand(0), number) if is_whole and has_steps else None


@builtin(COMPARISONS, when=_whole_and_number, operands=_whole_and_number, once=True)
def compare_between_whole_numbers(x: Tensor, number: float, *, op: OpOverload, out: Tensor) -> Tensor:
    """A quantized label lies near its value, not on it: compares with the halves on either side.

    Before: labels == 3
    After:  (labels > 2.5) & (labels < 3.5)
    """
    reaches, stays = x > number - 0.5, x < number + 0.5
    answers = {aten.ge: reaches, aten.le: stays, aten.lt: ~reaches, aten.gt: ~stays, aten.eq: reaches & stays}
    return answers.get(op.overloadpacket, ~(reaches & stays)).reshape(out.shape)


def _compares_large_numbers(call: Call) -> bool:
    if not torch.result_type(call[0], call[1]).is_floating_point or not _is_exact(call, 0):
        return False
    number = call.number(call.operand(1))
    comparable = _is_exact(call, 1) if number is None else abs(number) < 2**31 - 1
    size = max(call.bounds(0).size, call.bounds(1).size)
    return comparable and (size > FP16_EXACT or (call.quantized and _loses_units(call, size)))


def _with_number(call: Call) -> tuple[Any, Any]:
    number = call.number(call.operand(1))
    return call.operand(0), call.operand(1) if number is None else number


@builtin(COMPARISONS, when=_compares_large_numbers, operands=_with_number)
def compare_as_integers(x: Tensor, y: Any, *, op: OpOverload, out: Tensor) -> Tensor:
    """An id is compared exactly, also with a float.

    Before: ids.float() > 4000.5
    After:  ids > 4000
    """
    compare = op.overloadpacket
    if isinstance(y, Tensor):
        return compare(x.int(), y.int())
    if y % 1 and compare in (aten.eq, aten.ne):
        return torch.full(out.shape, compare is aten.ne)
    return compare(x.int(), math.ceil(y) if compare in (aten.lt, aten.ge) else math.floor(y)).reshape(out.shape)


_MIRRORED = {aten.lt: aten.gt, aten.le: aten.ge, aten.gt: aten.lt, aten.ge: aten.le}
_FAR = 2.0**30


def _with_close_edges(call: Call) -> tuple[Any, ...] | None:
    """The comparison, its whole operand and the constant one, if rounding may take a fraction of that for none."""
    for whole, other in ((0, 1), (1, 0)) if call.op.overloadpacket in _MIRRORED else ():
        edges, number = call.constant(other), call.number(call.operand(other))
        edges = torch.tensor(number) if edges is None and number is not None else edges
        if edges is None or not edges.is_floating_point() or not _is_exact(call, whole) or call.is_static(whole):
            continue
        gaps, size = (edges - edges.round()).abs(), call.bounds(whole).size
        step = 2 * size / 2 ** (call.precision.activation_bits or 8) if call.quantized else edges.abs() / FP16_EXACT
        if ((gaps > 0) & (gaps <= step)).any():
            compare = call.op.overloadpacket
            return _MIRRORED[compare] if whole else compare, call.operand(whole), call.operand(other)
    return None


@builtin(COMPARISONS, when=_with_close_edges, operands=_with_close_edges)
def compare_with_whole_edges(compare: Any, x: Tensor, edges: Any) -> Tensor:
    """In fp16 an edge of 62.016 is 62, so an id would fall into the next bin: compares integers.

    Before: ids < 62.016
    After:  ids < 63
    """
    edges = torch.as_tensor(edges).clamp(-_FAR, _FAR)
    return compare(x.int(), (edges.ceil() if compare in (aten.lt, aten.ge) else edges.floor()).int())


def _shrunk(call: Call) -> tuple[Any, ...] | None:
    """With no bound, a small factor is the sign of large numbers."""
    is_rounded_next = _divides_integers(call) and all(user and user.op in _ROUNDED_AS for user in call.consumers)
    if call.quantized or not call.out.is_floating_point() or is_rounded_next:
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
    """A count or an id above 65,504 comes into range in two halves.

    Before: count * factor
    After:  (count // 32768) * (factor * 32768) + (count % 32768) * factor
    """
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
    """Both counts are scaled into fp16's range first.

    Before: a / b
    After:  (a * factor) / (b * factor)
    """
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
    """A float that counts more than 65,504 things stays on the CPU.

    Before: mask.float().sum(), of more than 65,504 elements
    After:  the same on the CPU
    """
    raise Decline(
        f"by the shapes it may count past {FP16_MAX:,.0f}, where fp16 ends: keep it an integer, or take a mean"
    )


def _is_own_remainder(call: Call) -> bool:
    divisor = call.number(call.operand(1))
    return bool(divisor and call.x.dtype == call.out.dtype and call.bounds(0).within(0, divisor - 1))


@builtin(aten.remainder.Scalar, when=_is_own_remainder, operands=lambda call: (call.operand(0),))
def needless_remainder(x: Tensor) -> Tensor:
    """A value that is known to lie under the divisor is its own remainder.

    Before: x % 256, for x from 0 to 255
    After:  x
    """
    return x
