"""Faults of fp16 convolutions whose weights outgrow VTCM, the fast memory of the HTP.

The compiler cuts such a layer into tiles of 32 filters and 8 x 8 pixels, and no further.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import TRANSPOSED_CONVOLUTIONS, aten
from ...precision import FP16
from ..conv_geometry import TILE_DEPTH, Sizes, transposed_margins, with_bias
from ..decompose.pad import TILE

_PACKED = 4  # a stride packs so few channels, as of an image, without gaps
_LONG_FILTER = 8  # taps
_USABLE = 0.8  # of VTCM. The compiler's own count is up to a tenth above ours.


def _whole(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


def _groups_in_a_tile(call: Call) -> int:
    """Groups with few filters run as one dense layer."""
    return min(call["groups"], TILE_DEPTH // math.gcd(TILE_DEPTH, call.out.shape[1] // call["groups"]))


def _tile_bytes(call: Call, channels: int, kernel: Sizes) -> int:
    """Of one tile's weights and input. A stride is as a smaller kernel, over more channels or with more filters."""
    stride, channels = call["stride"], channels * _groups_in_a_tile(call)
    if call.op not in TRANSPOSED_CONVOLUTIONS:
        stride = kernel if call.out.shape[2:].numel() == 1 else stride
        channels = channels if channels <= _PACKED and call["groups"] == 1 else _whole(channels, TILE_DEPTH)
        channels *= math.prod(map(min, stride, kernel))
    taps = [math.ceil(size / step) for size, step in zip(kernel, stride, strict=True)]
    window = math.prod(_whole(size + TILE - 1, TILE) for size in [1, *taps][-2:])
    return 2 * _whole(channels, TILE_DEPTH) * (TILE_DEPTH * math.prod(taps) + window)


def _with_piece(call: Call) -> tuple[Any, ...] | None:
    """The most channels and taps that fit, where the whole layer does not."""
    if call.x.dim() != call[1].dim():
        return None
    channels, kernel = whole = call.x.shape[1] // call["groups"], list(call[1].shape[2:])
    while _tile_bytes(call, channels, kernel) > _USABLE * (call.hardware.vtcm_mb << 20):
        if channels * _groups_in_a_tile(call) > TILE_DEPTH:
            channels = _whole(math.ceil(channels / 2), TILE_DEPTH if channels > TILE_DEPTH else 1)
        else:
            longest = kernel.index(max(kernel))
            kernel = [math.ceil(size / 2) if axis == longest else size for axis, size in enumerate(kernel)]
    return None if (channels, kernel) == whole else (channels, kernel, *call.operands.values())


