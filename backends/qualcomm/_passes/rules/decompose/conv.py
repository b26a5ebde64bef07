"""Convolutions. The HTP has them in 2-D and 3-D, with stored weights; in 3-D without groups or dilation."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...engine import builtin
from ...internals import OpOverload
from ...ops import CONVOLUTIONS, aten
from ..conv_geometry import ALL_CONVOLUTIONS, FORWARD, Sizes, with_bias
from ..shapes import indices, per_axis, take_windows, within_limit


@builtin(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def named_padding(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: str, dilation: Sizes, groups: int
) -> Tensor:
    """Stock's quantizer skips padding="same" and "valid" in 1-D and 3-D.

    Before: conv1d(x, weight, padding="same")
    After:  conv1d(x, weight, padding=(kernel - 1) // 2)
    """
    dilation = per_axis(dilation, weight.dim() - 2)
    totals = [
        spacing * (size - 1) * (padding == "same") for spacing, size in zip(dilation, weight.shape[2:], strict=True)
    ]
    x = F.pad(x, [amount for total in reversed(totals) for amount in (0, total % 2)])
    return FORWARD[weight.dim()](x, weight, bias, stride, [total // 2 for total in totals], dilation, groups)


@builtin(ALL_CONVOLUTIONS, when=lambda call: not call.is_static("bias"))
def computed_bias(x: Tensor, weight: Tensor, bias: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """Stock needs a stored bias.

    Before: conv2d(x, weight, bias)
    After:  conv2d(x, weight) + bias
    """
    return with_bias(op(x, weight, None, *args), bias)


@builtin(CONVOLUTIONS, when=lambda call: not call.is_static("weight"))
def computed_kernel(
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
    """The HTP needs stored weights. A kernel that depends on an input multiplies the windows as a matrix, up to a
    limit.

    Before: conv2d(x, weight)
    After:  weight.flatten(1) @ windows of x
    """
    spatial, kernel = x.dim() - 2, weight.shape[2:]
    within_limit(x.shape[0] * x.shape[1] * math.prod(kernel) * math.prod(out.shape[2:]), "the matrix of windows")
    x = F.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    for axis in reversed(range(spatial)):
        x = take_windows(
            x, axis + 2, indices(kernel[axis])[:, None] * dilation[axis] + indices(out.shape[axis + 2]) * stride[axis]
        )
    windows = x.permute(0, 1, *range(2, x.dim(), 2), *range(3, x.dim(), 2)).reshape(
        x.shape[0], groups, -1, math.prod(out.shape[2:])
    )
    return with_bias((weight.reshape(1, groups, -1, windows.shape[2]) @ windows).reshape(out.shape), bias)
