"""Convolutions with groups."""

import torch
from torch import Tensor

from ..call import Call
from ..ops import RESHAPES, aten
from ..rule import builtin
from ..shapes import (
    channels_first,
    channels_last,
    from_image,
    pad_axis,
    part,
    spread,
)
from .conv import Sizes


def _multiplies_channels(call: Call) -> bool:
    return call[1].shape[0] > call["groups"] == call.x.shape[1] > 1 and max(*call["dilation"], *call["stride"]) > 1


@builtin(aten.conv2d.default, when=_multiplies_channels)
def depthwise_multiplier(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """With dilation or stride, a depthwise convolution can be wrong if a channel has several filters: repeats it."""
    return aten.conv2d(
        x.repeat_interleave(len(weight) // groups, 1), weight, bias, stride, padding, dilation, len(weight)
    )


def _strides_and_dilates_depthwise(call: Call) -> bool:
    return call["groups"] == call.x.shape[1] > 1 and max(call["stride"]) > 1 and max(call["dilation"]) > 1


@builtin(aten.conv2d.default, when=_strides_and_dilates_depthwise)
def strided_dilated_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """DepthWiseConv2d takes a stride or a dilation, not both: spreads the kernel with zeros."""
    return aten.conv2d(x, spread(weight, dilation), bias, stride, padding, [1, 1], groups)


def _strides_thin_depthwise(call: Call) -> bool:
    return (
        call.quantized
        and 1 < call["groups"] == call.x.shape[1] < 32
        and max(call["stride"]) > 1
        and max(call[1].shape[2:]) <= 2
    )


@builtin(aten.conv2d.default, when=_strides_thin_depthwise)
def thin_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """In 8 bits a strided depthwise convolution with few channels and a kernel of 1 or 2 is wrong: makes it dense."""
    mask = torch.eye(groups, dtype=weight.dtype).repeat_interleave(len(weight) // groups, 0)
    return aten.conv2d(x, weight * mask[:, :, None, None], bias, stride, padding, dilation, 1)


def _has_no_3d_form(call: Call) -> bool:
    """In 8 bits the compiler can also fail on one channel that comes out of a reshape."""
    reshaped = call.producer(0, [*RESHAPES, aten.permute.default])
    fragile = call.quantized and call.x.shape[1] == 1 and reshaped is not None and reshaped.producer() is not None
    return fragile or call["groups"] > 1 or max(call["dilation"]) > 1


@builtin(aten.conv3d.default, when=_has_no_3d_form)
def conv3d_by_planes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    *,
    out: Tensor,
) -> Tensor:
    """The HTP's Conv3d has no groups and no dilation: sums a 2-D convolution for each depth of the kernel."""
    x, total = channels_last(pad_axis(x, 2, padding[0], padding[0])), None
    for tap in range(weight.shape[2]):
        start = tap * dilation[0]
        frames = part(x, 1, start, start + (out.shape[2] - 1) * stride[0] + 1, stride[0])
        planes = channels_first(frames.flatten(0, 1))
        term = aten.conv2d(
            planes, weight[:, :, tap], None if tap else bias, stride[1:], padding[1:], dilation[1:], groups
        )
        total = term if total is None else total + term
    assert total is not None
    return from_image(total, out.shape[0], *out.shape[2:])
