"""Faults of pools and resizes, and of windows over a reshaped image."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import RESHAPES, aten
from ...precision import FP16, INT16
from ..checks import as_given, is_to_channels_first
from ..conv_geometry import Sizes
from ..decompose.pad import TILE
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
    """The compiler reads each image in place, from the middle of a tile: puts a barrier before the layer."""
    return op(barrier(x), *args)


def _pads_whole_windows(call: Call) -> bool:
    kernel, stride = per_axis(call["kernel_size"], 2), per_axis(call["stride"] or call["kernel_size"], 2)
    return call.rank == 4 and any(call["padding"]) and kernel == stride and max(call["dilation"]) == 1


@fault(
    "A max pool with padding is wrong if its windows just touch",
    "x = randn(1, 8, 8, 8); F.max_pool2d(x, 2, 2, 1)",
    FP16,
)
@builtin(aten.max_pool2d.default, when=_pads_whole_windows)
def padded_max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *unused: Any) -> Tensor:
    """Repeats the edge in place of the padding, which changes no maximum."""
    rows, columns = per_axis(padding, 2)
    return aten.max_pool2d(barrier(F.pad(x, [columns, columns, rows, rows], "replicate")), kernel, stride)


def _skips_columns(call: Call) -> bool:
    kernel, stride = per_axis(call["kernel_size"], 2), per_axis(call["stride"] or call["kernel_size"], 2)
    return call.rank == 4 and kernel[1] == 1 < stride[1] and kernel[0] > 1


@fault(
    "A max pool one column wide crashes if it skips columns", "x = randn(1, 8, 8, 8); F.max_pool2d(x, (2, 1), 2)", FP16
)
@builtin(aten.max_pool2d.default, when=_skips_columns)
def narrow_max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *unused: Any) -> Tensor:
    """Skips them by a slice."""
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
    """Adds the midpoints first, which lie on the same lines."""
    halves = aten.upsample_bilinear2d.vec(x, [2 * size - 1 for size in x.shape[2:]], True, None)
    return aten.upsample_bilinear2d.vec(halves, list(out.shape[2:]), True, None)
