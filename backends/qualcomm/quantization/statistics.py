"""What calibration learns of a tensor in one pass, in memory that does not grow with the samples."""

import torch
from torch import Tensor

_BINS = 1024


class ChannelStatistics:
    """The least and the greatest value of each channel, and its mean square."""

    def __init__(self) -> None:
        self.low = self.high = self._squares = torch.zeros(())
        self._count = 0

    def add(self, x: Tensor, axis: int) -> None:
        """Adds one value, which has its channels on `axis`."""
        x = x.detach().float().unsqueeze(0)
        others = [dim for dim in range(-x.dim(), 0) if dim != axis]
        self.low, self.high = self.low.minimum(x.amin(others)), self.high.maximum(x.amax(others))
        self._squares, self._count = self._squares + x.square().mean(others), self._count + 1

    @property
    def size(self) -> Tensor:
        """The greatest absolute value of each channel."""
        return self.high.maximum(-self.low)

    @property
    def energy(self) -> Tensor:
        """The mean square of each channel."""
        return self._squares / self._count


class Histogram:
    """How many values fall in each bin, and the sum of their weights. The outer bins take all that is beyond them."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high
        self.counts, self.weights = torch.zeros(2, _BINS, dtype=torch.float64)

    def add(self, x: Tensor, weights: Tensor) -> None:
        """Adds values with their weights."""
        bins = (x.detach().flatten() - self.low).mul_(_BINS / (self.high - self.low)).nan_to_num_()
        bins = bins.clamp_(0, _BINS - 1).short()
        self.counts += bins.bincount(minlength=_BINS)
        self.weights += bins.bincount(weights.flatten(), _BINS)

    @property
    def centres(self) -> Tensor:
        """The middle of each bin."""
        return self.low + (torch.arange(_BINS, dtype=torch.float64) + 0.5) * ((self.high - self.low) / _BINS)
