"""One spelling for selects and bounds."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import aten
from ..shapes import as_tensor


def _only_branch(call: Call) -> tuple[Any] | None:
    condition = call.constant(0)
    if condition is None or (condition.any() and not condition.all()):
        return None
    return (call.operand(1 if condition.any() else 2),)


@builtin(aten.where.self, when=_only_branch, operands=_only_branch)
def constant_select(x: Tensor, *, out: Tensor) -> Tensor:
    """Drops a branch that is never taken. It may hold NaN, which cannot be calibrated.

    Before: where(stored mask that is all true, x, y)
    After:  x
    """
    return x.expand(out.shape)


@builtin(aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def select_numbers(condition: Tensor, x: Any, y: Any, *, out: Tensor) -> Tensor:
    """Spells the numbers of a select as tensors.

    Before: where(mask, x, 0.0)
    After:  where(mask, x, tensor(0.0))
    """
    return torch.where(condition, as_tensor(x, out), as_tensor(y, out))


@builtin(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    """Spells a masked fill as a select.

    Before: x.masked_fill(mask, value)
    After:  where(mask, tensor(value), x)
    """
    return torch.where(mask, as_tensor(value, x), x)


@builtin(aten.clamp_min.default, aten.clamp_max.default, aten.relu6, aten.clip.default)
def clamp(x: Tensor, *bounds: Any, op: OpOverload) -> Tensor:
    """Spells a bound by a number as a clamp.

    Before: relu6(x)
    After:  clamp(x, 0, 6)
    """
    return x.clamp(None, *bounds) if op is aten.clamp_max.default else x.clamp(*(bounds or (0.0, 6.0)))


@builtin(aten.max.other, aten.min.other)
def extreme_of_two(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """Spells the binary max and min as maximum and minimum.

    Before: max(x, y)
    After:  maximum(x, y)
    """
    return torch.maximum(x, y) if op is aten.max.other else torch.minimum(x, y)


def _decided(call: Call) -> tuple[Any] | None:
    """The operand that is the result, where the other is all true or all false."""
    for index in (0, 1):
        data = call.constant(index)
        if data is not None and call.out.dtype == data.dtype == torch.bool and (data.all() or not data.any()):
            is_neutral = bool(data.any()) == (call.op is aten.bitwise_and.Tensor)
            return (call.operand(1 - index if is_neutral else index),)
    return None


@builtin(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, when=_decided, operands=_decided)
def constant_logic(x: Tensor, *, out: Tensor) -> Tensor:
    """Simplifies logic with a stored operand that is all true or all false.

    Before: x & true, x & false
    After:  x, false
    """
    return x.expand(out.shape)
