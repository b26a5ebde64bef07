"""What a user asks of the outputs: a loss, and how much of it is tolerated."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._passes.engine.observe import INFINITE
from .._passes.ops import is_float
from ..capture.inputs import describe, has_static_shapes
from ..errors import QnnPassesError, first_line, unknown_name
from . import overlap

Metric = str | Callable[[Any, Any], Any]
SMALLEST_SCALE = 1e-3  # an output that is all but zero is not held to a finer error than fp16 gives


def real(tensor: Tensor) -> Tensor:
    """Returns the tensor in float64, with a complex number as a pair."""
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().double()


def _max_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).abs().max()) / max(float(want.abs().max()), SMALLEST_SCALE)


def _cosine(got: Tensor, want: Tensor) -> float:
    """The worst 1 - cosine along the last axis. An image or a volume is one vector."""
    got, want = (x.flatten(1) if x.dim() > 3 else torch.atleast_2d(x).flatten(0, -2) for x in (got, want))
    is_zero = (want == 0).all(1) & (got.abs().amax(1) <= SMALLEST_SCALE * want.abs().max())
    return max(float((1 - torch.cosine_similarity(got, want, 1, 1e-30)).where(~is_zero, 0).max()), 0.0)


def _kl(got: Tensor, want: Tensor) -> float:
    shares = want.softmax(-1)
    return max(float((shares * (want.log_softmax(-1) - got.log_softmax(-1))).where(shares > 0, 0).sum(-1).mean()), 0.0)


def _top1(got: Tensor, want: Tensor) -> float:
    return float((got.argmax(-1) != want.argmax(-1)).double().mean())


def _has_choice(scores: Any) -> bool:
    return is_float(scores) and scores.shape[-1:].numel() > 1


def expected_changes(pairs: Iterable[tuple[Any, Any]], further: Iterable[Any] = ()) -> float:
    """Returns a smooth estimate of "top1" from (got, want) pairs: the chance that the error closes a row's lead.

    `further` has more of the float model's scores, which show how often a lead is small.
    """
    leads, errors = [-real(want).topk(2)[0].diff().flatten() for want in filter(_has_choice, further)], []
    for got, want in (pair for pair in pairs if _has_choice(pair[1])):
        best, places = real(want).topk(2)
        leads.append(-best.diff().flatten())
        errors.append((real(got).gather(-1, places) - best).diff().flatten())
    deviation = float(torch.cat(errors).nan_to_num(0, 0, 0).square().mean().sqrt()) if errors else 0.0
    if not deviation > 0:
        return 0.0
    # A few rows hold a near tie only by chance, so the smallest leads count as spread evenly from zero.
    ordered = torch.cat(leads).nan_to_num(math.inf).sort()[0]
    count = min(round(2 * math.sqrt(len(ordered))), len(ordered))
    near = torch.special.ndtr(-torch.linspace(0, 1, 1001)[1:] * ordered[count - 1] / deviation).mean()
    return float(count * near + torch.special.ndtr(-ordered[count:] / deviation).sum()) / len(ordered)


def sqnr_db(signal: Tensor, noise: Tensor) -> float:
    """Returns the ratio of signal to noise in decibels."""
    return float(10 * (signal.square().sum() / noise.square().sum()).log10()) if noise.any() else math.inf


def percent(share: float) -> str:
    """Formats a share, as in "1.25 %"."""
    return f"{100 * share:.3g} %"


@dataclass(frozen=True)
class _BuiltinMetric:
    """A built-in metric. `text` has a place for the loss and one for its limit, which `unit` formats."""

    loss: Callable[[Any, Any], float]
    over_samples: Callable[[Sequence[float]], float]
    tolerance: float
    text: str
    unit: Callable[[float], str] = "{:.3g}".format


METRICS = {
    "max_error": _BuiltinMetric(
        _max_error, max, 0.02, "the largest error is {} of the largest value (limit {})", percent
    ),
    "cosine": _BuiltinMetric(_cosine, max, 0.01, "1 - cosine is {} (limit {})"),
    "kl": _BuiltinMetric(_kl, statistics.fmean, 0.03, "the KL divergence is {} nats (limit {} nats)"),
    "top1": _BuiltinMetric(
        _top1, statistics.fmean, 0.01, "the top-1 answer differs in {} of the rows (limit {})", percent
    ),
    "boxes": _BuiltinMetric(
        overlap.boxes, statistics.fmean, 0.1, "{} of the boxes' scores find no match (limit {})", percent
    ),
    "masks": _BuiltinMetric(overlap.masks, statistics.fmean, 0.05, "1 - mean IoU is {} (limit {})"),
}
# The metrics that take all outputs together, and what refuses outputs that they cannot see.
_CHECKS_OF_WHOLE: dict[str, Any] = {"boxes": overlap.roles_of, "masks": overlap.check_masks}


@dataclass(frozen=True)
class Goal:
    """A metric and its tolerance. With neither, the default checks judge, and the loss is the worst over its limit."""

    metric: Metric | None = None
    tolerance: float | None = None
    htp: float | None = None

    @property
    def name(self) -> str | None:
        """The metric's name, or None for the default checks."""
        return getattr(self.metric, "__name__", "metric") if callable(self.metric) else self.metric

    @property
    def of_all_outputs(self) -> Callable[[Any, Any], Any] | None:
        """The loss, if it takes all outputs together, in the model's own structure."""
        if isinstance(self.metric, str):
            return METRICS[self.metric].loss if self.metric in _CHECKS_OF_WHOLE else None
        return self.metric

    @property
    def limit(self) -> float:
        """The greatest loss that passes."""
        return 1.0 if self.tolerance is None else self.tolerance

    def over_samples(self, losses: Sequence[float]) -> float:
        """Combines the losses of the samples: by their mean or by the worst, as the metric says."""
        return (METRICS[self.metric].over_samples if isinstance(self.metric, str) else max)(losses)

    def describe(self, loss: float) -> str:
        """Returns a loss beside its limit, with their unit."""
        if callable(self.metric):
            return f"{self.name} gives {loss:.3g} (limit {self.limit:g})"
        if self.tolerance is None:
            return f"the worst of the default checks is at {loss:.3g} times its limit"
        named = METRICS[self.metric or "max_error"]
        return named.text.format(named.unit(loss), named.unit(self.limit))

    def check_sees(self, outputs: Sequence[Any]) -> None:
        """Refuses outputs that the metric cannot judge. With rows of one value, for example, "top1" would pass
        anything.
        """
        if isinstance(self.metric, str) and self.metric in _CHECKS_OF_WHOLE and has_static_shapes(outputs):
            _CHECKS_OF_WHOLE[self.metric](outputs)
        for index, output in enumerate(outputs if self.metric in ("kl", "top1", "cosine") else ()):
            is_image = self.metric == "cosine" and getattr(output, "ndim", 0) > 3
            if is_float(output) and output.shape[1 if is_image else -1 :].numel() == 1:
                raise QnnPassesError(
                    f"The metric {self.metric} cannot see output {index}, {describe(output)}, as its rows have one "
                    "value each. Use max_error, a metric of your own, or none."
                )


def make_goal(metric: Metric | None, tolerance: float | None, htp: float | None = None) -> Goal:
    """Checks the user's metric and tolerances, and fills in the metric's default tolerance."""
    if not all(limit is None or (isinstance(limit, int | float) and limit >= 0) for limit in (tolerance, htp)):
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
    """Returns a built-in metric's loss for one float output."""
    if not want.numel():
        return 0.0
    got, want = real(got), real(want)
    if metric in ("max_error", "cosine"):
        got, want = (values.where(want.abs() < INFINITE, 0) for values in (got, want))
    return math.inf if math.isnan(loss := METRICS[metric].loss(got, want)) else loss


def joint_loss(metric: Callable[[Any, Any], Any], got: Any, want: Any) -> float:
    """Calls a metric that takes all outputs together. NaN counts as infinite."""
    try:
        with torch.no_grad():
            return math.inf if math.isnan(loss := float(metric(got, want))) else loss
    except Exception as error:
        raise QnnPassesError(
            f"The metric failed ({first_line(error)}). It gets the program's outputs and the model's, in the model's "
            "own structure, and must return one number."
        ) from error
