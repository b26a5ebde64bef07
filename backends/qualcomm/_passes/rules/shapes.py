"""Tensor helpers that rules share. They are traced with the rule; whatever depends on no input becomes a constant."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine import Decline
from ..ops import BARRIER, aten

FP16_MAX = 65504.0
FP16_TINY = 2.0**-14  # the least normal number
FILL = 24576.0  # the depth of a mask's fill in fp16, of which two still add up
HIDDEN = FILL / 2  # a score that a fill was added to lies deeper than this
FP16_EXACT = 2048  # every integer up to here is exact
EXPANSION_LIMIT = 1 << 24  # elements of a table or an intermediate that grows faster than its operator


def within_limit(elements: int, what: str) -> None:
    """Declines if a table or an intermediate would have too many elements."""
    if elements > EXPANSION_LIMIT:
        raise Decline(f"{what} would have {elements:,} elements, and the limit is {EXPANSION_LIMIT:,}")


def axes_of(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction's `dim` argument means, in ascending order."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted({dim % x.dim() for dim in dims}) if x.dim() else []


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    """Expands one value to `count`, as PyTorch does for a stride or a kernel size."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def resized(shape: Sequence[int], axis: int, *sizes: int) -> list[int]:
    """`shape` with one axis replaced by `sizes`."""
    axis %= len(shape)
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape(resized([1] * rank, axis, -1))


def at_rank(x: Tensor, rank: int) -> Tensor:
    """Adds leading axes of size 1 up to that rank."""
    return x if x.dim() == rank else x.reshape([1] * (rank - x.dim()) + list(x.shape))


def around(x: Tensor, axis: int) -> Tensor:
    """Reshapes to rank 3: everything before the axis, the axis, and everything after it."""
    axis %= max(x.dim(), 1)
    return x.reshape(math.prod(x.shape[:axis]), -1, math.prod(x.shape[axis + 1 :]))


def as_rows(x: Tensor, axis: int) -> Tensor:
    """Reshapes to rank 2, with the axis last."""
    return x.movedim(axis, -1).reshape(-1, x.shape[axis]) if x.dim() else x.reshape(1, 1)


def from_rows(rows: Tensor, like: Tensor, axis: int) -> Tensor:
    """Undoes `as_rows(like, axis)`. The length of the rows may have changed."""
    return (
        rows.reshape([*resized(like.shape, axis), rows.shape[-1]]).movedim(-1, axis) if like.dim() else rows.reshape(())
    )


