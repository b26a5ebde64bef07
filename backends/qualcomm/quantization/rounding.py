"""Rounds a layer's weights so that its outputs, and not the weights themselves, change least.

Each column's error is made up for by the columns not rounded yet, as in GPTQ (Frantar et al., 2022).
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .observers import LayerWeights

MOST_ROWS = 1024  # of each sample's input to a layer
_LARGEST_HESSIAN = 6144**2  # of one layer
_BATCH, _RUN = 128, 16  # columns between two large matrix products, and between two small ones
_IN_CACHE = 1 << 18  # weights
_AT_ONCE = 1 << 21  # weights, where a layer has many more outputs than inputs
_CLIPS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7, 0.6, 0.5, 0.4)
_NARROW, _SMALL = 64, 1 << 17  # weights of one output, and of a layer
_STRETCHES = 1 + torch.arange(32) / 128
_SHRINK = 0.1  # of the correlations, for each input that has no row to itself


class Moments:
    """The sums and the Hessian (X^T X) of the rows that a layer multiplies with its weights, for each group.

    A wide layer is cut into `pieces`, whose correlations with each other are ignored.
    """

    def __init__(self, groups: int, width: int) -> None:
        sizes = (size for size in range(1, width + 1) if width % size == 0)
        self.pieces = next((size for size in sizes if groups * width * (width // size) <= _LARGEST_HESSIAN), width)
        groups, width = groups * self.pieces, width // self.pieces
        self.count, self.sums, self.hessian = 0, torch.zeros(groups, width), torch.zeros(groups, width, width)

    def split(self, weight: Tensor) -> Tensor:
        """Reshapes weights with a row for each output into a matrix for each piece of each group."""
        groups, width = len(self.sums) // self.pieces, self.sums.shape[1]
        return weight.reshape(groups, -1, self.pieces, width).transpose(1, 2).flatten(0, 1)

    def join(self, pieces: Tensor) -> Tensor:
        """Undoes `split`."""
        return pieces.unflatten(0, (-1, self.pieces)).transpose(1, 2).flatten(2).flatten(0, 1)

    def grouped(self, rows: Tensor) -> Tensor:
        """Reshapes input rows into a matrix for each piece of each group."""
        return rows.float().reshape(len(rows), *self.sums.shape).transpose(0, 1).nan_to_num(0, 0, 0)

    def add(self, rows: Tensor, importance: Tensor | None = None) -> None:
        """Adds input rows, weighted by `importance`, which has a mean of 1."""
        rows = self.grouped(rows)
        weighted = rows if importance is None else rows * importance[:, None]
        self.count += rows.shape[1]
        self.sums += weighted.sum(1)
        self.hessian.baddbmm_(weighted.mT, rows)


def rows_of(x: Tensor, weight: Tensor, settings: dict[str, Any]) -> Tensor:
    """Returns some rows of a linear layer's input, or some patches of a convolution's."""
    if axes := weight.dim() - 2:
        stride, padding, dilation = ((list(settings[name]) * axes)[:axes] for name in ("stride", "padding", "dilation"))
        x = F.pad(x.reshape(-1, *x.shape[-axes - 1 :]), [amount for side in padding[::-1] for amount in (side, side)])
        for axis, size in enumerate(weight.shape[2:]):
            x = x.unfold(2 + axis, (size - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
        x = x.movedim(1, axes + 1)
    else:
        x = x.reshape(-1, x.shape[-1])
    places = x.shape[: axes + 1]
    return x[torch.unravel_index(chosen_rows(places.numel()), places)].flatten(1)


def chosen_rows(count: int) -> Tensor:
    """Returns the positions of the rows to use, which are random but the same for the same count."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST_ROWS]


@dataclass(frozen=True)
class Rounded:
    """A layer's weights as integers. `sizes` is for the observer, and `shift` what rounding adds to each output on
    average.
    """

    sizes: Tensor
    integers: Tensor
    steps: Tensor
    shift: Tensor

    @property
    def weight(self) -> Tensor:
        """The dequantized weights."""
        return self.integers * _spread(self.steps, self.integers.shape[1])


