"""Reductions. The HTP has sum, mean, max, min, argmax and argmin over named axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import REDUCTIONS, aten
from ...precision import FP16
from ..algebra import correction
from ..shapes import FP16_MAX, FP16_TINY, around, axes_of, between_fills, indicator, indices, part, within_limit

Dims = int | Sequence[int] | None
_SHORT_SUM, _ROW = 128, 1024  # terms
_WHOLE: dict[OpOverload, Any] = {
    aten.sum.default: torch.sum,
    aten.mean.default: torch.mean,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
}


def _reduced(call: Call) -> tuple[Any, ...]:
    return call.operand(0), axes_of(call.x, call.get("dim"))


def _with_axis(x: Tensor, axes: list[int]) -> tuple[Tensor, list[int]]:
    return (x, axes) if x.dim() else (x.reshape(1), [0])


def _as_one_axis(x: Tensor, axes: list[int]) -> Tensor:
    """Rank 3, with all that is reduced in the middle."""
    x, axes = _with_axis(x, axes)
    x = x.movedim(tuple(axes), tuple(range(axes[0], axes[0] + len(axes))))
    return around(x.flatten(axes[0], axes[0] + len(axes) - 1), axes[0])


@builtin(
    aten.sum.default,
    aten.sum.dim_IntList,
    when=lambda call: not call.out.is_floating_point() and not call.out.is_complex(),
    operands=_reduced,
)
def integer_sum(x: Tensor, axes: list[int], *, out: Tensor) -> Tensor:
    """ReduceSum takes no integers. CumulativeSum does, but is exact only up to 2 ** 24: a long sum adds halves.

    Before: sum(integers)
    After:  cumsum(integers)[-1]
    """
    rows = _as_one_axis(x.int(), axes)
    if rows.shape[1] <= _SHORT_SUM:
        return part(rows.cumsum(1), 1, rows.shape[1] - 1, rows.shape[1]).reshape(out.shape)
    if rows.shape[2] == 1 and rows.shape[1] > 4 * _ROW:  # a single column would waste most of each tile
        flat = rows.flatten(1)
        flat = between_fills(flat, 1, 0, -flat.shape[1] % _ROW, 0)
        rows = _by_halves(flat.reshape(len(flat), -1, _ROW), torch.add).reshape(-1, _ROW, 1)
    return _by_halves(rows, torch.add).reshape(out.shape)


def _by_halves(rows: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    while (size := rows.shape[1]) > 1:
        half = size // 2
        rows = torch.cat(
            [combine(part(rows, 1, 0, half), part(rows, 1, half, 2 * half)), part(rows, 1, 2 * half, size)], 1
        )
    return rows


def _lacks_plain_axes(call: Call) -> bool:
    if (
        call.op in _WHOLE
        or not call["dim"]
        or not call.out.dim()
        or call.x.dtype != call.out.dtype
        or call.x.dtype == torch.bool
    ):
        return True
    sizes = [call.x.shape[axis] for axis in call["dim"]]
    if max(sizes) == 1 or (call.op in (aten.amax.default, aten.amin.default) and min(sizes) == 1):
        return True
    return call.op is aten.amin.default and not call["keepdim"] and call.rank >= 4


@builtin(_WHOLE, REDUCTIONS, when=_lacks_plain_axes, operands=_reduced)
def reduce_named_axes(x: Tensor, axes: list[int], *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP needs the axes named and cannot reduce to rank 0; stock mislays amin's axes beside a convolution.

    Before: x.sum()
    After:  x.sum([0, 1], keepdim=True).reshape([])
    """
    axes = [axis for axis in axes if x.shape[axis] > 1]  # with one of size 1 among them, a quantized max reduces none
    if not axes:
        return x.reshape(out.shape)
    return _WHOLE.get(op, op)(x.to(torch.int32 if out.dtype == torch.bool else out.dtype), axes, True).reshape(
        out.shape
    )


