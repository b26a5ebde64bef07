"""Operators that must fit in VTCM, the fast memory of the HTP."""

import math
from typing import Any

from torch import Tensor

from ...engine import Call, Decline, builtin
from ...internals import OpOverload
from ...ops import CONVOLUTIONS
from ..conv_geometry import TILE_DEPTH, kernel_spans


def bytes_for_each_channel(call: Call) -> int:
    """Returns what one output pixel needs of each input channel: its window, and the weights. Stock warns by the same
    sum.
    """
    sides = zip(call.x.shape[2:], call["padding"], kernel_spans(call), strict=True)
    window = math.prod(min(size + 2 * padding, span) for size, padding, span in sides)
    return (window + call[1][:, 0].numel()) * (1 if call.precision.activation_bits == 8 else 2)


def _with_piece_width(call: Call) -> tuple[Any, ...] | None:
    if call["groups"] > 1 or max(call["dilation"]) == 1 or call.x.dim() != call[1].dim():
        return None
    channels, most = call.x.shape[1], (call.hardware.vtcm_mb << 20) // bytes_for_each_channel(call)
    if channels <= most:
        return None
    if not most:
        raise Decline(f"the dilated window of one channel outgrows the {call.hardware.vtcm_mb} MB of VTCM")
    unit = TILE_DEPTH if most >= TILE_DEPTH else 1
    pieces = math.ceil(channels / (most // unit * unit))
    return math.ceil(channels / pieces / unit) * unit, *call.operands.values()


@builtin(CONVOLUTIONS, when=_with_piece_width, operands=_with_piece_width)
def dilated_conv_in_pieces(width: int, x: Tensor, weight: Tensor, bias: Any, *args: Any, op: OpOverload) -> Tensor:
    """A dilated convolution that outgrows VTCM compiles in fp16, and stops a phone's DSP: splits its input channels.

    The simulator runs it whole, so it has no reproducer. pytorch/executorch#23096 has the failure on a device.

    Before: conv2d(x, weight, dilation=d)
    After:  sum(conv2d(x[:, piece], weight[:, piece], dilation=d) for each piece)
    """
    first, *others = (
        op(x[:, start : start + width], weight[:, start : start + width], None if start else bias, *args)
        for start in range(0, x.shape[1], width)
    )
    return sum(others, first)
