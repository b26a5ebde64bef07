"""Transposed convolutions, and the overlap-add that is one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...ops import TRANSPOSED_CONVOLUTIONS, aten
from ...precision import FP16
from ..conv_geometry import FORWARD, Sizes, kernel_spans, with_bias
from ..shapes import as_image, channels_first, channels_last, pad_axis, spread_image

_MOST_TAPS = 128  # a volume's depth times its kernel's longest side, which the compiler takes in seconds


def _is_long_and_thin(call: Call) -> bool:
    return 1 < call["groups"] <= 4 and max(kernel_spans(call)) >= 5


def _has_no_transposed_form(call: Call) -> bool:
    is_unusual = call.rank == 5 or call.quantized or any(call["output_padding"]) or _is_long_and_thin(call)
    grouped = call["groups"] > 1 and is_unusual
    # A kernel spread with zeros in three axes has so many taps that it stalls.
    only_dilates = call.rank == 5 and max(call["stride"]) == 1 < max(call["dilation"])
    return grouped or only_dilates or not call.is_static("weight")


@fault(
    "A grouped transposed convolution with output padding is wrong",
    "x = randn(1, 4, 5, 8); nn.ConvTranspose2d(4, 4, 3, 2, (0, 1), (0, 1), 4)(x)",
    when=lambda call: any(call["output_padding"]),
)
@fault(
    "The same for 2 or 4 groups and a kernel of 5 or more",
    "x = randn(1, 4, 32, 32); nn.ConvTranspose2d(4, 4, 5, 2, 1, groups=4)(x)",
    FP16,
    when=_is_long_and_thin,
)
@builtin(TRANSPOSED_CONVOLUTIONS, when=_has_no_transposed_form)
def transposed_as_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    """With groups, TransposeConv is missing in 3-D and wrong with output padding: convolves the input spread with
    zeros.

    Before: conv_transpose2d(x, weight, stride=2, groups=g)
    After:  conv2d(x with zeros between its pixels, flipped weight, groups=g)
    """
    reach = [spacing * (size - 1) for spacing, size in zip(dilation, weight.shape[2:], strict=True)]
    amounts = [(full - cut, full - cut + more) for full, cut, more in zip(reach, padding, extra, strict=True)]
    x = F.pad(spread_image(x, stride), [amount for pair in reversed(amounts) for amount in pair])
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.dim())))
    return FORWARD[weight.dim()](x, kernel, bias, [1] * len(stride), [0] * len(stride), dilation, groups)


def _is_deep_with_overlap(call: Call) -> bool:
    kernel, stride = call[1].shape[2:], call["stride"]
    overlaps = any(size > step > 1 for size, step in zip(kernel, stride, strict=True))
    return overlaps and call.rank == 5 and max(call["dilation"]) == 1 and call.x.shape[2] * max(kernel) > _MOST_TAPS


@builtin(aten.conv_transpose3d.input, when=_is_deep_with_overlap)
def transposed_by_planes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: int,
    dilation: Sizes,
    *,
    out: Tensor,
) -> Tensor:
    """On a deep volume the compiler takes minutes, or runs out of memory: a 2-D layer for each depth of the kernel.

    Before: conv_transpose3d(x, weight)
    After:  conv_transpose2d(frames, weight[:, :, d]) for each d, shifted and added
    """
    (batch, _, depth, height, width), step, taps = x.shape, stride[0], weight.shape[2]
    planes, reach = as_image(x, batch * depth, height, width), (taps - 1) // step
    phases: list[Tensor] = []  # each has every `step`-th frame of the result
    for tap in range(taps):
        term = aten.conv_transpose2d(planes, weight[:, :, tap], None, stride[1:], padding[1:], extra[1:], groups)
        frames, shift = channels_last(term).reshape(batch, depth, out.shape[3], -1), tap // step
        frames = pad_axis(frames, 1, shift, reach - shift)
        if tap < step:
            phases.append(frames)
        else:
            phases[tap % step] = phases[tap % step] + frames
    rows = pad_axis(torch.cat(phases, 2), 2, 0, (step - len(phases)) * out.shape[3])
    frames = rows.reshape(batch, -1, *phases[0].shape[2:])
    frames = pad_axis(frames, 1, -padding[0], out.shape[2] + padding[0] - frames.shape[1])
    return with_bias(channels_first(frames.reshape(batch, *out.shape[2:], -1)), bias)


@builtin(aten.col2im)
def fold_image(
    x: Tensor, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, out: Tensor
) -> Tensor:
    """Stock handles only windows that tile the image: overlapping ones add up in a transposed convolution.

    Before: F.fold(x, size, kernel, stride=s)
    After:  conv_transpose2d(x, one-hot kernels, stride=s)
    """
    spans = [size[axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1 for axis in (0, 1)]
    places = math.prod(kernel)
    windows = x.reshape(-1, places, spans[0] // stride[0] + 1, spans[1] // stride[1] + 1)
    weight = torch.eye(places, dtype=x.dtype).reshape(places, 1, *kernel)
    return aten.conv_transpose2d(
        windows, weight, None, stride, padding, [spans[0] % stride[0], spans[1] % stride[1]], 1, dilation
    ).reshape(out.shape)
