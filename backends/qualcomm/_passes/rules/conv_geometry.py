"""What the rules of every kind read from a convolution."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..engine import Call
from ..ops import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, aten
from .shapes import along, spread

Sizes = Sequence[int]
FORWARD = {3: aten.conv1d.default, 4: aten.conv2d.default, 5: aten.conv3d.default}
ALL_CONVOLUTIONS = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS
TILE_DEPTH = 32  # channels in one of the HTP's tiles


def transposed_margins(padding: Sizes, extra: Sizes) -> list[int]:
    """What `F.pad` must do to an unpadded transposed convolution, for its padding and output padding."""
    return [amount for cut, more in zip(padding[::-1], extra[::-1], strict=True) for amount in (-cut, more - cut)]


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Adds a bias along axis 1, if there is one."""
    return x if bias is None else x + along(bias, 1, x.dim())


def zero_padding(call: Call) -> tuple[Any, list[tuple[int, int]]]:
    """The unpadded input and the zeros on both sides of each axis, with those of a pad before, which the compiler
    fuses. A negative amount is a crop.
    """
    sides = [(amount, amount) for amount in call["padding"]]
    pad = call.producer(0, [aten.pad.default])
    if pad is None or pad["mode"] != "constant" or pad["value"] or len(pad[1]) > 2 * (call.rank - 2):
        return call.operand(0), sides
    amounts = [*pad[1], *[0] * 6]
    axes = [(amount, *amounts[2 * index : 2 * index + 2]) for index, amount in enumerate(call["padding"][::-1])][::-1]
    if any(conv_amount and min(pair) < 0 for conv_amount, *pair in axes):  # zeros do not bring back what a crop took
        return call.operand(0), sides
    return pad.operand(0), [(amount + before, amount + after) for amount, before, after in axes]


def border_padding(call: Call) -> Call | None:
    """Returns the reflect, replicate or circular pad that is all the padding of a 1-D convolution, if nothing else
    reads it.
    """
    pad = call.producer(0, [aten.pad.default])
    if pad is None or pad.symbolic or pad["mode"] == "constant" or not pad.has_one_consumer:
        return None
    return pad if pad.x.dim() == 3 and len(pad[1]) == 2 and min(pad[1]) >= 0 and call["padding"] == [0] else None


def kernel_arguments(call: Call) -> list[Any]:
    """Returns a convolution's weight, bias, stride, dilation and groups."""
    return [call.operand(name) for name in ("weight", "bias", "stride", "dilation", "groups")]


def kernel_spans(call: Call) -> list[int]:
    """How far the dilated kernel reaches on each axis."""
    return [step * (size - 1) + 1 for step, size in zip(call["dilation"], call[1].shape[2:], strict=True)]


def is_depthwise(call: Call) -> bool:
    """Whether each filter of a forward convolution reads one of several channels."""
    return call[1].shape[1] == 1 < call["groups"]


def conv_with_zero_rim(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *args: Any
) -> Tensor:
    """Computes an undilated 2-D convolution with a kernel that has one more zero on each side."""
    return aten.conv2d(x, aten.pad(weight, [1] * 4), bias, stride, [amount + 1 for amount in padding], *args)


def conv_with_spread_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """Computes a dilated 2-D convolution with a kernel that has zeros between its taps."""
    return aten.conv2d(x, spread(weight, dilation), bias, stride, padding, [1, 1], groups)
