"""Runs a build on a target, and judges it against the model."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch.fx import Node

from .._passes.internals import tree_map_only
from .._passes.plan import Plan
from .._passes.precision import is_quantized
from .._passes.qdq import has_encodings
from .._passes.rules.shapes import FP16_MAX
from ..capture.evaluate import evaluate
from ..capture.program import Captured
from ..errors import NativeError, QnnPassesError
from ..lowering.stages import Build, Options, build
from ..targets.pte import Pte
from ..targets.target import Outputs, Target
from .compare import Comparison, Tolerance, compare
from .locate import Fault, first_sentence, locate, with_culprit
from .regions import Region, Regions

FORMAT_VERSION = 1
_TIES = 0.1  # the share of indices or flags inside a model that rounding may change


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


def run(built: Build, pte: Pte, inputs: list[Any], target: Target, locate_fault: bool = True) -> Outputs:
    """The model's outputs. After a crash, the error names the operator."""
    try:
        outputs = target.run(pte, inputs)
    except NativeError as error:
        if not locate_fault:
            raise
        raise with_culprit(
            error, built.captured, inputs, lambda part: _run_part(part, built.plan, built.options, target)
        ) from None
    del outputs[: built.captured.written_inputs]
    return outputs


def verify(
    built: Build, pte: Pte, inputs: list[Any], target: Target, limits: Tolerance, locate_fault: bool
) -> Verification:
    outputs = run(built, pte, inputs, target, locate_fault)
    comparisons = [
        compare(f"output {index}", *row, built.plan.precision, limits)
        for index, row in enumerate(_rows(built, outputs, inputs))
    ]
    fault = None
    if first_problem(comparisons) and locate_fault:
        regions = Regions(built.captured, inputs)

        def problem_of(region: Region) -> str:
            return try_region(regions, region, built.plan, built.options, target, limits).problem

        fault = locate(regions, problem_of, not is_quantized(built.plan.precision))
    return Verification(target.name, built.plan.precision, limits.total, comparisons, fault, outputs.latency_ms)


@dataclass(frozen=True)
class Trial:
    """`wrong` has the nodes whose results are, or the whole region after a crash. Without `ran`, nothing is known."""

    ran: bool
    problem: str = ""
    wrong: Sequence[Node] = ()
    on_cpu: int = 0


def try_region(
    regions: Regions, region: Region, plan: Plan, options: Options, target: Target, limits: Tolerance
) -> Trial:
    part, results = regions.cut(region)
    try:
        built, outputs = _run_part(part, plan, options, target)
    except NativeError as error:
        return Trial(True, first_sentence(error), region)
    except QnnPassesError:
        return Trial(False)
    rows = zip(results, _rows(built, outputs, part.inputs), strict=True)
    found = {node: _compare_inside(node, row, plan.precision, limits) for node, row in rows}
    on_cpu = sum(bool(each.reason) for each in built.compiled.placements)
    return Trial(True, first_problem(found.values()), [node for node in found if found[node].problem], on_cpu)


def _compare_inside(node: Node, row: Sequence[Any], precision: str, limits: Tolerance) -> Comparison:
    """On the way to an output, a mask may saturate and a near tie may fall the other way."""
    got, want, quantized = row
    if all(user.op != "output" for user in node.users) and (got.shape, got.dtype) == (want.shape, want.dtype):
        if want.is_floating_point():
            fits = want.abs() <= FP16_MAX
            got, want, quantized = (each if each is None else each.where(fits, 0) for each in row)
        elif (got != want).double().mean() < _TIES:
            got, quantized = want, None
    return compare(node.name, got, want, quantized, precision, limits)


def _run_part(part: Captured, plan: Plan, options: Options, target: Target) -> tuple[Build, Outputs]:
    built = build(part, plan, replace(options, calibration=None, memo={}))
    return built, target.run(Pte(built.compiled.buffer), part.inputs)


def _rows(built: Build, outputs: Outputs, inputs: list[Any]) -> list[tuple[Any, Any, Any]]:
    """Each output, with PyTorch's and with that of the Q/DQ model on the CPU."""
    program, first = built.captured.program, built.captured.written_inputs
    expected = evaluate(program, inputs)[first:]
    quantized_here = has_encodings(built.prepared.graph) and not has_encodings(program.graph)
    quantized = evaluate(built.prepared, inputs)[first:] if quantized_here else [None] * len(expected)
    return list(zip(outputs, expected, quantized, strict=True))


def first_problem(comparisons: Iterable[Comparison]) -> str:
    return next((f"error {each.error:.2g}, {each.problem}" for each in comparisons if each.problem), "")
