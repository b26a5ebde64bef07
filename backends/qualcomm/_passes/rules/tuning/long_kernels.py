"""1-D convolutions with a long kernel, such as the one that gives wav2vec2 its positions."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ..conv_geometry import zero_padding
from ..decompose.pad import TILE
from ..shapes import channels_first, channels_last, pad_axis

_FEWEST_TAPS, _FEWEST_CHANNELS, _FEWEST_STEPS = 32, 16, 16


def _with_long_kernel(call: Call) -> tuple[Any, ...] | None:
    is_plain = call.x.dim() == 3 and call["stride"][0] == call["dilation"][0] == 1 and call.x.is_floating_point()
    if not is_plain or call.constant(1) is None or call[1].shape[2] < 2 * TILE:
        return None
    source, (margins,) = zero_padding(call)
    _, channels, taps = call[1].shape
    usually = taps >= _FEWEST_TAPS and channels >= _FEWEST_CHANNELS and call.out.shape[2] >= _FEWEST_STEPS
    if min(margins) < 0 or not call.pays("kernel_in_rows", usually and not call.quantized):
        return None
    return source, call.operand(1), call.operand("bias"), margins[0], call["groups"]


@builtin(aten.conv1d.default, when=_with_long_kernel, operands=_with_long_kernel)
def kernel_in_rows(x: Tensor, weight: Tensor, bias: Tensor | None, before: int, groups: int, *, out: Tensor) -> Tensor:
    """Folds the kernel and the signal into rows of 8 steps. Each row of the signal goes on with the next.

    Before: conv1d(x, kernel of 128)
    After:  conv2d(x in overlapping rows of 15 steps, kernel of 16 x 8)
    """
    (batch, channels, length), steps = x.shape, out.shape[2]
    kernel = pad_axis(weight, 2, 0, -weight.shape[2] % TILE).unflatten(2, (-1, TILE))
    count = math.ceil(steps / TILE) + kernel.shape[2]
    rows = pad_axis(channels_last(x), 1, before, count * TILE - before - length).reshape(batch, count, TILE, channels)
    image = channels_first(torch.cat([rows[:, :-1], rows[:, 1:, :-1]], 2))
    result = aten.conv2d(image, kernel, bias, [1, 1], [0, 0], [1, 1], groups)
    return channels_first(channels_last(result).flatten(1, 2)[:, :steps])
