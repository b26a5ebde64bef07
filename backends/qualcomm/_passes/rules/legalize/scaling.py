"""Values that outgrow fp16 on the way to a result that fits it.

Such a tensor is held as `value * 2 ** -exponent`. Operators hand the exponent on, until a norm, a logarithm or a
quotient cancels it, or a reader needs the value itself. A power of two changes no digit, so this holds for any input.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...ops import ARG_REDUCTIONS, COMPARISONS, EXTREMES, LAYERS, MERGES, MOVES, REDUCTIONS, aten, is_float, overloads
from ..shapes import FP16_MAX
from ..significance import FLAT, Significance
from .attention import MASKED

_RISKY, _AIM = 2.0**14, 2.0**12  # a size that other inputs may take past the end, and the size that it is given
_LEAST_WEIGHT = 2.0**-6  # of the largest in a constant, which keeps the small ones normal numbers
_SPARE_BITS = 10  # that are given up for values which no reader needs
_LARGEST_STEP = 14  # of the exponent in one product

_SUMS = overloads(aten.add.Tensor, aten.sub.Tensor)
_GROW = _SUMS | {aten.sum.dim_IntList, aten.cumsum.default}
# f(s * x) = s * f(x), with s on every float tensor, and on the numbers at these positions.
_LINEAR: dict[Any, slice] = {
    **dict.fromkeys(MOVES | MERGES | REDUCTIONS | EXTREMES | _GROW, slice(0)),
    **dict.fromkeys(overloads(aten.abs, aten.neg, aten.relu, aten.leaky_relu, aten.where.self), slice(0)),
    **dict.fromkeys(overloads(aten.avg_pool2d, aten.max_pool2d, aten.topk, aten.embedding), slice(0)),
    **dict.fromkeys(overloads(aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d), slice(0)),
    **dict.fromkeys(_SUMS | COMPARISONS, slice(0, 2)),
    **dict.fromkeys(ARG_REDUCTIONS | {aten.sign.default}, slice(0)),
    aten.clamp.default: slice(1, 3),
    aten.hardtanh.default: slice(1, 3),
    aten.pad.default: slice(3, 4),
    aten.constant_pad_nd.default: slice(2, 3),
}
_PRODUCTS = LAYERS | overloads(aten.mul.Tensor, aten.div.Tensor, aten.matmul, aten.mm, aten.bmm)
_POWERS = {aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5, aten.pow.Tensor_Scalar: None}
_NORMS = overloads(aten.layer_norm, aten.group_norm, aten.rms_norm)
_MAY_OVERFLOW = overloads(_GROW, _PRODUCTS, _POWERS, aten.exp.default, aten._to_copy.default)
_LIKE_RELU = overloads(aten.gelu, aten.silu, aten.hardswish, aten.elu)


@graph_rule
def scale_into_range(editor: Editor) -> None:
    """fp16 ends at 65,504: scales by a power of two what the samples take near that, as far as it stays so large.

    Before: log(x * x)
    After:  log((x / 16) * (x / 16)) + log(256)
    """
    calls = [call for node in editor.graph.nodes if (call := Call.of(node, editor)) and _is_in_fp16(call)]
    if any(call.op in _MAY_OVERFLOW for call in calls):
        editor.observed.forget()
        if any(is_float(call.out) and _reach(call) > _RISKY for call in calls):
            _Scaler(editor).run()


def _is_in_fp16(call: Call) -> bool:
    return not call.quantized and not call.symbolic and not origin.is_kept_on_cpu(call.node)


def _reach(call: Call) -> float:
    observed = call.observed()
    return math.inf if observed.has_infinity and call.op is aten.exp.default else observed.size


def _exponent_for(size: float) -> int:
    return math.ceil(math.log2(size / _AIM)) if size > _RISKY else 0


class _Scaler:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._significance = editor, Significance(editor)
        self._exponents: dict[Node, float] = {}
        self._fills: set[Node] = set()

    def run(self) -> None:
        for node in list(self._editor.graph.nodes):
            call = Call.of(node, self._editor)
            if node.target is operator.getitem:
                self._exponents[node] = self._held(node.args[0]) * is_float(self._editor.value(node))
            elif not call or not _is_in_fp16(call) or self._holds_fill(call):
                self._restore(node)
            elif self._wanted(call) or any(map(self._held, node.all_input_nodes)) or self._overflows(call):
                self._exponents[node] = self._handler(call)(call)
                self._editor.fired("scale_into_range", node)
        self._editor.forget_ranges()

    def _overflows(self, call: Call) -> bool:
        """Also where no reader needs the large values, so that they may saturate."""
        return is_float(call.out) and _reach(call) > FP16_MAX

    def _handler(self, call: Call) -> Callable[[Call], float]:
        handlers = (
            (_LINEAR, self._linear),
            (_PRODUCTS, self._product),
            (_POWERS, self._power),
            (_NORMS, self._norm),
            (_LIKE_RELU, self._like_relu),
            ([aten.log.default], self._log),
            ([aten.exp.default], self._exp),
            ([aten.softmax.int], self._softmax),
            ([aten._to_copy.default], self._cast),
        )
        return next((handler for ops, handler in handlers if call.op in ops), lambda call: self._restore(call.node))

    def _holds_fill(self, call: Call) -> bool:
        """A mask's fill is large on purpose, and the values beside it need their digits."""
        if call.op not in _LINEAR and call.op not in (aten.mul.Tensor, aten.div.Tensor, aten.log_softmax.int):
            return False
        if (size := call.observed().size) < -MASKED * _LEAST_WEIGHT:
            return False
        operands = [*call.node.all_input_nodes, *(number for number in call.node.args if isinstance(number, float))]
        scales_a_flag = call.op is aten.mul.Tensor and any(
            (observed := self._editor.observed(operand)).is_whole and observed.size == 1 for operand in operands
        )
        for operand in operands:
            observed_size = self._editor.observed(operand).size
            is_given = not isinstance(operand, Node) or operand.op != "call_function"
            is_fill = is_given and observed_size >= (-MASKED if self._is_stored(operand) else FP16_MAX)
            is_handed_on = operand in self._fills and (call.op in _LINEAR or size <= observed_size)
            if is_handed_on or (is_fill and (call.op in _LINEAR or scales_a_flag)):
                self._fills.add(call.node)
        return call.node in self._fills

    def _is_stored(self, operand: Any) -> bool:
        return not isinstance(operand, Node) or self._editor.constant(operand) is not None

    def _held(self, operand: Any) -> float:
        return self._exponents.get(operand, 0) if isinstance(operand, Node) else 0

    def _stored_size(self, operand: Any) -> float:
        return max(self._editor.observed(operand).size * 2.0 ** -self._held(operand), 2.0**-60)

    def _wanted(self, call: Call) -> int:
        """The exponent that the result needs."""
        if not is_float(call.out) or call.observed().size <= _RISKY or call.bounds().size <= FP16_MAX:
            return 0
        whole, needed = _exponent_for(call.observed().size), _exponent_for(self._significance(call.node))
        return whole if whole - needed <= _SPARE_BITS and call.op is not aten.exp.default else needed

    def _add(self, reader: Node, op: Any, *args: Any) -> Node:
        """Before `reader`. The CPU computes in float32, so a reader there scales its own operand."""
        is_own = origin.is_kept_on_cpu(reader) or args[0].op != "call_function"
        return self._editor.add_call(op, args, {}, reader, reader if is_own else args[0])

    def _at(self, operand: Any, exponent: float, reader: Node) -> Any:
        """The operand, held with that exponent."""
        if not (shift := self._held(operand) - exponent):
            return operand
        if not isinstance(operand, Node):
            return operand * 2.0**shift
        if (data := self._editor.constant(operand)) is not None:
            return self._editor.add_constant(data * 2.0**shift, reader)
        call, size = Call.of(reader, self._editor), self._editor.observed(operand).size
        if call and size * 2.0**-exponent > _RISKY >= self._significance.to(call, operand) * 2.0**-exponent:
            operand = self._add(reader, aten.clamp.default, operand, *_within(2 * _RISKY * 2.0**-shift))
        return self._times(operand, shift, reader)

    def _times(self, x: Node, shift: float, reader: Node) -> Node:
        while shift:
            step = min(max(shift, -_LARGEST_STEP), _LARGEST_STEP)
            x, shift = self._add(reader, aten.mul.Tensor, x, 2.0**step), shift - step
        return x

    def _set(self, node: Node, arguments: dict[int, Any]) -> None:
        old = node.all_input_nodes
        node.args = tuple(arguments.get(position, argument) for position, argument in enumerate(node.args))
        self._editor.erase_unused(old)

    def _restore(self, node: Node, exponent: float = 0) -> float:
        """Gives all its float tensors that exponent."""
        old = node.all_input_nodes
        new = {operand: self._at(operand, exponent, node) for operand in old if is_float(self._editor.value(operand))}
        if any(operand is not result for operand, result in new.items()):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda operand: new.get(operand, operand))
            self._editor.erase_unused(old)
        return exponent

    def _linear(self, call: Call) -> float:
        node = call.node
        computed = [operand for operand in node.all_input_nodes if is_float(call.value_of(operand))]
        exponent = max((self._held(operand) for operand in computed if not self._is_stored(operand)), default=0)
        is_too_large = call.observed().size * 2.0**-exponent > _RISKY
        if is_float(call.out) and is_too_large and (call.op in _GROW or exponent < 0):
            exponent = max(exponent, self._wanted(call))
        elif exponent > self._wanted(call) + _SPARE_BITS and call.op is aten.where.self:
            exponent = self._wanted(call)
        if call.op is aten.hardtanh.default:
            node.args, node.kwargs = tuple(call.operands.values()), {}
        numbers = itertools.islice(enumerate(node.args), *_LINEAR[call.op].indices(len(node.args)))
        self._set(node, {at: value * 2.0**-exponent for at, value in numbers if isinstance(value, int | float)})
        self._restore(node, exponent)
        return exponent if is_float(call.out) and call.op is not aten.sign.default else _for_values(call, exponent)

    def _product(self, call: Call) -> float:
        node, operands = call.node, list(call.node.args[:2])
        signs = (1, -1 if call.op is aten.div.Tensor else 1)
        exponents = [self._held(operand) for operand in operands]
        natural = sum(map(operator.mul, signs, exponents))
        stored = next((index for index in (1, 0) if self._is_stored(operands[index])), None)
        fits = call.observed().size * 2.0**-natural <= _RISKY
        shift = 0 if fits and stored is None else self._wanted(call) - natural
        if stored is not None:  # a constant takes its share for free
            size = math.log2(self._stored_size(operands[stored]))
            room = min(0, math.ceil(size - math.log2(_AIM))), max(0, math.floor(size - math.log2(_LEAST_WEIGHT)))
            share = shift * signs[stored]
            share = min(max(share, room[0]), room[1]) if isinstance(operands[stored], Node) else share
            exponents[stored], shift = share, shift - share * signs[stored]
        if shift > 0:  # the larger factor gives more
            gap = math.log2(self._stored_size(operands[0]) / self._stored_size(operands[1]))
            first = shift if signs[1] < 0 or stored == 1 else min(max(math.ceil((gap + shift) / 2), 0), shift)
            exponents = [exponents[0] + first, exponents[1] + shift - first]
        result = sum(map(operator.mul, signs, exponents))
        new = {index: self._at(operands[index], exponents[index], node) for index in (0, 1)}
        if call.op in LAYERS and call["bias"] is not None:
            new[2] = self._at(node.args[2], result, node)
        if stored is not None and call.observed().size * 2.0**-result > FP16_MAX and call.op is aten.mul.Tensor:
            limit = 2 * _RISKY / (self._stored_size(operands[stored]) * 2.0 ** -exponents[stored])
            if call.number(operands[stored]):
                new[1 - stored] = self._add(node, aten.clamp.default, new[1 - stored], *_within(limit))
        self._set(node, new)
        return result

    def _power(self, call: Call) -> float:
        power, exponent = _POWERS[call.op] or call["exponent"], self._held(call.operand(0))
        if power > 0 and call.observed().size * 2.0 ** (-exponent * power) > _RISKY:
            exponent = max(exponent, math.ceil(self._wanted(call) / power))
        exponent += abs(power) == 0.5 and exponent % 2 == 1
        return self._restore(call.node, exponent) * power

    def _norm(self, call: Call) -> float:
        eps = call["eps"] * 4.0 ** -self._held(call.operand(0))
        call.node.args, call.node.kwargs = tuple((call.operands | {"eps": eps}).values()), {}
        return 0

    def _log(self, call: Call) -> float:
        if exponent := self._held(call.operand(0)):
            self._after(call.node, lambda add, result: add(aten.add.Tensor, result, exponent * math.log(2)))
        return 0

    def _exp(self, call: Call) -> float:
        node, exponent = call.node, self._wanted(call)
        self._restore(node)
        x = self._add(node, aten.sub.Tensor, node.args[0], exponent * math.log(2)) if exponent else node.args[0]
        saturates = self._significance(node) < _reach(call)
        if exponent or saturates:
            x = self._add(node, aten.clamp.default, x, -2 * FLAT, math.log(2 * _RISKY) if saturates else 88.0)
        self._set(node, {0: x})
        return exponent

    def _softmax(self, call: Call) -> float:
        """Only the distance from the greatest score counts."""
        node, x, exponent = call.node, call.operand(0), self._held(call.operand(0))
        if call.observed(0).size <= _RISKY:
            return self._restore(node)
        below = self._add(node, aten.sub.Tensor, x, self._add(node, aten.amax.default, x, [call["dim"]], True))
        near = self._add(node, aten.clamp.default, below, -2 * FLAT * 2.0**-exponent)
        self._set(node, {0: self._times(near, exponent, node)})
        return 0

    def _like_relu(self, call: Call) -> float:
        node, x, exponent = call.node, call.operand(0), self._held(call.operand(0))
        if call.observed(0).size <= _RISKY:
            return self._restore(node)
        limit = FLAT * 2.0**-exponent
        self._set(node, {0: self._times(self._add(node, aten.clamp.default, x, *_within(limit)), exponent, node)})

        def beside(add: Callable[..., Node], small: Node) -> Node:
            small = add(aten.mul.Tensor, small, 2.0**-exponent)
            return add(aten.where.self, add(aten.gt.Scalar, x, limit), x, small)

        self._exponents[self._after(node, beside)] = exponent
        return 0

    def _cast(self, call: Call) -> float:
        """`scale_large_integer` then takes an integer times a small factor in two halves."""
        if call.x.is_floating_point():
            return self._restore(call.node, self._held(call.operand(0)) * is_float(call.out))
        if call.observed().size > FP16_MAX:
            exponent = max(self._wanted(call), 8)
            self._exponents[self._after(call.node, lambda add, x: add(aten.mul.Tensor, x, 2.0**-exponent))] = exponent
        return 0

    def _after(self, node: Node, build: Callable[[Callable[..., Node], Node], Node]) -> Node:
        """Its readers get what `build` makes of it."""
        users, anchor = list(node.users), node.next
        result = build(lambda op, *args: self._editor.add_call(op, args, {}, anchor, node), node)
        self._editor.observed.hand_on(node, result)
        return self._editor.reroute(node, users, result)


def _for_values(call: Call, exponent: float) -> float:
    return exponent if call.op is aten.topk.default else 0


def _within(limit: float) -> tuple[float, float]:
    return -limit, limit
