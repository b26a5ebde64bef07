"""Checks that several families of rules share."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine import Call, Editor
from ..engine.layout_analysis import KEEP_LAYOUT, NEED_CHANNELS_LAST, to_channels_first
from ..internals import OpOverload
from ..ops import ELEMENTWISE, RESHAPES, aten, is_barrier
from ..origin import rules_of
from ..precision import FLOAT

_NEAR = 32  # calls looked at, which keeps a sweep linear


def calls_in_fp16(editor: Editor, op: OpOverload) -> list[Call]:
    """Returns the calls of that operator whose precision is fp16."""
    calls = (Call.of(node, editor) for node in editor.graph.find_nodes(op="call_function", target=op))
    return [call for call in calls if call and call.precision == FLOAT]


def folds_a_signal(call: Call) -> bool:
    """Whether it is a piece of a 1-D layer that runs on rows."""
    return not {"conv1d_in_rows", "transposed_in_rows"}.isdisjoint(rules_of(call.node))


def is_integer(call: Call) -> bool:
    """Whether the first argument holds integers or booleans."""
    return not call.x.is_floating_point() and not call.x.is_complex()


def only_first_output(call: Call) -> bool:
    """Whether no result but the first is read."""
    return not isinstance(call.out, list | tuple) or not any(map(call.uses_output, range(1, len(call.out))))


def is_to_channels_first(call: Call | None) -> bool:
    """Whether it is a permute that moves the last axis to position 1."""
    return call is not None and call.op is aten.permute.default and to_channels_first(call[1])


def wants_channels_last(call: Call | None) -> bool:
    """Whether this call is, or is tied by layout-agnostic operators to, a convolution or its like."""
    return call is not None and (call.op in NEED_CHANNELS_LAST or (call.op in KEEP_LAYOUT and is_channels_last(call)))


def is_channels_last(call: Call) -> bool:
    """Whether operators that run in any layout connect the call to one that needs channels last."""
    return call.layouts.is_tied_to_channels_last(call.node)


def broadcasts_both(call: Call, shapes: Any) -> bool:
    """Whether it is a quantized product whose operands, of those shapes, are both broadcast."""
    return (
        call.quantized and call.op is aten.mul.Tensor and all(math.prod(shape) < call.out.numel() for shape in shapes)
    )


def first_operand(call: Call) -> tuple[Any]:
    """For `operands=`: gives the rule only the first argument."""
    return (call.operand(0),)


def either_order(check: Callable[[Call, int, int], object]) -> Callable[[Call], tuple[Any, Any] | None]:
    """Makes a function that returns the two operands of a commutative operator, in an order that passes the check."""

    def operands(call: Call) -> tuple[Any, Any] | None:
        for first, second in ((0, 1), (1, 0)):
            if check(call, first, second):
                return call.operand(first), call.operand(second)
        return None

    return operands


def as_given(call: Call) -> tuple[Any, ...]:
    """For `operands=`: the arguments with no defaults added, as some rules tell a spelling by their number."""
    return call.node.args if not call.node.kwargs else tuple(call.operands.values())


def largest_term(call: Call) -> float:
    """Returns the greatest absolute value of the constant operand of a sum at rank 5, or infinity if there is none."""
    if call.rank != 5 or not call.out.is_floating_point():
        return math.inf
    terms = [call.constant(index) if isinstance(call[index], Tensor) else torch.tensor(call[index]) for index in (0, 1)]
    return min((float(term.detach().abs().max()) for term in terms if term is not None), default=math.inf)


def behind(call: Call | None, skipped: Container[Any]) -> Call | None:
    """Follows the first operands up from this call, and returns the first call that is not among `skipped`."""
    while call and call.op in skipped:
        call = call.producer()
    return call


def reaches(call: Call, is_goal: Callable[[Call], bool], past: Container[Any] = ()) -> bool:
    """Whether a reader that `is_goal` follows, through elementwise operators, reshapes and the operators in `past`.

    The compiler moves a kernel's own reshape across those.
    """
    queue, seen = [call], {call.node}
    for reached in queue:
        for user in reached.consumers:
            if user is None or user.node in seen or is_barrier(user.node):
                continue
            if is_goal(user):
                return True
            seen.add(user.node)
            if (user.op in ELEMENTWISE or user.op in RESHAPES or user.op in past) and len(queue) < _NEAR:
                queue.append(user)
    return False


def follows_a_broadcast(call: Call | None, counts: Callable[[Tensor], bool], depth: int = 4) -> bool:
    """Whether a value comes from the broadcast of an operand that counts, by elementwise operators and reshapes."""
    if call is None or not depth or is_barrier(call.node) or call.op not in ELEMENTWISE | RESHAPES:
        return False
    is_here = any(value.numel() < call.out.numel() and counts(value) for value in call.inputs)
    return is_here or any(follows_a_broadcast(producer, counts, depth - 1) for producer in call.producers)


def only_reshapes(call: Call | None) -> bool:
    """Whether it is a reshape, or a permute that moves only axes of size 1."""
    if call is not None and call.op is aten.permute.default:
        moved = [axis % call.rank for axis in call[1] if call.x.shape[axis] > 1]
        return moved == sorted(moved)
    return call is not None and call.op in RESHAPES


def per_channel(call: Call, index: int, axis: int) -> Tensor | None:
    """Returns an operand of an operator on images, if it is a number or a constant that varies only along `axis`."""
    data, number = call.constant(index), call.number(call.operand(index))
    if number is not None:
        return torch.tensor(number, dtype=torch.float64)
    is_along = data is not None and data.dim() >= 4 - axis and data.shape[axis - 4] == data.numel()
    return data.detach().double().flatten() if data is not None and is_along else None


def repeats_blocks(expand: Call, size: int) -> bool:
    """Whether it only repeats each block of so many values in place, as each head of keys for a group of queries."""
    if expand.x.dim() != expand.out.dim():
        return False
    grown = [axis for axis, length in enumerate(expand.x.shape) if length != expand.out.shape[axis]]
    return [expand.x.shape[axis:].numel() for axis in grown] == [size]


def shapes_before(call: Call | None) -> list[Sequence[int]]:
    """Returns the shapes that the value had along the chain of reshapes that ends with this call."""
    return [call.x.shape, *shapes_before(call.producer())] if call and only_reshapes(call) else []


def shapes_after(call: Call, past: Container[Any] = ()) -> list[Sequence[int]]:
    """Returns the shapes that reshapes, and the operators in `past`, give the call's result."""
    reshapes = [
        consumer for consumer in call.consumers if consumer and (only_reshapes(consumer) or consumer.op in past)
    ]
    return [shape for reshape in reshapes for shape in (reshape.out.shape, *shapes_after(reshape, past))]


def is_plain_sum(call: Call | None) -> bool:
    """Whether it is an addition with no broadcast and one reader.

    In fp16 the HTP runs that as a convolution, into which it fuses an activation.
    """
    if call is None or call.op is not aten.add.Tensor or not call.has_one_consumer:
        return False
    return all(isinstance(operand, Tensor) and operand.numel() == call.out.numel() for operand in (call[0], call[1]))
