"""Runs an observed graph as it will be quantized, to judge a step of quantization before conversion."""

import functools
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._passes.internals import tree_leaves
from .._passes.ops import is_float
from ..capture.samples import Samples
from ..verification.metrics import named_loss
from .observed import Observed
from .observers import ChannelWeights, Use
from .sensitivity import rounds_values


class Rounder:
    """Rounds values for `Observed.runs`, with the encodings as they are now. Weights with no integers yet go to the
    nearest.
    """

    def __init__(self, observed: Observed) -> None:
        self._observed, self._stored = observed, dict[Node, Tensor]()
        self._encoding = functools.cache(lambda observer: observer.calculate_qparams())

    def __call__(self, node: Node, value: Any) -> Any:
        """Returns the node's value as its observer would round it."""
        observer = self._observed.observer(node)
        if not is_float(value) or not (rounds_values(observer) or isinstance(observer, ChannelWeights)):
            return value
        if not self._observed.is_stored(node):
            return self._rounded(observer, value)
        if node not in self._stored:
            self._stored[node] = self._rounded(
                observer, value, self._observed.integers.get(next(iter(node.users)).name)
            )
        return self._stored[node]

    def _rounded(self, observer: Any, x: Tensor, integers: Tensor | None = None) -> Tensor:
        step, zero = self._encoding(observer)
        if isinstance(observer, ChannelWeights):
            step, zero = step.reshape(-1, *[1] * (x.dim() - 1 - observer.ch_axis)), 0
            if integers is not None:
                return integers * step
        else:
            step, zero = float(step), int(zero)
        return (x / step).round_().clamp_(observer.quant_min - zero, observer.quant_max - zero).mul_(step)


class Loss(NamedTuple):
    """The loss of a rounded run. `mean` is smooth, also where the goal is "top1". `peak` is the largest
    relative error.
    """

    mean: float
    peak: float

    def is_under(self, other: "Loss") -> bool:
        """Whether the mean is lower, and the peak not much higher."""
        return self.mean < other.mean and self.peak <= 1.1 * other.peak


def _mean(losses: list[Loss]) -> Loss:
    return Loss(*map(statistics.fmean, zip(*losses or [Loss(0, 0)], strict=True)))


class LossProbe:
    """Measures the loss of rounding on a few samples, for which it holds the float model's outputs."""

    def __init__(self, observed: Observed, samples: Samples, metric: Any) -> None:
        self._samples, self._metric = samples, "kl" if metric == "top1" else metric
        self._wanted = list(observed.runs(samples.calls(), lambda _, value: value))

    def loss(self, observed: Observed) -> Loss:
        """Returns the mean loss over the samples."""
        return _mean(self.losses(observed))

    def losses(self, observed: Observed) -> list[Loss]:
        """Returns the loss of each sample."""
        results = zip(observed.runs(self._samples.calls(), Rounder(observed)), self._wanted, strict=True)
        samples = (zip(*map(tree_leaves, outputs), strict=True) for outputs in results)
        return [
            _mean([self._of_output(got, want) for got, want in pairs if isinstance(want, Tensor) and want.numel()])
            for pairs in samples
        ]

    def _of_output(self, got: Tensor, want: Tensor) -> Loss:
        if not is_float(want):
            return Loss(float((got != want).float().mean()), 0)
        if self._metric in ("kl", "cosine"):
            return Loss(named_loss(self._metric, got, want), 0)
        is_ordinary = want.abs() < Use.HUGE**2
        error, want = (torch.where(is_ordinary, values, 0).double() for values in (got - want, want))
        mean = error.square().sum() / want.square().sum().clamp(min=1e-30)
        return Loss(float(mean), float(error.abs().max() / want.abs().max().clamp(min=1e-30)))
