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
from ..shapes import (
    along,
    as_image,
    from_image,
    indices,
    pad_axis,
    part,
    per_axis,
    spread,
    take_windows,
    within_limit,
)
from .pad import TILE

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


def _with_border_pad(call: Call) -> tuple[Any, ...] | None:
    """Of a long 1-D convolution that keeps the length of the input of the pad before it."""
    pad = call.producer(0, [aten.pad.default])
    if (
        pad is None
        or pad.symbolic
        or pad["mode"] == "constant"
        or not pad.has_one_consumer
        or pad.x.dim() != 3
        or len(pad[1]) != 2
    ):
        return None
    length = pad.x.shape[2]
    plain = call["stride"] == [1] and call["padding"] == [0] and call.is_static("weight") and min(pad[1]) >= 0
    if not (plain and call.out.shape[2] == length and length % TILE == 0 and length >= 32 * max(TILE, *pad[1])):
        return None
    return (
        pad.operand(0),
        pad[1],
        pad["mode"],
        *(call.operand(name) for name in ("weight", "bias", "dilation", "groups")),
    )


@builtin(aten.conv1d.default, when=_with_border_pad, operands=_with_border_pad, stage="first")
def border_pad_into_conv1d(
    x: Tensor, pad: Sizes, mode: str, weight: Tensor, bias: Tensor | None, dilation: Sizes, groups: int
) -> Tensor:
    """The compiler spreads a row over its tiles only if the convolution keeps its length: pads with zeros, and
    redoes the ends.
    """
    x, weight, amounts = x.unsqueeze(2), weight.unsqueeze(2), [*pad, 0, 0]
    end, length = -(-max(*pad, 1) // TILE) * TILE, x.shape[3]

    def convolve(padded: Tensor) -> Tensor:
        return aten.conv2d(padded, weight, bias, [1, 1], [0, 0], [1, *dilation], groups)

    ends = convolve(F.pad(torch.cat([part(x, 3, 0, 2 * end), part(x, 3, length - 2 * end, length)], 3), amounts, mode))
    middle = part(convolve(F.pad(x, amounts)), 3, end, length - end)
    return torch.cat([part(ends, 3, 0, end), middle, part(ends, 3, 3 * end, 4 * end)], 3).squeeze(2)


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


def _zero_padding(call: Call) -> tuple[Any, list[tuple[int, int]]]:
    """The unpadded input and the zeros on both sides of each axis, with those of a pad before, which the compiler
    fuses.
    """
    pad = call.producer(0, [aten.pad.default])
    pad = pad if pad and pad["mode"] == "constant" and not pad["value"] and len(pad[1]) <= 2 * (call.rank - 2) else None
    explicit = [*(pad[1] if pad else []), *[0] * 6]
    sides = [
        (own + explicit[2 * index], own + explicit[2 * index + 1]) for index, own in enumerate(call["padding"][::-1])
    ]
    return (pad or call).operand(0), sides[::-1]


def _kernel_arguments(call: Call) -> list[Any]:
    return [call.operand(name) for name in ("weight", "bias", "stride", "dilation", "groups")]


def _with_short_row(call: Call) -> tuple[Any, ...] | None:
    source, (rows, columns) = _zero_padding(call)
    width = call.x.shape[3] + 2 * call["padding"][1] - sum(columns)
    overruns = call.x.shape[2] == 1 and not any(rows) and width % 4 == 0 and max(columns) > width // 8
    return (source, columns, *_kernel_arguments(call)) if overruns and not call.quantized else None


@builtin(aten.conv2d.default, when=_with_short_row, operands=_with_short_row)
def short_conv1d(
    x: Tensor, columns: Sizes, weight: Tensor, bias: Tensor | None, stride: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """In fp16 a convolution of height 1 is wrong when 8 divides its width and its padding exceeds an eighth of it.

    The pad is made at rank 3, where the compiler does not fuse it back.
    """
    return aten.conv2d(F.pad(x.squeeze(2), columns).unsqueeze(2), weight, bias, stride, [0, 0], dilation, groups)


def _merged_padding(call: Call) -> tuple[Any, ...] | None:
    source, sides = _zero_padding(call)
    if source is call.operand(0) or any(before != after or before < 0 for before, after in sides):
        return None
    return tuple((call.operands | {"input": source, "padding": [before for before, _ in sides]}).values())


@builtin(aten.conv2d.default, aten.conv3d.default, when=_merged_padding, operands=_merged_padding, tidy=True)
def zero_pad_into_conv(*args: Any, op: OpOverload) -> Tensor:
    """A convolution pads with zeros for free."""
    return op(*args)


def _with_wide_padding(call: Call) -> tuple[Any, ...] | None:
    """The rule's arguments, if the zeros on some side, with those of a pad before, fill a whole window."""
    source, sides = _zero_padding(call)
    spans = [step * (size - 1) + 1 for step, size in zip(call["dilation"], call[1].shape[2:], strict=True)]
    if not any(span <= max(pair) for span, pair in zip(spans, sides, strict=True)):
        return None
    return source, [before for before, _ in sides], spans, *_kernel_arguments(call)


@builtin(aten.conv2d.default, aten.conv3d.default, when=_with_wide_padding, operands=_with_wide_padding)
def padding_beyond_kernel(
    x: Tensor,
    befores: Sizes,
    spans: Sizes,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    *,
    op: OpOverload,
    out: Tensor,
) -> Tensor:
    """A convolution is wrong when a window lies wholly in its padding: leaves those windows out, and pads the
    result.
    """
    inner: list[int] = []
    outer: list[int] = []
    for size, count, before, span, step in zip(x.shape[2:], out.shape[2:], befores, spans, stride, strict=True):
        sides = before, (count - 1) * step + span - before - size
        empty = [max(0, (side - span) // step + 1) for side in sides]
        inner, outer = (
            [side - windows * step for side, windows in zip(sides, empty, strict=True)] + inner,
            empty + outer,
        )
    return with_bias(F.pad(op(F.pad(x, inner), weight, None, stride, [0] * len(spans), dilation, groups), outer), bias)


def _multiplies_channels(call: Call) -> bool:
    return call[1].shape[0] > call["groups"] == call.x.shape[1] > 1 and max(*call["dilation"], *call["stride"]) > 1


@builtin(aten.conv2d.default, when=_multiplies_channels)
def depthwise_multiplier(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """With dilation or stride, a depthwise convolution can be wrong if a channel has several filters: repeats it."""
    return aten.conv2d(
        x.repeat_interleave(len(weight) // groups, 1), weight, bias, stride, padding, dilation, len(weight)
    )


def _strides_and_dilates_depthwise(call: Call) -> bool:
    return call["groups"] == call.x.shape[1] > 1 and max(call["stride"]) > 1 and max(call["dilation"]) > 1


@builtin(aten.conv2d.default, when=_strides_and_dilates_depthwise)
def strided_dilated_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """DepthWiseConv2d takes a stride or a dilation, not both: spreads the kernel with zeros."""
    return aten.conv2d(x, spread(weight, dilation), bias, stride, padding, [1, 1], groups)


def _strides_thin_depthwise(call: Call) -> bool:
    return (
        call.quantized
        and 1 < call["groups"] == call.x.shape[1] < 32
        and max(call["stride"]) > 1
        and max(call[1].shape[2:]) <= 2
    )


@builtin(aten.conv2d.default, when=_strides_thin_depthwise)
def thin_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """In 8 bits a strided depthwise convolution with few channels and a kernel of 1 or 2 is wrong: makes it dense."""
    mask = torch.eye(groups, dtype=weight.dtype).repeat_interleave(len(weight) // groups, 0)
    return aten.conv2d(x, weight * mask[:, :, None, None], bias, stride, padding, dilation, 1)


@builtin(aten.conv3d.default, when=lambda call: call["groups"] > 1 or max(call["dilation"]) > 1)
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
    """The HTP's Conv3d has no groups and no dilation: sums a 2-D convolution for each depth of the kernel."""
    x, total = pad_axis(x, 2, padding[0], padding[0]), None
    for tap in range(weight.shape[2]):
        start = tap * dilation[0]
        frames = part(x, 2, start, start + (out.shape[2] - 1) * stride[0] + 1, stride[0])
        planes = as_image(frames, -1, *x.shape[3:])
        term = aten.conv2d(
            planes, weight[:, :, tap], None if tap else bias, stride[1:], padding[1:], dilation[1:], groups
        )
        total = term if total is None else total + term
    assert total is not None
    return from_image(total, out.shape[0], *out.shape[2:])


@builtin(aten.im2col, moves_data=True)
def unfold_image(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, out: Tensor) -> Tensor:
    """Stock handles only windows that tile the image: takes a strided slice for each place in the kernel."""
    x = F.pad(x.reshape(-1, 1, 1, *x.shape[-2:]), [padding[1], padding[1], padding[0], padding[0]])
    for axis in (1, 0):
        span = x.shape[axis + 3] - dilation[axis] * (kernel[axis] - 1)
        starts = range(0, kernel[axis] * dilation[axis], dilation[axis])
        x = torch.cat([part(x, axis + 3, start, start + span, stride[axis]) for start in starts], axis + 1)
    return x.reshape(out.shape)
