"""A mask's fill in fp16. Infinity and the lowest float become NaN on some chips, and a finite fill hides as well."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...engine import Call, Editor, Wholeness, builtin, graph_rule
from ...ops import COMPARISONS, EXTREMES, MOVES, aten, is_float, overloads
from ..shapes import FILL, FP16_MAX, HIDDEN, scalar

Signs = frozenset[int]
_NEITHER, _BELOW, _ABOVE, _BOTH = map(frozenset[int], ([], [-1], [1], [-1, 1]))
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_CLAMPS = (aten.clamp.default, aten.hardtanh.default)
_HAND_ON = overloads(
    [MOVES, EXTREMES, _SUMS, _CLAMPS, aten.cat.default, aten.where.self, aten.neg.default, aten._to_copy.default],
    [aten.amax.default, aten.amin.default],
)
_ABSORB = {
    **dict.fromkeys([aten.softmax.int, aten.exp.default, aten.relu.default], _BELOW),
    **dict.fromkeys([aten.sigmoid.default, aten.tanh.default], _BOTH),
}
_LEAST_FACTOR = 2.0**-6  # that leaves a fill deep enough
_OUT_OF_REACH = 2.0**40  # a factor that takes every fp16 value but zero past fp16's range


@graph_rule
def finite_fills(editor: Editor) -> None:
    """Where every reader takes a deep value like an infinite one, as a softmax does, the fill becomes -24,576.

    Before: softmax(scores.masked_fill(mask, -inf))
    After:  softmax(scores.masked_fill(mask, -24576))
    """
    absorbed, holders = _absorbed_signs(editor), set[Node]()
    for node in list(editor.graph.nodes):
        if node.op == "placeholder" and _is_mask_input(editor, node, absorbed):
            holders.add(_cap_input(editor, node))
        elif (call := _in_fp16(editor, node)) and absorbed.get(node):
            fills = sum(operand in holders for operand in node.all_input_nodes) + _cap_operands(editor, call, absorbed)
            if fills and (call.op in _HAND_ON or call.op in _SCALINGS):
                holders.add(_clamp_after(editor, node) if fills > 1 and call.op in _SUMS else node)
    if holders:
        editor.forget_ranges()


def _in_fp16(editor: Editor, node: Node) -> Call | None:
    call = Call.of(node, editor)
    return call if call and not call.quantized and not call.symbolic else None


def _absorbed_signs(editor: Editor) -> dict[Node, Signs]:
    """For each float, the signs of the fills that may be finite there."""
    absorbed: dict[Node, Signs] = {}
    for node in reversed(editor.graph.nodes):
        if node.users and is_float(editor.value(node)):
            readers = (_in_fp16(editor, user) for user in node.users)
            absorbed[node] = _BOTH.intersection(*(_takes(call, node, absorbed) if call else () for call in readers))
    return absorbed


def _takes(call: Call, operand: Any, absorbed: dict[Node, Signs]) -> Signs:
    onward, is_second = absorbed.get(call.node, _NEITHER), call.node.args[1:2] == (operand,)
    flipped = frozenset(-sign for sign in onward)
    if call.op in COMPARISONS:
        limit = call.number(call.operand(0 if is_second else 1))
        return _BOTH if limit is not None and abs(limit) <= HIDDEN else _NEITHER
    if call.op in _CLAMPS:
        limits = zip((-1, 1), (call[1], call[2]), strict=True)
        return onward | {sign for sign, limit in limits if limit is not None and abs(limit) <= HIDDEN}
    if call.op in _SCALINGS:
        if not onward or (call.op is aten.div.Tensor and is_second):
            return _NEITHER
        other = call.bounds(0 if is_second else 1)
        if call.op is aten.mul.Tensor and other.whole and other.within(0, 1):
            return onward
        factor = other.low if call.op is aten.mul.Tensor else 1 / (other.low or math.inf)
        fits = other.low == other.high and _LEAST_FACTOR <= abs(factor) <= 1
        return _NEITHER if not fits else onward if factor > 0 else flipped
    if call.op is aten.neg.default or (call.op is aten.sub.Tensor and is_second):
        return flipped
    return onward if call.op in _HAND_ON else _ABSORB.get(call.op, _NEITHER)


def _cap_operands(editor: Editor, call: Call, absorbed: dict[Node, Signs]) -> int:
    """Returns how many it capped."""
    if call.op is aten.mul.Tensor and _cap_factor(editor, call, absorbed[call.node]):
        return 1
    if call.op in _CLAMPS or not (call.op in _HAND_ON or call.op in _SCALINGS):
        return 0
    count, node = 0, call.node
    numbers = [argument for argument in node.args if isinstance(argument, float)]
    operands: list[Any] = [*node.all_input_nodes, *numbers]
    for operand in operands:
        if isinstance(operand, Node) and not is_float(call.data_of(operand)):
            continue
        bounds = editor.bounds(operand)
        signs = {sign for sign, end in ((-1, -bounds.low), (1, bounds.high)) if end > FP16_MAX}
        if signs and signs <= _takes(call, operand, absorbed):
            if (data := call.data_of(operand)) is not None:
                node.replace_input_with(operand, editor.add_constant(data.clamp(-FILL, FILL), node))
                editor.erase_unused([operand])
            else:
                node.update_arg(node.args.index(operand), math.copysign(FILL, operand))
            editor.fired("finite_fills", node)
            count += 1
    return count


def _huge_factor(call: Call) -> tuple[int, float] | None:
    """Of a product in which any value but zero becomes a fill: the position of that value, and the factor."""
    for index in (0, 1):
        factor = call.number(call.operand(1 - index))
        if factor and abs(factor) > FP16_MAX and isinstance(call[index], Tensor):
            is_flag = call.bounds(index).whole or call.observed(index).is_whole
            if abs(factor) >= _OUT_OF_REACH or (is_flag and abs(factor) >= 2**26):
                return index, factor
    return None


def _cap_factor(editor: Editor, call: Call, absorbed: Signs) -> bool:
    """`(1 - mask) * lowest` becomes `sign(1 - mask) * -FILL`."""
    if not (found := _huge_factor(call)):
        return False
    (index, factor), node = found, call.node
    flags, bounds = call.operand(index), call.bounds(index)
    is_surely_negative = bounds.high <= 0 or call.observed(index).low < 0
    if int(math.copysign(1, factor)) * (-1 if is_surely_negative else 1) not in absorbed:
        return False
    if bounds.whole is Wholeness.NONE or not bounds.within(-1, 1):
        flags = editor.add_call(aten.sign.default, (flags,), {}, node, node)
    old, node.args = node.all_input_nodes, (flags, math.copysign(FILL, factor))
    editor.refresh(node)
    editor.erase_unused(old)
    editor.fired("finite_fills", node)
    return True


def _is_mask_input(editor: Editor, node: Node, absorbed: dict[Node, Signs]) -> bool:
    if -1 not in absorbed.get(node, _NEITHER) or editor.constant(node) is not None or editor.is_mutable(node):
        return False
    observed = editor.observed(node)
    return is_added_to_scores(node) or (observed.high <= FP16_MAX and observed.has_infinity) or observed.low < -FP16_MAX


def is_added_to_scores(node: Node) -> bool:
    """Whether the value is added to the scores of a softmax, and so may be a mask even if the example hides nothing."""
    return any(
        is_added_to_scores(user)
        if user.target in MOVES or (user.target is aten.sub.Tensor and user.args[0] is node)
        else user.target is aten.add.Tensor and user.args[1] is node and _is_before_softmax(user)
        for user in node.users
    )


def _is_before_softmax(node: Node) -> bool:
    return any(
        user.target is aten.softmax.int or (user.target in _HAND_ON and _is_before_softmax(user)) for user in node.users
    )


def _cap_input(editor: Editor, node: Node) -> Node:
    """By a select, as what arrives for -inf may pass a clamp. It fails every comparison, but a quarter of it none."""
    users = list(node.users)
    add = functools.partial(editor.add_call, kwargs={}, before=min(users), like=min(users))
    fill = editor.add_constant(scalar(-FILL, editor.value(node)), min(users))
    is_shallow = add(aten.gt.Scalar, (add(aten.mul.Tensor, (node, 0.25)), -FILL / 4))
    capped = add(aten.where.self, (is_shallow, node, fill))
    editor.fired("finite_fills", capped)
    return editor.reroute(node, users, capped)


def _clamp_after(editor: Editor, node: Node) -> Node:
    """Two fills add up, and a third would overflow."""
    users = list(node.users)
    return editor.reroute(node, users, editor.chain(node, [(aten.clamp.default, -FILL, FILL)], node.next, node))


def _flags_and_fill(call: Call) -> tuple[Any, ...] | None:
    found = _huge_factor(call) if not call.quantized and is_float(call.out) else None
    return (call.operand(found[0]), found[1], call.bounds(found[0]).low >= 0) if found else None


@builtin(aten.mul.Tensor, when=_flags_and_fill, operands=_flags_and_fill)
def fill_by_select(flags: Tensor, fill: float, is_unsigned: bool, *, out: Tensor) -> Tensor:
    """A product with a fill that must stay infinite would lean on what an overflow gives: selects.

    Before: flags * -3.4e38
    After:  where(flags > 0, -3.4e38, 0)
    """
    others = scalar(0, out) if is_unsigned else torch.where(flags < 0, scalar(-fill, out), scalar(0, out))
    return torch.where(flags > 0, scalar(fill, out), others).reshape(out.shape)
