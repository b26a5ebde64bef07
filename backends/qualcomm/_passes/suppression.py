"""Non-maximum suppression among a fixed number of boxes, as an operator. rules/decompose/detection.py lowers it."""

import torch
from torch import Tensor


def _survivors(boxes: Tensor, classes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """Which boxes no better one of their class overlaps by more than `threshold`. They come from the best down."""
    sizes = torch.minimum(boxes[:, None, 2:], boxes[:, 2:]) - torch.maximum(boxes[:, None, :2], boxes[:, :2])
    shared, areas = sizes.clamp(min=0).prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    overlaps = (shared / (areas[:, None] + areas - shared) > threshold) & (classes[:, None] == classes)
    kept = valid.clone()
    for index, row in enumerate(overlaps.triu(1)):
        kept &= ~(row & kept[index])
    return kept


_suppress = torch.library.custom_op("qnn_passes::suppress", _survivors, mutates_args=())
_suppress.register_fake(lambda boxes, classes, valid, threshold: torch.empty_like(valid))
SUPPRESS = torch.ops.qnn_passes.suppress.default