@builtin(aten.max.dim, aten.min.dim)
def extreme_with_index(x: Tensor, dim: int, keepdim: bool, *, op: OpOverload) -> tuple[Tensor, Tensor]:
    """Stock's max and min with indices can crash the runtime.

    Before: x.max(dim)
    After:  x.amax(dim), x.argmax(dim)
    """
    return (
        (x.amax(dim, keepdim), x.argmax(dim, keepdim))
        if op is aten.max.dim
        else (x.amin(dim, keepdim), x.argmin(dim, keepdim))
    )


@fault(
    "`any` and `all` of a whole tensor have shape `[1]`",
    "x = randn(2, 3); (x > 0).any()",
    when=lambda call: not call.out.dim(),
)
@builtin(aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims)
def any_or_all(x: Tensor, dim: Dims = None, keepdim: bool = False, *, op: OpOverload, out: Tensor) -> Tensor:
    """Stock's result has the wrong shape. The greatest or least of zeros and ones cannot overflow.

    Before: mask.any()
    After:  amax(where(mask, 1.0, 0.0)) > 0.5
    """
    if dim == []:
        return x.bool()
    return (torch.amax if op.overloadpacket is aten.any else torch.amin)(
        indicator(x.bool()), axes_of(x, dim), keepdim
    ) > 0.5


@builtin(aten.count_nonzero)
def count_nonzero(x: Tensor, dim: Dims) -> Tensor:
    """Counts with an integer sum, which stays exact above 2,048.

    Before: count_nonzero(x)
    After:  sum(x != 0)
    """
    return x.bool().sum(axes_of(x, dim))


@builtin(aten.prod.default, aten.prod.dim_int, operands=_reduced)
def product(x: Tensor, axes: list[int], *, out: Tensor) -> Tensor:
    """The HTP has no product: multiplies halves, in log n steps.

    Before: prod(x)
    After:  x = x[:half] * x[half:], until one is left
    """
    return _by_halves(_as_one_axis(x.to(out.dtype), axes), torch.mul).reshape(out.shape)


def power_mean(x: Tensor, axes: list[int], order: float, factor: float, quantized: bool) -> Tensor:
    """(factor * mean(|x| ** order)) ** (1 / order). In fp16 the values are scaled to 1 first, or their powers
    overflow.
    """
    size = x.abs()
    if quantized or order == 1:
        return ((x if order == 2 else size).pow(order).mean(axes, keepdim=True) * factor).pow(1 / order)
    unit = (size.amax if order > 0 else size.amin)(axes, keepdim=True)
    ratio = (
        size / unit.clamp(FP16_TINY, FP16_MAX) if order > 0 else unit.clamp(min=FP16_TINY) / size.clamp(min=FP16_TINY)
    )
    count = math.prod(x.shape[axis] for axis in axes)
    # The total lies between 1 and count. Where that passes fp16's range, a scaled mean does not.
    spare = 1.0 if count < FP16_MAX else 4096.0
    powers = ratio.pow(abs(order))
    total = powers.sum(axes, keepdim=True) if spare == 1 else (powers * spare).mean(axes, keepdim=True)
    constant = (factor / (count if spare == 1 else spare)) ** (1 / order)
    return total.pow(1 / order) * constant * (unit.clamp(min=FP16_TINY) if order > 0 else unit)


@builtin(
    [[op.default, op.dim, op.correction] for op in (aten.std, aten.var, aten.std_mean, aten.var_mean)],
    when=lambda call: call.x.is_floating_point(),
    operands=lambda call: (*_reduced(call), correction(call)),
)
def variance(x: Tensor, axes: list[int], lost: float, *, op: OpOverload, out: Any, quantized: bool) -> Any:
    """The HTP has no variance. Centres first, so nothing cancels.

    Before: var(x)
    After:  mean((x - mean(x)) ** 2) * n / (n - 1)
    """
    x, axes = _with_axis(x, axes)
    count, mean = math.prod(x.shape[axis] for axis in axes), x.mean(axes, keepdim=True)
    factor = count / (count - lost) if count > lost else math.nan
    centred, is_std = x - mean, op.__name__.startswith("std")
    if is_std or not quantized:
        spread = power_mean(centred, axes, 2, factor, quantized)
        spread = spread if is_std else spread * spread
    else:
        spread = (centred * centred).mean(axes, keepdim=True) * factor
    return (
        spread.reshape(out.shape)
        if isinstance(out, Tensor)
        else (spread.reshape(out[0].shape), mean.reshape(out[1].shape))
    )


