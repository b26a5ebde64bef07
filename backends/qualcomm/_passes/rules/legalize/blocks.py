"""Layers whose weights have a scale for each block of inputs."""

from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ...precision import block_of


def _has_blocks(call: Call) -> bool:
    is_matrix = call.precision.has_blocks and call[1].dim() == 2 and call.is_static(1)
    return is_matrix and block_of(call[1].shape[1]) is not None


@builtin(aten.linear.default, when=_has_blocks)
def blockwise_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Tensor) -> Tensor:
    """With blocks, the compiler fails on a wide FullyConnected that has more outputs than inputs: convolves.

    Before: linear(x, weight)
    After:  conv2d(x as a row of pixels, weight[..., None, None])
    """
    pixels = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    return aten.conv2d(pixels, weight.reshape(*weight.shape, 1, 1), bias).permute(0, 2, 3, 1).reshape(out.shape)
