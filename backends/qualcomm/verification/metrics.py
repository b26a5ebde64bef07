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
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().double()


def _max_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).abs().max()) / max(float(want.abs().max()), SMALLEST_SCALE)


def _cosine(got: Tensor, want: Tensor) -> float:
    """Along the last axis. An image or a volume is one vector."""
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
    """A smooth "top1" of (got, want) pairs: the chance that a normal error closes the lead of a row's best score.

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
    return float(10 * (signal.square().sum() / noise.square().sum()).log10()) if noise.any() else math.inf


def percent(share: float) -> str:
    return f"{100 * share:.3g} %"


@dataclass(frozen=True)
class _Named:
    """`text` has a place for the loss and one for its limit, which `unit` prints."""

    loss: Callable[[Any, Any], float]
    over_samples: Callable[[Sequence[float]], float]
    tolerance: float
    text: str
    unit: Callable[[float], str] = "{:.3g}".format


METRICS = {
    "max_error": _Named(_max_error, max, 0.02, "the largest error is {} of the largest value (limit {})", percent),
    "cosine": _Named(_cosine, max, 0.01, "1 - cosine is {} (limit {})"),
    "kl": _Named(_kl, statistics.fmean, 0.03, "the KL divergence is {} nats (limit {} nats)"),
    "top1": _Named(_top1, statistics.fmean, 0.01, "the top-1 answer differs in {} of the rows (limit {})", percent),
    "boxes": _Named(overlap.boxes, statistics.fmean, 0.1, "{} of the boxes' scores find no match (limit {})", percent),
    "masks": _Named(overlap.masks, statistics.fmean, 0.05, "1 - mean IoU is {} (limit {})"),
}
# The metrics that take all outputs together, and what refuses outputs that they cannot see.
_CHECKS_OF_WHOLE: dict[str, Any] = {"boxes": overlap.roles_of, "masks": overlap.check_masks}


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
    def of_all_outputs(self) -> Callable[[Any, Any], Any] | None:
        """The loss, if it takes all outputs together, in the model's own structure."""
        if isinstance(self.metric, str):
            return METRICS[self.metric].loss if self.metric in _CHECKS_OF_WHOLE else None
        return self.metric

    @property
    def limit(self) -> float:
        return 1.0 if self.tolerance is None else self.tolerance

    def over_samples(self, losses: Sequence[float]) -> float:
        return (METRICS[self.metric].over_samples if isinstance(self.metric, str) else max)(losses)

    def describe(self, loss: float) -> str:
        """A loss beside its limit, with their unit."""
        if callable(self.metric):
            return f"{self.name} gives {loss:.3g} (limit {self.limit:g})"
        if self.tolerance is None:
            return f"the worst of the default checks is at {loss:.3g} times its limit"
        named = METRICS[self.metric or "max_error"]
        return named.text.format(named.unit(loss), named.unit(self.limit))

    def check_sees(self, outputs: Sequence[Any]) -> None:
        """Some metrics compare the values of a row with each other, so a row of one would pass whatever it held."""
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
    """From what the user gave."""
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
    """Of one output in floats."""
    if not want.numel():
        return 0.0
    got, want = real(got), real(want)
    if metric in ("max_error", "cosine"):
        got, want = (each.where(want.abs() < INFINITE, 0) for each in (got, want))
    return math.inf if math.isnan(loss := METRICS[metric].loss(got, want)) else loss


def own_loss(metric: Callable[[Any, Any], Any], got: Any, want: Any) -> float:
    try:
        with torch.no_grad():
            return math.inf if math.isnan(loss := float(metric(got, want))) else loss
    except Exception as error:
        raise QnnPassesError(
            f"The metric failed ({first_line(error)}). It gets the program's outputs and the model's, in the model's "
            "own structure, and must return one number."
        ) from error
