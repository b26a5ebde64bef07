"""Reads arithmetic as a product of powers, so that a pattern need not list its spellings."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from .. import origin
from ..engine import Call
from ..ops import CASTS, COPIES, RESHAPES, aten, overloads
from .shapes import axes_of

PRODUCTS = overloads(aten.mul, aten.multiply)
QUOTIENTS = overloads([[op.Tensor, op.Scalar] for op in (aten.div, aten.divide, aten.true_divide)])
SUMS = overloads(aten.add.Tensor, aten.add.Scalar)
DIFFERENCES = overloads(aten.sub.Tensor, aten.sub.Scalar)
FIXED_POWERS = {aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5, aten.reciprocal.default: -1, aten.square.default: 2}
POWERS = overloads(FIXED_POWERS, aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
MEANS = overloads(aten.mean.dim, aten.mean.default)
TOTALS = overloads(aten.sum.dim_IntList, aten.sum.default)
_SPREADS = overloads([[op.default, op.dim, op.correction] for op in (aten.std, aten.var, aten.std_mean, aten.var_mean)])
_NORMS = overloads(aten.linalg_vector_norm, aten.norm.ScalarOpt_dim, aten.norm.Scalar)
_FLOORS = overloads(aten.clamp.default, aten.clamp_min.default, aten.clip.default, aten.relu, aten.maximum)
_EXPANDS = overloads(aten.expand, aten.expand_as, aten.broadcast_to)
_DEPTH = 8  # operators looked through, which keeps a sweep linear


def seen(call: Call, node: object) -> Call | None:
    """Returns the call behind a node, if a pattern may absorb it."""
    found = call.call_of(node)
    usable = found and not origin.is_kept_on_cpu(found.node) and not found.symbolic and found.get("alpha", 1) == 1
    return found if found and usable and all(tensor.is_floating_point() for tensor in found.tensors) else None


def bare(call: Call, node: Any) -> Any:
    """Returns the node behind any copies and casts between floats."""
    while (found := seen(call, node)) and (found.op in COPIES or found.op in CASTS):
        node = found.operand(0)
    return node


@dataclass(frozen=True)
class Factor:
    """`node ** power` in a product. `shape` is that in which it meets the other factors. Under a root it has lost its
    sign.
    """

    node: Node
    power: float
    shape: tuple[int, ...]
    under_root: bool = False


def factors(
    call: Call, node: Any, is_base: Callable[[Node], object], depth: int = _DEPTH
) -> tuple[float, list[Factor]]:
    """Reads a node as a number times a list of factors. A part that leads to no node that `is_base` stays in
    one piece.
    """
    node = bare(call, node)
    if (number := call.number(node)) is not None or not isinstance(node, Node):
        return math.nan if number is None else number, []
    whole = 1.0, [Factor(node, 1, tuple(call.value_of(node).shape))]
    found = seen(call, node)
    if not found or not depth or is_base(node) or not (operands := list(_powers_of(found))):
        return whole
    scale, result = 1.0, []
    for operand, power in operands:
        number, inner = factors(call, operand, is_base, depth - 1)
        if not math.isfinite(number) or number == 0 or (number < 0 and power % 1) or abs(power) > 4:
            return whole
        scale *= number**power
        result += [
            replace(factor, power=factor.power * power, under_root=factor.under_root or power % 1 != 0)
            for factor in inner
        ]
    if found.op in RESHAPES:
        if any(factor.shape != found.x.shape for factor in result):
            return whole
        result = [replace(factor, shape=tuple(found.out.shape)) for factor in result]
    return (scale, result) if any(is_base(factor.node) for factor in result) else whole


def _powers_of(call: Call) -> Iterator[tuple[Any, float]]:
    if call.op in PRODUCTS or call.op in QUOTIENTS:
        yield from ((call.operand(0), 1), (call.operand(1), -1 if call.op in QUOTIENTS else 1))
    elif call.op in POWERS and (power := FIXED_POWERS.get(call.op) or call.number(call.operand(1))):
        yield call.operand(0), power
    elif call.op in _EXPANDS or (call.op in RESHAPES and _squeezed(call.x.shape) == _squeezed(call.out.shape)):
        yield call.operand(0), 1


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def lines_up(shape: Sequence[int], x: Tensor, axes: Sequence[int]) -> bool:
    """Whether a value of this shape broadcasts as a reduction of `x` that kept its axes does."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return [1] * (x.dim() - len(shape)) + list(shape) == kept


def reduced_axes(call: Call) -> tuple[int, ...]:
    """Returns the axes that a reduction reduces, in ascending order."""
    return tuple(axes_of(call.x, call.get("dim")))


def _result_of(call: Call, node: Any) -> tuple[Call | None, int]:
    """Also through the getitem of a call with several results."""
    if isinstance(node, Node) and node.target is operator.getitem:
        return seen(call, node.args[0]), node.args[1]  # type: ignore[return-value]
    return seen(call, node), 0


