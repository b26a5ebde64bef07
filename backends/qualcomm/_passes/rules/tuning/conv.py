"""Cheaper convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import CONVOLUTIONS, RESHAPES, TRANSPOSED_CONVOLUTIONS, aten
from ..conv_geometry import Sizes, kernel_spans
from ..decompose.norm import BATCH_NORMS, norm_statistics, scale_and_shift, uses_running_statistics
from ..shapes import along, as_image, channels_first, channels_last, from_image, pad_axis, part, spread


def _is_wide_stem(call: Call) -> bool:
    kernel, plain = call[1].shape[2:], call["groups"] == 1 and max(call["dilation"]) == 1
    return plain and not call.quantized and call.x.shape[1] <= 4 and kernel[0] > 1 and min(kernel[1:]) >= 7


@builtin(aten.conv3d.default, when=_is_wide_stem)
def stem_conv3d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *unused: Any, out: Tensor
) -> Tensor:
    """In fp16 a wide Conv3d over few channels takes half the cycles in 2-D, with its depths stacked as channels.

    Before: conv3d(video, weight)
    After:  conv2d(cat(shifted frames, channels), weight with its depth in the channels)
    """
    step, depth, taps = stride[0], out.shape[2], weight.shape[2]
    length = (depth + (taps - 1) // step) * step
    phases = pad_axis(x.flatten(3), 2, padding[0], length - padding[0] - x.shape[2]).unflatten(2, (-1, step))
    frames = [
        part(part(phases, 3, tap % step, tap % step + 1), 2, tap // step, tap // step + depth) for tap in range(taps)
    ]
    planes = as_image(torch.cat(frames, 1).reshape(x.shape[0], -1, depth, *x.shape[3:]), -1, *x.shape[3:])
    result = aten.conv2d(planes, weight.transpose(1, 2).flatten(1, 2), bias, stride[1:], padding[1:])
    return from_image(result, x.shape[0], *out.shape[2:])


_MANY_IMAGES = 256


def _has_many_pixels_as_images(call: Call) -> bool:
    is_covered = all(zeros < span for zeros, span in zip(call["padding"], kernel_spans(call), strict=True))
    return len(call.x) > _MANY_IMAGES and call.x.shape[2:] == call.out.shape[2:] == (1, 1) and is_covered


@builtin(aten.conv2d.default, when=_has_many_pixels_as_images)
def batch_of_pixels(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """The compiler takes milliseconds for each image of a batch: makes one image of those that have one pixel.

    Before: conv2d(x), for a shape of (n, c, 1, 1)
    After:  conv2d(x as (1, c, n / 8, 8))
    """
    (top, left), image = padding, channels_first(x.reshape(1, -1, math.gcd(len(x), 8), x.shape[1]))
    tap = spread(weight, dilation)[:, :, top : top + 1, left : left + 1]
    return channels_last(aten.conv2d(image, tap, bias, groups=groups)).reshape(len(x), -1, 1, 1)


def _convolution_before(call: Call) -> Call | None:
    """Also through the reshape that ends a 1-D convolution."""
    reshape = call.producer(0, RESHAPES)
    if reshape and not (reshape.has_one_consumer and reshape.x.shape[:2] == reshape.out.shape[:2]):
        return None
    conv = (reshape or call).producer(0, CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS)
    if (
        conv is None
        or not conv.has_one_consumer
        or conv.constant(1) is None
        or not conv.is_static(2)
        or conv.x.dim() != conv[1].dim()
    ):
        return None
    return conv if all(call.is_static(name) for name in ("weight", "bias", "running_mean", "running_var")) else None


def _with_convolution(call: Call) -> tuple[Any, ...]:
    conv = _convolution_before(call)
    assert conv is not None
    return conv.op, conv["groups"], tuple(conv.operands.values()), norm_statistics(call), list(call.x.shape)


@builtin(
    BATCH_NORMS,
    when=lambda call: uses_running_statistics(call) and _convolution_before(call),
    operands=_with_convolution,
)
def batch_norm_into_conv(
    conv: OpOverload, groups: int, args: tuple[Any, ...], statistics: tuple[Any, ...], shape: Sequence[int]
) -> Tensor:
    """Folds a batch norm into the weights of the convolution before it; stock skips transposed ones.

    Before: batch_norm(conv(x, weight, bias))
    After:  conv(x, weight * scale, bias * scale + shift)
    """
    (x, weight, bias, *rest), (scale, shift) = args, scale_and_shift(*statistics)
    if conv in CONVOLUTIONS:
        weight = weight * along(scale, 0, weight.dim())
    else:
        weight = (weight.unflatten(0, (groups, -1)) * scale.reshape(groups, 1, -1, *[1] * (weight.dim() - 2))).flatten(
            0, 1
        )
    return conv(x, weight, shift if bias is None else bias * scale + shift, *rest).reshape(shape)
