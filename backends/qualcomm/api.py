"""`lower`, and the `Lowered` program that it returns."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram

from . import targets
from ._passes import origin
from ._passes.pipeline import Pipeline
from ._passes.program import symbolic_dimensions
from ._passes.rule import Names, Rule
from .analysis.compare import Comparison, Tolerance, compare, default_tolerance
from .analysis.estimate import Estimate, estimate
from .analysis.locate import locate
from .analysis.page import render
from .analysis.report import Report, make_report
from .analysis.verification import Verification
from .errors import NativeError, QnnPassesError
from .files import write_atomically
from .lowering.build import Build, build, is_quantized, precision_of
from .lowering.capture import capture, checked_inputs, evaluate, mark_for_cpu
from .lowering.options import Options, precision_name, soc_name
from .lowering.placement import is_operator
from .targets.pte import Pte
from .targets.target import Outputs, Target

TIMEOUT = 1800.0  # seconds


class Lowered:
    """A compiled model. `buffer` holds the .pte, `report` says what runs where, and `log` is QNN's own output."""

    def __init__(self, program: ExportedProgram, inputs: list[Any], options: Options, result: Build) -> None:
        self._program, self._inputs, self._options, self._build = program, inputs, options, result
        self.buffer, self.log = result.buffer, result.log

    @functools.cached_property
    def _pte(self) -> Pte:
        return Pte(self.buffer)

    @functools.cached_property
    def report(self) -> Report:
        whole = not any(each.reason for each in self._build.placements)
        return _report(self._program, self._options, self._build, [] if whole else self._pte.missing_kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.buffer)

    def save_html(self, path: str | os.PathLike[str], verification: Verification | None = None) -> None:
        """One self-contained page of the model by module."""
        write_atomically(path, render(self.report, verification).encode())

    def run(self, *inputs: Any, target: str | Target = "simulator") -> Outputs:
        """The model's outputs as a flat list.

        `target` is "simulator", "adb[:SERIAL]", "aihub:DEVICE", an Adb or an AiHub.
        """
        flat, place = checked_inputs(self._program, inputs), self._target(target)
        try:
            return self._execute(flat, place)
        except NativeError as error:
            raise _with_culprit(error, self._program, lambda part: self._lower(part)._execute(flat, place)) from None

    def verify(
        self,
        inputs: Any = None,
        *,
        target: str | Target = "simulator",
        tolerance: float | None = None,
        htp_tolerance: float | None = None,
        locate_fault: bool = True,
    ) -> Verification:
        """Runs the program and compares each output with the original model's. `inputs` default to the example inputs.

        When an output is wrong, finds the first operator that diverges, in about log n more compilations.
        """
        flat, place = self._inputs if inputs is None else checked_inputs(self._program, inputs), self._target(target)
        limits = Tolerance(
            default_tolerance(self._options.precision).total if tolerance is None else tolerance, htp_tolerance
        )
        if not (limits.total >= 0 and (limits.htp or 0) >= 0):
            raise QnnPassesError("A tolerance must be a number that is zero or more.")
        outputs = self.run(*flat, target=place)
        comparisons = self._compare(outputs, flat, limits)

        def problem_of(part: ExportedProgram) -> str:
            try:
                lowered = self._lower(part)
                return _first_problem(lowered._compare(lowered._execute(flat, place), flat, limits))
            except NativeError as error:
                return str(error)

        problem = _first_problem(comparisons)
        fault = locate(self._program, problem_of, problem) if problem and locate_fault else None
        return Verification(place.name, self._options.precision, limits.total, comparisons, fault, outputs.latency_ms)

    def estimate(self, soc: str | None = None) -> Estimate:
        """The compiler's cycle estimate, for QCS9100 or SA8797: by default the one nearer to the chip compiled for."""
        return estimate(self._build.prepared, self._options, soc)

    def _target(self, target: str | Target) -> Target:
        place = targets.resolve(target)
        return (
            targets.Simulator(self._options.timeout, self._options.verbose)
            if place is not target and place.name == "simulator"
            else place
        )

    def _lower(self, part: ExportedProgram) -> "Lowered":
        return Lowered(part, self._inputs, self._options, build(part, self._inputs, self._options))

    def _execute(self, inputs: list[Any], target: Target) -> Outputs:
        outputs = target.run(self._pte, inputs)
        del outputs[
            : len(outputs) - len(self._program.graph_signature.user_outputs)
        ]  # inputs that the model writes to come first
        return outputs

    def _compare(self, outputs: Outputs, inputs: list[Any], limits: Tolerance) -> list[Comparison]:
        expected, prepared = evaluate(self._program, inputs), self._build.prepared
        quantized_here = is_quantized(prepared) and not is_quantized(self._program)
        quantized = evaluate(prepared, inputs) if quantized_here else [None] * len(expected)
        rows = enumerate(zip(outputs, expected, quantized, strict=True))
        return [compare(f"output {index}", *row, self._options.precision, limits) for index, row in rows]


