"""What a value can hold, from its dtype, the shapes, the graph's constants and its weights."""

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..internals import aten_op, tree_leaves
from ..ops import ARG_REDUCTIONS, CONVOLUTIONS, DIVIDE_INTEGERS, MOVES, ROUNDINGS, aten, has_static_shape


class Wholeness(enum.IntEnum):
    """Whether values are whole numbers. ROUNDED ones began as floats, and EXACT ones come from integers alone."""

    NONE = 0
    ROUNDED = 1
    EXACT = 2


@dataclass(frozen=True)
class Bounds:
    """The interval that holds a value for any input.

    `sentinel` is the size of the largest constant that may arrive here, as a mask's fill does. `counted` bounds come
    from a shape, as those of a sum or an index do. `depth` is the longest chain of operators that they were computed
    through.
    """

    low: float = -math.inf
    high: float = math.inf
    whole: Wholeness = Wholeness.NONE
    sentinel: float = 0.0
    counted: bool = False
    depth: int = 0

    @property
    def size(self) -> float:
        """The greatest absolute value."""
        return max(-self.low, self.high)

    def within(self, low: float, high: float) -> bool:
        """Whether the interval lies inside that one."""
        return low <= self.low and self.high <= high


def _combined(parts: Iterable[Bounds], ends: Iterable[float]) -> Bounds:
    parts, ends = list(parts), [0.0 if math.isnan(end) else end for end in ends]  # from zero times infinity
    whole, sentinel = min(part.whole for part in parts), max(part.sentinel for part in parts)
    return Bounds(min(ends), max(ends), whole, sentinel, any(part.counted for part in parts))


def _either(*parts: Bounds) -> Bounds:
    return _combined(parts, [end for part in parts for end in (part.low, part.high)])


def _sum(x: Bounds, y: Bounds) -> Bounds:
    return _combined((x, y), (x.low + y.low, x.high + y.high))


def _negative(x: Bounds) -> Bounds:
    return replace(x, low=-x.high, high=-x.low)


def _product(x: Bounds, y: Bounds) -> Bounds:
    found = _combined((x, y), [a * b for a in (x.low, x.high) for b in (y.low, y.high)])
    return replace(found, sentinel=math.prod(operand.sentinel or 1.0 for operand in (x, y)) if found.sentinel else 0.0)


def _quotient(x: Bounds, y: Bounds) -> Bounds:
    if y.low <= 0 <= y.high:
        return Bounds(sentinel=x.sentinel)
    return _product(x, Bounds(1 / y.high, 1 / y.low, sentinel=max(1 / abs(y.high), 1 / abs(y.low))))


def _extreme(pick: Callable[[float, float], float]) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda x, y: _combined((x, y), (pick(x.low, y.low), pick(x.high, y.high)))


def _clamped(x: Bounds, low: Bounds | None = None, high: Bounds | None = None) -> Bounds:
    found = x if low is None else _extreme(max)(x, low)
    found = found if high is None else _extreme(min)(found, high)
    return replace(found, sentinel=x.sentinel)


def _rising(function: Callable[[Tensor], Tensor]) -> Callable[[Bounds], Bounds]:
    return lambda x: Bounds(*function(torch.tensor([x.low, x.high], dtype=torch.float64)).tolist())


def _rounded(x: Bounds) -> Bounds:
    low, high = torch.tensor([x.low, x.high], dtype=torch.float64)
    return Bounds(float(low.floor()), float(high.ceil()), max(x.whole, Wholeness.ROUNDED), counted=x.counted)


def _gated(x: Bounds) -> Bounds:
    """A value times a gate between 0 and 1."""
    return Bounds(min(x.low, 0), max(x.high, 0))


