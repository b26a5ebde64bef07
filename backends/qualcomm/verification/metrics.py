"""What a user asks of the outputs: a loss, and how much of it is tolerated."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import QnnPassesError, first_line, unknown_name

Metric = str | Callable[[Any, Any], Any]
SMALLEST_SCALE = 1e-3  # an output that is all but zero is not held to a finer error than fp16 gives
MASK = 1e30  # beyond this a value stands for infinity, as torch.finfo().min does in an attention mask


def real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().double()


def vectors(x: Tensor) -> Tensor:
    """Along the last axis. An image or a volume is one vector."""
    return x.flatten(1) if x.dim() > 3 else torch.atleast_2d(x).flatten(0, -2)


def _max_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).abs().max()) / max(float(want.abs().max()), SMALLEST_SCALE)


def _cosine(got: Tensor, want: Tensor) -> float:
    got, want = vectors(got), vectors(want)
    is_zero = (want == 0).all(1) & (got.abs().amax(1) <= SMALLEST_SCALE * want.abs().max())
    return max(float((1 - torch.cosine_similarity(got, want, 1, 1e-30)).where(~is_zero, 0).max()), 0.0)


def _kl(got: Tensor, want: Tensor) -> float:
    shares = want.softmax(-1)
    return max(float((shares * (want.log_softmax(-1) - got.log_softmax(-1))).where(shares > 0, 0).sum(-1).mean()), 0.0)


def _top1(got: Tensor, want: Tensor) -> float:
    return float((got.argmax(-1) != want.argmax(-1)).double().mean())


@dataclass(frozen=True)
class _Named:
    loss: Callable[[Tensor, Tensor], float]
    over_samples: Callable[[Sequence[float]], float]
    tolerance: float


METRICS = {
    "max_error": _Named(_max_error, max, 0.02),
    "cosine": _Named(_cosine, max, 0.01),
    "kl": _Named(_kl, statistics.fmean, 0.03),
    "top1": _Named(_top1, statistics.fmean, 0.01),
}


@dataclass(frozen=True)
class Goal:
    """With neither a metric nor a tolerance, the default checks judge, and the loss is the worst over its limit."""

    metric: Metric | None = None
    tolerance: float | None = None
    htp: float | None = None

    @property
    def name(self) -> str | None:
        return getattr(self.metric, "__name__", "metric") if callable(self.metric) else self.metric

    @property
    def limit(self) -> float:
        return 1.0 if self.tolerance is None else self.tolerance

    def over_samples(self, losses: Sequence[float]) -> float:
        return (METRICS[self.metric].over_samples if isinstance(self.metric, str) else max)(losses)

    def __str__(self) -> str:
        return (
            f"a {self.name or 'largest error'} of {self.limit:g}"
            if self.tolerance is not None
            else "the default checks"
        )


def make_goal(metric: Metric | None, tolerance: float | None, htp: float | None = None) -> Goal:
    """From what the user gave."""
    if not all(each is None or (isinstance(each, int | float) and each >= 0) for each in (tolerance, htp)):
        raise QnnPassesError("A tolerance must be a number that is zero or more.")
    if callable(metric):
        if tolerance is None:
            raise QnnPassesError("A metric of your own needs a `tolerance`: the greatest loss that is right.")
    elif metric is not None:
        if (name := str(metric).strip().lower().replace("-", "_").replace("top_1", "top1")) not in METRICS:
            raise unknown_name("metric", metric, METRICS)
        metric, tolerance = name, METRICS[name].tolerance if tolerance is None else tolerance
    return Goal(metric, tolerance, htp)


def named_loss(metric: str, got: Tensor, want: Tensor) -> float:
    """Of one output. For integers it is the share that differs, and for `max_error` whether any does."""
    if not want.numel():
        return 0.0
    if not want.is_floating_point() and not want.is_complex():
        share = float((got != want).double().mean())
        return float(share > 0) if metric == "max_error" else share
    got, want = real(got), real(want)
    if metric in ("max_error", "cosine"):
        got, want = (each.where(want.abs() < MASK, 0) for each in (got, want))
    return _ordered(METRICS[metric].loss(got, want))


def own_loss(metric: Callable[[Any, Any], Any], got: Any, want: Any) -> float:
    try:
        with torch.no_grad():
            return _ordered(float(metric(got, want)))
    except Exception as error:
        raise QnnPassesError(
            f"The metric failed ({first_line(error)}). It gets the program's outputs and the model's, in the model's "
            "own structure, and must return one number."
        ) from error


def _ordered(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss
