"""Convolutions with groups."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...ops import RESHAPES, aten
from ..conv_geometry import Sizes, conv_with_spread_kernel
from ..shapes import channels_first, channels_last, from_image, pad_axis, part


def _strides_and_dilates_depthwise(call: Call) -> bool:
    return call["groups"] == call.x.shape[1] > 1 and max(call["stride"]) > 1 and max(call["dilation"]) > 1


@builtin(aten.conv2d.default, when=_strides_and_dilates_depthwise)
def strided_dilated_depthwise(*args: Any) -> Tensor:
    """DepthWiseConv2d takes a stride or a dilation, not both: spreads the kernel with zeros.

    Before: conv2d(x, weight, stride=2, dilation=2, groups=channels)
    After:  conv2d(x, weight with zeros between its taps, stride=2, groups=channels)
    """
    return conv_with_spread_kernel(*args)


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
    """The HTP's Conv3d has no groups and no dilation: sums a 2-D convolution for each depth of the kernel.

    Before: conv3d(x, weight, groups=g)
    After:  sum(conv2d(frames of x from d on, weight[:, :, d], groups=g) for each d)
    """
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
