"""`lower` and `check`: from the user's arguments to the stages."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from . import runtime
from ._passes.engine.rule import Rule
from ._passes.phases import Names, select
from ._passes.plan import Plan
from .capture.methods import checked_calls, methods_of
from .capture.program import Captured, capture_methods
from .capture.samples import Samples
from .core.chips import Chips, chip_names, htp_fields
from .core.formats import Wanted
from .core.options import AUTO, check_precisions, precision_map
from .core.plans import StoredPlan, make_plans, read_plan
from .errors import GoalMissed, NativeError, QnnPassesError
from .lowered import Lowered
from .optimize.repair import TIME_LIMIT, Outcome
from .optimize.repair import repair as repaired
from .optimize.search import search
from .optimize.tune import tune as tuned
from .pipeline import TIMEOUT, Options, build, compiled_together, drafts
from .report.report import Report, joined, make_report, sharing_notes
from .runtime.target import Target
from .verification.locate import with_culprit
from .verification.metrics import Metric, make_goal

Model = torch.nn.Module | ExportedProgram
_DEFAULTS: dict[str, Any] = {"soc": "SM8650", "rules": None, "skip": None, "strategy": "auto"}


def lower(
    model: Model | Mapping[str, Model],
    inputs: Any = None,
    soc: str | Sequence[str] | Target | None = None,
    precision: str | Mapping[str, str] | None = None,
    *,
    shapes: Iterable[Any] | None = None,
    calibration: Iterable[Any] | None = None,
    rules: Names = None,
    skip: Names = None,
    strategy: str | None = None,
    extra_rules: Iterable[Rule] = (),
    keep_on_cpu: str | Iterable[str] = (),
    tune: bool = False,
    repair: bool = False,
    repair_timeout: float = TIME_LIMIT,
    metric: Metric | None = None,
    tolerance: float | None = None,
    search_timeout: float = TIME_LIMIT,
    plan: StoredPlan | None = None,
    share_weights: bool | None = None,
    contexts: int | None = None,
    input_format: str | Mapping[str | int, str] | None = None,
    output_format: str | Mapping[int, str] | None = None,
    htp_options: Any = None,
    vtcm_mb: int | None = None,
    shared_buffer: bool | None = None,
    timeout: float = TIMEOUT,
    locate_fault: bool = True,
    verbose: bool = False,
) -> Lowered:
    """Compiles a model for the HTP. The model is not changed. docs/reference.md describes each argument."""
    stored = Plan() if plan is None else read_plan(plan)
    given = {
        "soc": soc if soc is None else ", ".join(_chips(soc)),
        "rules": _listed(rules),
        "skip": _listed(skip),
        "strategy": strategy,
        "htp_options": None if htp_options is None else htp_fields(htp_options),
        "vtcm_mb": vtcm_mb,
        "shared_buffer": shared_buffer,
        "share_weights": share_weights,
        "contexts": contexts,
        "input_format": _plain(input_format),
        "output_format": _plain(output_format),
    }
    choice = {**_DEFAULTS, **stored.options, **{name: value for name, value in given.items() if value is not None}}
    default, modules = precision_map(stored.precision if precision is None else precision, stored.precision)
    options, goal = _options(choice, extra_rules, timeout, verbose), make_goal(metric, tolerance)
    for name, seconds in (("timeout", timeout), ("repair_timeout", repair_timeout), ("search_timeout", search_timeout)):
        if not seconds > 0:
            raise QnnPassesError(f"{name} must be a positive number of seconds, not {seconds}.")
    methods = capture_methods(methods_of(model, inputs, shapes))
    if default == AUTO and tune:
        raise QnnPassesError("Search first, and then tune its result: lower(..., plan=lowered.plan, tune=True).")
    if default == AUTO and len(methods) > 1:
        raise QnnPassesError(
            "precision='auto' searches for one method at one shape. Run it on one, and name its choices here."
        )
    plans = make_plans(methods, None if plan is None else stored, default, modules, _one_or_many(keep_on_cpu), choice)
    for each in plans:
        check_precisions(each, options.chips.weakest)
    options.formats.check([*methods.values()])
    if calibration is not None and (repair or options.formats or any(each.used != {"fp16"} for each in plans)):
        options = replace(options, calibration=Samples.of(checked_calls(methods, calibration, "calibration")))
    if tune:
        plans = [tuned(*each, options) for each in zip(methods.values(), plans, strict=True)]
    pairs, in_floats = (
        [*zip(methods.values(), plans, strict=True)],
        replace(options, formats=Wanted(), chips=options.chips.for_simulator),
    )
    if plans[0].precision == AUTO:
        outcome = search(*pairs[0], in_floats, goal, search_timeout)
        if outcome.gave_up:
            raise GoalMissed(outcome.gave_up, Lowered([replace(outcome, gave_up="")], goal))
        return Lowered(_together([outcome], options), goal)
    if repair:
        seconds = repair_timeout / len(pairs)
        outcomes = [repaired(each, own, in_floats.for_method(each.method), goal, seconds) for each, own in pairs]
        for reason in filter(None, (each.gave_up for each in outcomes)):
            warnings.warn(f"Repair gave up: {reason}.", stacklevel=2)
        return Lowered(_together(outcomes, options), goal)
    try:
        return Lowered([Outcome(each, None) for each in compiled_together(drafts(pairs, options))], goal)
    except NativeError as error:
        if not locate_fault:
            raise
        raise _explained(error, pairs, options) from None


def _options(choice: Mapping[str, Any], extra_rules: Iterable[Rule], timeout: float, verbose: bool) -> Options:
    htp, contexts = htp_fields(choice.get("htp_options", {})), choice.get("contexts", 1)
    if type(contexts) is not int or contexts < 1:
        raise QnnPassesError(f"contexts must be a whole number from 1 up, not {contexts!r}.")
    names = chip_names(choice["soc"])
    is_pooled = len(names) > 1 and bool(choice.get("share_weights"))
    return Options(
        Chips(names, htp, choice.get("vtcm_mb"), bool(choice.get("shared_buffer")), is_pooled),
        select(choice["rules"], choice["skip"], choice["strategy"], extra_rules),
        timeout=timeout,
        verbose=verbose,
        share_weights=choice.get("share_weights", True),
        contexts=contexts,
        formats=Wanted.parse(choice.get("input_format"), choice.get("output_format")),
    )


def _together(outcomes: list[Outcome], options: Options) -> list[Outcome]:
    """Repair and the search work on one method in the model's own formats. This builds the whole from their plans."""
    if len(outcomes) == 1 and not options.formats and not options.chips.pool_weights:
        return outcomes
    options = replace(options, memo=outcomes[0].build.options.memo)
    builds = compiled_together(drafts([(each.build.captured, each.build.plan) for each in outcomes], options))
    return [replace(each, build=built, verdict=None) for each, built in zip(outcomes, builds, strict=True)]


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
    soc: str | Sequence[str] | Target = "SM8650",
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
    choice = {"soc": _chips(soc), "rules": rules, "skip": skip, "strategy": strategy}
    options, (default, modules) = _options(choice, extra_rules, TIMEOUT, verbose), precision_map(precision)
    if default == AUTO:
        raise QnnPassesError("precision='auto' needs the final compile. Use `lower`, or name a precision.")
    methods = capture_methods(methods_of(model, inputs, shapes))
    plans = make_plans(methods, None, default, modules, _one_or_many(keep_on_cpu), {})
    for each in plans:
        check_precisions(each, options.chips.weakest)
    builds = compiled_together(drafts([*zip(methods.values(), plans, strict=True)], options), dry_run=True)
    return joined({each.captured.method: make_report(each, []) for each in builds}, sharing_notes(builds))


def _plain(formats: Any) -> Any:
    """As JSON gives it back."""
    return {str(key): each for key, each in formats.items()} if isinstance(formats, Mapping) else formats


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [str(each) for each in (names.split(",") if isinstance(names, str) else names)]


def _one_or_many(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _chips(soc: Any) -> tuple[str, ...]:
    is_device = isinstance(soc, Target) or str(soc).strip().lower().startswith(("adb", "aihub:"))
    return chip_names(runtime.resolve(soc).soc() if is_device else soc)
