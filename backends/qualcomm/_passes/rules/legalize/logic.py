"""Booleans, which only the logical operators take."""

from typing import Any

import torch
from torch import Tensor

from ...engine import builtin
from ...internals import OpOverload
from ...ops import aten, overloads
from ..shapes import as_tensor

_LOGICAL = {
    aten.logical_and.default: torch.bitwise_and,
    aten.logical_or.default: torch.bitwise_or,
    aten.logical_xor.default: torch.bitwise_xor,
}
_ON_BOOLS = {
    **dict.fromkeys(overloads(aten.add.Tensor, aten.maximum, aten.bitwise_or.Scalar), lambda x, y: x | y),
    **dict.fromkeys(overloads(aten.mul.Tensor, aten.minimum, aten.bitwise_and.Scalar), lambda x, y: x & y),
    **dict.fromkeys(overloads(aten.ne.Tensor, aten.ne.Scalar, aten.bitwise_xor.Scalar), lambda x, y: x ^ y),
    **dict.fromkeys(overloads(aten.eq.Tensor, aten.eq.Scalar), lambda x, y: ~(x ^ y)),
    **dict.fromkeys(overloads(aten.gt.Tensor, aten.gt.Scalar), lambda x, y: x & ~y),
    **dict.fromkeys(overloads(aten.lt.Tensor, aten.lt.Scalar), lambda x, y: ~x & y),
    **dict.fromkeys(overloads(aten.ge.Tensor, aten.ge.Scalar), lambda x, y: x | ~y),
    **dict.fromkeys(overloads(aten.le.Tensor, aten.le.Scalar), lambda x, y: ~x | y),
}


@builtin(_LOGICAL)
def logical(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP's logic takes booleans only.

    Before: logical_and(x, y)
    After:  x.bool() & y.bool()
    """
    return _LOGICAL[op](x.bool(), y.bool())


@builtin(
    aten.logical_not,
    aten.bitwise_not,
    when=lambda call: call.op is aten.bitwise_not.default or call.x.dtype != torch.bool,
)
def negation(x: Tensor, *, op: OpOverload) -> Tensor:
    """Stock has no bitwise not, and its logical not takes booleans only.

    Before: ~mask, logical_not(x)
    After:  logical_not(mask), x == 0
    """
    if x.dtype == torch.bool:
        return x.logical_not()
    return x == 0 if op is aten.logical_not.default else -1 - x


@builtin(
    _ON_BOOLS,
    when=lambda call: all(getattr(call[index], "dtype", type(call[index])) in (torch.bool, bool) for index in (0, 1)),
)
def arithmetic_on_bools(x: Tensor, y: Any, *, op: OpOverload) -> Tensor:
    """The HTP neither adds nor compares booleans.

    Before: a + b, a == b
    After:  a | b, ~(a ^ b)
    """
    return _ON_BOOLS[op](x, as_tensor(y, x))


@builtin(aten.where.self, when=lambda call: call.out.dtype == torch.bool)
def select_bools(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The HTP's Select takes no booleans.

    Before: where(mask, a, b)
    After:  (mask & a) | (~mask & b)
    """
    return (condition & x) | (~condition & y)
