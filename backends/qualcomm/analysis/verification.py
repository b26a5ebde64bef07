"""Runs a build on a target, and judges it against the model."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from .._passes.internals import tree_map_only
from .._passes.qdq import has_encodings
from ..capture.evaluate import evaluate
from ..capture.program import Captured
from ..errors import NativeError
from ..lowering.stages import Build, build
from ..targets.pte import Pte
from ..targets.target import Outputs, Target
from .compare import Comparison, Tolerance, compare
from .locate import Fault, locate, with_culprit

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Verification:
    """True when every output is within tolerance. `fault` is the first operator that diverges, where one was found."""

    target: str
    precision: str
    tolerance: float
    outputs: list[Comparison]
    fault: Fault | None
    latency_ms: float | None

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so that is written as a string."""
        plain = tree_map_only(float, lambda value: value if math.isfinite(value) else str(value), asdict(self))
        return {"version": FORMAT_VERSION, "ok": self.ok, **plain}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def __str__(self) -> str:
        latency = f", {self.latency_ms:.3g} ms" if self.latency_ms else ""
        lines = [
            f"{'Verified' if self.ok else 'WRONG'} on {self.target} ({self.precision}, tolerance "
            f"{self.tolerance:g}{latency})"
        ]
        for each in self.outputs:
            lines.append(
                f"  {each.name} {each.type}: error {each.error:.2g} (absolute {each.max_abs_error:.2g}), "
                f"SQNR {each.sqnr_db:.1f} dB"
            )
            if each.quantization_error is not None:
                lines.append(
                    f"    quantization causes {each.quantization_error:.2g}, the HTP adds {each.htp_error:.2g}"
                )
            lines += [f"    {each.problem}"] if each.problem else []
        return "\n".join([*lines, *([str(self.fault)] if self.fault else [])])


def run(built: Build, pte: Pte, inputs: list[Any], target: Target) -> Outputs:
    """The model's outputs. After a crash, the error names the operator."""
    try:
        return _outputs(built, pte, inputs, target)
    except NativeError as error:
        raise with_culprit(error, built.captured, lambda part: _run_part(built, part, inputs, target)) from None


def verify(
    built: Build, pte: Pte, inputs: list[Any], target: Target, limits: Tolerance, locate_fault: bool
) -> Verification:
    def problem_of(part: Captured) -> str:
        try:
            return _first_problem(_compare(*_run_part(built, part, inputs, target), inputs, limits))
        except NativeError as error:
            return str(error)

    outputs = run(built, pte, inputs, target)
    comparisons = _compare(built, outputs, inputs, limits)
    problem = _first_problem(comparisons)
    fault = locate(built.captured, problem_of, problem) if problem and locate_fault else None
    return Verification(target.name, built.plan.precision, limits.total, comparisons, fault, outputs.latency_ms)


def _outputs(built: Build, pte: Pte, inputs: list[Any], target: Target) -> Outputs:
    outputs = target.run(pte, inputs)
    del outputs[: built.captured.written_inputs]
    return outputs


def _run_part(whole: Build, part: Captured, inputs: list[Any], target: Target) -> tuple[Build, Outputs]:
    built = build(part, whole.plan, whole.options)
    return built, _outputs(built, Pte(built.compiled.buffer), inputs, target)


def _compare(built: Build, outputs: Outputs, inputs: list[Any], limits: Tolerance) -> list[Comparison]:
    program, first = built.captured.program, built.captured.written_inputs
    expected = evaluate(program, inputs)[first:]
    quantized_here = has_encodings(built.prepared.graph) and not has_encodings(program.graph)
    quantized = evaluate(built.prepared, inputs)[first:] if quantized_here else [None] * len(expected)
    rows = enumerate(zip(outputs, expected, quantized, strict=True))
    return [compare(f"output {index}", *row, built.plan.precision, limits) for index, row in rows]


def _first_problem(comparisons: list[Comparison]) -> str:
    return next((f"error {each.error:.2g}, {each.problem}" for each in comparisons if each.problem), "")
