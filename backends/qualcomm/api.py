"""`lower` and `check`: from the user's arguments to the stages."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram

from . import targets
from ._passes.engine.rule import Rule
from ._passes.phases import Names, select
from ._passes.plan import make_plan
from .analysis.locate import with_culprit
from .analysis.report import Report, make_report
from .capture.inputs import checked_inputs
from .capture.program import capture
from .errors import NativeError, QnnPassesError
from .lowered import Lowered
from .lowering.stages import TIMEOUT, Options, build
from .options import precision_name, soc_name
from .targets.target import Target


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
    schedule, precision, chip = select(rules, skip, strategy, extra_rules), precision_name(precision), _chip(soc)
    if not timeout > 0:
        raise QnnPassesError(f"timeout must be a positive number of seconds, not {timeout}.")
    captured = capture(model, inputs)
    plan = make_plan(captured.program.graph, precision, keep_on_cpu)
    samples = [] if calibration is None or plan.precision == "fp16" else _samples(captured.program, calibration)
    options = Options(chip, schedule, samples, timeout, verbose)
    try:
        return Lowered(build(captured, plan, options))
    except NativeError as error:
        if not locate_fault:
            raise
        raise with_culprit(error, captured, lambda part: build(part, plan, options)) from None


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
    schedule, precision, chip = select(rules, skip, strategy, extra_rules), precision_name(precision), _chip(soc)
    captured = capture(model, inputs)
    plan = make_plan(captured.program.graph, precision, keep_on_cpu)
    return make_report(build(captured, plan, Options(chip, schedule, verbose=verbose), dry_run=True), [])


def _chip(soc: str | Target) -> str:
    is_device = isinstance(soc, Target) or str(soc).strip().lower().startswith(("adb", "aihub:"))
    return soc_name(targets.resolve(soc).soc() if is_device else soc)


def _samples(program: ExportedProgram, calibration: Iterable[Any]) -> list[list[Any]]:
    if samples := [checked_inputs(program, each) for each in calibration]:
        return samples
    raise QnnPassesError(
        "calibration is empty. Give at least one tuple of inputs, or leave it out to use the example inputs."
    )
