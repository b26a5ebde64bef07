"""Transposed convolutions, and the overlap-add that is one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...ops import TRANSPOSED_CONVOLUTIONS, aten
from ...precision import FP16
from ..conv_geometry import FORWARD, Sizes, kernel_spans
from ..shapes import spread_image


def _is_long_and_thin(call: Call) -> bool:
    return 1 < call["groups"] <= 4 and max(kernel_spans(call)) >= 5


def _has_no_transposed_form(call: Call) -> bool:
    is_unusual = call.rank == 5 or call.quantized or any(call["output_padding"]) or _is_long_and_thin(call)
    grouped = call["groups"] > 1 and is_unusual
    return grouped or not call.is_static("weight")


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
    """
    reach = [each * (size - 1) for each, size in zip(dilation, weight.shape[2:], strict=True)]
    amounts = [(full - cut, full - cut + more) for full, cut, more in zip(reach, padding, extra, strict=True)]
    x = F.pad(spread_image(x, stride), [amount for pair in reversed(amounts) for amount in pair])
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.dim())))
    return FORWARD[weight.dim()](x, kernel, bias, [1] * len(stride), [0] * len(stride), dilation, groups)


@builtin(aten.col2im)
def fold_image(
    x: Tensor, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, out: Tensor
) -> Tensor:
    """Stock handles only windows that tile the image: overlapping ones add up in a transposed convolution."""
    spans = [size[axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1 for axis in (0, 1)]
    places = math.prod(kernel)
    windows = x.reshape(-1, places, spans[0] // stride[0] + 1, spans[1] // stride[1] + 1)
    weight = torch.eye(places, dtype=x.dtype).reshape(places, 1, *kernel)
    return aten.conv_transpose2d(
        windows, weight, None, stride, padding, [spans[0] % stride[0], spans[1] % stride[1]], 1, dilation
    ).reshape(out.shape)
