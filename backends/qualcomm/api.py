"""`lower` and `check`: from the user's arguments to the stages."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from . import targets
from ._passes.engine.rule import Rule
from ._passes.phases import Names, select
from ._passes.plan import Plan, make_plan
from .analysis.compare import tolerance_for
from .analysis.locate import with_culprit
from .analysis.repair import TIME_LIMIT, Outcome
from .analysis.repair import repair as repaired
from .analysis.report import Report, make_report
from .capture.inputs import checked_inputs
from .capture.program import capture
from .errors import NativeError, QnnPassesError
from .lowered import Lowered
from .lowering.stages import TIMEOUT, Options, build
from .options import precision_map, soc_name
from .plans import StoredPlan, check_plan, read_plan
from .quantization.samples import Samples
from .targets.target import Target

_DEFAULTS: dict[str, Any] = {"soc": "SM8650", "rules": None, "skip": None, "strategy": "auto"}


def lower(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    soc: str | Target | None = None,
    precision: str | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    rules: Names = None,
    skip: Names = None,
    strategy: str | None = None,
    extra_rules: Iterable[Rule] = (),
    keep_on_cpu: str | Iterable[str] = (),
    repair: bool = False,
    repair_timeout: float = TIME_LIMIT,
    tolerance: float | None = None,
    plan: StoredPlan | None = None,
    timeout: float = TIMEOUT,
    locate_fault: bool = True,
    verbose: bool = False,
) -> Lowered:
    """Compiles a model for the HTP. The model is not changed. docs/reference.md describes each argument."""
    stored = Plan() if plan is None else read_plan(plan)
    given = {
        "soc": soc if soc is None else _chip(soc),
        "rules": _listed(rules),
        "skip": _listed(skip),
        "strategy": strategy,
    }
    choice = {**_DEFAULTS, **stored.options, **{name: value for name, value in given.items() if value is not None}}
    schedule = select(choice["rules"], choice["skip"], choice["strategy"], extra_rules)
    (precision, modules), chip = precision_map(stored.precision if precision is None else precision), soc_name(choice["soc"])
    for name, seconds in (("timeout", timeout), ("repair_timeout", repair_timeout)):
        if not seconds > 0:
            raise QnnPassesError(f"{name} must be a positive number of seconds, not {seconds}.")
    captured = capture(model, inputs)
    if plan is not None:
        check_plan(stored, captured.program.graph)
    made = make_plan(captured.program.graph, precision, {**stored.modules, **modules}, [*stored.keep_on_cpu, *_one_or_many(keep_on_cpu)])
    made = replace(made, precisions=stored.precisions, repairs=stored.repairs, options=choice)
    samples = None if calibration is None or made.used == {"fp16"} else _samples(captured.program, calibration)
    options, limits = Options(chip, schedule, samples, timeout, verbose), tolerance_for(made.precision, tolerance)
    if repair:
        outcome = repaired(captured, made, options, limits, repair_timeout)
        if outcome.gave_up:
            warnings.warn(f"Repair gave up: {outcome.gave_up}.", stacklevel=2)
        return Lowered(outcome)
    try:
        return Lowered(Outcome(build(captured, made, options), None))
    except NativeError as error:
        if not locate_fault:
            raise
        alone = replace(options, calibration=None, memo={})
        raise with_culprit(error, captured, captured.inputs, lambda part: build(part, made, alone)) from None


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
    schedule, precision, chip = select(rules, skip, strategy, extra_rules), precision_map(precision), _chip(soc)
    captured = capture(model, inputs)
    plan = make_plan(captured.program.graph, *precision, _one_or_many(keep_on_cpu))
    return make_report(build(captured, plan, Options(chip, schedule, verbose=verbose), dry_run=True), [])


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [str(each) for each in (names.split(",") if isinstance(names, str) else names)]


def _one_or_many(names: str | Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _chip(soc: str | Target) -> str:
    is_device = isinstance(soc, Target) or str(soc).strip().lower().startswith(("adb", "aihub:"))
    return soc_name(targets.resolve(soc).soc() if is_device else soc)


def _samples(program: ExportedProgram, calibration: Iterable[Any]) -> Samples:
    if isinstance(calibration, Mapping):  # one batch, whose keys are not samples
        calibration = [calibration]
    if samples := Samples.of(checked_inputs(program, each) for each in calibration):
        return samples
    raise QnnPassesError(
        "calibration is empty. Give at least one tuple of inputs, or leave it out to use the example inputs."
    )