def _mean_of(call: Call, node: Any) -> tuple[Node, tuple[int, ...], float] | None:
    """The input and axes of a mean or sum, and the factor that makes a mean of it."""
    found, index = _result_of(call, node)
    if not found or not (found.op in MEANS or found.op in TOTALS or (found.op in _SPREADS and index == 1)):
        return None
    axes = reduced_axes(found)
    count = math.prod(found.x.shape[axis] for axis in axes) if found.op in TOTALS else 1
    return bare(call, found.operand(0)), axes, count


def _power_of_mean(call: Call, node: Any, power: int) -> tuple[Node, tuple[int, ...], tuple[int, ...]] | None:
    scale, parts = factors(call, node, lambda candidate: _mean_of(call, candidate))
    mean = _mean_of(call, parts[0].node) if len({part.node for part in parts}) == 1 else None
    if not mean or sum(part.power for part in parts) != power or not math.isclose(scale * mean[2] ** power, 1):
        return None
    return mean[0], mean[1], parts[0].shape


def centred(call: Call, node: Any) -> tuple[Node, tuple[int, ...]] | None:
    """Returns the input and the axes, if the node is `x - mean(x)`."""
    found = seen(call, node)
    mean = _power_of_mean(call, found.operand(1), 1) if found and found.op in DIFFERENCES else None
    if found and mean and mean[0] is bare(call, found.operand(0)) and lines_up(mean[2], found.x, mean[1]):
        return mean[:2]
    return None


@dataclass(frozen=True)
class Squares:
    """max(gain * mean(x ** 2, axes) + offset, floor) ** power, with x less its mean if `is_centred`."""

    x: Node
    axes: tuple[int, ...]
    gain: float = 1.0
    offset: float = 0.0
    floor: float = 0.0
    power: float = 1.0
    is_centred: bool = False


def squares(call: Call, node: Any, depth: int = 4) -> Squares | None:
    """Reads a sum of squares, a variance or a norm, however it is written."""
    found, index = _result_of(call, node)
    if not found or not depth or not all(value.numel() for value in found.inputs):
        return None
    if found.op in SUMS or found.op in _FLOORS:
        return _shifted(found, depth)
    if found.op in DIFFERENCES:  # the mean square less the squared mean
        first, mean = _scaled_squares(call, found.operand(0), depth), _power_of_mean(call, found.operand(1), 2)
        fits = first and mean and first == Squares(mean[0], mean[1], first.gain) and math.isclose(first.gain, 1)
        return replace(first, is_centred=True) if first and mean and fits and mean[2] == found.x.shape else None
    if not (found.op in MEANS or found.op in TOTALS or found.op in _NORMS or (found.op in _SPREADS and not index)):
        return None
    axes, x = reduced_axes(found), bare(call, found.operand(0))
    count = math.prod(found.x.shape[axis] for axis in axes)
    if found.op in _SPREADS:
        free, is_root = count - correction(found), found.op.__name__.startswith("std")
        return Squares(x, axes, count / free, power=0.5 if is_root else 1, is_centred=True) if free > 0 else None
    base = (x if found[1] in (2, None) else None) if found.op in _NORMS else _base_of_square(call, x)
    if base is None or not axes:
        return None
    result = Squares(base, axes, 1 if found.op in MEANS else count, power=0.5 if found.op in _NORMS else 1)
    inner = centred(call, base)
    return replace(result, x=inner[0], is_centred=True) if inner and inner[1] == axes else result


def correction(call: Call) -> float:
    """Returns the degrees of freedom that a variance or a standard deviation subtracts."""
    given = call.get("correction", call.get("unbiased"))
    return 1 if given is None else given


def _base_of_square(call: Call, node: Node) -> Node | None:
    found = seen(call, node)
    operands = [(bare(call, operand), power) for operand, power in _powers_of(found)] if found else []
    if len({operand for operand, _ in operands}) != 1 or sum(power for _, power in operands) != 2:
        return None
    size = seen(call, operands[0][0])
    return bare(call, size.operand(0)) if size and size.op is aten.abs.default else operands[0][0]


def _scaled_squares(call: Call, node: Any, depth: int) -> Squares | None:
    """With no root and no floor."""
    scale, parts = factors(call, node, lambda candidate: squares(call, candidate, depth - 1), 3)
    inner = squares(call, parts[0].node, depth - 1) if len(parts) == 1 else None
    if not inner or inner.power * parts[0].power != 1 or inner.floor or scale <= 0:
        return None
    return replace(inner, gain=inner.gain * scale, offset=inner.offset * scale, power=1)


def _shifted(call: Call, depth: int) -> Squares | None:
    operands = [*call.operands.values()][:2] if call.op is not aten.relu.default else [call.operand(0), 0]
    for term, other in (operands, operands[::-1]):
        number = call.number(other)
        if number is not None and number >= 0 and isinstance(term, Node) and call.get("max") is None:
            inner = _scaled_squares(call, term, depth)
            if inner and call.op in SUMS:
                return replace(inner, offset=inner.offset + number)
            return inner and replace(inner, floor=number)
    return None
