"""Slices, repeats and other data movement that stock refuses or gets wrong."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import builtin
from ...internals import OpOverload
from ...ops import UNFOLD_ROWS, aten
from ..shapes import at_rank, indices, pad_axis, part, resized, scalar, take_windows, within_limit

FEW = 16  # pieces that are still cheaper to concatenate than to gather


@builtin(
    aten.cat.default,
    when=lambda call: len(call[0]) == 1 or any(not piece.numel() for piece in call[0]),
    moves_data=True,
)
def cat_without_empties(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """The HTP's Concat takes neither an empty piece nor a single one.

    Before: cat([x, empty])
    After:  x
    """
    pieces = [tensor for tensor in tensors if tensor.numel()]
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]


@builtin(aten.repeat, aten.tile, moves_data=True)
def repeat(x: Tensor, counts: Sequence[int], *, out: Tensor) -> Tensor:
    """Stock's Tile does not permute its counts beside a convolution, and cannot add axes.

    Before: x.repeat(1, 3)
    After:  cat([x, x, x], 1), or an expand for many copies
    """
    x = at_rank(x, out.dim())
    for axis in reversed(range(x.dim())):
        count, shape = out.shape[axis] // x.shape[axis], resized(x.shape, axis, out.shape[axis])
        if 1 < count <= FEW:
            x = torch.cat([x] * count, axis)
        elif count > 1:
            x = x.reshape(math.prod(x.shape[:axis]), 1, -1).expand(-1, count, -1).reshape(shape)
    return x


@builtin(aten.repeat_interleave.self_int, moves_data=True)
def repeat_interleave(x: Tensor, count: int, dim: int | None, *, out: Tensor) -> Tensor:
    """PyTorch's decomposition raises the rank.

    Before: x.repeat_interleave(n, dim)
    After:  x.reshape(a, 1, b).expand(a, n, b).reshape(...)
    """
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    return x.reshape(math.prod(x.shape[: dim + 1]), 1, -1).expand(-1, count, -1).reshape(out.shape)


@builtin(aten.roll, moves_data=True)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Takes two slices for each axis, where PyTorch's decomposition gathers.

    Before: x.roll(2)
    After:  cat([x[-2:], x[:-2]])
    """
    result = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = result.shape[dim]
        if cut := -shift % size:
            result = torch.cat([part(result, dim, cut, size), part(result, dim, 0, cut)], dim)
    return result.reshape(x.shape)


