"""Angles that outgrow their type: rotary embeddings, timesteps, Fourier features. Whole turns are dropped exactly."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Wholeness, builtin, fault
from ...internals import OpOverload
from ...ops import DIVIDE_INTEGERS, MOVES, RESHAPES, aten
from ...precision import FP16
from ..shapes import FP16_MAX, scalar

HIGH_FREQUENCY = 16.0
_SMALL_ANGLE = 16.0  # up to here fp16 is within 0.004 of it
_TURN = 1 << 21  # a whole turn in integers: four products with a byte then fit int32
_STEPS = 1 << 11  # angles in a turn, which fp16 holds exactly


def only_turns(call: Call, depth: int = 8) -> bool:
    """Whether every use of the value is a sine or cosine of it, perhaps after moving it or adding a phase."""

    def passes_on(user: Call) -> bool:
        moves = user.op in MOVES or user.op in (aten.cat.default, aten.neg.default, aten.add.Tensor, aten.sub.Tensor)
        return moves and depth > 0 and only_turns(user, depth - 1)

    return all(user and (user.op in (aten.sin.default, aten.cos.default) or passes_on(user)) for user in call.consumers)


def split_constant(call: Call | None) -> tuple[int, Any, int] | None:
    """Reads a product with a constant: the position of the other operand, the constant, and its exponent of 1 or -1."""
    if call is None or call.op not in (aten.mul.Tensor, aten.div.Tensor) or not call.out.is_floating_point():
        return None
    for index in (0, 1) if call.op is aten.mul.Tensor else (0,):
        if call.constant(1 - index) is not None or not isinstance(call[1 - index], Tensor):
            return index, call.operand(1 - index), 1 if call.op is aten.mul.Tensor else -1
    return None


def _angle(call: Call) -> tuple[Call, int, Sequence[int], list[tuple[Any, int]]] | None:
    """Where the variable enters a chain of products with constants, the shape that it takes, and the constants."""
    if not (found := split_constant(call)) or not only_turns(call):
        return None
    constants, shape = [found[1:]], call[found[0]].shape
    while True:
        before, reshaped = call.producer(found[0]), False
        while before and before.op in RESHAPES:
            before, reshaped = before.producer(), True
        earlier = split_constant(before)
        if not before or not earlier:
            return call, found[0], list(shape), constants
        if call.number(earlier[1]) is None:
            if reshaped or shape != before.out.shape:
                return call, found[0], list(shape), constants
            shape = before[earlier[0]].shape
        call, found = before, earlier
        constants.append(found[1:])


def turns_of(constants: Sequence[tuple[Any, int]]) -> Tensor:
    """Multiplies constants with exponents of 1 or -1, in float64, and converts the product from radians to turns."""
    result = torch.full((), 1 / math.tau, dtype=torch.float64)
    for constant, exponent in constants:
        constant = constant.double() if isinstance(constant, Tensor) else constant
        result = result * constant if exponent == 1 else result / constant
    return result


def _large_angle(call: Call, of_integers: bool) -> tuple[Any, ...] | None:
    if not (found := _angle(call)) or call.bounds().size <= _SMALL_ANGLE:
        return None
    first, index, shape, constants = found
    if (first.bounds(index).whole is Wholeness.EXACT) != of_integers:
        return None
    data = [
        (constant if (stored := call.data_of(constant)) is None else stored, exponent)
        for constant, exponent in constants
    ]
    fastest = float(turns_of(data).abs().max()) * math.tau
    is_table = math.prod(shape) < call.out.numel()
    needed = of_integers or (not call.quantized and (is_table or fastest >= HIGH_FREQUENCY))
    return (first.operand(index), shape, constants) if needed and fastest < math.inf else None


def _over(x: Tensor, divisor: int) -> Tensor:
    return DIVIDE_INTEGERS(x, scalar(divisor, x))


def _fraction(turns: Tensor) -> Tensor:
    return turns - turns.round()


@builtin(
    aten.mul.Tensor,
    aten.div.Tensor,
    when=lambda call: _large_angle(call, of_integers=True),
    operands=lambda call: _large_angle(call, of_integers=True),
)
def angle_of_position(
    position: Tensor, shape: Sequence[int], constants: Sequence[tuple[Any, int]], *, out: Tensor, quantized: bool
) -> Tensor:
    """An integer times a frequency, as in a rotary embedding: adds up the phase of each byte, in integers.

    Before: sin(position * frequency)
    After:  sin((sum of each byte of position * its phase, in int32) % one turn)
    """
    rest, turns = position.int().reshape(shape), turns_of(constants)
    phase = scalar(_TURN // _STEPS // 2, rest)  # rounds to the nearest step
    for place in range(4):
        higher = _over(rest, 256)
        term = (rest - higher * 256 if place < 3 else rest) * (_fraction(turns * 256**place) * _TURN).round().int()
        rest, phase = higher, phase + term
    # Counted from half a turn back, where the HTP's sine is better than a whole turn on.
    step = _over((phase + _TURN // 2) % _TURN, _TURN // _STEPS).expand(out.shape)
    if quantized:  # there is no cast to a quantized type
        table = (torch.arange(_STEPS, dtype=out.dtype) - _STEPS // 2) * (math.tau / _STEPS)
        return table.index_select(0, step.flatten()).reshape(out.shape)
    return (step - _STEPS // 2).clamp(-_STEPS // 2, _STEPS // 2).to(out.dtype) * (math.tau / _STEPS)


def _leading_bits(value: Tensor) -> Tensor:
    """Rounds to five significant bits."""
    unit = torch.exp2(value.abs().clamp(min=2.0**-20).log2().floor() - 4)
    return (value / unit).round() * unit


@fault(
    "`sin` or `cos` of a value times a constant of 16 or more loses its phase",
    "x = torch.rand(4, 64).half().float(); (x * 400).sin()",
    FP16,
)
@builtin(
    aten.mul.Tensor,
    aten.div.Tensor,
    when=lambda call: _large_angle(call, of_integers=False),
    operands=lambda call: _large_angle(call, of_integers=False),
)
def fourier_feature(x: Tensor, shape: Sequence[int], constants: Sequence[tuple[Any, int]], *, out: Tensor) -> Tensor:
    """A large angle loses its phase in fp16: splits both factors into halves whose products are exact (Dekker).

    Before: sin(x * 400)
    After:  sin(2 * pi * the fraction of x * 400 / (2 * pi)), from four partial products
    """
    x, turns = x.reshape(shape), turns_of(constants)
    first = _leading_bits(turns)
    second = _leading_bits(turns - first)
    first, second, third = (term.to(out.dtype) for term in (first, second, turns - first - second))
    wide = x * (33 / 32)
    high = (wide - (wide - x * (1 / 32))) * 32
    low = x - high
    total = _fraction(high * first) + _fraction(low * first) + _fraction(high * second) + (low * second + x * third)
    return (_fraction(total) * math.tau).expand(out.shape)


def _is_large_angle(call: Call) -> bool:
    if call.quantized or not call.x.is_floating_point():
        return False
    return call.bounds(0).size > _SMALL_ANGLE and _SMALL_ANGLE < call.observed(0).size < FP16_MAX / 2


@builtin(aten.sin.default, aten.cos.default, when=_is_large_angle, once=True)
def large_angle(x: Tensor, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP's sine loses the phase of a large angle, wherever that comes from: drops its whole turns first.

    Before: sin(x)
    After:  sin(2 * pi * the fraction of x / (2 * pi))
    """
    return op(fourier_feature(x, x.shape, [], out=out))