_ZERO = Bounds(0, 0, Wholeness.EXACT)
_LAYERS = CONVOLUTIONS | {aten.linear.default}
_NORMS = (aten.layer_norm.default, aten.rms_norm.default, aten.group_norm.default)
# For each operator, the positions of the arguments that its values come from, and how they combine.
_TRANSFER: dict[Any, tuple[slice, Callable[..., Bounds]]] = {
    **dict.fromkeys(MOVES - {aten.pad.default}, (slice(1), _either)),
    **dict.fromkeys([aten.cat.default, aten.amax.default, aten.amin.default, aten.mean.dim], (slice(1), _either)),
    **dict.fromkeys([aten._to_copy.default, aten.to.dtype, aten.embedding.default], (slice(1), _either)),
    **dict.fromkeys(ROUNDINGS, (slice(1), _rounded)),
    **dict.fromkeys([aten.sum.dim_IntList, aten.cumsum.default], (slice(1), lambda x: _either(x, _ZERO))),
    aten.pad.default: (slice(0, 4, 3), lambda x, fill=None: _either(x, fill or _ZERO)),
    aten.where.self: (slice(1, 3), _either),
    aten.add.Tensor: (slice(2), _sum),
    aten.sub.Tensor: (slice(2), lambda x, y: _sum(x, _negative(y))),
    aten.mul.Tensor: (slice(2), _product),
    aten.div.Tensor: (slice(2), _quotient),
    DIVIDE_INTEGERS: (slice(2), lambda x, y: _rounded(_quotient(x, y))),
    aten.neg.default: (slice(1), _negative),
    aten.abs.default: (slice(1), lambda x: replace(x, low=0, high=x.size)),
    aten.sign.default: (slice(1), lambda x: Bounds(-1, 1, max(x.whole, Wholeness.ROUNDED))),
    aten.maximum.default: (slice(2), _extreme(max)),
    aten.minimum.default: (slice(2), _extreme(min)),
    aten.exp.default: (slice(1), _rising(torch.exp)),
    aten.sqrt.default: (slice(1), _rising(lambda ends: ends.clamp(min=0).sqrt())),
    aten.relu.default: (slice(1), lambda x: _clamped(x, _ZERO)),
    **dict.fromkeys([aten.clamp.default, aten.hardtanh.default], (slice(3), _clamped)),
    **dict.fromkeys([aten.gelu.default, aten.silu.default, aten.hardswish.default], (slice(1), _gated)),
    **dict.fromkeys(_LAYERS, (slice(1), _either)),
    **dict.fromkeys([aten.sigmoid.default, aten.softmax.int], (slice(0), lambda: Bounds(0, 1))),
    **dict.fromkeys([aten.tanh.default, aten.sin.default, aten.cos.default], (slice(0), lambda: Bounds(-1, 1))),
}
_NO_DEFAULTS = {aten.hardtanh.default: 3}  # arguments that must be written out
_LARGEST_INTEGER_FILL = 1 << 14  # a greater integer is more likely the factor of a hash
_LARGEST_READ = 1 << 24  # elements of a constant


