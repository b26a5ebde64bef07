"""Faults of depthwise convolutions."""

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import aten
from ...precision import INT8
from ..conv_geometry import Sizes


def _multiplies_channels(call: Call) -> bool:
    return call[1].shape[0] > call["groups"] == call.x.shape[1] > 1 and max(*call["dilation"], *call["stride"]) > 1


@fault(
    "A dilated or strided depthwise convolution with several filters for each channel is wrong",
    "x = randn(2, 32, 8, 8); nn.Conv2d(32, 64, 3, padding=2, dilation=3, groups=32)(x)",
)
@builtin(aten.conv1d.default, aten.conv2d.default, when=_multiplies_channels)
def depthwise_multiplier(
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
    """With dilation or stride, a depthwise convolution can be wrong if a channel has several filters: repeats it."""
    return op(x.repeat_interleave(len(weight) // groups, 1), weight, bias, stride, padding, dilation, len(weight))


def _strides_thin_depthwise(call: Call) -> bool:
    return 1 < call["groups"] == call.x.shape[1] < 32 and max(call["stride"]) > 1 and max(call[1].shape[2:]) <= 2


@fault(
    "A strided depthwise convolution with few channels and a kernel of 1 or 2 is wrong",
    "x = randn(1, 4, 8, 9); nn.Conv2d(4, 4, 2, 2, groups=4)(x)",
    INT8,
)
@builtin(aten.conv1d.default, aten.conv2d.default, when=_strides_thin_depthwise)
def thin_depthwise(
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
    """In 8 bits a strided depthwise convolution with few channels and a kernel of 1 or 2 is wrong: makes it dense."""
    mask = torch.eye(groups, dtype=weight.dtype).repeat_interleave(len(weight) // groups, 0)
    return op(x, weight * mask.reshape(*mask.shape, *[1] * len(stride)), bias, stride, padding, dilation, 1)