def part(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    """Slices one axis."""
    return aten.slice.Tensor(x, axis % x.dim(), start, stop, step)


def indices(*bounds: int) -> Tensor:
    """Returns `arange` in int32, the HTP's type for indices."""
    return torch.arange(*bounds, dtype=torch.int32)


def scalar(value: float, like: Tensor) -> Tensor:
    """Returns a number as a tensor of that dtype."""
    return torch.full((), value, dtype=like.dtype)


def axis_before_reshape(before: Sequence[int], after: Sequence[int], axis: int) -> int | None:
    """Returns where an axis was before a reshape, if the reshape leaves it whole. Both count from the end."""
    is_same = (candidate for candidate in range(-len(before), 0) if before[candidate] == after[axis])
    return next((candidate for candidate in is_same if math.prod(before[candidate:]) == math.prod(after[axis:])), None)


def barrier(x: Tensor) -> Tensor:
    """Returns the same values, through an operator that the compiler fuses with nothing before or after.

    The compiler would drop `x * 1`, and in quantized graphs a clamp. A clamp would also change infinity.
    """
    return BARRIER(x, x)


def idle_clamp(x: Tensor) -> Tensor:
    """Returns the same finite fp16 values, through a clamp. A layer fuses it at no cost, and then fuses no later
    activation.
    """
    return x.clamp(min=-FP16_MAX)


def cat_with_barriers(tensors: Sequence[Tensor], dim: int, flags: Sequence[bool]) -> Tensor:
    """Concatenates, with a barrier on each tensor whose flag is set."""
    return torch.cat([barrier(piece) if flag else piece for piece, flag in zip(tensors, flags, strict=True)], dim)


def saturated(x: Tensor) -> Tensor:
    """Replaces infinity with the end of fp16's range, on every chip.

    On the HTP infinity is unequal to itself, and a quarter of it is an ordinary number.
    """
    return torch.where(x == x, x.clamp(-FP16_MAX, FP16_MAX), (x * 0.25).sign() * FP16_MAX)


def indicator(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns 1 where the mask is true, and else 0. It is a select, because a quantized graph has no cast from bool."""
    return torch.where(mask, torch.ones((), dtype=dtype), torch.zeros((), dtype=dtype))


def pad_axis(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Pads both sides of an axis with zeros. A negative amount crops."""
    return aten.pad(x, [0, 0] * (x.dim() - 1 - axis % x.dim()) + [before, after]) if before or after else x


def between_fills(x: Tensor, axis: int, before: int, after: int, value: float) -> Tensor:
    """Pads one axis with a value, as a cat with stored tensors."""
    ends = [
        [torch.full(resized(x.shape, axis, width), value, dtype=x.dtype)] if width else [] for width in (before, after)
    ]
    return torch.cat([*ends[0], x, *ends[1]], axis)


def spread(x: Tensor, steps: Sequence[int], first: int = 2) -> Tensor:
    """Puts step - 1 zeros between neighbours on each spatial axis."""
    for axis, step in enumerate(steps, first):
        size = x.shape[axis]
        if step > 1 and size > 1:
            spaced = pad_axis(x.unsqueeze(axis + 1), axis + 1, 0, step - 1).reshape(resized(x.shape, axis, size * step))
            x = part(spaced, axis, 0, (size - 1) * step + 1)
    return x


def spread_image(x: Tensor, steps: Sequence[int]) -> Tensor:
    """Does `spread` channels last, as along the innermost axis each value would take a tile of its own."""
    return channels_first(spread(channels_last(x), steps, first=1)) if steps[-1] > 1 else spread(x, steps)


def take_windows(x: Tensor, axis: int, table: Tensor) -> Tensor:
    """Replaces an axis with the axes of `table`, which holds positions along it."""
    return x.index_select(axis, table.flatten().int()).reshape(resized(x.shape, axis, *table.shape))


def apply_matrix(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Maps an axis through an (in, out) matrix."""
    return from_rows(as_rows(x, axis) @ matrix.to(x.dtype), x, axis)


def batched(x: Tensor, spatial: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a function of (N, C, ...) to an input that may lack the batch axis."""
    return function(x) if x.dim() == spatial + 2 else function(x.unsqueeze(0)).squeeze(0)


# The stock backend keeps tensors channels-last between convolutions. Ranks folded in that order cost no Transpose.


def channels_last(x: Tensor) -> Tensor:
    """Moves axis 1 to the end."""
    return x.permute(0, *range(2, x.dim()), 1)


def channels_first(x: Tensor) -> Tensor:
    """Moves the last axis to position 1."""
    return x.permute(0, x.dim() - 1, *range(1, x.dim() - 1))


def as_image(x: Tensor, *sizes: int) -> Tensor:
    """(N, C, ...) as (N', C, H, W), for `sizes` = N', H, W."""
    return channels_first(channels_last(x).reshape(*sizes, x.shape[1]))


def from_image(image: Tensor, *sizes: int) -> Tensor:
    """Undoes `as_image`, for `sizes` = N and the spatial sizes."""
    return channels_first(channels_last(image).reshape(*sizes, image.shape[1]))


def in_planes(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a 2-D operator to each frame of a volume."""
    batch, _, depth, height, width = x.shape
    result = function(as_image(x, batch * depth, height, width))
    return from_image(result, batch, depth, *result.shape[2:])


def in_frames(op: Callable[..., Tensor], args: Sequence[Any], out: Tensor) -> Tensor:
    """Applies an elementwise operator of rank 5 at rank 4, channels last, with the frames folded into the batch."""

    def fold(x: Tensor) -> Tensor:
        x = at_rank(x, 5)
        x = x if x.shape[0] == x.shape[2] == 1 else x.expand(out.shape[0], -1, out.shape[2], -1, -1)
        return channels_last(x).flatten(0, 1)

    result = op(*(fold(argument) if isinstance(argument, Tensor) and argument.dim() else argument for argument in args))
    return channels_first(result.reshape(out.shape[0], *out.shape[2:], out.shape[1]))


def in_depth(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a 2-D operator that changes only its first axis to the depth of a volume."""
    batch, _, depth, height, width = x.shape
    result = function(as_image(x, batch, depth, height * width))
    return from_image(result, batch, result.shape[2], height, width)


def as_tensor(value: Any, like: Tensor) -> Tensor:
    """Returns a tensor or a number as a tensor with the dtype of `like`."""
    return value.to(like.dtype) if isinstance(value, Tensor) else scalar(value, like)