def _channels_of(x: Tensor, axis: int, groups: int, start: int, count: int) -> Tensor:
    """The same channels of each group."""
    count = min(count, x.shape[axis] // groups - start)
    if groups == 1:
        return x.narrow(axis, start, count)
    return x.unflatten(axis, (groups, -1)).narrow(axis + 1, start, count).flatten(axis, axis + 1)


def _kernel_pieces(weight: Tensor, kernel: Sizes, dilation: Sizes) -> list[tuple[Tensor, list[int]]]:
    """Each with the pixels that the whole kernel reaches before and after it, in the order of `F.pad`."""
    pieces = []
    for starts in itertools.product(*map(range, [0] * len(kernel), weight.shape[2:], kernel)):
        taps = [slice(start, start + size) for start, size in zip(starts, kernel, strict=True)]
        piece = weight[(slice(None), slice(None), *taps)]
        axes = zip(starts, piece.shape[2:], weight.shape[2:], dilation, strict=True)
        sides = [(start * step, (size - start - length) * step) for start, length, size, step in axes]
        pieces.append((piece, [amount for side in sides[::-1] for amount in side]))
    return pieces


@fault(
    "The compiler refuses a convolution if 32 of its filters outgrow VTCM",
    "x = randn(1, 3072, 7, 7); nn.Conv2d(3072, 2, 7)(x)",
    FP16,
)
@builtin(aten.conv1d.default, aten.conv2d.default, when=_with_piece, operands=_with_piece)
def large_kernel(
    width: int,
    kernel: Sizes,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    *,
    op: OpOverload,
) -> Tensor:
    """Sums over pieces of the input channels, and of the kernel where 32 channels are still too many.

    Before: conv2d(x, weight)
    After:  sum(conv2d(x[:, piece], weight[:, piece]) for each piece)
    """
    if list(kernel) != list(weight.shape[2:]):
        x, padding = F.pad(x, [amount for amount in padding[::-1] for _ in range(2)]), [0] * len(padding)
    first, *others = (
        op(
            F.pad(_channels_of(x, 1, groups, start, width), [-amount for amount in unread]),
            *(piece, None, stride, padding, dilation, groups),
        )
        for start in range(0, weight.shape[1], width)
        for piece, unread in _kernel_pieces(weight[:, start : start + width], kernel, dilation)
    )
    return with_bias(sum(others, first), bias)


@fault("The same for a transposed one", "x = randn(1, 3072, 2, 2); nn.ConvTranspose2d(3072, 2, 7)(x)", FP16)
@builtin(aten.conv_transpose1d.default, aten.conv_transpose2d.input, when=_with_piece, operands=_with_piece)
def large_transposed_kernel(
    width: int,
    kernel: Sizes,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: int,
    dilation: Sizes,
    *,
    op: OpOverload,
) -> Tensor:
    """Sums over pieces of the input channels and of the kernel, each moved to its place in the result.

    Before: conv_transpose2d(x, weight)
    After:  sum(pad(conv_transpose2d(x[:, piece], weight[piece])) for each piece)
    """
    none = [0] * len(stride)
    first, *others = (
        F.pad(
            op(_channels_of(x, 1, groups, start, width), piece, None, stride, none, none, groups, dilation), unwritten
        )
        for start in range(0, len(weight) // groups, width)
        for piece, unwritten in _kernel_pieces(_channels_of(weight, 0, groups, start, width), kernel, dilation)
    )
    return with_bias(F.pad(sum(others, first), transposed_margins(padding, extra)), bias)


def _with_stretch(call: Call) -> tuple[Any, ...] | None:
    """How many results of a signal fit beside the weights, if the compiler would take more at once."""
    kernel, vtcm = call[1].shape[2:], call.hardware.vtcm_mb << 20
    if call.rank != 4 or call.x.shape[2] > 1 or kernel[1] < _LONG_FILTER or call["groups"] > 1:
        return None
    if max(*call["stride"], *call["dilation"]) > 1:
        return None
    channels, count = _whole(call.x.shape[1], TILE_DEPTH), call.out.shape[3]
    weights, halo, step = (
        2 * size for size in (channels * TILE_DEPTH, channels * TILE, (channels + TILE_DEPTH) * TILE)
    )
    weights, halo = weights * kernel.numel(), halo * kernel[1]
    is_taken_whole = vtcm - weights < halo + step * (count + 2 * TILE) < vtcm * 1.02
    stretch = (vtcm - weights - halo) // step // 2
    return (stretch, *call.operands.values()) if is_taken_whole and stretch > 0 else None


@fault(
    "It refuses a long filter if the signal fits in VTCM, but not beside the weights",
    "x = randn(1, 3, 8000); nn.Conv1d(3, 2, 401)(x)",
    FP16,
)
@builtin(aten.conv2d.default, when=_with_stretch, operands=_with_stretch)
def long_filter(
    count: int, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *args: Any
) -> Tensor:
    """The compiler cuts a signal only if that outgrows VTCM by itself: filters one stretch at a time.

    Before: conv1d(x, weight)
    After:  cat([conv1d(stretch, weight) for each overlapping stretch of x], -1)
    """
    x, reach = F.pad(x, [padding[1]] * 2), weight.shape[3] - 1
    stretches = (x[..., start : start + count + reach] for start in range(0, x.shape[3] - reach, count))
    return torch.cat([aten.conv2d(stretch, weight, bias, stride, [padding[0], 0], *args) for stretch in stretches], 3)
