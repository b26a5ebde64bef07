"""Gives up the rare extremes of an 8-bit tensor, where finer steps for all other values do the outputs more good."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from .._passes.ops import CLAMPS
from ..capture.samples import Samples
from .observed import Observed
from .observers import ActivationRange
from .sensitivity import UNSEEN, gradients
from .statistics import Histogram

Ranges = dict[ActivationRange, tuple[float, float]]
_SHARES = 2 ** -torch.arange(0, 5.01, 0.125, dtype=torch.float64)  # of each end of the range
_FEWEST_LEVELS = 32  # a tensor with fewer holds flags or counts, of which a rare one matters as much as any


def clipped_ranges(observed: Observed, samples: Samples, metric: object) -> Ranges:
    """Returns the best range for each tensor of a calibrated graph. A value counts by the square of the outputs'
    gradient.
    """
    histograms: dict[ActivationRange, Histogram] = {}
    with contextlib.suppress(RuntimeError):  # an operator with no gradient
        for values, found in gradients(observed, samples, metric, set(), 1):
            for node, gradient in found.items():
                if isinstance(observer := observed.observer(node), ActivationRange) and _may_clip(observed, node):
                    if observer not in histograms:
                        histograms[observer] = Histogram(*observer.range(8))
                    histograms[observer].add(values[node], gradient.square())
    ranges = {observer: ends for observer, histogram in histograms.items() if (ends := _best_range(histogram))}
    for group in _with_one_range(observed):
        ends, *_ = [ranges.pop(member, None) for member in group]
        ranges |= dict.fromkeys(group, ends) if ends and all(member.may_clip for member in group) else {}
    return ranges


def most_clipped(observed: Observed, ranges: Ranges, samples: Samples) -> int:
    """Returns the position of the sample that loses the greatest share of its tensors to those ranges."""
    shares = list[float]()

    def see(node: Node, value: Any) -> Any:
        if ends := ranges.get(observed.observer(node)):
            shares.append(float((value.clamp(*ends).sub_(value).norm() / value.norm()).nan_to_num()))
        return value

    totals = []
    for _ in observed.runs(samples.calls(), see):
        totals.append(sum(shares))
        shares.clear()
    return totals.index(max(totals))


def _with_one_range(observed: Observed) -> Iterable[list[ActivationRange]]:
    """Around a ReLU or a shuffle, the earliest first. Clipped apart, their values would be rounded twice."""
    groups: dict[ActivationRange, list[ActivationRange]] = {}
    for node in (node for node in observed.module.graph.nodes if node.op == "call_function"):
        ends = [*itertools.filterfalse(observed.is_stored, node.all_input_nodes), *node.users]
        observers = list(dict.fromkeys(map(observed.observer, ends)))
        if (
            len(observers) != 2
            or len(ends) != 2
            or not all(isinstance(x, ActivationRange) and x.has_values for x in observers)
        ):
            continue
        before, after = observers
        keeps_values = node.target in CLAMPS or before.ends == after.ends
        if keeps_values and after not in groups and before.range(8) == after.range(8):
            groups[after] = groups.setdefault(before, [before])
            groups[after].append(after)
    return {group[0]: group for group in groups.values()}.values()


def _may_clip(observed: Observed, node: Node) -> bool:
    observer = observed.observer(node)
    return observer.may_clip and not observed.is_stored(node) and len(set(observer.range(8))) > 1


def _best_range(histogram: Histogram) -> tuple[float, float] | None:
    weights = histogram.weights + UNSEEN * histogram.counts * (histogram.weights.sum() / histogram.counts.sum())
    if not (weights.isfinite().all() and weights.any()) or histogram.counts.count_nonzero() < _FEWEST_LEVELS:
        return None
    lows, highs = histogram.low * _SHARES, histogram.high * _SHARES
    below = (lows[:, None] - histogram.centres).clamp(min=0).square() @ weights
    above = (histogram.centres - highs[:, None]).clamp(min=0).square() @ weights
    rounding = ((highs - lows[:, None]) / 255).square() / 12 * weights.sum()
    low, high = divmod(int((rounding + below[:, None] + above).argmin()), len(_SHARES))
    return float(lows[low]), float(highs[high])
