"""One spelling for each convolution: by its number of dimensions, at least two, with its zeros as padding."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import TRANSPOSED_CONVOLUTIONS, aten
from ..conv_geometry import FORWARD, Sizes, zero_padding
from ..shapes import spread

_TRANSPOSED = {3: aten.conv_transpose1d.default, 4: aten.conv_transpose2d.input, 5: aten.conv_transpose3d.input}


@builtin(aten.convolution.default, aten._convolution.default)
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
    """Spells a convolution by its number of dimensions.

    Before: convolution(x, weight, ...)
    After:  conv2d(x, weight, ...)
    """
    if transposed:
        return _TRANSPOSED[weight.dim()](x, weight, bias, stride, padding, extra, groups, dilation)
    return FORWARD[weight.dim()](x, weight, bias, stride, padding, dilation, groups)


@builtin(aten.conv1d.default)
def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """Spells a 1-D convolution as a 2-D one of height 1.

    Before: conv1d(x, weight)
    After:  conv2d(x.unsqueeze(2), weight.unsqueeze(2)).squeeze(2)
    """
    return aten.conv2d(
        x.unsqueeze(2), weight.unsqueeze(2), bias, [1, *stride], [0, *padding], [1, *dilation], groups
    ).squeeze(2)


@builtin(aten.conv_transpose1d.default)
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
    """Spells a 1-D transposed convolution as a 2-D one of height 1.

    Before: conv_transpose1d(x, weight)
    After:  conv_transpose2d(x.unsqueeze(2), weight.unsqueeze(2)).squeeze(2)
    """
    return aten.conv_transpose2d(
        x.unsqueeze(2), weight.unsqueeze(2), bias, [1, *stride], [0, *padding], [0, *extra], groups, [1, *dilation]
    ).squeeze(2)


def _merged_padding(call: Call) -> tuple[Any, ...] | None:
    source, sides = zero_padding(call)
    if source is call.operand(0) or any(before != after or before < 0 for before, after in sides):
        return None
    return tuple((call.operands | {"input": source, "padding": [before for before, _ in sides]}).values())


@builtin(aten.conv2d.default, aten.conv3d.default, when=_merged_padding, operands=_merged_padding)
def zero_pad_into_conv(*args: Any, op: OpOverload) -> Tensor:
    """Folds a pad of zeros into the convolution after it, which pads for free.

    Before: conv2d(pad(x, [1, 1, 1, 1]), weight)
    After:  conv2d(x, weight, padding=1)
    """
    return op(*args)


@builtin(TRANSPOSED_CONVOLUTIONS, when=lambda call: max(call["dilation"]) > 1)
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
    """TransposeConv has no dilation: spreads the kernel with zeros.

    Before: conv_transpose2d(x, weight, dilation=2)
    After:  conv_transpose2d(x, weight with zeros between its taps)
    """
    return op(x, spread(weight, dilation), bias, stride, padding, extra, groups, [1] * len(stride))
