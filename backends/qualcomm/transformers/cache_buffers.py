"""What one layer keeps from call to call, in buffers of a fixed size."""

from typing import Any

import torch
from torch import Tensor

from .._passes.rows import WRITE_ROWS
from .positions import TILE

_DEVIATIONS, _HEADROOM = 4.0, 1.1
_WORTH_SCALING = 2.0  # the step of one range for all channels, over the root mean square of their own steps


class WholeCache(torch.nn.Module):
    """A cache in transformers' own layout, which a delegate reads and writes whole."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: Any, length: int | None = None) -> None:
        super().__init__()
        for name in ("keys", "values"):
            batch, heads, seen, width = getattr(layer, name).shape
            self.register_buffer(name, torch.zeros(batch, heads, length or seen, width))


class RowCache(torch.nn.Module):
    """A cache for our own attention, in which a call writes only its new rows. The keys are transposed.

    A sliding layer keeps its `window`, and room for the padding of one chunk. A quantized cache has one range for all
    channels. Where they differ much, each is divided by its own scale, and the keys are centred, which no softmax
    notices.
    """

    keys: Tensor
    values: Tensor
    key_centre: Tensor | None
    key_scale: Tensor | None
    value_scale: Tensor | None

    def __init__(self, layer: Any, max_length: int, chunk: int) -> None:
        super().__init__()
        window = getattr(layer, "sliding_window", None)
        self.max_length, self.window = max_length, window if window and window < max_length else None
        self.size = -(-min(max_length, (self.window or max_length) + chunk) // TILE) * TILE
        self.register_buffer("keys", torch.zeros(*layer.keys.shape[:2], layer.keys.shape[3], self.size))
        self.register_buffer("values", torch.zeros(*layer.values.shape[:2], self.size, layer.values.shape[3]))
        for name in ("key_centre", "key_scale", "value_scale"):
            self.register_buffer(name, None)
        self.key_limit = self.value_limit = 0.0

    def as_stored(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns new keys and values centred, scaled and transposed, as the cache holds them."""
        keys = keys if self.key_centre is None else keys - self.key_centre
        keys = keys if self.key_scale is None else keys * self.key_scale.reciprocal()
        return keys.mT, values if self.value_scale is None else values * self.value_scale.reciprocal()

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores new keys and values at those slots."""
        self.keys.copy_(WRITE_ROWS(self.keys, slots, keys, 3, self.key_limit))
        self.values.copy_(WRITE_ROWS(self.values, slots, values, 2, self.value_limit))

    def fit(self, keys: "ChannelStatistics", values: "ChannelStatistics", may_centre: bool) -> None:
        """Chooses the ranges from those of the keys and values that calibration has seen."""
        zero = torch.zeros(())
        centre = (
            keys.middle
            if may_centre and _rms(keys.reach(zero)) > _WORTH_SCALING * _rms(keys.reach(keys.middle))
            else None
        )
        self.key_centre = centre
        self.key_scale, self.key_limit = _scale_and_limit(keys.reach(zero if centre is None else centre))
        self.value_scale, self.value_limit = _scale_and_limit(values.reach(zero))


def _rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def _scale_and_limit(reach: Tensor) -> tuple[Tensor | None, float]:
    limit = max(float(reach.max()), 1e-6)
    return (reach.clamp(min=limit / 64), 1.0) if limit > _WORTH_SCALING * _rms(reach) else (None, limit)


class ChannelStatistics:
    """Running statistics over tokens, for each channel of each head."""

    def __init__(self) -> None:
        self._count, self._sum, self._squares = 0, torch.zeros(()), torch.zeros(())
        self._low, self._high = torch.full((), torch.inf), torch.full((), -torch.inf)

    def add(self, x: Tensor) -> None:
        """Takes in the keys or values of one call."""
        self._count += x.shape[2]
        self._sum, self._squares = self._sum + x.sum(2, True), self._squares + x.square().sum(2, True)
        self._low, self._high = self._low.minimum(x.amin(2, True)), self._high.maximum(x.amax(2, True))

    @property
    def middle(self) -> Tensor:
        """Halfway between the least and the greatest value."""
        return (self._low + self._high) / 2

    def reach(self, centre: Tensor) -> Tensor:
        """Returns how far from `centre` the values of other texts may lie."""
        mean = self._sum / self._count
        deviation = (self._squares / self._count - mean.square()).clamp(min=0).sqrt()
        seen = (self._high - centre).maximum(centre - self._low)
        return (_HEADROOM * seen).maximum((mean - centre).abs() + _DEVIATIONS * deviation)


class Recurrence(torch.nn.Module):
    """The last inputs of a layer's convolutions, and its recurrent states. A buffer is named as `conv_states_0`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.count = getattr(layer, "number_of_states", 0)
        for kind in ("conv_states", "recurrent_states"):
            for index, state in getattr(layer, kind, {}).items():
                if state is not None:
                    self.register_buffer(f"{kind}_{index}", torch.zeros(state.shape))
