"""The checks of a float output when no metric is given."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from .metrics import SMALLEST_SCALE, Goal, percent, sqnr_db
from .near_ties import near_tie

CLOSE = 0.02  # an error of this share of the largest value is right, however it is spread
_ONE_IN = 50_000  # elements may stray, if the others are clean
CLEAN_DB = 30.0
_USABLE_DB = 17.0  # a cosine of 0.99
_GAP = 16  # between the scales of two parts of one output
_WRONG_ROWS = 0.2


@dataclass(frozen=True)
class Finding:
    """The result of one check. `severity` is a figure over its limit, and so fails above 1. `text` has both."""

    severity: float
    text: str


def worst_finding(got: Tensor, want: Tensor, quantized: bool) -> Finding:
    """Runs all checks on two finite tensors, and returns the one that is nearest to failing."""
    return max(_findings(got, want, quantized), key=lambda finding: finding.severity)


def _findings(got: Tensor, want: Tensor, quantized: bool) -> Iterator[Finding]:
    yield _noise(got, want, _USABLE_DB if quantized else CLEAN_DB, 0.3 if quantized else 0.1)
    for axis in range(want.dim()):
        if part := small_part(want, axis):
            positions, scale = part
            ours, theirs = (values.index_select(axis, positions) for values in (got, want))
            found = _noise(ours, theirs, _USABLE_DB, 0.3, scale)
            where = f"{len(positions)} of the {want.shape[axis]} positions along axis {axis}"
            yield Finding(found.severity, f"{where} hold small values, and on their own scale {found.text}")
    if want.dim() in (1, 2, 3) and want.shape[-1] > 1:
        yield from _as_scores(got, want)


def _noise(got: Tensor, want: Tensor, least_db: float, largest: float, scale: float = SMALLEST_SCALE) -> Finding:
    scale, errors = max(float(want.abs().max()), scale), (got - want).abs().flatten()
    if strays := len(errors) // _ONE_IN:
        others = errors.topk(len(errors) - strays, largest=False, sorted=False).values
        errors = others if sqnr_db(want, others) >= CLEAN_DB and errors.max() <= 2 * scale else errors
    error, decibels = float(errors.max()) / scale, sqnr_db(want, errors)
    by_noise = Finding(10 ** ((least_db - decibels) / 20), f"the SQNR is {decibels:.1f} dB (at least {least_db:g} dB)")
    by_peak, by_closeness = (Finding(error / limit, Goal(None, limit).describe(error)) for limit in (largest, CLOSE))
    found = max(by_noise, by_peak, key=lambda finding: finding.severity)
    return Finding(min(found.severity, by_closeness.severity), (by_closeness if error <= CLOSE else found).text)


def small_part(want: Tensor, axis: int) -> tuple[Tensor, float] | None:
    """Returns the positions along an axis whose values are far smaller, such as scores beside boxes, and
    their scale.
    """
    slices = want.movedim(axis, 0).reshape(want.shape[axis], -1).abs()
    scales, order = slices.amax(1).sort(descending=True)
    if not len(gaps := (scales[:-1] > _GAP * scales[1:]).nonzero()):
        return None
    first = int(gaps[0]) + 1
    # A channel that is nearly dead is no part, and a few values or probabilities may be small by chance.
    if len(slices) - first < len(slices) / 50 or not scales[first]:
        return None
    are_shares = bool((want >= 0).all() and ((want.sum(axis) - 1).abs() < 1e-3).all())
    by_chance = are_shares or slices.shape[1] < 4 or float((slices[order[first:]] == 0).double().mean()) > 0.5
    return order[first:], min(float(scales[0]), 1.0) * (0.2 if by_chance else SMALLEST_SCALE)


def _as_scores(got: Tensor, want: Tensor) -> Iterator[Finding]:
    """Checks rows as logits, whose shared offset may hide an error that changes the answer."""
    regret = want.amax(-1, keepdim=True) - want.gather(-1, got.argmax(-1, keepdim=True))
    share = float((regret > near_tie(want, -1, True) + SMALLEST_SCALE * CLOSE).double().mean())
    if want.shape[-1] > 4:
        text = f"the top-1 answer differs with no near tie in {percent(share)} of the rows"
        yield Finding(share / _WRONG_ROWS, f"{text} (limit {percent(_WRONG_ROWS)})")
    signal, noise = (values - values.mean(-1, keepdim=True) for values in (want, got - want))
    decibels = sqnr_db(signal, noise)
    steps = float(noise.square().mean().sqrt() / want.abs().max().clamp(min=1)) * 255
    severity = min(10 ** ((_USABLE_DB - decibels) / 20), steps)
    text = f"the SQNR is {decibels:.1f} dB (at least {_USABLE_DB:g} dB)"
    if decibels < _USABLE_DB and steps <= 1:
        text = f"the noise is {steps:.2g} steps of 8 bits (limit 1)"
    yield Finding(severity, f"without each row's mean {text}")
