"""One spelling for arithmetic with numbers, and for functions that stock builds from others."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import aten
from ..decompose.arithmetic import SHORT_POWERS
from ..shapes import as_tensor, scalar

_TENSOR_FORMS = {op.Scalar: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)}


@builtin(_TENSOR_FORMS)
def scalar_overload(x: Tensor, other: float, alpha: float = 1, *, op: OpOverload) -> Tensor:
    """Spells arithmetic with a number in the tensor overload.

    Before: add.Scalar(x, 2)
    After:  add.Tensor(x, 2)
    """
    return _TENSOR_FORMS[op](x, other * alpha)


@builtin(aten.add.Tensor, aten.sub.Tensor, when=lambda call: call["alpha"] != 1)
def scaled_term(x: Tensor, other: Any, alpha: float = 1, *, op: OpOverload) -> Tensor:
    """Multiplies the second term by `alpha` first.

    Before: add(x, y, alpha=a)
    After:  x + y * a
    """
    return op(x, other * alpha)


@builtin(aten.rsub)
def reversed_subtraction(x: Tensor, other: Any, alpha: float = 1, *, out: Tensor) -> Tensor:
    """Spells `1 - x` as a subtraction.

    Before: rsub(x, 1)
    After:  sub(tensor(1), x)
    """
    return torch.sub(as_tensor(other, out), x, alpha=alpha)


@builtin(aten.reciprocal)
def reciprocal(x: Tensor, *, out: Tensor) -> Tensor:
    """Spells a reciprocal as a division.

    Before: reciprocal(x)
    After:  tensor(1) / x
    """
    return scalar(1, out) / x


@builtin(aten.pow.Scalar)
def power_of_constant(base: float, exponent: Tensor, *, out: Tensor) -> Tensor:
    """Spells the base of a power as a tensor.

    Before: pow(-2, x)
    After:  pow(tensor(-2), x)
    """
    return scalar(base, out).pow(exponent)


def _has_one_exponent(call: Call) -> bool:
    exponent = call.constant(1)
    return (
        exponent is not None
        and exponent.numel() == 1
        and call.x.shape == call.out.shape
        and exponent.item() in SHORT_POWERS
    )


@builtin(
    aten.pow.Tensor_Tensor, when=_has_one_exponent, operands=lambda call: (call.operand(0), call.constant(1).item())
)
def stored_exponent(x: Tensor, exponent: float) -> Tensor:
    """Spells a constant exponent as a number.

    Before: pow(x, tensor(2))
    After:  pow(x, 2)
    """
    return x.pow(exponent)


@builtin(aten.log2.default, aten.log10.default)
def log_in_base(x: Tensor, *, op: OpOverload) -> Tensor:
    """Spells a logarithm in base 2 or 10 as a natural one.

    Before: log2(x)
    After:  log(x) * (1 / ln 2)
    """
    return x.log() * (1 / math.log(2 if op is aten.log2.default else 10))


@builtin(aten.tan.default)
def tan(x: Tensor) -> Tensor:
    """Spells a tangent by sine and cosine.

    Before: tan(x)
    After:  sin(x) / cos(x)
    """
    return x.sin() / x.cos()
