"""Our buffers as the layers of transformers' `Cache`, for one call."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from .cache_buffers import Recurrence, RowCache, WholeCache
from .cached_attention import Attended
from .positions import Positions


class AttentionLayer(CacheLayerMixin):
    """The cache layer of an attention. It writes at `positions`, or everywhere without them.

    `seen` is the count of earlier tokens where there are no positions.
    """

    is_compileable, is_sliding = True, False

    def __init__(self, stored: Any, positions: Positions | None = None, seen: int = 0) -> None:
        CacheLayerMixin.__init__(self)
        self.keys: Any = stored.keys
        self.values: Any = stored.values
        self.is_initialized, self.stored, self._positions, self._seen = True, stored, positions, seen
        self.attended: Attended | None = None

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """Does nothing, as the buffers exist already."""
        pass

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Returns the keys and values to attend to. For our own attention it writes nothing yet."""
        positions = self._positions
        if isinstance(self.stored, RowCache) and positions:
            self.attended = Attended(self.stored, positions, *self.stored.as_stored(key_states, value_states))
            keys: Any = key_states[:, :, :1].expand(-1, -1, self.get_max_length(), -1)  # only its shape counts
            keys.attended = self.attended
            return keys, self.values
        for slots, new in ((self.keys, key_states), (self.values, value_states)):
            slots.index_copy_(2, positions.of_tokens, new) if positions else slots.copy_(new)
        return self.keys, self.values

    def store(self) -> None:
        """Writes the new rows. It comes after the call, as a later layer may attend to the same cache."""
        if attended := self.attended:
            rows = attended.rows
            rows.write(attended.positions.slots(rows.size, rows.window), attended.keys, attended.values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns the length and the offset of the mask."""
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        """Returns the count of earlier tokens."""
        return self._positions.start[0] if self._positions else self._seen

    def get_max_length(self) -> int:
        """Returns the size of the cache."""
        return self.values.shape[2]


class RecurrentLayer(LinearAttentionLayer):
    """The cache layer of a convolution or a recurrence. At position 0 its states count as zero."""

    def __init__(self, recurrence: Recurrence, positions: Positions) -> None:
        LinearAttentionLayer.__init__(self, recurrence.count)
        self._recurrence, self.cumulative_length_linear = recurrence, positions.start[0].clone()
        for name, buffer in recurrence.named_buffers():
            kind, index = _place(name)
            getattr(self, kind)[index] = torch.where(positions.start > 0, buffer, 0)
            getattr(self, f"is_{kind}_initialized")[index] = self.has_previous_state[index] = True
            if kind == "conv_states":
                self.conv_kernel_size[index] = buffer.shape[-1]

    def store(self) -> None:
        """Copies the new states to their buffers."""
        for name, buffer in self._recurrence.named_buffers():
            kind, index = _place(name)
            buffer.copy_(getattr(self, kind)[index])


def _place(name: str) -> tuple[str, int]:
    kind, _, index = name.rpartition("_")
    return kind, int(index)


class HybridLayer(AttentionLayer, RecurrentLayer):
    """The cache layer of a block that has both kinds of state."""

    def __init__(self, stored: RowCache | WholeCache, recurrence: Recurrence, positions: Positions) -> None:
        AttentionLayer.__init__(self, stored, positions)
        RecurrentLayer.__init__(self, recurrence, positions)

    def store(self) -> None:
        """Stores both kinds."""
        AttentionLayer.store(self)
        RecurrentLayer.store(self)


def layer_of(state: Any, positions: Positions) -> AttentionLayer | RecurrentLayer:
    """Returns the cache layer for a `state`, which has an "attention" cache, a "recurrence", or both."""
    if "attention" not in state:
        return RecurrentLayer(state["recurrence"], positions)
    if "recurrence" not in state:
        return AttentionLayer(state["attention"], positions)
    return HybridLayer(state["attention"], state["recurrence"], positions)
