"""Faults in the padding of a convolution."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import CONVOLUTIONS, ELEMENTWISE, aten, is_barrier
from ...precision import FP16, INT8, INT16
from ..checks import as_given, shapes_after
from ..conv_geometry import (
    Sizes,
    conv_with_spread_kernel,
    conv_with_zero_rim,
    is_depthwise,
    kernel_arguments,
    kernel_spans,
    with_bias,
    zero_padding,
)
from ..decompose.pad import TILE
from ..shapes import barrier, part, spread


def _with_wide_padding(call: Call) -> tuple[Any, ...] | None:
    """The rule's arguments, if the zeros on some side, with those of a pad before, fill a whole window."""
    source, sides = zero_padding(call)
    spans = kernel_spans(call)
    if not any(span <= max(pair) for span, pair in zip(spans, sides, strict=True)):
        return None
    return source, [before for before, _ in sides], spans, *kernel_arguments(call)


@fault(
    "A convolution whose padding is as wide as its kernel is wrong",
    "x = randn(1, 4, 5, 10); nn.Conv2d(4, 2, (1, 3), padding=(0, 3))(x)",
    FP16,
)
@fault("The same with a stride", "x = randn(2, 2, 16, 32); nn.Conv2d(2, 8, (3, 1), 2, (3, 2))(x)", INT8 + INT16)
@builtin(CONVOLUTIONS, when=_with_wide_padding, operands=_with_wide_padding)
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
    """A convolution is wrong when a window lies wholly in its padding: leaves those windows out, and pads the result.

    Before: conv2d(x, kernel of 3, bias, padding=3)
    After:  pad(conv2d(x, kernel of 3, padding=2), 1) + bias
    """
    inner: list[int] = []
    outer: list[int] = []
    for size, count, before, span, step in zip(x.shape[2:], out.shape[2:], befores, spans, stride, strict=True):
        sides = before, (count - 1) * step + span - before - size
        empty = [max(0, (side - span) // step + 1) for side in sides]
        if sum(empty) >= count:  # only the bias is left, and a delegate needs an input
            return with_bias(
                (part(x.flatten(1), 1, 0, 1) * 0).reshape(-1, *[1] * (x.dim() - 1)).expand(out.shape), bias
            )
        inner, outer = (
            [side - windows * step for side, windows in zip(sides, empty, strict=True)] + inner,
            empty + outer,
        )
    return with_bias(F.pad(op(F.pad(x, inner), weight, None, stride, [0] * len(spans), dilation, groups), outer), bias)


def _with_short_row(call: Call) -> tuple[Any, ...] | None:
    source, (rows, columns) = zero_padding(call)
    width = call.x.shape[3] + 2 * call["padding"][1] - sum(columns)
    overruns = call.x.shape[2] == 1 and not any(rows) and width % 4 == 0 and max(columns) > width // 8
    return (source, columns, *kernel_arguments(call)) if overruns else None


@fault(
    "A convolution of height 1 is wrong if 8 divides its width and its padding exceeds an eighth of that",
    "x = randn(1, 8, 64); nn.Conv1d(8, 8, 7, padding=9, dilation=3)(x)",
    FP16,
)
@fault("The same after a pad with zeros", "x = randn(1, 8, 1, 16); nn.Conv2d(8, 8, (1, 7))(F.pad(x, (3, 3)))", FP16)
@builtin(aten.conv2d.default, when=_with_short_row, operands=_with_short_row)
def short_conv1d(
    x: Tensor, columns: Sizes, weight: Tensor, bias: Tensor | None, stride: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """In fp16 a convolution of height 1 is wrong when 8 divides its width and its padding exceeds an eighth of it.

    The pad is made at rank 3, where the compiler does not fuse it back.

    Before: conv2d(row, padding=(0, 9))
    After:  conv2d(pad(row.squeeze(2), [9, 9]).unsqueeze(2))
    """
    return aten.conv2d(F.pad(x.squeeze(2), columns).unsqueeze(2), weight, bias, stride, [0, 0], dilation, groups)


# The compiler moves these into the pieces of a cat.
_PASS_THROUGH_CAT = (ELEMENTWISE - {aten.mul.Tensor}) | {aten.cat.default, aten.slice.Tensor}


def _concatenates_rows(call: Call | None, depth: int = 4) -> bool:
    """Whether a value is a cat along the height, perhaps cropped and widened after, as by a border pad."""
    if call is None or not depth or call.op not in _PASS_THROUGH_CAT or is_barrier(call.node):
        return False
    joins = call.op is aten.cat.default and call["dim"] % call.rank == 2
    return joins or any(_concatenates_rows(producer, depth - 1) for producer in call.producers)


def _is_flat_after_cat(call: Call) -> bool:
    height, width = call[1].shape[2:]
    return height <= 2 and height * width > 1 and _concatenates_rows(call.producer())


@fault(
    "A kernel of one or two rows after a `cat` along the height and a ReLU reads garbage, or crashes",
    "x = randn(1, 6, 32, 16); nn.Conv2d(6, 4, 2)(torch.cat([x[:, :, -2:], x, x[:, :, :2]], 2).relu())",
)
@builtin(aten.conv2d.default, when=_is_flat_after_cat)
def flat_kernel_after_cat(x: Tensor, *args: Any) -> Tensor:
    """A kernel of one or two rows reads garbage from a cat along the height: puts a barrier between them.

    Before: conv2d(cat(pieces, 2))
    After:  conv2d(barrier(cat(pieces, 2)))
    """
    return aten.conv2d(barrier(x), *args)


def _strides_and_dilates(call: Call) -> bool:
    return max(call["stride"]) > 1 and max(call["dilation"]) > 1


@fault(
    "The compiler fails on a pad after a strided and dilated convolution",
    "x = randn(2, 8, 259); F.pad(nn.Conv1d(8, 8, 7, 2, 1, 2)(x), (2, 1))",
    INT16,
)
@builtin(aten.conv2d.default, when=_strides_and_dilates)
def strided_and_dilated(*args: Any) -> Tensor:
    """In 16 bits the compiler has no Transpose for that kernel's result: spreads the kernel with zeros.

    Before: conv2d(x, weight, stride=2, dilation=2)
    After:  conv2d(x, weight with zeros between its taps, stride=2)
    """
    return conv_with_spread_kernel(*args)


@fault(
    "A 9 x 9 convolution with a stride of 2, as in a capsule network, is wrong",
    "x = randn(1, 32, 16, 16); nn.Conv2d(32, 8, 9, 2)(x)",
    when=lambda call: list(call["stride"]) == [2, 2] and not is_depthwise(call),
)
@fault(
    "The same for three channels at any stride, as in the first layer of style transfer and SRGAN",
    "x = randn(1, 3, 16, 16); nn.Conv2d(3, 32, 9, padding=4)(x)",
    INT16 + INT8,
    when=lambda call: call.x.shape[1] == 3,
)
@builtin(aten.conv2d.default, when=lambda call: call[1].shape[2:] == (9, 9) and max(call["dilation"]) == 1)
def kernel_of_9(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *args: Any) -> Tensor:
    """The compiler has faulty forms for that size alone: puts zeros around the kernel.

    Before: conv2d(x, kernel of 9, padding=p)
    After:  conv2d(x, kernel of 11, padding=p + 1)
    """
    return conv_with_zero_rim(x, weight, bias, stride, padding, *args)


def _strides_across_a_line(call: Call) -> bool:
    """Whether the image is one row or one column, and only that axis has a stride."""
    axes = zip(call.x.shape[2:], call[1].shape[2:], call["padding"], call["stride"], strict=True)
    idle = [size == taps == 1 and not padding for size, taps, padding, step in axes if step > 1]
    return bool(idle) and all(idle)


@fault(
    "A 1 x 1 convolution of one column takes its stride along the columns for one along the rows",
    "x = randn(1, 8, 32, 1); nn.Conv2d(8, 8, 1, (1, 2))(x)",
    FP16,
)
@fault(
    "The same for one row, after a product",
    "x = randn(1, 1, 32, 64); nn.Conv2d(64, 64, 1, (2, 1))((x * 3).permute(0, 3, 1, 2))",
    INT16 + INT8,
)
@builtin(aten.conv2d.default, when=_strides_across_a_line)
def idle_stride(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *args: Any) -> Tensor:
    """Drops the stride, as there is one window anyway.

    Before: conv2d(column, stride=(1, 2))
    After:  conv2d(column, stride=1)
    """
    return aten.conv2d(x, weight, bias, [1, 1], padding, *args)


def _skips_steps_of_few_rows(call: Call) -> bool:
    rows, columns = call.x.shape[2:]
    if call[1].shape[2:] != (1, 1) or any(call["padding"]) or is_depthwise(call):
        return False
    is_strided = any(min(pair) > 1 for pair in zip(call["stride"], (rows, columns), strict=True))
    return is_strided and (rows == 1 or rows < TILE <= columns)


@fault(
    "A strided 1-D convolution with a kernel of one takes the wrong tokens after a product or a norm",
    "x = randn(1, 32, 32); nn.Conv1d(32, 16, 1, 2)((x * 3).mT)",
    INT16 + INT8 + FP16,
)
@fault(
    "The same for an image of under 8 rows after a norm, where the simulator may also crash",
    "x = randn(1, 4, 24, 32); nn.Conv2d(32, 16, 1, (1, 2))(nn.LayerNorm(32)(x).permute(0, 3, 1, 2))",
    INT16 + FP16,
)
@builtin(aten.conv2d.default, when=_skips_steps_of_few_rows)
def strided_pointwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """The compiler refolds the rows, as if there were no stride: widens the kernel with zeros.

    Before: conv2d(x, kernel of 1 x 1, stride=2)
    After:  conv2d(x, kernel of 1 x 2 that ends in zero, stride=2)
    """
    stride = [step if size > 1 else 1 for step, size in zip(stride, x.shape[2:], strict=True)]
    axis = int(stride[1] > 1)
    before = int((x.shape[2 + axis] - 1) % stride[axis] == 0)  # the last window ends on the last step
    zeros, padding = ([before, 1], [0, before]) if axis else ([0, 0, before, 1], [before, 0])
    return aten.conv2d(x, F.pad(weight, zeros), bias, stride, padding, [1, 1], groups)


def _has_idle_dilation(call: Call) -> bool:
    return max(call["dilation"]) > 1 and (call[1].shape[2:] == (1, 1) or call.x.shape[1:] == (1, 1, 1))


@fault(
    "The compiler fails on a padded and dilated 1 x 1 convolution of one value",
    "x = randn(1, 1); nn.Conv1d(1, 4, 1, 1, 2, 2)(x)",
    FP16,
)
@fault(
    "The same for a wider kernel, before another convolution",
    "x = randn(1, 1, 1); nn.Conv1d(4, 2, 1)(nn.Conv1d(1, 4, 2, 1, 3, 3, bias=False)(x))",
    FP16,
)
@builtin(aten.conv2d.default, when=_has_idle_dilation)
def idle_dilation(*args: Any) -> Tensor:
    """Drops the dilation: spreads the kernel with zeros, if it has several taps.

    Before: conv2d(x, kernel of 1, dilation=2)
    After:  conv2d(x, kernel of 1)
    """
    return conv_with_spread_kernel(*args)


def _has_one_padded_window(call: Call) -> bool:
    is_whole = call["groups"] == 1 and call.x.shape[2:] == call[1].shape[2:]
    return is_whole and any(call["padding"]) and call.out.shape[2:] == (1, 1)


@fault(
    "A convolution with one window and a kernel as large as its input ignores its padding",
    "x = randn(1, 8, 3, 3); nn.Conv2d(8, 8, 3, 3, 1)(x)",
    FP16,
)
@fault("The same with a dilation", "x = randn(1, 2, 5); nn.Conv1d(2, 4, 5, 3, 3, 2)(x)", FP16)
@builtin(aten.conv2d.default, when=_has_one_padded_window)
def one_padded_window(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """The compiler takes such a convolution for a linear layer: keeps the part of the kernel that lies on the input.

    Before: conv2d(x, weight, stride=3, padding=1)
    After:  conv2d(x, weight shifted by the padding)
    """
    (top, left), (rows, columns) = padding, x.shape[2:]
    kernel = F.pad(spread(weight, dilation), [0, left, 0, top])
    return aten.conv2d(x, kernel[:, :, top : top + rows, left : left + columns], bias)


def _makes_one_column(call: Call) -> bool:
    return call.x.shape[3] == len(call[1]) == 1 < call.x.shape[2] and any(call["padding"])


@fault(
    "A padded convolution from one column to one channel is wrong",
    "x = randn(1, 7, 9, 1); nn.Conv2d(7, 1, 3, padding=1)(x)",
    FP16,
)
@builtin(aten.conv2d.default, when=_makes_one_column)
def column_as_row(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    """Swaps the two axes, as the kernel for one row is right.

    Before: conv2d(column, weight)
    After:  conv2d(column.mT, weight.mT).mT
    """
    return aten.conv2d(x.mT, weight.mT, bias, stride[::-1], padding[::-1], dilation[::-1], groups).mT


def _shapes_of_signal(call: Call) -> list[Sizes]:
    is_signal = not is_depthwise(call) and 1 in call.out.shape[2:]
    return shapes_after(call, past=[aten.permute.default]) if is_signal else []


def _is_folded_after(call: Call) -> bool:
    batch, channels, *sizes = call.out.shape
    shapes = [shape for shape in _shapes_of_signal(call) if len(shape) == 4] if any(call["padding"]) else []
    return any((shape[0], shape[3]) == (batch, channels) and [*shape[1:3]] != sizes for shape in shapes)


@fault(
    "A padded 1-D convolution whose tokens are then cut into chunks runs on each chunk by itself",
    "x = randn(1, 32, 100); nn.Conv1d(32, 64, 3, padding=1)(x).mT.reshape(1, 10, 10, 64)",
    FP16,
    when=_is_folded_after,
)
@fault(
    "The compiler fails on one whose tokens are reshaped to rank 5",
    "x = randn(2, 3, 22); nn.Conv1d(3, 12, 1)(x).mT.reshape(2, 2, 11, 2, 6)",
    FP16,
    when=lambda call: any(len(shape) >= 5 for shape in _shapes_of_signal(call)),
)
@builtin(aten.conv2d.default, operands=as_given)
def signal_before_chunks(*args: Any) -> Tensor:
    """The compiler moves the reshape before it, as for a kernel of one: puts a barrier between them.

    Before: conv1d(x).mT.reshape(chunks)
    After:  barrier(conv1d(x)).mT.reshape(chunks)
    """
    return barrier(aten.conv2d(*args))
