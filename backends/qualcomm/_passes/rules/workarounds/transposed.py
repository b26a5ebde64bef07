"""Faults of transposed convolutions."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import MOVED_ACROSS, TRANSPOSED_CONVOLUTIONS, aten
from ...precision import FP16, INT8, INT16, QUANTIZED
from ..checks import behind, either_order
from ..conv_geometry import Sizes, transposed_margins, with_bias
from ..shapes import barrier, spread_image
from .views import views_of_image


def _strides_unevenly(call: Call) -> bool:
    return call.rank == 5 and call["stride"][1] != call["stride"][2]


@fault(
    "`ConvTranspose3d` is wrong if height and width differ in stride",
    "x = randn(1, 4, 3, 6, 8); nn.ConvTranspose3d(4, 2, (2, 2, 1), (2, 2, 1))(x)",
)
@builtin(aten.conv_transpose3d.input, when=lambda call: _strides_unevenly(call) and not any(call["output_padding"]))
def uneven_transposed_stride(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, *args: Any) -> Tensor:
    """TransposeConv3d is wrong when height and width differ in stride: spreads the input by the difference.

    Before: conv_transpose3d(x, stride=(2, 2, 1))
    After:  conv_transpose3d(x with zeros between its rows, stride=(2, 1, 1))
    """
    common = math.gcd(*stride[1:])
    x = spread_image(x, [1, stride[1] // common, stride[2] // common])
    return aten.conv_transpose3d(x, weight, bias, [stride[0], common, common], *args)


def _pads_oddly(call: Call) -> bool:
    sides = list(zip(call["output_padding"], call["padding"], strict=True))
    wide = any(more > cut or more >= step for (more, cut), step in zip(sides, call["stride"], strict=True))
    loses_its_stride = _strides_unevenly(call) and any(call["output_padding"])
    return wide or loses_its_stride or (len(sides) == 3 and len(set(sides)) > 1)


@fault(
    "`ConvTranspose3d` is wrong if its padding differs by axis",
    "x = randn(1, 4, 3, 6, 8); nn.ConvTranspose3d(4, 2, (1, 4, 4), (1, 2, 2), (0, 1, 1))(x)",
)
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
    """Wide output padding is refused or wrong, as is 3-D padding that differs by axis: crops and pads the result.

    Before: conv_transpose3d(x, padding=p, output_padding=q)
    After:  pad(conv_transpose3d(x), [-p, q - p]), for each axis
    """
    none = [0] * len(stride)
    amounts = transposed_margins(padding, extra)
    if max(amounts) <= 0:
        return F.pad(op(x, weight, bias, stride, none, none, groups, dilation), amounts)
    return with_bias(F.pad(op(x, weight, None, stride, none, none, groups, dilation), amounts), bias)


@fault(
    "A transposed convolution after a pad with zeros is wrong",
    "x = randn(1, 12, 4, 30); nn.ConvTranspose2d(12, 2, (3, 5), 3)(F.pad(x, (2, -1)))",
)
@fault(
    "The same after a pad with a fill",
    "x = randn(2, 16, 13, 18); nn.ConvTranspose2d(16, 8, 2)(F.pad(nn.Conv2d(16, 16, 2)(x), (1, 1, 3, 3), value=1.5))",
    INT8 + INT16 + FP16,
)
@builtin(aten.conv_transpose2d.input, when=views_of_image)
def transposed_after_pad(x: Tensor, *args: Any) -> Tensor:
    """The compiler takes the pad for the layer's own padding: puts a barrier between them.

    Before: conv_transpose2d(pad(x))
    After:  conv_transpose2d(barrier(pad(x)))
    """
    return aten.conv_transpose2d(barrier(x), *args)


@either_order
def _layer_and_vector(call: Call, layer: int, vector: int) -> bool:
    count = call[vector].numel() if isinstance(call[vector], Tensor) else 1
    is_vector = count > 1 and (call.is_static(vector) or count in call[vector].shape)
    before = behind(call.producer(layer), MOVED_ACROSS) if is_vector else None
    return before is not None and before.op in TRANSPOSED_CONVOLUTIONS


@fault(
    "A stored vector that is added to the channels of a transposed convolution is wrong, also after a ReLU",
    "x = randn(1, 8, 12, 12); nn.ConvTranspose2d(8, 32, 2, 2)(x) + randn(32, 1, 1)",
    QUANTIZED,
)
@fault(
    "The same for a computed one, such as the embedding of a speaker or a time step",
    "x = randn(1, 8, 12, 12); y = randn(1, 32, 1, 1); nn.ConvTranspose2d(8, 32, 2, 2)(x) + y",
    QUANTIZED,
)
@builtin(aten.add.Tensor, when=_layer_and_vector, operands=_layer_and_vector)
def bias_after_transposed(x: Tensor, vector: Tensor) -> Tensor:
    """The compiler folds the vector into the layer, at the wrong scale: puts a barrier between them.

    Before: conv_transpose2d(x) + vector
    After:  barrier(conv_transpose2d(x)) + vector
    """
    return barrier(x) + vector


def _multiplies_channels(call: Call) -> bool:
    return call["groups"] == call.x.shape[1] > 1 and call[1].shape[1] > 1


@fault(
    "A depthwise layer or an average pool is wrong after a transposed one with several filters for each channel",
    "x = randn(1, 5, 16); F.avg_pool1d(nn.ConvTranspose1d(5, 20, 4, 2, 1, groups=5)(x), 3, 2)",
    FP16,
)
@builtin(aten.conv_transpose2d.input, when=_multiplies_channels)
def transposed_multiplier(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, extra: Sizes, groups: int, *args: Any
) -> Tensor:
    """Repeats each channel, as `depthwise_multiplier` does.

    Before: conv_transpose2d(x, 4 * c filters, groups=c)
    After:  conv_transpose2d(x.repeat_interleave(4, 1), groups=4 * c)
    """
    x, weight = x.repeat_interleave(weight.shape[1], 1), weight.flatten(0, 1)[:, None]
    return aten.conv_transpose2d(x, weight, bias, stride, padding, extra, len(weight), *args)
