"""The stages after capture. Each is a function from one value to the next, and runs once.

A loop around them changes the plan and calls `build` again with the same capture.
"""

from dataclasses import dataclass, field, replace

from torch.export import ExportedProgram

from .. import progress
from .._passes.engine.driver import Schedule
from .._passes.engine.editor import Journal
from .._passes.pipeline import rewrite_program
from .._passes.plan import Plan
from .._passes.qdq import has_encodings
from ..capture.program import Captured
from ..capture.state import clear_warm_caches
from ..host import quietly
from ..options import hardware_of
from ..quantization.calibration import calibrate, convert
from ..quantization.joins import WIDENED, widen_joins
from ..quantization.samples import Samples
from ..quantization.weights import Memo
from .compiler import Compiled, compile_program

TIMEOUT = 1800.0  # seconds


@dataclass(frozen=True)
class Options:
    """What holds for every build of one lowering. Without `calibration`, the example inputs are used."""

    soc: str
    schedule: Schedule
    calibration: Samples | None = None
    timeout: float = TIMEOUT
    verbose: bool = False
    memo: Memo = field(default_factory=dict)

    @property
    def for_parts(self) -> "Options":
        """A region is calibrated on the values that reach it."""
        return replace(self, calibration=None, memo={})


@dataclass(frozen=True)
class Draft:
    """`prepared` is the program for the backend: rewritten, and with Q and DQ nodes if quantized."""

    captured: Captured
    plan: Plan
    options: Options
    journal: Journal
    prepared: ExportedProgram


@dataclass(frozen=True)
class Build(Draft):
    compiled: Compiled


def build(captured: Captured, plan: Plan, options: Options, dry_run: bool = False) -> Build:
    return compiled(draft(captured, plan, options), dry_run)


def rewritten(captured: Captured, plan: Plan, options: Options) -> Draft:
    """Still in floats."""
    with progress.stage("Rewriting"), quietly():
        result = rewrite_program(captured.program, options.schedule, plan, hardware_of(options.soc))
    program = clear_warm_caches(result.program, captured.inputs, options.timeout)
    return Draft(captured, plan, options, result.journal, program)


def draft(captured: Captured, plan: Plan, options: Options) -> Draft:
    """Calibration may show that a few operators need more bits. Rules depend on that, so they then run once more."""
    made, as_stock = rewritten(captured, plan, options), not options.schedule.rules
    if plan.used == {"fp16"} or has_encodings(made.prepared.graph):
        return made
    samples = calibration_of(captured, plan, options)
    observed = calibrate(made.prepared, samples, options.soc, as_stock)
    if widened := {} if as_stock else widen_joins(observed, hardware_of(options.soc)):
        wider = {place.node: precision for place, precision in widened.items()}
        made = replace(rewritten(captured, replace(plan, precisions={**plan.precisions, **wider}), options), plan=plan)
        made.journal.costs |= {place: WIDENED.format(precision) for place, precision in widened.items()}
        observed = calibrate(made.prepared, samples, options.soc, as_stock)
    return replace(made, prepared=convert(observed, samples, options.memo))


def compiled(made: Draft, dry_run: bool = False) -> Build:
    options = made.options
    result = compile_program(made.prepared, options.soc, made.plan.widest, options.timeout, options.verbose, dry_run)
    return Build(made.captured, made.plan, options, made.journal, made.prepared, result)


def calibration_of(captured: Captured, plan: Plan, options: Options) -> Samples:
    return options.calibration.without(plan.held_out) if options.calibration else Samples.of([captured.inputs])
