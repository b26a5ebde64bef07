"""The padding of a convolution, together with a pad before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call import Call
from ..internals import OpOverload
from ..ops import ELEMENTWISE, aten
from ..rule import builtin
from ..shapes import (
    part,
)
from .conv import Sizes, with_bias
from .pad import TILE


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


def _spans(call: Call) -> list[int]:
    """How far the dilated kernel reaches on each axis."""
    return [step * (size - 1) + 1 for step, size in zip(call["dilation"], call[1].shape[2:], strict=True)]


def _with_wide_padding(call: Call) -> tuple[Any, ...] | None:
    """The rule's arguments, if the zeros on some side, with those of a pad before, fill a whole window."""
    source, sides = _zero_padding(call)
    spans = _spans(call)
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


# The compiler moves these into the pieces of a cat.
_PASS_THROUGH_CAT = (ELEMENTWISE - {aten.mul.Tensor}) | {aten.cat.default, aten.slice.Tensor}


def _joins_rows(call: Call | None, depth: int = 4) -> bool:
    """Whether a value is a cat along the height, perhaps cropped and widened after, as by a border pad."""
    if call is None or not depth or call.op not in _PASS_THROUGH_CAT:
        return False
    joins = call.op is aten.cat.default and call["dim"] % call.rank == 2
    return joins or any(_joins_rows(each, depth - 1) for each in call.producers)


def _is_flat_after_cat(call: Call) -> bool:
    height, width = call[1].shape[2:]
    return height <= 2 and height * width > 1 and _joins_rows(call.producer())


@builtin(aten.conv2d.default, when=_is_flat_after_cat, stage="late")
def flat_kernel_after_cat(x: Tensor, *args: Any) -> Tensor:
    """A kernel of one or two rows reads garbage from a cat along the height: puts a `* 1` between them."""
    return aten.conv2d(x * 1.0, *args)


def _with_uneven_padding(call: Call) -> tuple[Any, ...] | None:
    source, sides = _zero_padding(call)
    if source is call.operand(0) or min(map(min, sides)) < 0:
        return None
    # Whole strides of surplus in front keep every window in its place.
    surplus = [-(-max(after - before, 0) // step) for (before, after), step in zip(sides, call["stride"], strict=True)]
    padding = [side[0] + count * step for side, count, step in zip(sides, surplus, call["stride"], strict=True)]
    if any(amount >= span for amount, span in zip(padding, _spans(call), strict=True)):
        return None
    return source, padding, surplus, *_kernel_arguments(call)


@builtin(aten.conv3d.default, when=_with_uneven_padding, operands=_with_uneven_padding)
def uneven_pad_into_conv3d(
    x: Tensor,
    padding: Sizes,
    surplus: Sizes,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    *,
    out: Tensor,
) -> Tensor:
    """The HTP has no fast Pad at rank 5, as before a causal convolution: pads both sides alike, then crops."""
    x = aten.conv3d(x, weight, bias, stride, padding, dilation, groups)
    for axis, start in enumerate(surplus, 2):
        x = part(x, axis, start, start + out.shape[axis])
    return x