class BoundsCache:
    """Computes the Bounds of nodes on demand. A rewrite keeps a node's values, so an answer stays true."""

    def __init__(self, value: Callable[[Node], Any], constant: Callable[[Node], Tensor | None]) -> None:
        self._value, self._constant, self._known = value, constant, dict[Node, Bounds]()

    def __call__(self, operand: Any) -> Bounds:
        if not isinstance(operand, Node):
            return _of_data(torch.tensor(operand, dtype=torch.float64))
        stack = [operand]  # no recursion, as a chain may be thousands of nodes long
        while stack:
            sources = self._sources(stack[-1])
            if unknown := [
                source for source in sources or () if isinstance(source, Node) and source not in self._known
            ]:
                stack += unknown
            elif (node := stack.pop()) not in self._known:
                depth = max(
                    [0, *(self._known[source].depth + 1 for source in sources or () if isinstance(source, Node))]
                )
                self._known[node] = replace(self._for_dtype(node, self._computed(node, sources)), depth=depth)
        return self._known[operand]

    def _sources(self, node: Node) -> list[Any] | None:
        op: Any = aten_op(node.target)
        plain = op in _TRANSFER and set(node.kwargs) <= {"dtype"} and len(node.args) >= _NO_DEFAULTS.get(op, 0)
        values = [self._value(source) for source in (node, *node.all_input_nodes)] if plain else []
        if not plain or any(not _is_real(value) for value in values):
            return None
        return tree_leaves(node.args[_TRANSFER[op][0]])

    def _computed(self, node: Node, sources: list[Any] | None) -> Bounds:
        op = aten_op(node.target)
        if (data := self._constant(node)) is not None and not data.is_complex() and 0 < data.numel() <= _LARGEST_READ:
            return _of_data(data.detach())
        if op in ARG_REDUCTIONS and _is_real(x := self._value(node.all_input_nodes[0])):
            return Bounds(0, x.numel() // max(self._value(node).numel(), 1) - 1, counted=True)
        if op in _NORMS and not node.kwargs and _is_real(x := self._value(node.all_input_nodes[0])):
            # A normalized value is largest where it is the only one in its group.
            over: Any = node.args[1]
            group = x.shape[1:].numel() // over if op is aten.group_norm.default else math.prod(over)
            return self._weighted(math.sqrt(group), *node.args[2 : 3 if op is aten.rms_norm.default else 4])
        if sources is None:
            return Bounds()
        found = _TRANSFER[op][1](*(None if source is None else self(source) for source in sources))
        if op in _LAYERS:
            return self._weighted(found.size, *node.args[1:3], sums=True)
        if op is aten.mean.dim:
            return replace(found, whole=Wholeness.NONE)
        if op is aten.mul.Tensor and sources[0] is sources[1]:
            return replace(found, low=max(found.low, 0))
        if op in (aten.sum.dim_IntList, aten.cumsum.default):
            x, out = self._value(node.all_input_nodes[0]), self._value(node)
            terms = x.shape[node.args[1]] if op is aten.cumsum.default and x.dim() else x.numel() // max(out.numel(), 1)
            return _product(found, Bounds(terms, terms, Wholeness.EXACT, counted=True))
        return found

    def _weighted(self, size: float, weight: Any = None, bias: Any = None, *, sums: bool = False) -> Bounds:
        """Bounds values up to `size` times a stored weight, plus a stored bias. A layer `sums` each row of
        its weight.
        """
        gain, shift = (
            torch.tensor([neutral]) if operand is None else self._constant(operand)
            for operand, neutral in ((weight, 1.0), (bias, 0.0))
        )
        if size == math.inf or gain is None or shift is None or not 0 < gain.numel() <= _LARGEST_READ:
            return Bounds()
        rows = torch.atleast_2d(gain.detach()).flatten(1) if sums else gain.detach().reshape(-1, 1)
        reach = size * float(rows.abs().sum(1, dtype=torch.float32).max()) + float(shift.detach().abs().max())
        return Bounds() if math.isnan(reach) else Bounds(-reach, reach)

    def _for_dtype(self, node: Node, found: Bounds) -> Bounds:
        value = self._value(node)
        if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
            return found
        if value.dtype == torch.bool:
            return Bounds(0, 1, Wholeness.EXACT)
        if value.dtype.itemsize < 4 and not found.within((info := torch.iinfo(value.dtype)).min, info.max):
            return Bounds(info.min, info.max, Wholeness.EXACT)
        fill = found.sentinel if found.sentinel <= _LARGEST_INTEGER_FILL else 0.0
        return replace(_rounded(found), whole=Wholeness.EXACT, sentinel=fill)


def _is_real(value: Any) -> bool:
    return has_static_shape(value) and not value.is_complex()


def _of_data(data: Tensor) -> Bounds:
    low, high = (float(extreme) for extreme in (data.int() if data.dtype == torch.bool else data).aminmax())
    if math.isnan(low):
        return Bounds()
    whole = max(-low, high) < 2**31 and (not data.is_floating_point() or bool((data == data.round()).all()))
    return Bounds(low, high, Wholeness.EXACT if whole else Wholeness.NONE, max(-low, high))
