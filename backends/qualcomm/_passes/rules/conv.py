"""Convolutions. The HTP has them in 2-D and 3-D, with stored weights; in 3-D without groups or dilation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call import Call
from ..internals import OpOverload
from ..ops import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, aten
from ..rule import builtin
from ..shapes import along, as_image, from_image, indices, pad_axis, part, per_axis, take_windows, within_limit

Sizes = Sequence[int]
FORWARD = {3: aten.conv1d.default, 4: aten.conv2d.default, 5: aten.conv3d.default}
_TRANSPOSED = {3: aten.conv_transpose1d.default, 4: aten.conv_transpose2d.input, 5: aten.conv_transpose3d.input}
_ALL = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + along(bias, 1, x.dim())


@builtin(aten.convolution.default, aten._convolution.default, tidy=True)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
    *unused: Any,
) -> Tensor:
    """Spells a convolution by its number of dimensions."""
    if transposed:
        return _TRANSPOSED[weight.dim()](x, weight, bias, stride, padding, extra, groups, dilation)
    return FORWARD[weight.dim()](x, weight, bias, stride, padding, dilation, groups)


@builtin(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def named_padding(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: str, dilation: Sizes, groups: int
) -> Tensor:
    """Stock's quantizer skips padding="same" and "valid" in 1-D and 3-D."""
    dilation = per_axis(dilation, weight.dim() - 2)
    totals = [each * (size - 1) * (padding == "same") for each, size in zip(dilation, weight.shape[2:], strict=True)]
    x = F.pad(x, [amount for total in reversed(totals) for amount in (0, total % 2)])
    return FORWARD[weight.dim()](x, weight, bias, stride, [total // 2 for total in totals], dilation, groups)


def _is_abbreviated(call: Call) -> bool:
    lists = [each for each in call.operands.values() if isinstance(each, list)]
    return call.x.dim() < call[1].dim() or any(len(each) != call[1].dim() - 2 for each in lists)


@builtin(_ALL, when=_is_abbreviated)
def conv_in_full(x: Tensor, weight: Tensor, *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Stock needs a batch axis, and one stride, padding and dilation for each dimension."""
    args = tuple(per_axis(each, weight.dim() - 2) if isinstance(each, list) else each for each in args)
    return op(x.reshape(-1, *x.shape[1 - weight.dim() :]), weight, *args).reshape(out.shape)


@builtin(aten.conv1d.default, tidy=True)
def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """A 1-D convolution is a 2-D one of height 1."""
    return aten.conv2d(
        x.unsqueeze(2), weight.unsqueeze(2), bias, [1, *stride], [0, *padding], [1, *dilation], groups
    ).squeeze(2)


@builtin(aten.conv_transpose1d.default, tidy=True)
def conv_transpose1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    """A 1-D transposed convolution is a 2-D one of height 1."""
    return aten.conv_transpose2d(
        x.unsqueeze(2), weight.unsqueeze(2), bias, [1, *stride], [0, *padding], [0, *extra], groups, [1, *dilation]
    ).squeeze(2)


@builtin(_ALL, when=lambda call: not call.is_static("bias"))
def computed_bias(x: Tensor, weight: Tensor, bias: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """Stock needs a stored bias."""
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


def _is_wide_stem(call: Call) -> bool:
    kernel, plain = call[1].shape[2:], call["groups"] == 1 and max(call["dilation"]) == 1
    return plain and not call.quantized and call.x.shape[1] <= 4 and kernel[0] > 1 and min(kernel[1:]) >= 7


@builtin(aten.conv3d.default, when=_is_wide_stem, stage="late")
def stem_conv3d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *unused: Any, out: Tensor
) -> Tensor:
    """In fp16 a wide Conv3d over few channels takes half the cycles in 2-D, with its depths stacked as channels."""
    step, depth, taps = stride[0], out.shape[2], weight.shape[2]
    length = (depth + (taps - 1) // step) * step
    phases = pad_axis(x.flatten(3), 2, padding[0], length - padding[0] - x.shape[2]).unflatten(2, (-1, step))
    frames = [
        part(part(phases, 3, tap % step, tap % step + 1), 2, tap // step, tap // step + depth) for tap in range(taps)
    ]
    planes = as_image(torch.cat(frames, 1).reshape(x.shape[0], -1, depth, *x.shape[3:]), -1, *x.shape[3:])
    result = aten.conv2d(planes, weight.transpose(1, 2).flatten(1, 2), bias, stride[1:], padding[1:])
    return from_image(result, x.shape[0], *out.shape[2:])
