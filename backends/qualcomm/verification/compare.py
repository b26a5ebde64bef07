"""One output against its reference."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._passes.precision import activation_bits, weight_bits
from .._passes.rules.shapes import FP16_MAX
from ..capture.inputs import describe
from .metrics import MASK, SMALLEST_SCALE, Goal, named_loss, real
from .sense import CLEAN_DB, Finding, worst_finding

NO_REFERENCE = "PyTorch itself gives NaN for these inputs, so nothing can be compared there"
_WRONG_INTEGERS = 0.01  # the share that a quantized model may have, near ties apart


def default_tolerance(precision: str) -> float:
    """Of the largest error over the largest value, for a few operators."""
    if precision == "fp16":
        return 0.02
    return 0.1 if activation_bits(precision) != 8 and (weight_bits(precision) or 16) >= 8 else 0.3


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest error over the largest expected value; for integers, the share of elements that differ.

    When quantized, `quantization_error` is the CPU's Q/DQ model against float, and `htp_error` the HTP against it.
    `loss` is what the goal limits.
    """

    name: str
    type: str
    error: float
    max_abs_error: float
    sqnr_db: float
    quantization_error: float | None
    htp_error: float | None
    problem: str
    loss: float = 0.0

    @property
    def ok(self) -> bool:
        return not self.problem


def compare(name: str, got: Any, want: Any, quantized: Any, precision: str, goal: Goal) -> Comparison:
    """`quantized` is the output of the Q/DQ model on the CPU, or None."""
    if not isinstance(want, Tensor):
        problem = f"is {got!r}, not {want!r}" if got != want else ""
        error, sqnr = (1.0, -math.inf) if problem else (0.0, math.inf)
        return Comparison(name, describe(want), error, error, sqnr, None, None, problem, math.inf if problem else 0.0)
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
        problem = f"is {describe(got)}, not {describe(want)}"
        return Comparison(name, describe(want), math.inf, math.inf, -math.inf, None, None, problem, math.inf)
    error, largest, sqnr = _measure(got, want)
    own, added = (None, None) if quantized is None else (_measure(quantized, want)[0], _measure(got, quantized)[0])
    found = _judge(got, want, error, precision, goal)
    problem = found.problem if found.severity > goal.limit else ""
    if own is not None and added is not None:
        if problem and own > added:
            problem += ": quantization causes most of it"
        elif not problem and added > (allowed := _htp_allowance(precision, own, sqnr, goal)):
            problem = f"the HTP adds more than {allowed:.3g} to the quantized model's error"
    return Comparison(name, describe(want), error, largest, sqnr, own, added, problem, found.severity)


def _judge(got: Tensor, want: Tensor, error: float, precision: str, goal: Goal) -> Finding:
    """Its severity is the loss. A metric of the user's own sees all outputs together, elsewhere."""
    exact = not want.is_floating_point() and not want.is_complex()
    if not exact and (problem := _unusual_values(real(got), real(want), precision)):
        return Finding(math.inf, problem)
    if callable(goal.metric) or not error:
        return Finding(0.0, "")
    if goal.metric:
        return Finding(loss := named_loss(goal.metric, got, want), f"its {goal.name} is {loss:.3g}")
    if exact:
        loss = math.inf if precision == "fp16" else error / (_WRONG_INTEGERS if goal.tolerance is None else 1)
        return Finding(loss, f"{error:.1%} of its elements differ")
    if goal.tolerance is not None:
        return Finding(error, f"the error is above the tolerance of {goal.tolerance:g}")
    finite = real(want).abs() < MASK
    return worst_finding(real(got).where(finite, 0), real(want).where(finite, 0), precision != "fp16")


def _htp_allowance(precision: str, quantization_error: float, sqnr_db: float, goal: Goal) -> float:
    """Two roundings of one deep network drift apart by about as much as either is off."""
    if goal.htp is not None:
        return goal.htp
    if goal.metric or (goal.tolerance is None and sqnr_db >= CLEAN_DB):
        return math.inf
    return max(0.05 if precision.startswith("8a") else 0.02, (3 if goal.tolerance is None else 2) * quantization_error)


def _measure(got: Tensor, want: Tensor) -> tuple[float, float, float]:
    """The relative error, the absolute one and the SQNR, over the elements that should be finite."""
    exact = not want.is_floating_point() and not want.is_complex()
    finite = real(want).abs() < MASK
    signal, noise = real(want)[finite], (real(got) - real(want))[finite].abs().nan_to_num(math.inf, math.inf)
    if not noise.any():
        return 0.0, 0.0, math.inf
    largest = float(noise.max())
    relative = float((noise > 0).double().mean()) if exact else largest / max(float(signal.abs().max()), SMALLEST_SCALE)
    return relative, largest, float(10 * (signal.square().sum() / noise.square().sum()).log10())


def _unusual_values(got: Tensor, want: Tensor, precision: str) -> str:
    """The HTP saturates at twice fp16's greatest number, in place of both infinity and NaN."""
    size, is_fp16 = want.abs(), precision.startswith("fp16")
    if want.isnan().any():
        return NO_REFERENCE
    if is_fp16 and ((size > FP16_MAX) & (size < MASK)).any():
        return (
            f"fp16 overflow: PyTorch's values reach {float(size[size < MASK].max()):.3g}, and fp16 ends at {FP16_MAX:g}"
        )
    if got.isnan().any():
        return "it holds NaN"
    huge = got.abs() > (FP16_MAX if is_fp16 else MASK)
    if (huge & (size < MASK)).any():
        return "it holds infinity" + (", from an fp16 overflow on the way" if is_fp16 else "")
    ordinary = want.where(size < MASK, 0)
    beyond = got.abs() >= FP16_MAX if precision == "fp16" else (got < ordinary.min()) | (got > ordinary.max())
    if ((size >= MASK) & ~(beyond & (got.sign() == want.sign()))).any():
        return "PyTorch gives infinity where it holds an ordinary number"
    return ""
