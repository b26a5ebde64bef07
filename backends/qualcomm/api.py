"""The public functions: `lower`, `check` and `verify`."""

import functools
import inspect
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from pydantic import ValidationError
from torch.export import ExportedProgram

from . import runtime
from ._passes.phases import select
from ._passes.plan import Plan
from .backend.compiler import compile_job
from .capture.inputs import own_copy
from .capture.program import Program, capture, resized
from .config import Config, FileOptions
from .core.chips import Chips, chip_names, htp_fields
from .core.dataset import Dataset
from .core.formats import RequestedFormats
from .core.normalization import with_normalization
from .core.plans import StoredPlan, first_plan, is_auto, read_plan
from .errors import GoalMissed, NativeError, QnnPassesError, unknown_name
from .lowered import Lowered
from .optimize.repair import confirm, repair
from .optimize.search import search
from .optimize.tune import tune
from .pipeline import Evaluator
from .report.assemble import make_report
from .report.report import Report
from .result import Result, cached
from .runtime.executable import Executable
from .runtime.pte import Pte
from .runtime.session import read_pte
from .runtime.target import Target
from .support.documents import first_problem
from .verification.judge import Judge
from .verification.metrics import Metric, make_goal
from .verification.trials import name_culprit
from .verification.verdict import Verification

Model = torch.nn.Module | ExportedProgram | Mapping[str, Any]
Soc = str | Sequence[str] | Target | None
PrecisionOption = str | Mapping[str, str] | None  # one precision, or one for each module path
Items = Iterable[Any] | None
F = TypeVar("F", bound=Callable[..., Any])
FROM_EXAMPLES: Any = object()  # as `calibration`, where only the cost is wanted and not the numbers


def _with_options(function: F) -> F:
    """Shows the fields of Config in place of `**options`, with their docs, to `help` and to editors that inspect."""
    *named, _ = (signature := inspect.signature(function)).parameters.values()
    for name, field in Config.model_fields.items():
        if name not in signature.parameters:
            kind = inspect.Parameter.KEYWORD_ONLY
            named.append(inspect.Parameter(name, kind, default=field.default, annotation=field.annotation))
    described = "".join(inspect.cleandoc(part.__doc__ or "").partition("Args:")[2] for part in (FileOptions, Config))
    entries = re.findall(r"\n    (\w+)(:.*(?:\n        .*)*)", described)
    added = [f"    {name}{text}" for name, text in entries if name not in signature.parameters]
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *added])
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return function


@_with_options
def lower(
    model: Model,
    inputs: Any = None,
    soc: Soc = None,
    precision: PrecisionOption = None,
    *,
    shapes: Items = None,
    calibration: Items = None,
    samples: Items = None,
    plan: StoredPlan | None = None,
    **options: Any,
) -> Lowered:
    """Compiles a model for the HTP, verifies the file on the simulator, and repairs what is wrong.

    The model is not changed. If the file stays wrong, it raises a QnnPassesError whose `nearest` is the best build.

    Args:
        model: An `nn.Module` in eval mode, a module from `convert_pt2e`, or an `ExportedProgram`. A mapping from names
            to models gives a file with several methods.
        inputs: A tuple of example inputs, or a mapping of keywords. An `ExportedProgram` brings its own.
        soc: The chip in any letter case, a list of chips, or a device to ask: "adb" or "aihub:DEVICE". None means
            SM8650.
        precision: "fp16", "16a8w", "8a8w" or another of ExecuTorch's precisions, a mapping from module paths to those,
            or "auto". None means "fp16".
        shapes: More inputs or shapes to compile. Each becomes a method.
        calibration: Real inputs, from which the ranges of integers come. Quantizing needs them.
        samples: The inputs on which the file is verified. None means the examples and a few calibration samples.
        plan: A `Plan`, its JSON or the path of that, to build again. Other arguments override it.
    """
    stored = None if plan is None else read_plan(plan)
    config = _configure(stored, soc=soc, precision=precision, **options)
    program = _capture(model, inputs, shapes, config)
    dataset = Dataset(program, None if calibration is FROM_EXAMPLES else calibration, samples)
    evaluator, first = Evaluator(program, config, dataset), first_plan(program, config, stored)
    has_integers = evaluator.needs_calibration(first) or evaluator.formats.needs_calibration(program.methods.values())
    if has_integers and calibration is not FROM_EXAMPLES:
        dataset.require_calibration()
    return Lowered(evaluator, cached(_optimize, evaluator, first))


def _capture(model: Model, inputs: Any, shapes: Items, config: Config) -> Program:
    wanted = RequestedFormats.parse(config.input_format, config.output_format)
    program = capture(model, inputs, shapes, config.nms_candidates)
    return with_normalization(program, {name: wanted.of(method) for name, method in program.methods.items()})


def _optimize(evaluator: Evaluator, plan: Plan) -> Result:
    config = evaluator.config
    try:
        if is_auto(config) and not evaluator.program.is_quantized:
            plan = search(evaluator, plan)
        if config.tune:
            plan = tune(evaluator, plan)
        if config.verify:
            plan = repair(evaluator, plan, config.repair_timeout) if config.repair else confirm(evaluator, plan)
        return Result.of(evaluator, plan, config.verify)
    except GoalMissed as missed:
        raise _with_nearest(evaluator, missed) from None
    except NativeError as error:
        if config.locate_fault and not (config.verify and config.repair):
            name_culprit(error, evaluator, plan, evaluator.program.methods.values(), "simulator" * config.verify)
        raise


