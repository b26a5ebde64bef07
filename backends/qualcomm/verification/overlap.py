"""The metrics `boxes` and `masks`. They take all outputs together, as a metric of the user's own does."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .._passes.internals import tree_leaves
from ..capture.inputs import describe
from ..errors import QnnPassesError

_LEAST_OVERLAP = 0.5  # of two boxes that are the same object
_LEAST_AREA = 0.001  # the share of an image under which a class does not count


def boxes(got: Any, want: Any) -> float:
    """Returns the share of the scores that finds no match. Two boxes of one label match by the lower score times their
    IoU.
    """
    matched = total = 0.0
    for ours, theirs in zip(_detections(tree_leaves(got)), _detections(tree_leaves(want)), strict=True):
        if (theirs[:, 2:4] < theirs[:, :2])[theirs[:, 4] > 0].any():  # so they are centres and sizes
            ours, theirs = map(_with_corners, (ours, theirs))
        overlap = _iou(ours, theirs) * (ours[:, None, 5] == theirs[:, 5])
        gains = torch.minimum(ours[:, None, 4], theirs[:, 4]) * overlap * (overlap >= _LEAST_OVERLAP)
        matched += float(gains[linear_sum_assignment(gains, maximize=True)].sum())
        total += float(ours[:, 4].sum() + theirs[:, 4].sum())
    return max(1 - 2 * matched / total, 0.0) if total else 0.0


def _detections(outputs: Sequence[Any]) -> Iterator[Tensor]:
    """Yields a table for each image, with a row of four coordinates, a score and a label for each box."""
    for coordinates, scores, labels in roles_of(outputs):
        rest = coordinates[..., 4:].unbind(-1)
        scores = rest[0] if rest else coordinates.ne(0).any(-1) if scores is None else scores
        labels = rest[1] if rest[1:] else torch.zeros(scores.shape) if labels is None else labels
        columns = coordinates[..., :4], scores[..., None].double().abs(), labels[..., None].double().round()
        yield from torch.cat(columns, -1).reshape(scores.shape[:-1].numel(), scores.shape[-1], 6)


def roles_of(outputs: Sequence[Any]) -> list[tuple[Any, Any, Any]]:
    """Sorts the outputs into boxes, each with its scores and labels or with None. It raises if an output is
    left over.
    """
    tensors = [output for output in outputs if isinstance(output, Tensor)]
    left, found = sorted(tensors, key=lambda tensor: -tensor.dim()), []

    def take(shape: Any, is_float: bool) -> Tensor | None:
        fitting = (
            n for n, tensor in enumerate(left) if tensor.shape == shape and tensor.is_floating_point() == is_float
        )
        return None if (place := next(fitting, None)) is None else left.pop(place)

    while left and left[0].is_floating_point() and left[0].dim() > 1 and left[0].shape[-1] in (4, 5, 6):
        shape, columns = (coordinates := left.pop(0)).shape[:-1], coordinates.shape[-1]
        found.append(
            (coordinates, take(shape, True) if columns < 5 else None, take(shape, False) if columns < 6 else None)
        )
    if left or not found:
        raise QnnPassesError(
            f"The metric boxes cannot see {describe(left[0]) if left else 'these outputs'}. It takes boxes as (..., N, "
            "4) with scores and labels as (..., N), or all in (..., N, 6). Use a metric of your own, or none."
        )
    return found


def _with_corners(table: Tensor) -> Tensor:
    return torch.cat([table[:, :2] - table[:, 2:4] / 2, table[:, :2] + table[:, 2:4] / 2, table[:, 4:]], 1)


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """Boxes with no area match only where they are equal."""
    sizes = torch.minimum(first[:, None, 2:4], second[:, 2:4]) - torch.maximum(first[:, None, :2], second[:, :2])
    shared, areas = sizes.clamp(min=0).prod(-1), [(table[:, 2:4] - table[:, :2]).prod(-1) for table in (first, second)]
    is_equal = (first[:, None, :4] == second[:, :4]).all(-1)
    return (shared / (areas[0][:, None] + areas[1] - shared)).nan_to_num(0).where(~is_equal, 1)


def masks(got: Any, want: Any) -> float:
    """Returns one minus the mean IoU of the classes, in the worst output."""
    losses = [0.0]
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        ours, theirs = (_classes(mask, theirs).flatten() for mask in (ours, theirs))
        names, places = torch.cat([ours, theirs, ours[ours == theirs]]).unique(return_inverse=True)
        both, shared = (part.bincount(minlength=len(names)) for part in places.tensor_split([2 * len(ours)]))
        counts = both - shared >= _LEAST_AREA * len(ours)
        losses += [1 - float((shared / (both - shared))[counts].mean())] if counts.any() else []
    return max(losses)


def _classes(mask: Tensor, like: Tensor) -> Tensor:
    """Returns each pixel's class: from labels, from scores along axis 1, or from one logit or probability."""
    if not mask.is_floating_point():
        return mask.long()
    if mask.dim() > 3 and mask.shape[1] > 1:
        return mask.argmax(1)
    return (mask > (0.5 if like.min() >= 0 and like.max() <= 1 else 0)).long()


def check_masks(outputs: Sequence[Any]) -> None:
    """Refuses an output that is no image."""
    if others := [output for output in outputs if getattr(output, "ndim", 0) < 2 or min(output.shape[-2:]) < 2]:
        way_out = "Use a metric of your own, or none."
        raise QnnPassesError(f"The metric masks cannot see {describe(others[0])}, which is no image. {way_out}")