@fault("A norm above 256 overflows", "x = randn(2, 32); torch.linalg.vector_norm(x * 200, dim=1)", FP16)
@builtin(
    [
        aten.linalg_vector_norm,
        aten.norm.Scalar,
        aten.norm.ScalarOpt_dim,
        aten.norm.ScalarOpt_dtype,
        aten.norm.ScalarOpt_dim_dtype,
    ],
    operands=lambda call: (*_reduced(call), call[1]),
)
def vector_norm(x: Tensor, axes: list[int], order: float | None, *, out: Tensor, quantized: bool) -> Tensor:
    """Stock is wrong for orders 0 and infinity, and overflows in fp16 once a norm passes 256.

    Before: norm(x)
    After:  top * sqrt(sum((x / top) ** 2)), where top = amax(abs(x))
    """
    x, axes = _with_axis(x.abs() if x.is_complex() else x, axes)
    order = 2 if order is None else order
    if order == 0:
        return indicator(x != 0, out.dtype).sum(axes).reshape(out.shape)
    if math.isinf(order) or order == 1 or x.numel() == out.numel():
        return (torch.sum if order == 1 else torch.amax if order > 0 else torch.amin)(x.abs(), axes, True).reshape(
            out.shape
        )
    return power_mean(x, axes, order, math.prod(x.shape[axis] for axis in axes), quantized).reshape(out.shape)


@builtin(aten.dist)
def distance(left: Tensor, right: Tensor, order: float) -> Tensor:
    """Spells a distance as a norm.

    Before: dist(x, y, p)
    After:  norm(x - y, p)
    """
    return torch.linalg.vector_norm(left - right, order)


@builtin(aten.cdist, aten._cdist_forward, aten._euclidean_dist)
def pairwise_distances(left: Tensor, right: Tensor, order: float = 2, mode: Any = None, *, out: Tensor) -> Tensor:
    """Takes every difference, up to a limit: the form with a matrix product cancels in fp16.

    Before: cdist(x, y)
    After:  norm(x[:, None] - y[None], dim=-1)
    """
    within_limit(out.numel() * left.shape[-1], "the table of differences")
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), order, -1)


@builtin(aten.pdist, aten._pdist_forward)
def distances_within(x: Tensor, order: float, *, out: Tensor) -> Tensor:
    """Takes the difference of every pair of rows, up to a limit.

    Before: pdist(x)
    After:  norm(x[first] - x[second], dim=-1)
    """
    within_limit(out.numel() * x.shape[-1], "the table of differences")
    first, second = torch.triu_indices(len(x), len(x), 1).int().unbind()
    return torch.linalg.vector_norm(x.index_select(0, first) - x.index_select(0, second), order, -1)


@builtin(aten.logsumexp.default, operands=_reduced)
def logsumexp(x: Tensor, axes: list[int], *, out: Tensor) -> Tensor:
    """Shifts by the greatest value, held finite, without the comparisons of PyTorch's decomposition.

    Before: logsumexp(x)
    After:  log(sum(exp(x - top))) + top, where top = amax(x)
    """
    x, axes = _with_axis(x.to(out.dtype), axes)
    top = x.amax(axes, keepdim=True).clamp(-FP16_MAX, FP16_MAX)
    return ((x - top).exp().sum(axes, keepdim=True).log() + top).reshape(out.shape)


@builtin(aten.histc.default, when=lambda call: call["min"] < call["max"] and call.x.is_floating_point())
def histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """Counts the values between each two edges, up to a limit.

    Before: histc(x)
    After:  ((x >= lower edges) & (x < upper edges)).sum(-1)
    """
    within_limit(x.numel() * bins, "the table of comparisons")
    edges, values = torch.linspace(low, high, bins + 1, dtype=torch.float64).to(x.dtype)[:, None], x.reshape(1, -1)
    is_last = (indices(bins) == bins - 1)[:, None]
    return ((values >= edges[:-1]) & ((values < edges[1:]) | (is_last & (values == high)))).sum(1)