def _with_nearest(evaluator: Evaluator, missed: GoalMissed) -> GoalMissed:
    result, verdict = Result.of(evaluator, missed.plan, True), evaluator.verdict(missed.plan)[0]
    verdict = replace(verdict, fault=missed.fault)
    reason = f"Gave up: {missed}. " * (str(missed) != verdict.obstacle)
    error = GoalMissed(f"{verdict}\n{reason}The error's `nearest` is this program, and verify=False only compiles.")
    report = replace(result.report, gave_up=str(missed))
    error.nearest = Lowered(evaluator, replace(result, verdict=verdict, report=report))
    return error


def check(
    model: Model,
    inputs: Any = None,
    soc: Soc = None,
    precision: PrecisionOption = None,
    *,
    shapes: Items = None,
    **options: Any,
) -> Report:
    """Returns the report that `lower` would give, without the final compile. It needs no calibration.

    Args:
        model: As in `lower`.
        inputs: As in `lower`.
        soc: As in `lower`.
        precision: As in `lower`, except for "auto".
        shapes: As in `lower`.
        options: The options of `lower` that shape the file.
    """
    if is_auto(config := _configure(None, soc=soc, precision=precision, **options)):
        raise QnnPassesError("precision='auto' needs the final compile. Use `lower`, or name a precision.")
    program = _capture(model, inputs, shapes, config)
    evaluator = Evaluator(program, config, Dataset(program))
    prepared = evaluator.prepare(first_plan(program, config, None))
    return make_report(evaluator, prepared, compile_job(prepared.job, dry_run=True))


def verify(
    file: str | os.PathLike[str],
    model: Model,
    inputs: Any = None,
    *,
    samples: Items = None,
    method: str | None = None,
    metric: Metric | None = None,
    target: str | Target = "simulator",
    tolerance: float | None = None,
    htp_tolerance: float | None = None,
    locate_fault: bool = True,
) -> Verification:
    """Runs any .pte, also one that stock ExecuTorch made, and compares it with its model.

    Args:
        file: The path of the .pte.
        model: The model that the file was made from, or a mapping from its methods to models.
        inputs: The arguments of one call. The model is traced with them, or else with the first of `samples`.
        samples: Several calls, which run in order.
        method: The one method to run. None means all.
        metric: As in `lower`.
        target: Where to run, as in `Lowered.run`.
        tolerance: As in `lower`.
        htp_tolerance: Has no effect here, as a file does not hold the quantized model.
        locate_fault: Has no effect here, as a file does not hold the source of its operators.
    """
    pte, goal, place = read_pte(file), make_goal(metric, tolerance, htp_tolerance), runtime.resolve(target)
    if inputs is None and isinstance(samples, Iterable) and not isinstance(samples, Mapping):
        inputs = next(rest := iter(samples), None)
        samples = itertools.chain([inputs], rest)
    program = _capture_like(pte, model, inputs, method)
    if samples is None and inputs is not None and len(program.methods) > 1 and program.by_shape:
        samples = [inputs]
    precisions = {name: pte.of(name).precision for name in program.methods}
    formats = {name: pte.of(name).formats for name in program.methods}
    program = with_normalization(program, formats)
    judge = Judge(program, goal, next(iter(precisions.values())), precisions, formats)
    return judge.verdict(Executable(place, pte), Dataset(program, None, samples, method).for_verdict())[0]


def _capture_like(pte: Pte, model: Model, inputs: Any, method: str | None) -> Program:
    """The model under the names of the file's methods, and at their shapes."""
    like = functools.partial(capture, nms_candidates=pte.file_formats.nms_candidates)
    if isinstance(model, Mapping):
        return like(model, inputs)
    if method is not None or len(pte.methods) == 1:
        name = pte.method if method is None else pte.of(method).method
        return like({name: model}, {name: inputs})
    if not all(re.fullmatch(r"forward(_\d+)?", name) for name in pte.methods):
        raise QnnPassesError(f"The file has {', '.join(pte.methods)}. Give a mapping of models, or one with method=.")
    first, *others = (pte.of(name).model_shapes for name in pte.methods)
    return like(model, inputs if inputs is None else resized(own_copy(inputs), first), others)


def _configure(stored: Plan | None, **given: Any) -> Config:
    """Checks the arguments of `lower`. They override the options of the stored plan."""
    if strangers := [name for name in given if name not in Config.model_fields]:
        raise unknown_name("argument", strangers[0], inspect.signature(lower).parameters)
    given = {name: value for name, value in given.items() if value is not None}
    if (soc := given.get("soc")) is not None:
        is_device = isinstance(soc, Target) or str(soc).strip().lower().startswith(("adb", "aihub:"))
        given["soc"] = ", ".join(chip_names(runtime.resolve(soc).soc() if is_device else soc))
    if "htp_options" in given:
        given["htp_options"] = htp_fields(given["htp_options"])
    try:
        config = Config(**{**(stored.options if stored else {}), **given})
    except ValidationError as error:
        raise QnnPassesError(f"Bad argument {first_problem(error)}.") from None
    # These raise now what they would raise after the export, which may take minutes.
    is_auto(config), Chips.of(config), make_goal(config.metric, config.tolerance)
    select(config.rules, config.skip, config.strategy, config.extra_rules)
    return config
