"""Faults of depthwise convolutions."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import RESHAPES_AND_PERMUTES, aten
from ...precision import FP16, INT8, INT16
from ...qdq import is_dequantize
from ..checks import behind, either_order
from ..conv_geometry import Sizes, conv_with_spread_kernel, conv_with_zero_rim, is_depthwise, with_bias
from ..shapes import barrier

_TILE = 32  # channels


def _multiplies_channels(call: Call) -> bool:
    return call[1].shape[0] > call["groups"] == call.x.shape[1] > 1


@fault(
    "A dilated or strided depthwise convolution with several filters for each channel is wrong",
    "x = randn(2, 32, 8, 8); nn.Conv2d(32, 64, 3, padding=2, dilation=3, groups=32)(x)",
)
@fault(
    "The compiler fails on a pad after any such convolution of a batch",
    "x = randn(2, 8, 8); F.pad(nn.Conv1d(8, 16, 4, groups=8)(x), (2, 0))",
    INT8 + INT16,
)
@fault(
    "A grouped convolution after one is wrong",
    "x = randn(1, 320, 7, 7); nn.Conv2d(640, 640, 3, 1, 1, groups=4)(nn.Conv2d(320, 640, 3, groups=320)(x))",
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
    """A depthwise convolution can be wrong if a channel has several filters: repeats each channel.

    Before: conv2d(x, 2 * c filters, groups=c)
    After:  conv2d(x.repeat_interleave(2, 1), groups=2 * c)
    """
    return op(x.repeat_interleave(len(weight) // groups, 1), weight, bias, stride, padding, dilation, len(weight))


def _only_scales_channels(call: Call) -> bool:
    is_plain = not any(call["padding"]) and not is_dequantize(call.operand(0))
    return is_plain and call[1].shape[1:] == (1, 1, 1) and 1 < call["groups"] == len(call[1])


@fault(
    "A 1 x 1 depthwise convolution is wrong, or crashes the compiler, if its bias is far larger than its input",
    "x = randn(1, 32, 8, 8) * 0.01; nn.Conv2d(32, 32, 1, groups=32)(x)",
    INT16,
    when=lambda call: max(call["stride"]) == 1,
)
@fault(
    "With a stride it is wrong past 32 channels",
    "x = randn(1, 64, 16); nn.Conv1d(64, 64, 1, 2, groups=64)(x)",
    FP16,
    when=lambda call: max(call["stride"]) > 1 and call["groups"] > _TILE,
)
@fault(
    "The compiler fails on it in a volume whose rows and columns are then reflected",
    "x = randn(1, 32, 5, 6, 9); "
    "nn.Conv3d(32, 3, 3)(F.pad(nn.Conv3d(32, 32, 1, groups=32)(x), (2, 0, 3, 0, 0, 0), 'reflect'))",
    INT8,
    (68, 69),
    when=lambda call: max(call["stride"]) == 1,
)
@builtin(aten.conv2d.default, when=_only_scales_channels)
def depthwise_of_one_tap(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, *unused: Any) -> Tensor:
    """Writes a 1 x 1 depthwise convolution as a product and a sum.

    Before: conv2d(x, weight, bias, groups=channels)
    After:  x * weight + bias
    """
    return with_bias(x[:, :, :: stride[0], :: stride[1]] * weight.transpose(0, 1), bias)


def _has_thin_last_tile(call: Call) -> bool:
    channels = call.x.shape[1]
    is_one_to_one = call["groups"] == channels == len(call[1])
    return is_one_to_one and (1 < channels < _TILE or (channels > _TILE and 0 < channels % _TILE <= 4))


def _strides_short_kernel(call: Call) -> bool:
    return max(call["stride"]) > 1 and max(call[1].shape[2:]) <= 2


@fault(
    "A strided depthwise convolution with few channels and a kernel of 1 or 2 is wrong",
    "x = randn(1, 4, 8, 9); nn.Conv2d(4, 4, 2, 2, groups=4)(x)",
    INT8,
    when=_strides_short_kernel,
)
@fault(
    "The same for up to 4 channels past a multiple of 32",
    "x = randn(1, 68, 8, 28); nn.Conv2d(68, 68, 1, 2, groups=68)(x)",
    INT8,
    when=_strides_short_kernel,
)
@fault(
    "The same for a kernel of 8 or more",
    "x = randn(1, 3, 22, 20); nn.Conv2d(3, 3, 9, 2, groups=3)(x)",
    INT8,
    when=lambda call: max(call["stride"]) > 1 and max(call[1].shape[2:]) > 7,
)
@fault(
    "A depthwise convolution is wrong in 1 or 2 channels past a multiple of 256, as over the bins of a spectrum",
    "x = randn(1, 257, 16); nn.Conv1d(257, 257, 7, groups=257)(x)",
    FP16,
    when=lambda call: call["groups"] > 256 and call["groups"] % _TILE <= 2,
)
@builtin(aten.conv1d.default, aten.conv2d.default, when=_has_thin_last_tile)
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
    """Some kernels are wrong on a thin last tile of channels: makes that tile dense.

    Before: conv2d(x, groups=68)
    After:  cat([conv2d(x[:, :64], groups=64), conv2d(x[:, 64:], diagonal weight)], 1)
    """
    whole = groups - groups % _TILE
    weights = weight[:whole], weight[whole:]
    biases = (None, None) if bias is None else (bias[:whole], bias[whole:])
    mask = torch.eye(groups - whole, dtype=weight.dtype)
    dense = weights[1] * mask.reshape(*mask.shape, *[1] * len(stride))
    rest = op(x[:, whole:], dense, biases[1], stride, padding, dilation, 1)
    if not whole:
        return rest
    return torch.cat([op(x[:, :whole], weights[0], biases[0], stride, padding, dilation, whole), rest], 1)


def _has_long_kernel(call: Call) -> bool:
    kernel = call[1].shape[2:]
    halves_dilation = any(size >= 9 and step == 2 for size, step in zip(kernel, call["dilation"], strict=True))
    is_strided = (kernel == (9, 9) and max(call["stride"]) > 1) or (kernel == (3, 3) and 4 in call["stride"])
    return is_depthwise(call) and (halves_dilation or (is_strided and max(call["dilation"]) == 1))


@fault(
    "A depthwise convolution with a kernel of 9 or more is wrong with a dilation of 2",
    "x = randn(1, 32, 40); nn.Conv1d(32, 32, 11, padding=10, dilation=2, groups=32)(x)",
    FP16,
)
@fault(
    "The same at 9 x 9 with a stride, as in MixNet",
    "x = randn(1, 32, 8, 8); nn.Conv2d(32, 32, 9, 2, 4, groups=32)(x)",
    FP16,
)
@fault(
    "The same at 3 x 3 with a stride of 4, over more than 32 channels",
    "x = randn(1, 64, 16, 16); nn.Conv2d(64, 64, 3, 4, 1, groups=64)(x)",
    FP16,
)
@builtin(aten.conv2d.default, when=_has_long_kernel)
def long_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """Fills the kernel with zeros: between its taps in place of the dilation, or else around it.

    Before: conv2d(x, weight, dilation=2, groups=channels)
    After:  conv2d(x, weight with zeros between its taps, groups=channels)
    """
    convolve = conv_with_spread_kernel if max(dilation) > 1 else conv_with_zero_rim
    return convolve(x, weight, bias, stride, padding, dilation, groups)


def _is_large_depthwise(call: Call) -> bool:
    return _TILE < call["groups"] == call.x.shape[1] and max(call[1].shape[2:]) > 7


@fault(
    "A large, strided depthwise kernel crashes on a batch, as in MixNet",
    "x = randn(2, 64, 8, 8); nn.Conv2d(64, 64, 11, 2, 5, groups=64)(x)",
    FP16,
    when=_is_large_depthwise,
)
@fault(
    "A kernel of 9 columns or more with a stride of 2 is wrong on a batch, or crashes",
    "x = randn(2, 3, 8, 32); nn.Conv2d(3, 3, (1, 9), 2)(x)",
    INT16,
    when=lambda call: call[1].shape[3] > 8 and list(call["stride"]) == [2, 2],
)
@builtin(aten.conv2d.default, when=lambda call: len(call.x) > 1 and max(call["stride"]) > 1)
def strided_by_image(x: Tensor, *args: Any) -> Tensor:
    """Convolves one image of the batch at a time.

    Before: conv2d(x, stride=2)
    After:  cat([conv2d(x[i : i + 1], stride=2) for each i])
    """
    return torch.cat([aten.conv2d(x[index : index + 1], *args) for index in range(len(x))])


def _strides_over_signals(call: Call) -> bool:
    is_thin = any(size == 1 and not pad for size, pad in zip(call.x.shape[2:], call["padding"], strict=True))
    return is_thin and len(call.x) > 1 and max(call["stride"]) > 2 and call["groups"] == call.x.shape[1]


@fault(
    "The compiler fails on a pad after a depthwise convolution of a batch of signals with a stride of 3 or more",
    "x = randn(2, 8, 48); F.pad(nn.Conv1d(8, 8, 3, 3, groups=8)(x), (1, 1))",
    INT16 + INT8,
)
@builtin(aten.conv2d.default, when=_strides_over_signals)
def signals_as_image(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *args: Any
) -> Tensor:
    """The compiler has no Transpose for the concatenated results of the batch: lays the signals side by side in one
    image.

    Before: conv2d(x), for a shape of (n, c, 1, steps)
    After:  conv2d(x as (1, c, n, steps)), moved back
    """
    is_row = x.shape[2] == 1 and not padding[0]
    order, stride = ([2, 1, 0, 3], [1, stride[1]]) if is_row else ([3, 1, 2, 0], [stride[0], 1])
    return aten.conv2d(x.permute(order), weight, bias, stride, padding, *args).permute(order)


def _is_long_depthwise(call: Call | None) -> bool:
    before = behind(call, RESHAPES_AND_PERMUTES)
    if before is None or before.op is not aten.conv2d.default:
        return False
    return is_depthwise(before) and max(before[1].shape[2:]) > 7


@either_order
def _layer_and_factor(call: Call, layer: int, factor: int) -> bool:
    return call.number(call.operand(factor)) is not None and _is_long_depthwise(call.producer(layer))


@fault(
    "A constant factor after a depthwise kernel of more than 7 misses a part of the kernel",
    "x = randn(1, 64, 4, 20); nn.Conv2d(64, 64, (1, 11), groups=64)(x) * 0.25",
    FP16,
)
@builtin(aten.mul.Tensor, when=_layer_and_factor, operands=_layer_and_factor)
def factor_after_long_depthwise(x: Tensor, factor: Any) -> Tensor:
    """The compiler splits the kernel, and does not fold the factor into all pieces: puts a barrier between them.

    Before: conv2d(x) * 0.25
    After:  barrier(conv2d(x)) * 0.25
    """
    return barrier(x) * factor
