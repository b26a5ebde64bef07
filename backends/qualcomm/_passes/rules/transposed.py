"""Transposed convolutions, and the overlap-add that is one."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call import Call
from ..internals import OpOverload
from ..ops import TRANSPOSED_CONVOLUTIONS, aten
from ..rule import builtin
from ..shapes import spread
from .conv import FORWARD, Sizes, with_bias


def _has_no_transposed_form(call: Call) -> bool:
    grouped = call["groups"] > 1 and (call.rank == 5 or call.quantized or any(call["output_padding"]))
    return grouped or not call.is_static("weight")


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
    x = F.pad(spread(x, stride), [amount for pair in reversed(amounts) for amount in pair])
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.dim())))
    return FORWARD[weight.dim()](x, kernel, bias, [1] * len(stride), [0] * len(stride), dilation, groups)


@builtin(aten.conv_transpose3d.input, when=lambda call: call["stride"][1] != call["stride"][2])
def uneven_transposed_stride(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, *args: Any) -> Tensor:
    """TransposeConv3d is wrong when height and width differ in stride: spreads the input by the difference."""
    common = math.gcd(*stride[1:])
    x = spread(x, [1, stride[1] // common, stride[2] // common])
    return aten.conv_transpose3d(x, weight, bias, [stride[0], common, common], *args)


def _pads_oddly(call: Call) -> bool:
    sides = list(zip(call["output_padding"], call["padding"], strict=True))
    wide = any(more > cut or more >= step for (more, cut), step in zip(sides, call["stride"], strict=True))
    return wide or (len(sides) == 3 and len(set(sides)) > 1)


@builtin(TRANSPOSED_CONVOLUTIONS, when=_pads_oddly)
def transposed_padding(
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
    """Wide output padding is refused or wrong, as is 3-D padding that differs by axis: crops and pads the result."""
    none = [0] * len(stride)
    amounts = [amount for cut, more in zip(padding[::-1], extra[::-1], strict=True) for amount in (-cut, more - cut)]
    if max(amounts) <= 0:
        return F.pad(op(x, weight, bias, stride, none, none, groups, dilation), amounts)
    return with_bias(F.pad(op(x, weight, None, stride, none, none, groups, dilation), amounts), bias)


@builtin(TRANSPOSED_CONVOLUTIONS, when=lambda call: max(call["dilation"]) > 1, tidy=True)
def dilated_transposed(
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
    """TransposeConv has no dilation: spreads the kernel with zeros."""
    return op(x, spread(weight, dilation), bias, stride, padding, extra, groups, [1] * len(stride))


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
