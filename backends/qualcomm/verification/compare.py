"""One output against its reference."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._passes.engine.observe import INFINITE
from .._passes.ops import is_float
from .._passes.precision import FLOAT, Precision
from .._passes.rules.shapes import FP16_MAX
from ..capture.inputs import describe
from ..support.documents import Real
from .default_checks import CLEAN_DB, CLOSE, Finding, worst_finding
from .metrics import SMALLEST_SCALE, Goal, named_loss, percent, real, sqnr_db

NO_REFERENCE = "PyTorch itself gives NaN for these inputs, so nothing can be compared there"
# The share of integers that may differ, near ties apart: quantized, and in fp16 where they are chosen by floats.
_WRONG_INTEGERS, _WRONG_CHOICES = 0.01, 0.001
_AS_FAR_OFF = 1.5


def default_tolerance(precision: Precision) -> float:
    """Returns the limit on the largest error over the largest value, for a region of a few operators."""
    if precision == FLOAT:
        return 0.02
    return 0.1 if precision.activation_bits != 8 and (precision.weight_bits or 16) >= 8 else 0.3


@dataclass(frozen=True)
class Comparison:
    """One output against PyTorch's.

    Args:
        name: Such as "output 0".
        type: Its dtype and shape.
        error: The largest error over the largest expected value. For integers, the share of elements that differ.
        max_abs_error: The largest error.
        sqnr_db: The ratio of signal to noise, in decibels.
        quantization_error: The Q/DQ model in PyTorch against the float model, on the scale of `error`.
        htp_error: The HTP against the Q/DQ model, on the same scale.
        problem: What is wrong, or "".
        loss: The figure that the tolerance limits.
        decided_by: The check that came nearest to its limit.
        top1_agreement: The share of rows with the same greatest element, for an output that may be logits.
    """

    name: str
    type: str
    error: Real = math.inf
    max_abs_error: Real = math.inf
    sqnr_db: Real = -math.inf
    quantization_error: Real | None = None
    htp_error: Real | None = None
    problem: str = ""
    loss: Real = math.inf
    decided_by: str = ""
    top1_agreement: float | None = None

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.problem

    @property
    def is_off_by_rounding(self) -> bool:
        """Whether quantization, and not the HTP, explains the error. In a deep network the two drift apart by
        as much.
        """
        of_quantization = self.quantization_error or 0
        return of_quantization > (self.htp_error or 0) or self.error < _AS_FAR_OFF * of_quantization


def compare(
    name: str, got: Any, want: Any, quantized: Any, precision: Precision, goal: Goal, is_choice: bool = False
) -> Comparison:
    """Judges one output. `quantized` is that of the Q/DQ model, or None. `is_choice` marks integers that
    floats decide.
    """
    if not isinstance(want, Tensor):
        wrong = Comparison(name, describe(want), problem=f"it is {got!r}, not {want!r}")
        return wrong if got != want else Comparison(name, describe(want), 0.0, 0.0, math.inf, loss=0.0)
    if goal.metric == "boxes" and isinstance(got, Tensor) and got.dtype == want.dtype and got.shape != want.shape:
        return Comparison(name, describe(want), loss=0.0)  # a filter has let other boxes pass, which the metric weighs
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
        return Comparison(name, describe(want), problem=f"it is {describe(got)}, not {describe(want)}")
    error, largest, sqnr = _measure(got, want, want)
    quantized = quantized if getattr(quantized, "shape", None) == want.shape else None
    of_quantization = None if quantized is None else _measure(quantized, want, want)[0]
    added = None if quantized is None else _measure(got, quantized, want)[0]
    found = _judge(got, want, error, precision, goal, is_choice)
    problem = found.text if found.severity > goal.limit else ""
    if (
        not problem
        and of_quantization is not None
        and (added or 0) > (allowed := _htp_allowance(precision, of_quantization, sqnr, goal))
    ):
        problem = f"the HTP differs from the quantized model by {percent(added or 0)} (limit {percent(allowed)})"
    are_scores = goal.metric in ("kl", "top1") or (
        goal.metric not in ("cosine", "boxes", "masks") and want.dim() in (1, 2, 3)
    )
    agreement = 1 - named_loss("top1", got, want) if are_scores and is_float(want) and want.shape[-1] > 1 else None
    figures = error, largest, sqnr, of_quantization, added
    return Comparison(name, describe(want), *figures, problem, found.severity, found.text, agreement)


def _judge(got: Tensor, want: Tensor, error: float, precision: Precision, goal: Goal, is_choice: bool) -> Finding:
    """Returns a finding whose severity is the loss. A metric of all outputs together is computed elsewhere."""
    if not want.is_floating_point() and not want.is_complex() and not goal.of_all_outputs:
        return _judge_integers(want, error, precision, goal, is_choice)
    if problem := _unusual_values(real(got), real(want), precision):
        return Finding(math.inf, problem)
    if goal.of_all_outputs:
        return Finding(0.0, "")
    if goal.tolerance is not None or not error:
        loss = named_loss(goal.metric, got, want) if isinstance(goal.metric, str) and error else error
        return Finding(loss, (goal if goal.tolerance is not None else Goal(None, CLOSE)).describe(loss))
    finite = real(want).abs() < INFINITE
    return worst_finding(real(got).where(finite, 0), real(want).where(finite, 0), precision != FLOAT)


def _judge_integers(want: Tensor, share: float, precision: Precision, goal: Goal, is_choice: bool) -> Finding:
    limit = _WRONG_INTEGERS if precision != FLOAT else _WRONG_CHOICES * is_choice
    if goal.metric == "max_error" or not (goal.metric or limit):
        limit, loss = 0.0, share and (1.0 if goal.metric else math.inf)
    else:
        limit, loss = (limit, share / limit) if goal.tolerance is None else (goal.limit, share)
    count = f"{round(share * want.numel()):,} of {want.numel():,}"
    return Finding(loss, f"{count} elements differ, which is {percent(share)} (limit {percent(limit)})")


def _htp_allowance(precision: Precision, quantization_error: float, sqnr: float, goal: Goal) -> float:
    """Returns how far the HTP may be from the Q/DQ model. Two roundings drift apart by about as much as
    either is off.
    """
    if goal.htp is not None:
        return goal.htp
    if goal.metric or (goal.tolerance is None and sqnr >= CLEAN_DB):
        return math.inf
    least = 0.05 if precision.activation_bits == 8 else 0.02
    return max(least, (3 if goal.tolerance is None else 2) * quantization_error)


def _measure(got: Tensor, other: Tensor, want: Tensor) -> tuple[float, float, float]:
    """Returns the gap between `got` and `other`: relative to `want`, absolute and as SQNR, where `want` is finite."""
    exact = not want.is_floating_point() and not want.is_complex()
    finite = real(want).abs() < INFINITE
    signal, noise = real(want)[finite], (real(got) - real(other))[finite].abs().nan_to_num(math.inf, math.inf)
    if not noise.any():
        return 0.0, 0.0, math.inf
    largest = float(noise.max())
    relative = float((noise > 0).double().mean()) if exact else largest / max(float(signal.abs().max()), SMALLEST_SCALE)
    return relative, largest, sqnr_db(signal, noise)


def _unusual_values(got: Tensor, want: Tensor, precision: Precision) -> str:
    """Describes a NaN, an infinity or an overflow. The simulator gives twice fp16's greatest number for all three."""
    size, is_fp16 = want.abs(), not precision.is_quantized
    if want.isnan().any():
        return NO_REFERENCE
    if is_fp16 and ((size > FP16_MAX) & (size < INFINITE)).any():
        largest = float(size[size < INFINITE].max())
        return f"fp16 overflow: PyTorch's values reach {largest:.3g}, and fp16 ends at {FP16_MAX:g}"
    if got.isnan().any():
        return "it holds NaN"
    huge = got.abs() > (FP16_MAX if is_fp16 else INFINITE)
    if (huge & (size < INFINITE)).any():
        return "it holds infinity" + (", from an fp16 overflow on the way" if is_fp16 else "")
    ordinary = want.where(size < INFINITE, 0)
    beyond = got.abs() >= FP16_MAX if precision == FLOAT else (got < ordinary.min()) | (got > ordinary.max())
    if ((size >= INFINITE) & ~(beyond & (got.sign() == want.sign()))).any():
        return "PyTorch gives infinity where it holds an ordinary number"
    return ""
