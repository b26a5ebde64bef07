"""Where the tokens of one call stand in the text: their slots in a cache, their masks and their rotary embeddings."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._passes.rows import READ_RUN

TILE = 32  # the HTP compares a long row of integers many times faster in pieces of this length
_FILL = -1e4


class Positions:
    """The positions of one call, whose slots and masks all layers share. Rotary embeddings are offset by `shift`."""

    def __init__(self, start: Tensor, count: int, shift: int = 0) -> None:
        self.start, self.count, self.shift = start, count, shift
        self.of_tokens = start if count == 1 else torch.arange(count) + start
        self.slots, self.masks = functools.cache(self._slots), functools.cache(self._masks)

    def _slots(self, size: int, window: int | None) -> Tensor:
        """Returns where the new tokens go. The cache of a sliding window is a ring."""
        return self.of_tokens % size if window else self.of_tokens

    def _masks(self, size: int, window: int | None, groups: int, repeats: int) -> tuple[Tensor, Tensor]:
        """What to add to the scores of the cache and to those of the new tokens, for `repeats` heads in a row.

        The latter is stored for each of the `groups`, as broadcasting it would cost a barrier.
        """
        slots, tokens = torch.arange(size).view(-1, TILE), torch.arange(self.count).repeat(repeats)[:, None]
        is_visible = slots < self.start
        if window:
            newest = self.start % size
            age = newest - slots + torch.where(slots < newest, 0, size)
            reach = window - (tokens[..., None] if self.count > 1 else torch.zeros(1, dtype=torch.long))
            is_visible = torch.where(age <= self.start, age, window) < reach
        distance = tokens - torch.arange(self.count)
        new = torch.where((distance >= 0) & (distance < (window or self.count)), 0.0, _FILL).repeat(1, groups, 1, 1)
        return torch.where(is_visible, 0.0, _FILL).view(1, 1, -1, size), new


class RotaryTable(torch.nn.Module):
    """Replaces a rotary embedding module with a table of its results, which the first eager call fills.

    The position ids must have an attribute `of_call`, which is their `Positions`.
    """

    def __init__(self, rotary: torch.nn.Module, length: int) -> None:
        super().__init__()
        self.rotary, self._length = rotary, length

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Looks up the cosines and sines, or calls the module where no table fits."""
        positions: Positions | None = getattr(position_ids, "of_call", None)
        if positions is None:
            return self.rotary(x, position_ids, *args, **kwargs)
        if not hasattr(self, name := "_".join(map(str, ["table", *args, *kwargs.values()]))):
            computed = self.rotary(x, torch.arange(self._length)[None], *args, **kwargs)
            is_pair = isinstance(computed, tuple) and len(computed) == 2
            self.register_buffer(name, torch.cat(computed, -1)[0].float() if is_pair else None)
        if getattr(self, name) is None:
            return self.rotary(x, position_ids, *args, **kwargs)
        start = positions.start + positions.shift if positions.shift else positions.start
        return READ_RUN(getattr(self, name), start, positions.count)[None].chunk(2, -1)
