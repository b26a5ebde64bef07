"""The stages after capture. Each is a function from one value to the next, and runs once.

A loop around them changes the plan and calls `build` again with the same capture.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch.export import ExportedProgram

from ._passes.engine.driver import Schedule
from ._passes.engine.editor import Journal
from ._passes.origin import Origin
from ._passes.pipeline import rewrite_program
from ._passes.plan import Plan
from ._passes.precision import fineness
from ._passes.qdq import has_encodings
from .backend.app_formats import pin_inputs, with_formats, with_int32_inputs
from .backend.compiler import Compiled, Job, compile_methods
from .capture.program import Captured
from .capture.samples import Samples
from .capture.state import hold_state, only_read, overwritten
from .core.chips import Chips
from .core.formats import Wanted
from .quantization.calibration import calibrate, convert
from .quantization.joins import WIDENED, widen_joins
from .quantization.observed import Observed
from .quantization.weights import Memo
from .support import progress
from .support.host import quietly, stock_warnings

TIMEOUT = 1800.0  # seconds


@dataclass(frozen=True)
class Options:
    """What holds for every build of one lowering. Without `calibration`, the example inputs are used."""

    chips: Chips
    schedule: Schedule
    calibration: Samples | None = None
    timeout: float = TIMEOUT
    verbose: bool = False
    share_weights: bool = True
    contexts: int = 1
    formats: Wanted = field(default_factory=Wanted)
    memo: Memo = field(default_factory=dict)

    @property
    def for_parts(self) -> "Options":
        """A region is calibrated on the values that reach it."""
        return replace(self, calibration=None, memo={}, contexts=1, formats=Wanted(), chips=self.chips.for_simulator)

    def for_method(self, method: str) -> "Options":
        return replace(self, calibration=(self.calibration and self.calibration.of_method(method)) or None, memo={})


@dataclass(frozen=True)
class Draft:
    """`prepared` is the program for the backend: rewritten, and with Q and DQ nodes if quantized."""

    captured: Captured
    plan: Plan
    options: Options
    journal: Journal
    prepared: ExportedProgram
    warnings: Sequence[str] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Build(Draft):
    compiled: Compiled


def build(captured: Captured, plan: Plan, options: Options, dry_run: bool = False) -> Build:
    return compiled(draft(captured, plan, options), dry_run)


def draft(captured: Captured, plan: Plan, options: Options) -> Draft:
    return drafts([(captured, plan)], options)[0]


def compiled(made: Draft, dry_run: bool = False) -> Build:
    return compiled_together([made], dry_run)[0]


def rewritten(captured: Captured, plan: Plan, options: Options) -> Draft:
    """Still in floats."""
    with progress.stage("Rewriting"), quietly():
        result = rewrite_program(captured.program, options.schedule, plan, options.chips.hardware)
    hold_state(result.program, only_read(captured.program))
    return Draft(captured, plan, options, result.journal, result.program)


def drafts(methods: Sequence[tuple[Captured, Plan]], options: Options) -> list[Draft]:
    """Calibration may show that a few operators need more bits. Rules depend on that, so they then run once more."""
    made, as_stock = [rewritten(*each, options) for each in methods], not options.schedule.rules
    if all(each.plan.used == {"fp16"} or has_encodings(each.prepared.graph) for each in made):
        return made
    samples, soc = calibration_of([each.captured for each in made], made[0].plan, options), options.chips.oldest

    def calibrated() -> dict[str, Observed]:
        return calibrate({each.captured.method: each.prepared for each in made}, samples, soc, as_stock)

    with stock_warnings() as said:
        observed = calibrated()
    joins = [{} if as_stock else widen_joins(each, options.chips.hardware) for each in observed.values()]
    if any(joins):
        made = list(map(_widened, made, joins))
        observed = calibrated()
    for each in made:
        pin_inputs(observed[each.captured.method], options.formats.of(each.captured))
    programs = convert(observed, samples, options.memo)
    return [replace(each, prepared=programs[each.captured.method], warnings=said) for each in made]


def _widened(made: Draft, widened: Mapping[Origin, str]) -> Draft:
    precisions = {**made.plan.precisions, **{place.node: precision for place, precision in widened.items()}}
    again = rewritten(made.captured, replace(made.plan, precisions=precisions), made.options)
    again.journal.costs |= {place: WIDENED.format(precision) for place, precision in widened.items()}
    return replace(again, plan=made.plan)


def job_of(methods: Sequence[Draft], shares_weights: bool = False) -> Job:
    """With the formats that the app wants at the borders."""
    options, precision = methods[0].options, max((each.plan.widest for each in methods), key=fineness)
    options.formats.check([each.captured for each in methods])
    programs, formats = {}, {}
    for each in methods:
        samples = functools.partial(calibration_of, [each.captured], each.plan, options)
        programs[each.captured.method], formats[each.captured.method] = with_formats(
            each.prepared, each.captured, options.formats, samples
        )
    state = {each.captured.method: overwritten(each.captured.program) for each in methods}
    return Job(programs, state, options.chips, precision, shares_weights, options.contexts, formats)


def twin(methods: Sequence[Draft], narrow: bool) -> bytes:
    """The same .pte with no shared weights, and if `narrow` with no int64 inputs, for a target that has neither."""
    options, job = methods[0].options, job_of(methods)
    programs = {name: with_int32_inputs(each) if narrow else each for name, each in job.programs.items()}
    job = replace(job, programs=programs, chips=options.chips.for_simulator)
    return compile_methods(job, options.timeout, options.verbose, False)[methods[0].captured.method].buffer


def compiled_together(methods: Sequence[Draft], dry_run: bool = False) -> list[Build]:
    """Into one .pte."""
    options = methods[0].options
    job = job_of(methods, options.share_weights and options.chips.shares_weights and methods[0].captured.shares_weights)
    results = compile_methods(job, options.timeout, options.verbose, dry_run)
    return [
        Build(
            each.captured,
            each.plan,
            options,
            each.journal,
            each.prepared,
            results[each.captured.method],
            warnings=each.warnings,
        )
        for each in methods
    ]


def calibration_of(methods: Iterable[Captured], plan: Plan, options: Options) -> Samples:
    """A method with no samples has its example."""
    given = options.calibration.without(plan.held_out) if options.calibration else Samples.of([])
    lacking = [(each.method, each.inputs) for each in methods if not given.of_method(each.method)]
    return Samples.of(itertools.chain(given.calls(), lacking)) if lacking else given
