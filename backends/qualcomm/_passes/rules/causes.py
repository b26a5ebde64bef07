"""Where PyTorch has NaN or infinity, told from the operands. The HTP gives ordinary numbers for 0 / 0 and the like."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine import Call
from ..ops import FLOAT_FUNCTIONS, RESHAPES_AND_PERMUTES, aten, is_float

Cause = tuple[Any, ...]  # an operator, its arguments, and the causes of those
_MOVES = RESHAPES_AND_PERMUTES | {aten.slice.Tensor, aten.expand.default}
_ROOTS = (aten.log.default, aten.sqrt.default, aten.rsqrt.default)
_PRODUCTS = (aten.matmul.default, aten.bmm.default, aten.mm.default, aten.linear.default)
_HAND_ON = {*_MOVES, *FLOAT_FUNCTIONS, *_PRODUCTS, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
_HAND_ON |= {aten.where.self, aten.softmax.int}
_DEPTH = 8


def cause_of(call: Call, operand: Any, depth: int = _DEPTH) -> Cause | None:
    """Returns why a value may not be finite, or None if the graph shows no reason."""
    if (data := call.data_of(operand)) is not None:
        return (None, (operand,), (), data.shape) if is_float(data) and not data.isfinite().all() else None
    found = call.call_of(operand)
    if not found or not depth or found.op not in _HAND_ON or found.symbolic or not is_float(found.out):
        return None
    causes = tuple(cause_of(call, argument, depth - 1) for argument in found.node.args)
    is_partial = found.op in _ROOTS and found.bounds(0).low <= 0
    divides_by_zero = found.op is aten.div.Tensor and found.bounds(1).low <= 0 <= found.bounds(1).high
    if not (is_partial or divides_by_zero or any(causes)):
        return None
    return found.op, found.node.args, causes, tuple(found.out.shape)


class Flags(NamedTuple):
    """Masks of the elements that are NaN, plus infinity and minus infinity."""

    nan: Tensor
    above: Tensor
    below: Tensor

    @property
    def infinite(self) -> Tensor:
        """The mask of both infinities."""
        return self.above | self.below


def flags_of(cause: Cause | None) -> Flags:
    """Computes the masks from a cause. They broadcast to the value, and what is known to be false folds away."""
    no = torch.zeros((), dtype=torch.bool)
    if cause is None:
        return Flags(no, no, no)
    op, args, causes, shape = cause
    x, inner = args[0], [flags_of(cause) for cause in causes]
    if op is None:
        return Flags(x.isnan(), x.isposinf(), x.isneginf())
    first = inner[0]
    if op in _MOVES:
        move = aten.reshape.default if op is aten.view.default else op
        return Flags(*(move(flag.expand(x.shape), *args[1:]) for flag in first))
    if op is aten.where.self:
        return Flags(*((x & yes) | (~x & other) for yes, other in zip(inner[1], inner[2], strict=True)))
    if op in (aten.add.Tensor, aten.sub.Tensor):
        nan, above, below = inner[1]
        above, below = (above, below) if op is aten.add.Tensor else (below, above)
        above, below = first.above | above, first.below | below
        nan = first.nan | nan | (above & below)
        return Flags(nan, above & ~nan, below & ~nan)
    if op in (aten.mul.Tensor, aten.div.Tensor):
        return _of_product(_signs(x, first), _signs(args[1], inner[1]), first, inner[1], op is aten.div.Tensor)
    if op is aten.softmax.int:
        spoilt, hidden = (flag.expand(shape) for flag in (first.nan | first.above, first.below))
        return Flags(spoilt.any(args[1], keepdim=True) | hidden.all(args[1], keepdim=True), no, no)
    if op in _PRODUCTS:
        return Flags(first.nan.expand(x.shape).any(-1, keepdim=True), no, no)
    if op not in _ROOTS:
        return Flags(first.nan, first.above if op is aten.exp.default else no, no)
    _, negative, zero = _signs(x, first)
    above = zero if op is aten.rsqrt.default else first.above
    return Flags(first.nan | negative, above, zero if op is aten.log.default else no)


def _signs(x: Any, flags: Flags) -> tuple[Tensor, Tensor, Tensor]:
    """Whether it is positive, negative or zero."""
    x, finite = x if isinstance(x, Tensor) else torch.full((), x), ~(flags.nan | flags.infinite)
    return flags.above | (finite & (x > 0)), flags.below | (finite & (x < 0)), finite & (x == 0)


def _of_product(left: Any, right: Any, first: Flags, second: Flags, divides: bool) -> Flags:
    large, small = (right[2], second.infinite) if divides else (second.infinite, right[2])
    nan = first.nan | second.nan | (first.infinite & small) | (left[2] & large)
    infinite, is_negative = (first.infinite | large) & ~nan, left[1] ^ right[1]
    return Flags(nan, infinite & ~is_negative, infinite & is_negative)