@builtin(aten.copy.default, moves_data=True)
def copy(x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    """Stock gives a copy's result the wrong encoding, and does not cast.

    Before: copy(x, source)
    After:  source.to(x.dtype).expand(x.shape)
    """
    return source.to(x.dtype).expand(x.shape)


@builtin(aten.fill, aten.zero.default)
def fill(x: Tensor, value: Any = 0) -> Tensor:
    """A filled tensor does not depend on the old values.

    Before: fill(x, value)
    After:  full(x.shape, value)
    """
    return value.to(x.dtype).expand(x.shape) if isinstance(value, Tensor) else torch.full(x.shape, value, dtype=x.dtype)


@builtin(aten.slice_scatter, moves_data=True)
def slice_assignment(x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    """Stock scatters element by element, and clips quantized values to the range of the tensor that they go into.

    Before: x[2:5] = source
    After:  cat([x[:2], source, x[5:]])
    """
    size = x.shape[dim]
    start, end, step = slice(start, end, step).indices(size)
    if not source.numel():
        return x
    source = source.to(x.dtype)
    if step == 1 or source.shape[dim] == 1:
        return torch.cat([part(x, dim, 0, start), source, part(x, dim, start + source.shape[dim], size)], dim)
    order = indices(size).slice_scatter(size + indices(source.shape[dim]), 0, start, end, step)
    return torch.cat([x, source], dim).index_select(dim, order)


@builtin(
    aten.select_scatter,
    moves_data=True,
)
def select_assignment(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    """Spells an assignment to one index as one to a slice, which is right when quantized.

    Before: x[2] = source
    After:  x[2:3] = source[None]
    """
    index %= x.shape[dim]
    return x.slice_scatter(source.unsqueeze(dim), dim, index, index + 1)


def _positions(x: Tensor) -> Tensor:
    within_limit(x.numel(), "the table of positions")
    return indices(x.numel()).reshape(x.shape)


@builtin(aten.diagonal.default, aten.diagonal_copy.default, moves_data=True)
def diagonal(x: Tensor, offset: int, first: int, second: int, *, out: Tensor) -> Tensor:
    """Takes a strided slice of the two axes laid end to end.

    Before: x.diagonal()
    After:  x.flatten()[:: width + 1]
    """
    planes = x.movedim((first, second), (-2, -1))
    width = planes.shape[-1]
    start = offset if offset >= 0 else -offset * width
    return part(planes.flatten(-2), -1, start, start + (out.shape[-1] - 1) * (width + 1) + 1, width + 1)


@builtin(aten.diagonal_scatter, moves_data=True)
def diagonal_assignment(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    """Assigns to a strided slice of the two axes laid end to end.

    Before: diagonal_scatter(x, source)
    After:  x.flatten()[:: width + 1] = source
    """
    planes = x.movedim((first, second), (-2, -1))
    width = planes.shape[-1]
    start = offset if offset >= 0 else -offset * width
    flat = planes.flatten(-2).slice_scatter(
        source, -1, start, start + (source.shape[-1] - 1) * (width + 1) + 1, width + 1
    )
    return flat.reshape(planes.shape).movedim((-2, -1), (first, second))


@builtin(
    aten.as_strided.default,
    aten.as_strided_copy.default,
    when=lambda call: call.x.is_contiguous() and not call.x.storage_offset(),
    moves_data=True,
)
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    """The HTP has no strides: gathers by a constant table.

    Before: x.as_strided(size, stride)
    After:  x.flatten().index_select(0, positions).reshape(size)
    """
    within_limit(math.prod(size), "the table of positions")
    return take_windows(x.flatten(), 0, _positions(x).as_strided(size, stride, offset))


@builtin(aten.unfold.default, moves_data=True)
def sliding_windows(x: Tensor, dim: int, size: int, step: int, *, out: Tensor) -> Tensor:
    """Tensor.unfold has no builder. Windows are shifted copies of the axis, cut into rows of one step.

    Before: x.unfold(0, 4, 2)
    After:  cat([rows[:-1], rows[1:]], 1), where rows = x.reshape(-1, 2)
    """
    if not x.dim():
        return x.reshape(out.shape)
    rows, count, shifts = x.movedim(dim, -1), out.shape[dim % x.dim()], -(-size // step)
    flat = rows.reshape(-1, rows.shape[-1])
    if shifts <= FEW:
        steps = pad_axis(flat, 1, 0, (count + shifts - 1) * step - flat.shape[1]).reshape(flat.shape[0], -1, step)
        windows = part(torch.cat([part(steps, 1, shift, shift + count) for shift in range(shifts)], 2), 2, 0, size)
    else:
        within_limit(count * size, "the table of positions")
        windows = take_windows(flat, 1, indices(count)[:, None] * step + indices(size))
    return windows.reshape(*rows.shape[:-1], count, size).movedim(-2, dim % x.dim())


@builtin(aten.tril, aten.triu)
def triangle(x: Tensor, offset: int, *, op: OpOverload) -> Tensor:
    """Selects by a constant mask; PyTorch's decomposition computes the mask with integer operators.

    Before: tril(x)
    After:  where(stored mask, x, 0)
    """
    return torch.where(op(torch.ones(x.shape[-2:], dtype=torch.bool), offset), x, scalar(0, x))


@builtin(aten.channel_shuffle, moves_data=True)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """Stock's builder ignores the layout that it is given.

    Before: channel_shuffle(x, groups)
    After:  x.reshape(batch, groups, -1, pixels).transpose(1, 2).reshape(x.shape)
    """
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1).transpose(1, 2).reshape(x.shape)


@builtin(aten.im2col, moves_data=True)
def unfold_image(
    x: Tensor,
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
    *,
    out: Tensor,
) -> Tensor:
    """Stock handles only windows that tile the image: takes a strided slice for each place in the kernel.

    Before: F.unfold(x, kernel, stride=s)
    After:  cat([x[..., i::s, j::s] for each i, j of the kernel])
    """
    x = F.pad(x.reshape(-1, 1, 1, *x.shape[-2:]), [padding[1], padding[1], padding[0], padding[0]])
    for axis in (1, 0):
        span = x.shape[axis + 3] - dilation[axis] * (kernel[axis] - 1)
        starts = range(0, kernel[axis] * dilation[axis], dilation[axis])
        x = torch.cat([part(x, axis + 3, start, start + span, stride[axis]) for start in starts], axis + 1)
    return x.reshape(out.shape)


@builtin(UNFOLD_ROWS)
def unfold_rows(image: Tensor, length: int) -> Tensor:
    """Ends a chain that `conv1d_in_rows` began, channels last.

    Before: unfold_rows(image, length)
    After:  image.flatten(2)[..., :length]
    """
    return part(image.permute(0, 2, 3, 1).flatten(1, 2), 1, 0, length).permute(0, 2, 1)
