"""Pads that cost less as part of the convolution after them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ..conv_geometry import Sizes, border_padding, kernel_arguments, kernel_spans, zero_padding
from ..decompose.pad import TILE
from ..shapes import part


def with_border_pad(call: Call) -> tuple[Any, ...] | None:
    """Returns the operands of a long 1-D convolution and of the pad before it, if together they keep the length."""
    if (pad := border_padding(call)) is None:
        return None
    length, plain = pad.x.shape[2], call["stride"] == [1] and call.is_static("weight")
    if not (plain and call.out.shape[2] == length and length % TILE == 0 and length >= 32 * max(TILE, *pad[1])):
        return None
    return (
        pad.operand(0),
        pad[1],
        pad["mode"],
        *(call.operand(name) for name in ("weight", "bias", "dilation", "groups")),
    )


@builtin(aten.conv1d.default, when=with_border_pad, operands=with_border_pad)
def border_pad_into_conv1d(
    x: Tensor, pad: Sizes, mode: str, weight: Tensor, bias: Tensor | None, dilation: Sizes, groups: int
) -> Tensor:
    """The compiler spreads a row over its tiles only if the convolution keeps its length: pads with zeros, and redoes
    the ends.

    Before: conv1d(pad(x, "reflect"))
    After:  cat([right start, conv1d(x, padding)[middle], right end]), with both ends from a short signal
    """
    x, weight, amounts = x.unsqueeze(2), weight.unsqueeze(2), [*pad, 0, 0]
    end, length = -(-max(*pad, 1) // TILE) * TILE, x.shape[3]

    def convolve(padded: Tensor) -> Tensor:
        return aten.conv2d(padded, weight, bias, [1, 1], [0, 0], [1, *dilation], groups)

    ends = convolve(F.pad(torch.cat([part(x, 3, 0, 2 * end), part(x, 3, length - 2 * end, length)], 3), amounts, mode))
    middle = part(convolve(F.pad(x, amounts)), 3, end, length - end)
    return torch.cat([part(ends, 3, 0, end), middle, part(ends, 3, 3 * end, 4 * end)], 3).squeeze(2)


def _with_uneven_padding(call: Call) -> tuple[Any, ...] | None:
    source, sides = zero_padding(call)
    if source is call.operand(0) or min(map(min, sides)) < 0:
        return None
    # Whole strides of surplus in front keep every window in its place.
    surplus = [-(-max(after - before, 0) // step) for (before, after), step in zip(sides, call["stride"], strict=True)]
    padding = [side[0] + count * step for side, count, step in zip(sides, surplus, call["stride"], strict=True)]
    if any(amount >= span for amount, span in zip(padding, kernel_spans(call), strict=True)):
        return None
    return source, padding, surplus, *kernel_arguments(call)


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
    """The HTP has no fast Pad at rank 5, as before a causal convolution: pads both sides alike, then crops.

    Before: conv3d(pad(x, depth (2, 0)))
    After:  conv3d(x, padding=(2, 0, 0))[:, :, :depth]
    """
    x = aten.conv3d(x, weight, bias, stride, padding, dilation, groups)
    for axis, start in enumerate(surplus, 2):
        x = part(x, axis, start, start + out.shape[axis])
    return x
