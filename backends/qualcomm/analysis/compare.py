"""One output against its reference."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._passes.rules.shapes import FP16_MAX
from ..capture.inputs import describe
from ..errors import QnnPassesError

_SMALLEST_SCALE = 1e-3  # an output that is all but zero is not held to a finer error than fp16 gives
_MASK = 1e30  # beyond this a value stands for infinity, as torch.finfo().min does in an attention mask


@dataclass(frozen=True)
class Tolerance:
    """Largest error over largest expected value: in `total`, and of the `htp` against the quantized model on the
    CPU.
    """

    total: float
    htp: float | None = None


def default_tolerance(precision: str) -> Tolerance:
    if precision == "fp16":
        return Tolerance(0.02)
    return Tolerance(0.3 if precision.startswith("8a") or precision.endswith(("4w", "2w")) else 0.1)


def tolerance_for(precision: str, total: float | None, htp: float | None = None) -> Tolerance:
    """From what the user gave."""
    total = default_tolerance(precision).total if total is None else total
    if not (total >= 0 and (htp or 0) >= 0):
        raise QnnPassesError("A tolerance must be a number that is zero or more.")
    return Tolerance(total, htp)


def _htp_allowance(precision: str, quantization_error: float) -> float:
    """Two roundings of one deep network drift apart by about as much as either is off."""
    return max(0.05 if precision.startswith("8a") else 0.02, 2 * quantization_error)


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest error over the largest expected value; for integers, the share of elements that differ.

    When quantized, `quantization_error` is the CPU's Q/DQ model against float, and `htp_error` the HTP against it.
    """

    name: str
    type: str
    error: float
    max_abs_error: float
    sqnr_db: float
    quantization_error: float | None
    htp_error: float | None
    problem: str

    @property
    def ok(self) -> bool:
        return not self.problem


def compare(name: str, got: Any, want: Any, quantized: Any, precision: str, tolerance: Tolerance) -> Comparison:
    """`quantized` is the output of the Q/DQ model on the CPU, or None."""
    if not isinstance(want, Tensor):
        error = float(got != want)
        return Comparison(
            name,
            describe(want),
            error,
            error,
            -math.inf if error else math.inf,
            None,
            None,
            f"is {got!r}, not {want!r}" if error else "",
        )
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
        return Comparison(
            name, describe(want), math.inf, math.inf, -math.inf, None, None, f"is {describe(got)}, not {describe(want)}"
        )
    error, largest, sqnr = _measure(got, want)
    own, added = (None, None) if quantized is None else (_measure(quantized, want)[0], _measure(got, quantized)[0])
    exact = not want.is_floating_point() and not want.is_complex()
    problem = "" if exact else _unusual_values(_real(got), _real(want), precision)
    if exact and error > (0 if precision == "fp16" else tolerance.total):
        problem = f"{error:.1%} of its elements differ"
    elif not problem and not exact and error > tolerance.total:
        blame = ": quantization causes most of it" if own is not None and added is not None and own > added else ""
        problem = f"the error is above the tolerance of {tolerance.total:g}{blame}"
    if not problem and own is not None and added is not None:
        allowed = _htp_allowance(precision, own) if tolerance.htp is None else tolerance.htp
        problem = f"the HTP adds more than {allowed:.3g} to the quantized model's error" if added > allowed else ""
    return Comparison(name, describe(want), error, largest, sqnr, own, added, problem)


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().double()


def _measure(got: Tensor, want: Tensor) -> tuple[float, float, float]:
    """The relative error, the absolute one and the SQNR, over the elements that should be finite."""
    exact = not want.is_floating_point() and not want.is_complex()
    finite = _real(want).abs() < _MASK
    signal, noise = _real(want)[finite], (_real(got) - _real(want))[finite].abs().nan_to_num(math.inf, math.inf)
    if not noise.any():
        return 0.0, 0.0, math.inf
    largest = float(noise.max())
    relative = (
        float((noise > 0).double().mean()) if exact else largest / max(float(signal.abs().max()), _SMALLEST_SCALE)
    )
    return relative, largest, float(10 * (signal.square().sum() / noise.square().sum()).log10())


def _unusual_values(got: Tensor, want: Tensor, precision: str) -> str:
    """The HTP saturates at twice fp16's greatest number, in place of both infinity and NaN."""
    size, is_fp16 = want.abs(), precision.startswith("fp16")
    if want.isnan().any():
        return "PyTorch itself gives NaN for these inputs, so nothing can be compared there"
    if is_fp16 and ((size > FP16_MAX) & (size < _MASK)).any():
        return (
            f"fp16 overflow: PyTorch's values reach {float(size[size < _MASK].max()):.3g}, and fp16 ends at "
            f"{FP16_MAX:g}"
        )
    if got.isnan().any():
        return "it holds NaN"
    huge = got.abs() > (FP16_MAX if is_fp16 else _MASK)
    if (huge & (size < _MASK)).any():
        return "it holds infinity" + (", from an fp16 overflow on the way" if is_fp16 else "")
    if ((size >= _MASK) & ~((got.abs() >= FP16_MAX) & (got.sign() == want.sign()))).any():
        return "PyTorch gives infinity where it holds an ordinary number"
    return ""
