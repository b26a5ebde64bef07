"""Norms, softmax and sums that a model writes out in several operators.

The HTP's own operators keep their squares and sums in a wider type, and one work-around then covers all spellings.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...engine import Call, builtin
from ...ops import aten
from .. import algebra
from ..algebra import Factor, Squares, bare, factors, lines_up, seen, squares
from ..decompose.reduction import power_mean
from ..shapes import FP16_TINY, at_rank

_ROOTS = algebra.PRODUCTS | algebra.QUOTIENTS
_MATRIX_PRODUCTS = (aten.matmul.default, aten.bmm.default, aten.mm.default)
_LEAST_ON_ONE_SIDE = 2**-6  # of a product's scale


def _others(call: Call, parts: list[Factor], used: Sequence[Factor]) -> list[Node] | None:
    """The remaining factors, if each multiplies as it is."""
    rest = list(parts)
    for factor in used:
        rest.remove(factor)
    return [factor.node for factor in rest] if all(_is_plain(call, factor) for factor in rest) else None


def _is_plain(call: Call, factor: Factor) -> bool:
    return factor.power == 1 and not factor.under_root and factor.shape == call.value_of(factor.node).shape


def _norm(call: Call) -> tuple[Any, ...] | None:
    _, parts = factors(call, call.node, lambda node: squares(call, node))
    for candidate in parts:
        found = squares(call, candidate.node)
        if found and found.power * candidate.power == -0.5 and not found.floor:
            return _norm_by(call, candidate, found)
    return None


def _norm_by(call: Call, divisor: Factor, found: Squares) -> tuple[Any, ...] | None:
    def is_input(node: Node) -> bool:
        return algebra.centred(call, node) == (found.x, found.axes) if found.is_centred else node is found.x

    scale, parts = factors(call, call.node, lambda node: node is divisor.node or is_input(node))
    x, inputs = call.value_of(found.x), [part for part in parts if is_input(part.node) and _is_plain(call, part)]
    if not inputs or divisor not in parts or not lines_up(divisor.shape, x, found.axes):
        return None
    if (rest := _others(call, parts, [inputs[0], divisor])) is None or x.shape != call.out.shape:
        return None
    weights = [node for node in rest if _varies_only_along(call.data_of(node), x, found.axes)]
    after = [node for node in rest if node not in weights]
    return found.x, found.axes, found.is_centred, found.offset / found.gain, scale / found.gain**0.5, weights, after


def _varies_only_along(data: Tensor | None, x: Tensor, axes: Sequence[int]) -> bool:
    return data is not None and all(size == 1 or axis in axes for axis, size in enumerate(at_rank(data, x.dim()).shape))


@builtin(_ROOTS, when=_norm, operands=_norm)
def written_norm(
    x: Tensor,
    axes: Sequence[int],
    is_centred: bool,
    eps: float,
    scale: float,
    weights: Sequence[Tensor],
    after: Sequence[Tensor],
    *,
    out: Tensor,
) -> Tensor:
    """Replaces the formula of an RMS norm, or of a layer norm if it centres first, with one operator.

    Before: x * rsqrt(mean(x ** 2) + eps) * weight
    After:  rms_norm(x, weight, eps)
    """
    x, axes = x.to(out.dtype), tuple(axes)
    if is_centred and x.dim() > 3 and axes == tuple(range(2, x.dim())):
        result, after = (
            aten.group_norm(x, x.shape[1], torch.full([x.shape[1]], scale, dtype=x.dtype), None, eps),
            [*weights, *after],
        )
    else:
        order, sizes = [*(axis for axis in range(x.dim()) if axis not in axes), *axes], [x.shape[axis] for axis in axes]
        weight = torch.full(sizes, scale, dtype=x.dtype)
        for factor in weights:
            weight = weight * at_rank(factor, x.dim()).reshape([at_rank(factor, x.dim()).shape[axis] for axis in axes])
        rows, weight = x.permute(order), weight.to(x.dtype)
        result = (
            aten.layer_norm(rows, sizes, weight, None, eps) if is_centred else aten.rms_norm(rows, sizes, weight, eps)
        )
        result = result.permute([order.index(axis) for axis in range(x.dim())])
    return math.prod(after, start=result)


def _size(call: Call) -> tuple[Any, ...] | None:
    """A root of squares may be in range where they are not, and so may their mean."""
    if call.quantized:
        return None
    scale, parts = factors(call, call.node, lambda node: squares(call, node))
    found = squares(call, parts[0].node) if len(parts) == 1 and scale > 0 else None
    if not found or (power := found.power * parts[0].power) not in (0.5, -0.5, 1):
        return None
    count = math.prod(call.value_of(found.x).shape[axis] for axis in found.axes)
    is_written_out = found.power == 1 and call.out.numel() * count == call.value_of(found.x).numel()
    if not is_written_out or (power == 1 and (found.offset or found.floor or found.gain * scale >= count)):
        return None
    gain = found.gain * (scale if power == 1 else 1)
    return found.x, found.axes, found.is_centred, gain, found.offset, found.floor, power, 1 if power == 1 else scale


@builtin(algebra.POWERS, algebra.MEANS, _ROOTS, when=_size, operands=_size)
def written_size(
    x: Tensor,
    axes: Sequence[int],
    is_centred: bool,
    gain: float,
    offset: float,
    floor: float,
    power: float,
    scale: float,
    *,
    out: Tensor,
) -> Tensor:
    """Computes a root or a mean of squares by way of a scaled norm, as a square overflows fp16 from 256.

    Before: sqrt(sum(x ** 2))
    After:  top * sqrt(sum((x / top) ** 2)), where top = amax(abs(x))
    """
    x, axes = x.to(out.dtype), list(axes)
    size = power_mean(x - x.mean(axes, keepdim=True) if is_centred else x, axes, 2, gain, quantized=False)
    size = torch.hypot(size, torch.full((), offset**0.5, dtype=x.dtype)) if offset else size
    size = size.clamp(min=floor**0.5) if floor else size
    size = size if power == 0.5 else size.pow(2 * power)
    return (size if scale == 1 else size * scale).reshape(out.shape)


def _moments(call: Call) -> tuple[Any, ...] | None:
    found = squares(call, call.node)
    return (found.x, found.axes) if found and found.is_centred else None


@builtin(algebra.DIFFERENCES, when=_moments, operands=_moments)
def variance_by_moments(x: Tensor, axes: Sequence[int], *, out: Tensor) -> Tensor:
    """Centres before it takes a variance, as the two moments cancel.

    Before: mean(x ** 2) - mean(x) ** 2
    After:  var(x, correction=0)
    """
    return x.to(out.dtype).var(list(axes), correction=0).reshape(out.shape)


def _odds(call: Call) -> tuple[Any, ...] | None:
    quotient = seen(call, bare(call, call.operand(0)))
    if not quotient or quotient.op not in algebra.QUOTIENTS or not all(isinstance(quotient[n], Tensor) for n in (0, 1)):
        return None
    rest, share = seen(call, quotient.operand(1)), seen(call, quotient.operand(0))
    is_rest = rest and rest.op is aten.rsub.Scalar and rest[1] == 1 and rest.operand(0) is quotient.operand(0)
    if not is_rest or not share or share.op not in (aten.clamp.default, aten.clip.default):
        return None
    low, high = share["min"], share["max"]
    return (share.operand(0), low) if low and high and 0 < low < high and math.isclose(low + high, 1) else None


@builtin(aten.log.default, when=_odds, operands=_odds)
def written_logit(x: Tensor, eps: float) -> Tensor:
    """Replaces the formula of a logit, whose upper bound fp16 cannot hold, with one operator.

    Before: log(p / (1 - p)), where p = clamp(x, eps, 1 - eps)
    After:  logit(x, eps)
    """
    return x.logit(eps)


def _mean(call: Call) -> tuple[Any, ...] | None:
    def is_total(node: Node) -> bool:
        return bool((found := seen(call, node)) and found.op in algebra.TOTALS and found.has_one_consumer)

    scale, parts = factors(call, call.node, is_total)
    total = seen(call, parts[0].node) if len(parts) == 1 and parts[0].power == 1 and is_total(parts[0].node) else None
    if not total or total.out.numel() != call.out.numel() or not total.x.dim() or parts[0].under_root:
        return None
    scale *= total.x.numel() / max(total.out.numel(), 1)
    return (total.operand(0), algebra.reduced_axes(total), scale) if FP16_TINY < abs(scale) <= 2 else None


@builtin(_ROOTS, when=_mean, operands=_mean)
def written_mean(x: Tensor, axes: Sequence[int], scale: float, *, out: Tensor) -> Tensor:
    """Replaces a scaled sum with a mean, whose total need not fit fp16.

    Before: sum(x) / n
    After:  mean(x)
    """
    mean = x.to(out.dtype).mean(list(axes)).reshape(out.shape)
    return mean if math.isclose(scale, 1) else mean * scale


def _softmax(call: Call) -> tuple[Any, ...] | None:
    def exponential_in(node: Node) -> Call | None:
        total = seen(call, node)
        inner = seen(call, bare(call, total.operand(0))) if total and total.op in algebra.TOTALS else None
        return inner if inner and inner.op is aten.exp.default else None

    def argument(node: Node) -> Node | None:
        found = seen(call, node)
        return bare(call, found.operand(0)) if found and found.op is aten.exp.default else None

    scale, parts = factors(call, call.node, lambda node: exponential_in(node) or argument(node))
    for divisor in parts:
        if divisor.power == -1 and (inner := exponential_in(divisor.node)) and (total := seen(call, divisor.node)):
            axes, x = algebra.reduced_axes(total), argument(inner.node)
            tops = [part for part in parts if argument(part.node) is x and _is_plain(call, part)]
            if (
                x
                and tops
                and len(axes) == 1
                and lines_up(divisor.shape, inner.out, axes)
                and inner.out.shape == call.out.shape
            ):
                rest = _others(call, parts, [tops[0], divisor])
                return None if rest is None else (_unshifted(call, x, axes[0]), axes[0], scale, rest)
    return None


def _unshifted(call: Call, x: Node, axis: int) -> Node:
    """Without the greatest value, or any other that is the same along the axis, which changes no softmax."""
    found = seen(call, x)
    if not found or found.op not in algebra.DIFFERENCES or not isinstance(found[1], Tensor):
        return x
    shift = bare(call, found.operand(1))
    is_reduction = shift.target is operator.getitem or shift.target in (aten.amax.default, aten.max.default)
    return (
        found.operand(0)
        if is_reduction and found.x.shape == found.out.shape and at_rank(found[1], found.rank).shape[axis] == 1
        else x
    )


@builtin(_ROOTS, when=_softmax, operands=_softmax)
def written_softmax(x: Tensor, axis: int, scale: float, after: Sequence[Tensor], *, out: Tensor) -> Tensor:
    """Replaces the formula of a softmax with one operator, in which no exponential overflows.

    Before: exp(x) / sum(exp(x))
    After:  softmax(x)
    """
    result = math.prod(after, start=x.to(out.dtype).softmax(axis))
    return result if scale == 1 else result * scale


def _logged_softmax(call: Call) -> tuple[Any, ...] | None:
    found = seen(call, bare(call, call.operand(0)))
    return (found.operand(0), found[1]) if found and found.op in (aten.softmax.int, aten._softmax.default) else None


@builtin(aten.log.default, when=_logged_softmax, operands=_logged_softmax)
def written_log_softmax(x: Tensor, axis: int, *, out: Tensor) -> Tensor:
    """Takes the logarithm of a softmax in one step, in which no small probability becomes zero.

    Before: log(softmax(x))
    After:  log_softmax(x)
    """
    return x.to(out.dtype).log_softmax(axis)


def _scaled_product(call: Call) -> tuple[Any, ...] | None:
    def is_product(node: Node) -> bool:
        found = seen(call, node)
        return bool(found and found.op in _MATRIX_PRODUCTS and found.has_one_consumer and not found.is_static(1))

    scale, parts = factors(call, call.node, is_product, 2)
    if len(parts) != 1 or not _is_plain(call, parts[0]) or not is_product(parts[0].node):
        return None
    fits = _LEAST_ON_ONE_SIDE * call.quantized <= abs(scale) < 1 and parts[0].shape == call.out.shape
    return (*parts[0].node.args[:2], scale) if fits else None


@builtin(_ROOTS, when=_scaled_product, operands=_scaled_product)
def scale_before_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`q @ k / sqrt(d)` scales first, as `scaled_dot_product_attention` does: the bare product may overflow fp16.

    In integers a layer can then take the factor, and a softmax needs no barrier.

    Before: q @ k / sqrt(d)
    After:  (q / sqrt(d)) @ k
    """
    if abs(scale) >= _LEAST_ON_ONE_SIDE:
        return (left * scale) @ right
    root = abs(scale) ** 0.5  # on one side it could take small values out of range
    return (left * math.copysign(root, scale)) @ (right * root)
