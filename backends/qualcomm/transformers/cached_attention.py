"""Attention over a cache that is only read. transformers calls it through its attention interface.

The heads that share keys become rows of one product. The scores of the cache and of the new tokens are concatenated,
so that the cache itself is never copied.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..errors import QnnPassesError
from .cache_buffers import RowCache
from .positions import Positions

NAME = "qnn_passes"


@dataclass
class Attended:
    """What the cache hands to the attention, as the attribute `attended` of the keys that it returns."""

    rows: RowCache
    positions: Positions
    keys: Tensor  # the new ones, as the cache stores them
    values: Tensor
    is_read: bool = False
    is_shift_sensitive: bool = False  # a cap on the scores, or a sink beside them, would notice centred keys


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    """Attends to the cache and the new tokens. An encoder's attention and cross-attention are left to transformers."""
    attended: Attended | None = getattr(key, "attended", None)
    if attended is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    attended.is_read, rows, positions = True, attended.rows, attended.positions
    (_, heads, count, width), groups = query.shape, rows.keys.shape[1]

    if (window := options.get("sliding_window")) and window < rows.max_length and window != rows.window:
        raise QnnPassesError("The attention has another window than its cache.")

    def grouped(by_head: Tensor) -> Tensor:
        return by_head.reshape(1, groups, -1, by_head.shape[-1])

    attended.is_shift_sensitive = bool(options.get("softcap")) or options.get("s_aux") is not None
    factor = options.get("scaling") or width**-0.5
    queries = grouped(query) * (factor if rows.key_scale is None else rows.key_scale * factor)
    scores = [queries @ rows.keys, queries @ attended.keys]
    if (bias := options.get("position_bias")) is not None:
        scores = [scores[0] + grouped(bias), scores[1] + grouped(bias.index_select(-1, positions.of_tokens))]
    if cap := options.get("softcap"):
        scores = [(part / cap).tanh() * cap for part in scores]
    masks = positions.masks(rows.size, rows.window, groups, heads // groups)
    scores = [part + mask for part, mask in zip(scores, masks, strict=True)]
    if (sinks := options.get("s_aux")) is not None:
        scores.append(grouped(sinks[:, None, None].expand(-1, count, 1)))
    weights = torch.cat(scores, 3).softmax(3)
    result = weights[..., : rows.size] @ rows.values + weights[..., rows.size : rows.size + count] @ attended.values
    result = result if rows.value_scale is None else result * rows.value_scale
    return result.reshape(1, heads, count, -1).transpose(1, 2), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
