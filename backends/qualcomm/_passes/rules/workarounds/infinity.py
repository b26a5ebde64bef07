"""Faults at the ends of a number format's range."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import ARG_REDUCTIONS, EXTREMES, aten, is_barrier, is_float, overloads
from ...precision import FP16, QUANTIZED
from ..shapes import FP16_MAX, saturated, scalar

_SMALL = 2.0**-10
_ORDERING = overloads(
    [EXTREMES, ARG_REDUCTIONS, aten.softmax.int],
    [op.default for op in (aten.clamp, aten.hardtanh, aten.relu, aten.amax, aten.amin, aten.max_pool2d, aten.topk)],
)


def _may_be_infinite(call: Call, key: int) -> bool:
    if not is_float(call[key]):
        return False
    observed, bounds = call.observed(key), call.bounds(key)
    return min(bounds.sentinel, bounds.size) > FP16_MAX or observed.has_infinity or observed.size > FP16_MAX


def _with_infinite(call: Call) -> tuple[Any, ...] | None:
    keys = [key for key in range(2 if call.op in EXTREMES else 1) if _may_be_infinite(call, key)]
    return (keys, *call.node.args) if keys and not is_barrier(call.node) and not call.node.kwargs else None


@fault(
    "Infinity passes through `clamp`, `relu`, `maximum` and `amax`, and wins a softmax whatever its sign",
    "x = tensor([-torch.inf, 1, torch.inf]); x.clamp(-7, 7)",
    FP16,
    architectures=(81,),
)
@builtin(_ORDERING, when=_with_infinite, operands=_with_infinite, once=True)
def infinite_operand(keys: list[int], *args: Any, op: OpOverload) -> Any:
    """The chip takes infinity for NaN: selects the end of fp16's range in its place.

    Before: clamp(x, -7, 7)
    After:  clamp(where(x == x, x, sign(x / 4) * 65504), -7, 7)
    """
    return op(*(saturated(value) if key in keys else value for key, value in enumerate(args)))


def _has_tiny_divisor(call: Call) -> bool:
    return is_float(call[1]) and call.observed(1).tiniest < _SMALL and is_float(call[0])


@fault(
    "A quotient is too small where the divisor is under 1.5e-5",
    "x = tensor([1.0, 4, 9]) / 2**20; y = tensor([2.0, 8, 9]) / 2**20; x / y",
    FP16,
)
@builtin(aten.div.Tensor, when=_has_tiny_divisor, once=True)
def tiny_divisor(x: Tensor, y: Tensor, *, out: Tensor) -> Tensor:
    """The HTP multiplies by the reciprocal, which must fit fp16: lifts both operands where the divisor is small.

    Before: x / y
    After:  (x * lift) / (y * lift), where lift = where(abs(y) < 1 / 1024, 1024, 1)
    """
    lift = torch.where(y.abs() < _SMALL, scalar(1 / _SMALL, out), scalar(1, out))
    return (x * lift) / (y * lift)


def _divisor_may_round_to_zero(call: Call) -> bool:
    if call.is_static(0) or call.is_static(1) or not call.x.is_floating_point():
        return False
    divisor = call.observed(1)
    return 0 < divisor.low < divisor.high * 2.0 ** -(call.precision.activation_bits or 8)


@fault(
    "Zero over a divisor that rounds to zero, as `y + eps` does, is the largest value of the result",
    "x = tensor([0.0, 1, -1, 3]); y = tensor([0.0, 1, 0.5, 2]); x / (y + 1e-6)",
    QUANTIZED,
)
@builtin(aten.div.Tensor, when=_divisor_may_round_to_zero, once=True)
def guarded_division(x: Tensor, y: Tensor) -> Tensor:
    """An epsilon is less than a step: selects the zero that it was there to keep.

    Before: x / (y + eps)
    After:  where(x == 0, 0, x / (y + eps))
    """
    return torch.where(x == 0, 0.0, x / y)
