"""Observers that know what their tensor is for."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.observers.per_block_param_observer import PerBlockParamObserver
from torch import Tensor
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver

FADED = 12.0  # a score this far under its row's greatest has a weight of 6e-6
_DEVIATIONS = 4  # of headroom in 16 bits
_FEW_VALUES = 4096  # in a smaller tensor each value counts, so it gets some headroom in 8 bits too
_BIAS_LIMIT = 2**30
_BLOCK_STEPS = 16  # a block's scale is from 1 to this many times its channel's


class _Extreme:
    """The greatest value of each sample, as running sums."""

    def __init__(self) -> None:
        self.top, self.count, self._total, self._squares = -math.inf, 0, 0.0, 0.0

    def add(self, top: float) -> None:
        self.top, self.count = max(self.top, top), self.count + 1
        self._total, self._squares = self._total + top, self._squares + top * top

    def beyond(self, deviations: float) -> float:
        """The more the samples differ, the further the next one may reach. It is at most twice the greatest."""
        deviation = math.sqrt(max(self._squares / self.count - (self._total / self.count) ** 2, 0))
        return self.top + min(deviations * deviation, max(self.top, 0))


@dataclass
class Use:
    """What the readers of a tensor can tell apart. They take all that is beyond `low` or `high` alike.

    `softmax_axis` is set if they are all softmaxes. Values beyond `sentinel` are a mask's fill: the range leaves them
    out, and reaches `depth()` further on their side, where they saturate.
    """

    low: float = -math.inf
    high: float = math.inf
    softmax_axis: int | None = None
    sentinel: float = 0.0
    depth: Callable[[], float] = lambda: FADED


class ActivationRange(MinMaxObserver):
    """The least and greatest value seen, less what no reader needs. In 16 bits it leaves room for unseen inputs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use, self._highs, self._lows, self._least_top = Use(), _Extreme(), _Extreme(), _Extreme()
        self._is_small = False

    def forward(self, x_orig: Tensor) -> Tensor:
        x, use = x_orig.detach(), self.use
        if not x.numel():
            return x_orig
        if use.softmax_axis is not None:
            tops = x.amax(use.softmax_axis)
            tops = tops[tops > use.sentinel / 2] if use.sentinel < 0 else tops
            self._least_top.add(-float(tops.min()) if tops.numel() else 0.0)
        if use.sentinel:
            x = x.where(x / use.sentinel < 0.5, 0)
        low, high = map(float, x.aminmax())
        if not math.isfinite(high - low):
            low, high = map(float, x.nan_to_num(0, 0, 0).aminmax())
        self._lows.add(-low)
        self._highs.add(high)
        self._is_small = x.numel() <= _FEW_VALUES
        self.min_val.fill_(-self._lows.top)
        self.max_val.fill_(self._highs.top)
        return x_orig

    @property
    def spread(self) -> float:
        return max(self._highs.top, 0) + max(self._lows.top, 0)

    def range(self, bits: int) -> tuple[float, float]:
        def end(extreme: _Extreme) -> float:
            return extreme.beyond(_DEVIATIONS if bits > 8 else self._is_small)

        low, high, use = -end(self._lows), end(self._highs), self.use
        if use.sentinel:
            low, high = (low - use.depth(), high) if use.sentinel < 0 else (low, high + use.depth())
        if self._least_top.count:
            low = max(low, -end(self._least_top) - FADED)
        return min(max(low, use.low), use.high, 0), max(min(high, use.high), use.low, 0)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self._highs.count:
            return super().calculate_qparams()
        low, high = self.range((self.quant_max - self.quant_min).bit_length())
        return self._calculate_qparams(torch.tensor(low), torch.tensor(high))


class BiasRange(MinMaxObserver):
    """Leaves one bit of 32 unused. In floats the greatest int32 rounds up, so that the largest bias would change sign."""

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        step, zero = super().calculate_qparams()
        return step * 2, zero


class LayerWeights:
    """The scales of a layer's weights, never so fine that a bias overflows: its step is theirs times the input's.

    `readers` has the observer of each layer's input, with its bias. `sizes` are the magnitudes to which the greatest
    integer is set, a row for each channel and a column for each block.
    """

    quant_max: int
    readers: list[tuple[Any, Callable[[], Tensor]]]
    sizes: Tensor | None = None
    block: int | None = None

    def sizes_of(self, rows: Tensor) -> Tensor:
        return rows.detach().abs().reshape(len(rows), -1, self.block or rows[0].numel()).amax(2)

    def steps(self, sizes: Tensor) -> Tensor:
        finest = torch.full([len(sizes), 1], 1e-12)
        for source, bias in self.readers:
            needed = bias().detach().abs().reshape(-1, len(sizes)).amax(0) / (
                source.calculate_qparams()[0] * _BIAS_LIMIT
            )
            finest = finest.maximum(needed[:, None])
        steps = sizes / self.quant_max
        if steps.shape[1] == 1:
            return steps.maximum(finest)
        unit = (steps.amax(1, keepdim=True) / _BLOCK_STEPS).maximum(finest)
        multiples = (steps / unit - 1e-3).ceil().clamp(1, _BLOCK_STEPS)
        # The backend finds the unit again from the greatest block.
        return multiples.scatter(1, steps.argmax(1, keepdim=True), _BLOCK_STEPS) * unit


class ChannelWeights(LayerWeights, PerChannelMinMaxObserver):
    def with_bits(self, bits: int) -> "ChannelWeights":
        other = copy.copy(self)
        other.quant_max = 2 ** (bits - 1) - 1
        return other

    def forward(self, x_orig: Tensor) -> Tensor:
        if self.sizes is None:
            self.sizes = self.sizes_of(x_orig.movedim(self.ch_axis, 0))
        return x_orig

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if self.sizes is None:
            return super().calculate_qparams()
        return self.steps(self.sizes)[:, 0].float(), torch.zeros(len(self.sizes), dtype=torch.int64)


class BlockWeights(LayerWeights, PerBlockParamObserver):
    """Stock rounds a block's scale after the weights were rounded with it."""

    def forward(self, input: Tensor) -> Tensor:
        if self.sizes is None:
            self.original_dtype, self.block = input.dtype, math.prod(self.block_size)
            self.sizes = self.sizes_of(input)
        return input

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        assert self.sizes is not None
        steps = self.steps(self.sizes).float()
        return steps, torch.zeros(steps.shape, dtype=torch.int32)
