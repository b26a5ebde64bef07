"""grid_sample where the HTP's own does not reach."""

import itertools
import math

import torch
from torch import Tensor

from ...engine import Decline, builtin
from ...ops import aten
from ..shapes import FP16_EXACT, indicator

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


@builtin(aten.grid_sampler.default, when=lambda call: call.rank == 5 or call[2] == CUBIC)
def grid_sample_by_gather(
    x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, *, out: Tensor
) -> Tensor:
    """The HTP's GridSample has no 3-D and no bicubic form: gathers each neighbour and weights it.

    Before: grid_sample(volume, grid)
    After:  sum(gather(volume, corner) * weight for each corner)
    """
    sizes = x.shape[2:]
    if max(sizes) > FP16_EXACT // 8:
        raise Decline(f"fp16 cannot place a sample finely enough on an axis longer than {FP16_EXACT // 8}")
    points, values = grid.reshape(x.shape[0], 1, -1, len(sizes)), x.flatten(2)
    axes = []
    for axis, size in enumerate(sizes):
        position = points[..., len(sizes) - 1 - axis] * ((size - align_corners) / 2) + (size - 1) / 2
        position = position if mode == CUBIC else _confine(position, size, padding, align_corners)
        taps = []
        for tap, weight in _taps(position, mode):
            tap = _confine(tap, size, padding, align_corners) if mode == CUBIC else tap
            inside = tap.clamp(0, size - 1)
            weight = weight * indicator(inside == tap) if padding == ZEROS else weight
            taps.append((inside.round().int() * math.prod(sizes[axis + 1 :]), weight))
        axes.append(taps)
    terms = []
    for corner in itertools.product(*axes):
        offsets, weights = zip(*corner, strict=True)
        index = sum(offsets[1:], offsets[0]).expand(-1, x.shape[1], -1)
        terms.append(values.gather(2, index) * math.prod(weights[1:], start=weights[0]))
    return sum(terms[1:], terms[0]).reshape(out.shape)


def _confine(position: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == REFLECTION and size > 1:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        shifted = position - low
        position = (shifted - (shifted / (2 * span)).round() * (2 * span)).abs() + low
    return position if padding == ZEROS else position.clamp(0, size - 1)


def _taps(position: Tensor, mode: int) -> list[tuple[Tensor, Tensor]]:
    if mode == NEAREST:
        return [(position.round(), torch.ones_like(position))]
    low = position.floor()
    t = position - low
    if mode == LINEAR:
        return [(low, 1 - t), (low + 1, t)]
    a, u = -0.75, 1 - t
    weights = [a * t * u * u, ((a + 2) * t - (a + 3)) * t * t + 1, ((a + 2) * u - (a + 3)) * u * u + 1, a * u * t * t]
    return [(low + offset, weight) for offset, weight in enumerate(weights, -1)]
