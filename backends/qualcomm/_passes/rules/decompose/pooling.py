"""Pooling. The HTP pools in 2-D, with even windows, no dilation and no indices; everything else is built from that."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...ops import aten, overloads
from ...precision import FP16
from ..checks import only_first_output
from ..conv_geometry import Sizes
from ..shapes import apply_matrix, at_rank, batched, in_depth, in_planes, indices, per_axis, take_windows, within_limit

_MAX = {n: overloads(getattr(aten, f"max_pool{n}d"), getattr(aten, f"max_pool{n}d_with_indices")) for n in (1, 2, 3)}
_AVERAGE = {n: overloads(getattr(aten, f"avg_pool{n}d")) for n in (1, 2, 3)}
_ADAPTIVE_MAX = {n: overloads(getattr(aten, f"adaptive_max_pool{n}d")) for n in (1, 2, 3)}
_ADAPTIVE_AVERAGE = {
    1: overloads(aten.adaptive_avg_pool1d),
    2: overloads(aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d),
    3: overloads(aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d),
}
_SPATIAL = {
    op: n for table in (_MAX, _AVERAGE, _ADAPTIVE_MAX, _ADAPTIVE_AVERAGE) for n, ops in table.items() for op in ops
}


def _out(call: Call) -> Tensor:
    return call.out if isinstance(call.out, Tensor) else call.out[0]


def pool_geometry(call: Call) -> list[Sizes]:
    """Returns a pool's kernel, stride and padding, with one entry for each axis."""
    lists = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"])
    return [per_axis(sizes, _SPATIAL[call.op]) for sizes in lists]


def _window(call: Call) -> tuple[Any, ...]:
    """The input, then kernel, stride, padding and output size with one entry for each axis."""
    return call.operand(0), *pool_geometry(call), list(_out(call).shape[-_SPATIAL[call.op] :])


def _overhangs(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, size: Sizes) -> list[int]:
    """How far the last window reaches past the input, on each axis."""
    return [
        (n - 1) * s + k - p - length
        for length, k, s, p, n in zip(x.shape[-len(size) :], kernel, stride, padding, size, strict=True)
    ]


def _is_native(call: Call) -> bool:
    spelled_out = len(call["stride"]) == 2 and len(call.node.args) > 2 and len(call["kernel_size"]) == 2
    return (
        call.op in (aten.max_pool2d.default, aten.avg_pool2d.default)
        and call.rank == 4
        and spelled_out
        and not call["ceil_mode"]
    )


def _separably(x: Tensor, pool: Callable[..., Tensor], kernel: Sizes, stride: Sizes, padding: Sizes) -> Tensor:
    """Pools 1 to 3 axes with a 2-D operator."""

    def plane(image: Tensor, *lists: Sizes) -> Tensor:
        return image if max(*lists[0], *lists[1]) == 1 else pool(image, *lists)

    def run(x: Tensor) -> Tensor:
        if len(kernel) == 1:
            return plane(x.unsqueeze(2), [1, *kernel], [1, *stride], [0, *padding]).squeeze(2)
        if len(kernel) == 2:
            return plane(x, kernel, stride, padding)
        x = in_planes(x, lambda image: plane(image, kernel[1:], stride[1:], padding[1:]))
        return in_depth(x, lambda image: plane(image, [kernel[0], 1], [stride[0], 1], [padding[0], 0]))

    return batched(x, len(kernel), run)


def _pads(padding: Sizes, overhangs: Sizes) -> list[int]:
    return [
        amount
        for before, after in zip(padding[::-1], overhangs[::-1], strict=True)
        for amount in (before, max(after, 0))
    ]


def _needs_windows(call: Call) -> bool:
    return not only_first_output(call) or max(call["dilation"]) > 1


