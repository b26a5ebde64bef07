"""`lower` and `check`: from the user's arguments to the stages."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph

from . import targets
from ._passes import origin
from ._passes.engine.rule import Rule
from ._passes.phases import Names, select
from ._passes.plan import Plan, make_plan, modules_around
from .analysis.locate import with_culprit
from .analysis.metrics import Metric, make_goal
from .analysis.repair import TIME_LIMIT, Outcome
from .analysis.repair import repair as repaired
from .analysis.report import Report, make_report
from .analysis.search import search
from .capture.inputs import checked_samples
from .capture.program import capture
from .errors import GoalMissed, NativeError, QnnPassesError
from .lowered import Lowered
from .lowering.stages import TIMEOUT, Options, build
from .options import AUTO, check_precisions, precision_map, soc_name
from .plans import StoredPlan, check_plan, read_plan
from .quantization.samples import Samples
from .targets.target import Target

_DEFAULTS: dict[str, Any] = {"soc": "SM8650", "rules": None, "skip": None, "strategy": "auto"}


def lower(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    soc: str | Target | None = None,
    precision: str | Mapping[str, str] | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    rules: Names = None,
    skip: Names = None,
    strategy: str | None = None,
    extra_rules: Iterable[Rule] = (),
    keep_on_cpu: str | Iterable[str] = (),
    repair: bool = False,
    repair_timeout: float = TIME_LIMIT,
    metric: Metric | None = None,
    tolerance: float | None = None,
    search_timeout: float = TIME_LIMIT,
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
    default, modules = precision_map(stored.precision if precision is None else precision, stored.precision)
    chip, goal = soc_name(choice["soc"]), make_goal(metric, tolerance)
    for name, seconds in (("timeout", timeout), ("repair_timeout", repair_timeout), ("search_timeout", search_timeout)):
        if not seconds > 0:
            raise QnnPassesError(f"{name} must be a positive number of seconds, not {seconds}.")
    captured = capture(model, inputs)
    graph = captured.program.graph
    if plan is not None:
        check_plan(stored, graph)
    made = make_plan(graph, default, {**stored.modules, **modules}, [*stored.keep_on_cpu, *_one_or_many(keep_on_cpu)])
    made = replace(made, precisions=_outside(stored, graph, modules), repairs=stored.repairs, options=choice)
    check_precisions(made, chip)
    calibration = calibration if repair or made.used != {"fp16"} else None
    samples = None if calibration is None else Samples.of(checked_samples(captured.program, calibration, "calibration"))
    options = Options(chip, schedule, samples, timeout, verbose)
    if made.precision == AUTO:
        outcome = search(captured, made, options, goal, search_timeout)
        if outcome.gave_up:
            raise GoalMissed(outcome.gave_up, Lowered(replace(outcome, gave_up=""), goal))
        return Lowered(outcome, goal)
    made = replace(made, held_out=stored.held_out)
    if repair:
        outcome = repaired(captured, made, options, goal, repair_timeout)
        if outcome.gave_up:
            warnings.warn(f"Repair gave up: {outcome.gave_up}.", stacklevel=2)
        return Lowered(outcome, goal)
    try:
        return Lowered(Outcome(build(captured, made, options), None), goal)
    except NativeError as error:
        if not locate_fault:
            raise
        raise with_culprit(
            error, captured, captured.inputs, lambda part: build(part, made, options.for_parts)
        ) from None


def check(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    soc: str | Target = "SM8650",
    precision: str | Mapping[str, str] = "fp16",
    *,
    rules: Names = None,
    skip: Names = None,
    strategy: str = "auto",
    extra_rules: Iterable[Rule] = (),
    keep_on_cpu: str | Iterable[str] = (),
    verbose: bool = False,
) -> Report:
    """The report that `lower` would give, without the final compile."""
    schedule, (default, modules), chip = (
        select(rules, skip, strategy, extra_rules),
        precision_map(precision),
        _chip(soc),
    )
    if default == AUTO:
        raise QnnPassesError("precision='auto' needs the final compile. Use `lower`, or name a precision.")
    captured = capture(model, inputs)
    check_precisions(plan := make_plan(captured.program.graph, default, modules, _one_or_many(keep_on_cpu)), chip)
    return make_report(build(captured, plan, Options(chip, schedule, verbose=verbose), dry_run=True), [])


def _outside(stored: Plan, graph: Graph, modules: Mapping[str, str]) -> dict[str, str]:
    """The stored precisions of single nodes, except in the modules that the call names."""
    inside = {
        origin.record(node)["node"] for node in graph.nodes if not modules.keys().isdisjoint(modules_around(node))
    }
    return {name: each for name, each in stored.precisions.items() if name not in inside}


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [str(each) for each in (names.split(",") if isinstance(names, str) else names)]


def _one_or_many(names: str | Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _chip(soc: str | Target) -> str:
    is_device = isinstance(soc, Target) or str(soc).strip().lower().startswith(("adb", "aihub:"))
    return soc_name(targets.resolve(soc).soc() if is_device else soc)
