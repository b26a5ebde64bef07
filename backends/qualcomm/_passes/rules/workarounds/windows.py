"""Faults of pools and resizes, and of windows over a reshaped image."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import RESHAPES, aten
from ...precision import FP16, INT16, QUANTIZED
from ..checks import as_given, is_to_channels_first, reaches, shapes_after
from ..conv_geometry import Sizes
from ..decompose.pad import TILE
from ..decompose.pooling import pool_geometry
from ..shapes import barrier, per_axis
from .views import WINDOWS


def _splits_rows_into_a_batch(call: Call) -> bool:
    """In channels-last order, into images that do not begin on a tile."""
    layout = call.producer()
    if not layout or not is_to_channels_first(layout) or len(call.x) == 1 or call.x.shape[2] % TILE == 0:
        return False
    split = layout.producer(0, RESHAPES)
    if not split or split.x.dim() not in (3, 4) or (call.op is aten.conv2d.default and call[1].shape[2] == 1):
        return False
    return split.x.shape[-2:] == split.out.shape[-2:] and split.x.shape[-3] > call.x.shape[2]


@fault(
    "A convolution or a pool after a reshape that splits rows into a batch reads garbage",
    "x = randn(1, 18, 12, 3); nn.Conv2d(3, 3, 2)(x.reshape(2, 9, 12, 3).permute(0, 3, 1, 2))",
    FP16,
)
@builtin(WINDOWS, when=_splits_rows_into_a_batch, operands=as_given)
def batch_of_rows(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """The compiler reads each image in place, from the middle of a tile: puts a barrier before the layer.

    Before: conv2d(x.reshape(batch of images).permute(0, 3, 1, 2))
    After:  conv2d(barrier(x.reshape(batch of images).permute(0, 3, 1, 2)))
    """
    return op(barrier(x), *args)


def _has_touching_windows(call: Call) -> bool:
    kernel, stride, _ = pool_geometry(call)
    return call.rank == 4 and kernel == stride and max(call["dilation"]) == 1


def _leaves_a_rest(call: Call) -> bool:
    kernel, _, paddings = pool_geometry(call)
    axes = zip(call.x.shape[-2:], kernel, paddings, strict=True)
    return any(window >= 4 and (size + 2 * padding) % window for size, window, padding in axes)


@fault(
    "A max pool with padding is wrong if its windows just touch",
    "x = randn(1, 8, 8, 8); F.max_pool2d(x, 2, 2, 1)",
    FP16,
    when=lambda call: any(call["padding"]),
)
@fault(
    "One with such windows of 4 crashes if they leave rows or columns over",
    "x = randn(1, 8, 18, 34); F.max_pool2d(x, 4)",
    INT16,
    when=_leaves_a_rest,
)
@builtin(aten.max_pool2d.default, when=_has_touching_windows)
def padded_max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *unused: Any, out: Tensor) -> Tensor:
    """Repeats the edge in place of the padding, which changes no maximum, and crops what no window reads.

    Before: max_pool2d(x, 2, 2, padding=1)
    After:  max_pool2d(barrier(pad(x, 1, "replicate")), 2, 2)
    """
    axes = zip(x.shape[2:], out.shape[2:], per_axis(kernel, 2), per_axis(padding, 2), strict=True)
    rows, columns = ([before, count * window - size - before] for size, count, window, before in axes)
    return aten.max_pool2d(barrier(F.pad(x, [*columns, *rows], "replicate")), kernel, stride)


def _halves_with_odd_columns(call: Call) -> bool:
    (_, columns), stride, (_, padding) = pool_geometry(call)
    is_faulty = columns in (7, 8) or (columns in (2, 4, 6) and padding % 2 == 1)
    is_plain = call.rank == 4 and max(call["dilation"]) == 1 and not _has_touching_windows(call)
    return is_plain and list(stride) == [2, 2] and is_faulty


@fault(
    "A max pool with a stride of 2 is wrong over 7 or 8 columns, or over an even number with odd padding",
    "x = randn(1, 8, 20, 32); F.max_pool2d(x, 7, 2, 3)",
    FP16,
)
@builtin(aten.max_pool2d.default, when=_halves_with_odd_columns)
def halving_max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> Tensor:
    """That kernel is only for a stride on both axes: pools the rows, and then the columns.

    Before: max_pool2d(x, 7, 2)
    After:  max_pool2d(max_pool2d(x, (7, 1), (2, 1)), (1, 7), (1, 2))
    """
    (rows, columns), (top, left) = per_axis(kernel, 2), per_axis(padding, 2)
    x = aten.max_pool2d(x, [rows, 1], [2, 1], [top, 0], dilation, ceil)
    return aten.max_pool2d(x, [1, columns], [1, 2], [0, left], dilation, ceil)


def _skips_columns(call: Call) -> bool:
    kernel, stride, _ = pool_geometry(call)
    return call.rank == 4 and kernel[1] == 1 < stride[1] and kernel[0] > 1


@fault(
    "A max pool one column wide crashes if it skips columns", "x = randn(1, 8, 8, 8); F.max_pool2d(x, (2, 1), 2)", FP16
)
@builtin(aten.max_pool2d.default, when=_skips_columns)
def narrow_max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *unused: Any) -> Tensor:
    """Skips the columns with a slice.

    Before: max_pool2d(x, (2, 1), 2)
    After:  max_pool2d(x[..., ::2], (2, 1), (2, 1))
    """
    rows, columns = per_axis(stride or kernel, 2)
    return aten.max_pool2d(x[..., ::columns], kernel, [rows, 1], padding)


def _spreads_corners_eightfold(call: Call) -> bool:
    sizes = zip(call.x.shape[2:], call.out.shape[2:], strict=True)
    return call["align_corners"] and any(old % 2 == 0 and new - 1 == 8 * (old - 1) for old, new in sizes)


@fault(
    "A bilinear resize of an even size with aligned corners is wrong at a ratio of 8",
    "x = randn(1, 8, 4, 4); F.interpolate(x, 25, mode='bilinear', align_corners=True)",
    INT16,
)
@builtin(aten.upsample_bilinear2d.vec, when=_spreads_corners_eightfold)
def eightfold_resize(x: Tensor, *unused: Any, out: Tensor) -> Tensor:
    """Adds the midpoints first, which lie on the same lines.

    Before: interpolate(x, 25), from 4
    After:  interpolate(interpolate(x, 7), 25)
    """
    halves = aten.upsample_bilinear2d.vec(x, [2 * size - 1 for size in x.shape[2:]], True, None)
    return aten.upsample_bilinear2d.vec(halves, list(out.shape[2:]), True, None)


def _is_one_value_of_rank_5(call: Call) -> bool:
    return call.out.numel() == 1 and any(len(shape) >= 5 for shape in shapes_after(call))


@fault(
    "The compiler fails on a pool to one value that is reshaped to rank 5",
    "x = randn(1, 1, 2, 8, 3); F.adaptive_max_pool3d(x, 1)",
    QUANTIZED,
)
@builtin(aten.max_pool2d.default, aten.avg_pool2d.default, when=_is_one_value_of_rank_5, operands=as_given)
def pool_to_one_value(*args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Puts a barrier between the pool and the reshape, at rank 1.

    Before: max_pool2d(x).reshape(rank 5)
    After:  barrier(max_pool2d(x).flatten()).reshape(rank 5)
    """
    return barrier(op(*args).flatten()).reshape(out.shape)


def _strides_before_pointwise(call: Call) -> bool:
    def is_pointwise(user: Call) -> bool:
        return user.op is aten.conv2d.default and user[1].shape[2:] == (1, 1)

    return list(call["stride"]) not in ([1, 1], [2, 2]) and reaches(call, is_pointwise)


@fault(
    "The compiler fails on a 1 x 1 convolution with 8-bit weights after one with a stride such as (1, 2) or 3",
    "x = randn(1, 32, 19, 68); nn.Conv2d(32, 32, 1)(nn.Conv2d(32, 32, 3, (1, 2))(x).relu())",
    ("fp16a8w",),
)
@builtin(aten.conv2d.default, when=_strides_before_pointwise, operands=as_given)
def stride_before_pointwise(*args: Any) -> Tensor:
    """Puts a barrier between the two convolutions.

    Before: conv1x1(relu(conv2d(x, stride=3)))
    After:  conv1x1(relu(barrier(conv2d(x, stride=3))))
    """
    return barrier(aten.conv2d(*args))
