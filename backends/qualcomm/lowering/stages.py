"""The stages after capture. Each is a function from one value to the next, and runs once.

A loop around them changes the plan and calls `build` again with the same capture.
"""

from dataclasses import dataclass, field

from torch.export import ExportedProgram

from .. import progress
from .._passes.engine.driver import Schedule
from .._passes.engine.editor import Journal
from .._passes.pipeline import rewrite_program
from .._passes.plan import Plan
from .._passes.precision import planned_precisions
from .._passes.qdq import has_encodings
from ..capture.program import Captured
from ..capture.state import clear_warm_caches
from ..host import quietly
from ..options import hardware_of
from ..quantization.calibration import quantize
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


@dataclass(frozen=True)
class Build:
    """`prepared` is the program that went to the backend: rewritten, and with Q and DQ nodes if quantized."""

    captured: Captured
    plan: Plan
    options: Options
    journal: Journal
    prepared: ExportedProgram
    compiled: Compiled


def build(captured: Captured, plan: Plan, options: Options, dry_run: bool = False) -> Build:
    with progress.stage("Rewriting"), quietly():
        rewritten = rewrite_program(captured.program, options.schedule, plan, hardware_of(options.soc))
    program = clear_warm_caches(rewritten.program, captured.inputs, options.timeout)
    precisions = planned_precisions(program.graph)
    if set(precisions) - {"fp16"} and not has_encodings(program.graph):
        samples = calibration_of(captured, plan, options)
        program = quantize(program, samples, options.soc, not options.schedule.rules, options.memo)
    compiled = compile_program(program, options.soc, plan.precision, options.timeout, options.verbose, dry_run)
    return Build(captured, plan, options, rewritten.journal, program, compiled)


def calibration_of(captured: Captured, plan: Plan, options: Options) -> Samples:
    return options.calibration.without(plan.held_out) if options.calibration else Samples.of([captured.inputs])