def lower(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    soc: str | Target = "SM8650",
    precision: str = "fp16",
    *,
    calibration: Iterable[Any] | None = None,
    rules: Names = None,
    skip: Names = None,
    strategy: str = "auto",
    extra_rules: Iterable[Rule] = (),
    keep_on_cpu: str | Iterable[str] = (),
    timeout: float = TIMEOUT,
    locate_fault: bool = True,
    verbose: bool = False,
) -> Lowered:
    """Compiles a model for the HTP. The model is not changed. docs/reference.md describes each argument."""
    chosen = Pipeline.choose(rules, skip, strategy, extra_rules).rules
    options = _options(soc, precision, chosen, timeout=timeout, verbose=verbose)
    program, flat, options = _prepare(model, inputs, options, keep_on_cpu, calibration)
    try:
        return Lowered(program, flat, options, build(program, flat, options))
    except NativeError as error:
        if not locate_fault:
            raise
        raise _with_culprit(error, program, lambda part: build(part, flat, options)) from None


def check(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    soc: str | Target = "SM8650",
    precision: str = "fp16",
    *,
    rules: Names = None,
    skip: Names = None,
    strategy: str = "auto",
    extra_rules: Iterable[Rule] = (),
    keep_on_cpu: str | Iterable[str] = (),
    verbose: bool = False,
) -> Report:
    """The report that `lower` would give, without the final compile."""
    chosen = Pipeline.choose(rules, skip, strategy, extra_rules).rules
    program, flat, options = _prepare(model, inputs, _options(soc, precision, chosen, verbose=verbose), keep_on_cpu)
    return _report(program, options, build(program, flat, options, compiles=False), [])


def _options(soc: Any, precision: Any, rules: list[Rule], *, timeout: float = TIMEOUT, verbose: bool) -> Options:
    precision = precision_name(precision)
    if isinstance(soc, Target) or str(soc).strip().lower().startswith(("adb", "aihub:")):
        soc = targets.resolve(soc).soc()
    if not timeout > 0:
        raise QnnPassesError(f"timeout must be a positive number of seconds, not {timeout}.")
    return Options(soc_name(soc), precision, rules, [], timeout, verbose)


def _prepare(
    model: Any, inputs: Any, options: Options, keep_on_cpu: Any, calibration: Any = None
) -> tuple[ExportedProgram, list[Any], Options]:
    """The program, its flat inputs, and the options with what those two decide."""
    program, flat = capture(model, inputs)
    if dimensions := symbolic_dimensions(program):
        raise QnnPassesError(
            f"The HTP needs static shapes, and these are symbolic: {', '.join(dimensions)}. Export once "
            "for each size that you need."
        )
    mark_for_cpu(program, keep_on_cpu)
    precision = precision_of(program) if is_quantized(program) else options.precision
    samples = (
        [flat]
        if calibration is None or precision == "fp16"
        else [checked_inputs(program, each) for each in calibration]
    )
    if not samples:
        raise QnnPassesError(
            "calibration is empty. Give at least one tuple of inputs, or leave it out to use the example inputs."
        )
    return program, flat, dataclasses.replace(options, precision=precision, calibration=samples)


def _report(program: ExportedProgram, options: Options, result: Build, missing_kernels: list[str]) -> Report:
    origins = [origin.origin_of(node) for node in program.graph.nodes if is_operator(node) and node.users]
    return make_report(result, origins, options.soc, options.precision, missing_kernels)


def _first_problem(comparisons: list[Comparison]) -> str:
    return next((f"error {each.error:.2g}, {each.problem}" for each in comparisons if each.problem), "")


def _with_culprit(error: NativeError, program: ExportedProgram, attempt: Any) -> NativeError:
    """The same error, with the operator from which on `attempt` fails."""

    def problem_of(part: ExportedProgram) -> str:
        try:
            attempt(part)
        except NativeError as again:
            return str(again).split(". ")[0]
        except QnnPassesError:
            pass
        return ""

    fault = locate(program, problem_of, str(error).split(". ")[0])
    return NativeError(f"{error}\n{fault}", error.log) if fault else error
