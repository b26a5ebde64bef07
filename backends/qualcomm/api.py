"""`lower` and `check`: from the user's arguments to the stages."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from . import targets
from ._passes.engine.rule import Rule
from ._passes.phases import Names, select
from ._passes.plan import Plan
from .analysis.locate import with_culprit
from .analysis.metrics import Metric, make_goal
from .analysis.repair import TIME_LIMIT, Outcome, repair_methods
from .analysis.report import Report, joined, make_report, sharing_notes
from .analysis.search import search
from .capture.methods import checked_calls, methods_of
from .capture.program import Captured, capture_methods
from .errors import GoalMissed, NativeError, QnnPassesError
from .lowered import Lowered
from .lowering.stages import TIMEOUT, Options, build, compiled_together, drafts
from .options import AUTO, Chips, check_precisions, precision_map, soc_name
from .plans import StoredPlan, make_plans, read_plan
from .quantization.samples import Samples
from .targets.target import Target

Model = torch.nn.Module | ExportedProgram
_DEFAULTS: dict[str, Any] = {"soc": "SM8650", "rules": None, "skip": None, "strategy": "auto"}


def lower(
    model: Model | Mapping[str, Model],
    inputs: Any = None,
    soc: str | Target | None = None,
    precision: str | Mapping[str, str] | None = None,
    *,
    shapes: Iterable[Any] | None = None,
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
    share_weights: bool = True,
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
    methods = capture_methods(methods_of(model, inputs, shapes))
    if default == AUTO and len(methods) > 1:
        raise QnnPassesError(
            "precision='auto' searches for one method at one shape. Run it on one, and name its choices here."
        )
    plans = make_plans(methods, None if plan is None else stored, default, modules, _one_or_many(keep_on_cpu), choice)
    for each in plans:
        check_precisions(each, chip)
    calibration = calibration if repair or any(each.used != {"fp16"} for each in plans) else None
    samples = None if calibration is None else Samples.of(checked_calls(methods, calibration, "calibration"))
    options, pairs = (
        Options(Chips((chip,)), schedule, samples, timeout, verbose, share_weights),
        [*zip(methods.values(), plans, strict=True)],
    )
    if plans[0].precision == AUTO:
        outcome = search(*pairs[0], options, goal, search_timeout)
        if outcome.gave_up:
            raise GoalMissed(outcome.gave_up, Lowered([replace(outcome, gave_up="")], goal))
        return Lowered([outcome], goal)
    if repair:
        outcomes = repair_methods(pairs, options, goal, repair_timeout)
        for reason in filter(None, (each.gave_up for each in outcomes)):
            warnings.warn(f"Repair gave up: {reason}.", stacklevel=2)
        return Lowered(outcomes, goal)
    try:
        return Lowered([Outcome(each, None) for each in compiled_together(drafts(pairs, options))], goal)
    except NativeError as error:
        if not locate_fault:
            raise
        raise _explained(error, pairs, options) from None


def _explained(error: NativeError, methods: list[tuple[Captured, Plan]], options: Options) -> QnnPassesError:
    """With the operator at fault, in the first method that fails alone."""
    for captured, plan in methods:
        try:
            if len(methods) == 1:
                raise error
            build(captured, plan, options.for_method(captured.method))
        except NativeError as own:
            attempt = functools.partial(build, plan=plan, options=options.for_parts)
            return with_culprit(own, captured, captured.inputs, attempt)
    return error


def check(
    model: Model | Mapping[str, Model],
    inputs: Any = None,
    soc: str | Target = "SM8650",
    precision: str | Mapping[str, str] = "fp16",
    *,
    shapes: Iterable[Any] | None = None,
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
    methods = capture_methods(methods_of(model, inputs, shapes))
    plans = make_plans(methods, None, default, modules, _one_or_many(keep_on_cpu), {})
    for each in plans:
        check_precisions(each, chip)
    options = Options(Chips((chip,)), schedule, verbose=verbose)
    builds = compiled_together(drafts([*zip(methods.values(), plans, strict=True)], options), dry_run=True)
    return joined({each.captured.method: make_report(each, []) for each in builds}, sharing_notes(builds))


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [str(each) for each in (names.split(",") if isinstance(names, str) else names)]


def _one_or_many(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _chip(soc: str | Target) -> str:
    is_device = isinstance(soc, Target) or str(soc).strip().lower().startswith(("adb", "aihub:"))
    return soc_name(targets.resolve(soc).soc() if is_device else soc)