def round_weights(weight: Tensor, observer: LayerWeights, moments: Moments) -> Rounded:
    """Chooses the scales, and then the integers that change the layer's outputs least."""
    weight, top = weight.detach().float().flatten(1), observer.quant_max
    sizes, is_grouped = observer.sizes_of(weight), len(moments.sums) > moments.pieces
    rows = len(weight) if is_grouped else max(4 * weight.shape[1], _AT_ONCE // weight.shape[1])
    if top < 127:
        few = len(weight) if is_grouped else max(_IN_CACHE // weight.shape[1], 1)
        parts = zip(weight.split(few), sizes.split(few), strict=True)
        sizes = torch.cat([_clipped(*part, top, moments) for part in parts])
    elif weight.shape[1] <= _NARROW and weight.numel() <= _SMALL and sizes.shape[1] == moments.pieces == 1:
        sizes = _best_of_many_scales(weight, sizes, observer, moments)
    steps = observer.steps(sizes)
    parts = zip(weight.split(rows), steps.split(rows), strict=True)
    integers, shift = map(torch.cat, zip(*(_rounded(*part, top, moments) for part in parts), strict=True))
    return Rounded(sizes, integers, steps, shift)


def _rounded(weight: Tensor, steps: Tensor, top: int, moments: Moments) -> tuple[Tensor, Tensor]:
    weight, weight_steps = moments.split(weight), moments.split(_spread(steps, weight.shape[1]))
    integers = _compensated(weight, weight_steps, top, moments)
    shift = moments.join((integers * weight_steps - weight) @ moments.sums[..., None]).sum(1) / moments.count
    return moments.join(integers).to(torch.int8).contiguous(), shift


def _bottom(top: int) -> int:
    """Returns the least integer. Of 4 bits, the one that has no opposite is worth having."""
    return -8 if top == 7 else -top


def _spread(steps: Tensor, width: int) -> Tensor:
    return steps[..., None].expand(-1, -1, width // steps.shape[1]).flatten(1)


def _clipped(weight: Tensor, sizes: Tensor, top: int, moments: Moments) -> Tensor:
    """Returns the sizes that lose least. With few bits it pays to clip the largest weights."""
    energy = moments.join(moments.hessian.diagonal(dim1=1, dim2=2)[:, None].expand_as(moments.split(weight)))
    blocks, energy = (matrix.reshape(*sizes.shape, -1) for matrix in (weight, energy))

    def error(share: float) -> Tensor:
        step = (sizes[..., None] * share / top).clamp(min=1e-12)
        return (blocks / step).round_().clamp_(_bottom(top), top).mul_(step).sub_(blocks).square_().mul_(energy).sum(2)

    return sizes * torch.tensor(_CLIPS)[torch.stack(list(map(error, _CLIPS))).argmin(0)]


def _best_of_many_scales(weight: Tensor, sizes: Tensor, observer: LayerWeights, moments: Moments) -> Tensor:
    """Tries many scales for each channel, as a few weights cannot make up for each other's errors."""
    steps = torch.cat([moments.split(observer.steps(sizes * stretch).expand_as(weight)) for stretch in _STRETCHES], 1)
    tried = moments.split(weight).repeat(1, len(_STRETCHES), 1)
    errors = _compensated(tried, steps, observer.quant_max, moments) * steps - tried
    chance = moments.hessian.diagonal(dim1=1, dim2=2)[:, None] * (weight.shape[1] / moments.count) ** 2
    losses = ((errors @ moments.hessian + errors * chance) * errors).sum(2).unflatten(1, (len(_STRETCHES), -1))
    return sizes * _STRETCHES[losses.argmin(1)].reshape(-1, 1)


def _compensated(weight: Tensor, steps: Tensor, top: int, moments: Moments) -> Tensor:
    """The integers. Columns with large inputs go first, as the most others are left to make up for them."""
    energy, width = moments.hessian.diagonal(dim1=1, dim2=2), weight.shape[2]
    order = energy.sum(0).argsort(descending=True, stable=True)
    backward = order.flip(0)
    hessian = moments.hessian[:, backward][:, :, backward]
    # With few rows, much of a correlation is chance.
    floor = energy.mean(1, keepdim=True) * 1e-3 + 1e-20
    hessian.diagonal(dim1=1, dim2=2).mul_(1.01 + _SHRINK * width / moments.count).add_(floor)
    factor, failed = torch.linalg.cholesky_ex(hessian)
    factor = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT
    factor = factor.where(failed[:, None, None] == 0, 0).contiguous()
    columns, steps = (matrix.mT[:, order] for matrix in (weight, steps))
    integers, errors = torch.empty_like(columns), torch.zeros_like(columns)
    for start in range(0, width, _BATCH):
        batch = slice(start, start + _BATCH)
        wanted = torch.baddbmm(columns[:, batch], factor[:, batch, :start], errors[:, :start])
        for first in range(start, min(start + _BATCH, width), _RUN):
            run_of_columns, earlier = wanted[:, first - start : first - start + _RUN], slice(start, first)
            run_of_columns.baddbmm_(factor[:, first : first + _RUN, earlier], errors[:, earlier])
            for index in range(first, min(first + _RUN, width)):
                one, earlier = slice(index, index + 1), slice(first, index)
                value = torch.baddbmm(
                    run_of_columns[:, index - first, None], factor[:, one, earlier], errors[:, earlier]
                )
                integers[:, one] = value.div_(steps[:, one]).round_().clamp_(_bottom(top), top)
                errors[:, one] = columns[:, one] - value.mul_(steps[:, one])
    return integers[:, order.argsort()].mT