@fault("3-D max pool loses the batch axis", "x = randn(1, 2, 4, 4, 4); F.max_pool3d(x, 2)")
@builtin(
    *_MAX.values(),
    when=lambda call: not _needs_windows(call) and not _is_native(call),
    operands=_window,
    moves_data=True,
)
def max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, size: Sizes) -> Tensor:
    """Stock's 3-D max pool loses the batch axis, and its 2-D one needs rank 4 and an explicit stride.

    Before: max_pool3d(x, k)
    After:  max_pool2d over each frame, then max_pool2d over the depth
    """
    overhangs = _overhangs(x, kernel, stride, padding, size)
    if any(after > before for before, after in zip(padding, overhangs, strict=True)):
        # A window that overhangs holds the edge value anyway, so repeating it changes no maximum.
        x, padding = F.pad(x, _pads(padding, overhangs), "replicate"), [0] * len(size)
    return _separably(x, aten.max_pool2d, kernel, stride, padding)


def _max_of_windows(x: Tensor, tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each table has a row of positions for each output. The last axis goes first, so ties fall as in PyTorch."""
    spatial = x.shape[-len(tables) :]
    position = at_rank(indices(math.prod(spatial)).reshape(spatial), x.dim())
    for axis, table in reversed(list(enumerate(tables, x.dim() - len(tables)))):
        windows, places = take_windows(x, axis, table), take_windows(position, axis, table)
        best = windows.argmax(axis + 1, keepdim=True)
        x, position = windows.amax(axis + 1), places.expand(windows.shape).gather(axis + 1, best).squeeze(axis + 1)
    return x, position


@builtin(
    *_MAX.values(),
    when=_needs_windows,
    operands=lambda call: (*_window(call), per_axis(call["dilation"], _SPATIAL[call.op])),
    moves_data=True,
)
def max_pool_by_windows(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, size: Sizes, dilation: Sizes, *, out: Any
) -> Any:
    """The HTP's max pool has no dilation and gives no indices.

    Before: max_pool2d(x, k, dilation=2)
    After:  amax(x.index_select(the positions of each window)), for each axis
    """
    tables = []
    for length, k, s, p, n, d in zip(x.shape[-len(size) :], kernel, stride, padding, size, dilation, strict=True):
        taps = indices(n)[:, None] * s - p + indices(k) * d
        inside = (taps >= 0) & (taps < length)
        first = torch.where(inside, taps, length - 1).amin(1, keepdim=True)
        tables.append(torch.where(inside, taps, first))
    result = _max_of_windows(x, tables)
    return result[0] if isinstance(out, Tensor) else result


@fault("Adaptive max pool takes windows of one size", "x = -ramp(1, 1, 7, 7); F.adaptive_max_pool2d(x, 4)")
@builtin(
    *_ADAPTIVE_MAX.values(),
    operands=lambda call: (call.operand(0), list(_out(call).shape[-_SPATIAL[call.op] :]), only_first_output(call)),
    moves_data=True,
)
def adaptive_max_pool(x: Tensor, size: Sizes, values_only: bool) -> Any:
    """Stock uses windows of one size, where PyTorch's vary.

    Before: adaptive_max_pool2d(x, size)
    After:  amax(x.index_select(the positions of each window)), for each axis
    """
    lengths = x.shape[-len(size) :]
    if values_only and all(length % n == 0 for length, n in zip(lengths, size, strict=True)):
        kernel = [length // n for length, n in zip(lengths, size, strict=True)]
        return _separably(x, aten.max_pool2d, kernel, kernel, [0] * len(size))
    tables = []
    for length, n in zip(lengths, size, strict=True):
        bounds = [(index * length // n, -(-(index + 1) * length // n)) for index in range(n)]
        widest = max(stop - start for start, stop in bounds)
        tables.append(torch.tensor([[min(start + tap, stop - 1) for tap in range(widest)] for start, stop in bounds]))
    return _max_of_windows(x, tables)


def _box_filter(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes) -> Tensor:
    """In place of an average pool with overlapping windows, or with padding."""
    weight = torch.full((x.shape[1], 1, *kernel), 1 / math.prod(kernel), dtype=x.dtype)
    return aten.conv2d(x, weight, None, stride, padding, [1, 1], x.shape[1])


def _averages_oddly(call: Call) -> bool:
    return not _is_native(call) or any(call["padding"]) or _overlaps(call) or len(call.node.args) > 6


def _overlaps(call: Call) -> bool:
    _, kernel, stride, _, size = _window(call)
    return any(step < length and count > 1 for length, step, count in zip(kernel, stride, size, strict=True))


@fault(
    "Average pool divides wrongly with `ceil_mode` or a divisor",
    "x = torch.ones(1, 1, 5, 5); F.avg_pool2d(x, 2, 2, ceil_mode=True)",
    when=lambda call: call["ceil_mode"] or call.get("divisor_override"),
)
@fault(
    "Average pool is wrong with many paddings",
    "x = randn(1, 8, 9, 10); F.avg_pool2d(x, 2, 2, 1)",
    when=lambda call: any(call["padding"]),
)
@fault("The same where its windows overlap", "x = randn(2, 1, 16, 8); F.avg_pool2d(x, 2, 1)", FP16, when=_overlaps)
@builtin(
    *_AVERAGE.values(),
    when=_averages_oddly,
    operands=lambda call: (
        *_window(call),
        call["count_include_pad"],
        call.get("divisor_override"),
        _overlaps(call),
    ),
)
def average_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    size: Sizes,
    counts_pad: bool,
    divisor: int | None,
    filters: bool,
) -> Tensor:
    """The HTP's average pool is wrong with many paddings, and stock's with ceil_mode or a divisor: pads, filters and
    rescales.

    Before: avg_pool2d(x, k, padding=1)
    After:  conv2d(pad(x), 1 / k ** 2, groups=channels) * correction at the edges
    """
    overhangs, lengths = _overhangs(x, kernel, stride, padding, size), x.shape[-len(size) :]
    amounts = _pads(padding, overhangs)
    means = _separably(
        F.pad(x, amounts), _box_filter if filters or any(amounts) else aten.avg_pool2d, kernel, stride, [0] * len(size)
    )
    if divisor is None and all(
        max(before, after) <= before * counts_pad for before, after in zip(padding, overhangs, strict=True)
    ):
        return means
    counts = torch.ones(())
    for length, k, s, p, n in zip(lengths, kernel, stride, padding, size, strict=True):
        start, margin = indices(n) * s - p, p if counts_pad else 0
        counts = counts[..., None] * ((start + k).clamp(max=length + margin) - start.clamp(min=-margin))
    return means * (math.prod(kernel) / divisor if divisor else at_rank(math.prod(kernel) / counts, x.dim()))


@builtin(
    *_ADAPTIVE_AVERAGE.values(), operands=lambda call: (call.operand(0), list(call.out.shape[-_SPATIAL[call.op] :]))
)
def adaptive_average_pool(x: Tensor, size: Sizes) -> Tensor:
    """Stock raises unless the output divides the input. Uneven windows are a constant matrix on their axis.

    Before: adaptive_avg_pool2d(x, size)
    After:  avg_pool2d(x), or x @ matrix for an axis that does not divide
    """
    axes = range(x.dim() - len(size), x.dim())
    if max(size) == 1 and len(size) != 2:
        return x.mean(list(axes), keepdim=True)
    kernel = [1 if x.shape[axis] % n else x.shape[axis] // n for axis, n in zip(axes, size, strict=True)]
    x = _separably(x, aten.avg_pool2d, kernel, kernel, [0] * len(size))
    for axis, n in zip(axes, size, strict=True):
        if x.shape[axis] != n:
            x = apply_matrix(x, axis, _pooling_matrix(x.shape[axis], n))
    return x


def _pooling_matrix(length: int, count: int) -> Tensor:
    within_limit(length * count, "the pooling matrix")
    steps, windows = torch.arange(length)[:, None], torch.arange(count)
    starts, ends = windows * length // count, ((windows + 1) * length + count - 1) // count
    return ((starts <= steps) & (steps < ends)) / (ends - starts)
