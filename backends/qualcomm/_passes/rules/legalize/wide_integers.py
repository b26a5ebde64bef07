"""Integers that need more than the HTP's 32 bits, as in a hash."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ....errors import QnnPassesError
from ...engine import Call, builtin
from ...ops import aten
from ...origin import origin_of

_LIMIT = 2**31
_LARGEST_MODULUS = 46_340  # whose square fits
_RING = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)


def _modulus(call: Call | None) -> int | None:
    """Of a remainder by a small number, or of a mask of the low bits."""
    if call is None or call.op not in (aten.remainder.Scalar, aten.bitwise_and.Scalar, aten.__and__.Scalar):
        return None
    if call.x.dtype != torch.int64 or not isinstance(call[1], int):
        return None
    modulus = call[1] if call.op is aten.remainder.Scalar else call[1] + 1
    is_remainder = call.op is aten.remainder.Scalar or modulus & call[1] == 0
    return modulus if is_remainder and 0 < modulus <= _LARGEST_MODULUS else None


def _may_outgrow(call: Call | None, depth: int = 4) -> bool:
    if call is None or call.op not in _RING or not depth:
        return False
    is_large = call.op is aten.mul.Tensor and call.bounds().size >= _LIMIT and call.bounds().sentinel >= 2**12
    return (
        is_large
        or call.observed().size >= _LIMIT
        or any(_may_outgrow(producer, depth - 1) for producer in call.producers)
    )


def _reduced_early(call: Call) -> tuple[Any, ...] | None:
    modulus, inner = _modulus(call), call.producer()
    if not modulus or not inner or not _may_outgrow(inner) or inner.get("alpha", 1) != 1:
        return None
    return inner.op, inner.node.args[:2], modulus


@builtin(
    aten.remainder.Scalar,
    aten.bitwise_and.Scalar,
    aten.__and__.Scalar,
    when=_reduced_early,
    operands=_reduced_early,
    measure=lambda call: call.bounds(0).depth,
)
def remainder_of_factors(inner: Any, operands: tuple[Any, ...], modulus: int) -> Tensor:
    """`(a * b) % m` takes the remainders of `a` and `b` first, so that the product fits 32 bits.

    Before: (a * b) % m
    After:  (a % m) * (b % m) % m
    """
    first, second = (value % modulus for value in operands)
    return inner(*(value.int() if isinstance(value, Tensor) else value for value in (first, second))) % modulus


def _is_wide(call: Call, node: Node) -> bool:
    """A constant that only fills is not: the greatest int32 stands in for it."""
    if getattr(call.value_of(node), "dtype", None) != torch.int64 or call.data_of(node) is not None:
        return False
    observed = call.observed(node)
    return (observed.low < -_LIMIT or observed.high >= _LIMIT) and observed.size > call.bounds(node).sentinel


def _refuse_wide(call: Call) -> None:
    """A cast of infinity is at the very end of int64. As in T5, a select drops that later."""
    wide = [node for node in (call.node, *call.node.all_input_nodes) if _is_wide(call, node)]
    if wide and (call.op is aten.mul.Tensor or call.observed(wide[0]).size < 2**62 or wide[-1].op == "placeholder"):
        raise QnnPassesError(
            f"{origin_of(call.node)}: the samples take an integer to {call.observed(wide[0]).size:.3g}, past the 32 "
            "bits that the backend computes in, also on the CPU. Compute that line in the app, and pass its result in."
        )


@builtin(when=_refuse_wide, operands=lambda call: ())
def integer_past_int32() -> None:
    """Stock narrows every int64 without a word: refuses a model whose samples need more.

    Before: ids * 2 ** 40
    After:  an error that names the line
    """
