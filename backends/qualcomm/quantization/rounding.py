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
_MOST_PRODUCTS = 6144**2  # of one layer
_BATCH, _RUN = 128, 16  # columns between two large matrix products, and between two small ones
_IN_CACHE = 1 << 18  # weights
_AT_ONCE = 1 << 21  # weights, where a layer has many more outputs than inputs
_CLIPS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7, 0.6, 0.5, 0.4)
_NARROW, _SMALL = 64, 1 << 17  # weights of one output, and of a layer
_STRETCHES = 1 + torch.arange(32) / 128
_SHRINK = 0.1  # of the correlations, for each input that has no row to itself


class Moments:
    """Of the rows that a layer multiplies with its weights, for each group. A wide one is cut into `pieces`."""

    def __init__(self, groups: int, width: int) -> None:
        sizes = (each for each in range(1, width + 1) if width % each == 0)
        self.pieces = next((each for each in sizes if groups * width * (width // each) <= _MOST_PRODUCTS), width)
        groups, width = groups * self.pieces, width // self.pieces
        self.count, self.sums, self.products = 0, torch.zeros(groups, width), torch.zeros(groups, width, width)

    def split(self, weight: Tensor) -> Tensor:
        """From a row for each output, to a matrix for each piece of each group."""
        groups, width = len(self.sums) // self.pieces, self.sums.shape[1]
        return weight.reshape(groups, -1, self.pieces, width).transpose(1, 2).flatten(0, 1)

    def join(self, pieces: Tensor) -> Tensor:
        return pieces.unflatten(0, (-1, self.pieces)).transpose(1, 2).flatten(2).flatten(0, 1)

    def grouped(self, rows: Tensor) -> Tensor:
        return rows.float().reshape(len(rows), *self.sums.shape).transpose(0, 1).nan_to_num(0, 0, 0)

    def add(self, rows: Tensor, importance: Tensor | None = None) -> None:
        """`importance` has a mean of 1."""
        rows = self.grouped(rows)
        weighted = rows if importance is None else rows * importance[:, None]
        self.count += rows.shape[1]
        self.sums += weighted.sum(1)
        self.products.baddbmm_(weighted.mT, rows)


def rows_of(x: Tensor, weight: Tensor, settings: dict[str, Any]) -> Tensor:
    """Some rows of a linear layer's input, or patches of a convolution's."""
    if axes := weight.dim() - 2:
        stride, padding, dilation = ((list(settings[name]) * axes)[:axes] for name in ("stride", "padding", "dilation"))
        x = F.pad(x.reshape(-1, *x.shape[-axes - 1 :]), [each for side in padding[::-1] for each in (side, side)])
        for axis, size in enumerate(weight.shape[2:]):
            x = x.unfold(2 + axis, (size - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
        x = x.movedim(1, axes + 1)
    else:
        x = x.reshape(-1, x.shape[-1])
    places = x.shape[: axes + 1]
    return x[torch.unravel_index(chosen_rows(places.numel()), places)].flatten(1)


def chosen_rows(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST_ROWS]


@dataclass(frozen=True)
class Rounded:
    """`sizes` is for the observer. `shift` is what rounding adds to each output on average."""

    sizes: Tensor
    integers: Tensor
    steps: Tensor
    shift: Tensor

    @property
    def weight(self) -> Tensor:
        return self.integers * _spread(self.steps, self.integers.shape[1])


def round_weights(weight: Tensor, observer: LayerWeights, moments: Moments) -> Rounded:
    weight, top = weight.detach().float().flatten(1), observer.quant_max
    sizes, is_grouped = observer.sizes_of(weight), len(moments.sums) > moments.pieces
    rows = len(weight) if is_grouped else max(4 * weight.shape[1], _AT_ONCE // weight.shape[1])
    if top < 127:
        few = len(weight) if is_grouped else max(_IN_CACHE // weight.shape[1], 1)
        parts = zip(weight.split(few), sizes.split(few), strict=True)
        sizes = torch.cat([_clipped(*each, top, moments) for each in parts])
    elif weight.shape[1] <= _NARROW and weight.numel() <= _SMALL and sizes.shape[1] == moments.pieces == 1:
        sizes = _luckiest(weight, sizes, observer, moments)
    steps = observer.steps(sizes)
    parts = zip(weight.split(rows), steps.split(rows), strict=True)
    integers, shift = map(torch.cat, zip(*(_rounded(*each, top, moments) for each in parts), strict=True))
    return Rounded(sizes, integers, steps, shift)


def _rounded(weight: Tensor, steps: Tensor, top: int, moments: Moments) -> tuple[Tensor, Tensor]:
    weight, each_step = moments.split(weight), moments.split(_spread(steps, weight.shape[1]))
    integers = _compensated(weight, each_step, top, moments)
    shift = moments.join((integers * each_step - weight) @ moments.sums[..., None]).sum(1) / moments.count
    return moments.join(integers).to(torch.int8).contiguous(), shift


def _bottom(top: int) -> int:
    """Of 4 bits, the one integer that has no opposite is worth having."""
    return -8 if top == 7 else -top


def _spread(steps: Tensor, width: int) -> Tensor:
    return steps[..., None].expand(-1, -1, width // steps.shape[1]).flatten(1)


def _clipped(weight: Tensor, sizes: Tensor, top: int, moments: Moments) -> Tensor:
    """With few bits it pays to give up the largest weights."""
    energy = moments.join(moments.products.diagonal(dim1=1, dim2=2)[:, None].expand_as(moments.split(weight)))
    blocks, energy = (each.reshape(*sizes.shape, -1) for each in (weight, energy))

    def error(share: float) -> Tensor:
        step = (sizes[..., None] * share / top).clamp(min=1e-12)
        return (blocks / step).round_().clamp_(_bottom(top), top).mul_(step).sub_(blocks).square_().mul_(energy).sum(2)

    return sizes * torch.tensor(_CLIPS)[torch.stack(list(map(error, _CLIPS))).argmin(0)]


def _luckiest(weight: Tensor, sizes: Tensor, observer: LayerWeights, moments: Moments) -> Tensor:
    """A few weights cannot make up for each other's errors, so each channel tries many scales."""
    steps = torch.cat([moments.split(observer.steps(sizes * each).expand_as(weight)) for each in _STRETCHES], 1)
    tried = moments.split(weight).repeat(1, len(_STRETCHES), 1)
    errors = _compensated(tried, steps, observer.quant_max, moments) * steps - tried
    chance = moments.products.diagonal(dim1=1, dim2=2)[:, None] * (weight.shape[1] / moments.count) ** 2
    losses = ((errors @ moments.products + errors * chance) * errors).sum(2).unflatten(1, (len(_STRETCHES), -1))
    return sizes * _STRETCHES[losses.argmin(1)].reshape(-1, 1)


def _compensated(weight: Tensor, steps: Tensor, top: int, moments: Moments) -> Tensor:
    """The integers. Columns with large inputs go first, as the most others are left to make up for them."""
    energy, width = moments.products.diagonal(dim1=1, dim2=2), weight.shape[2]
    order = energy.sum(0).argsort(descending=True, stable=True)
    backward = order.flip(0)
    products = moments.products[:, backward][:, :, backward]
    # With few rows, much of a correlation is chance.
    floor = energy.mean(1, keepdim=True) * 1e-3 + 1e-20
    products.diagonal(dim1=1, dim2=2).mul_(1.01 + _SHRINK * width / moments.count).add_(floor)
    factor, failed = torch.linalg.cholesky_ex(products)
    factor = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT
    factor = factor.where(failed[:, None, None] == 0, 0).contiguous()
    columns, steps = (each.mT[:, order] for each in (weight, steps))
    integers, errors = torch.empty_like(columns), torch.zeros_like(columns)
    for start in range(0, width, _BATCH):
        batch = slice(start, start + _BATCH)
        wanted = torch.baddbmm(columns[:, batch], factor[:, batch, :start], errors[:, :start])
        for first in range(start, min(start + _BATCH, width), _RUN):
            own, earlier = wanted[:, first - start : first - start + _RUN], slice(start, first)
            own.baddbmm_(factor[:, first : first + _RUN, earlier], errors[:, earlier])
            for index in range(first, min(first + _RUN, width)):
                one, earlier = slice(index, index + 1), slice(first, index)
                value = torch.baddbmm(own[:, index - first, None], factor[:, one, earlier], errors[:, earlier])
                integers[:, one] = value.div_(steps[:, one]).round_().clamp_(_bottom(top), top)
                errors[:, one] = columns[:, one] - value.mul_(steps[:, one])
    return integers[:, order.argsort()].mT
