"""The loop that verifies a model, finds the smallest region that is wrong, mends it, and goes on."""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.export import ExportedProgram

from .._passes import origin
from .._passes.pipeline import rewrite_program
from .._passes.plan import ON_CPU, WIDER, Plan, Repair, fingerprint
from .._passes.precision import fineness, is_quantized, planned_precision
from .._passes.repairs import ACTIONS, ALL_RULES
from ..backend.placement import is_operator
from ..capture.program import Captured
from ..errors import NativeError
from ..pipeline import Build, Options, build
from ..report.report import Tried
from ..runtime import Simulator
from ..runtime.pte import Pte
from ..support import progress
from ..support.host import quietly
from ..verification.compare import NO_REFERENCE
from ..verification.locate import NEAR, Fault, as_fault, search
from ..verification.metrics import Goal
from ..verification.regions import Region, Regions, name_of
from ..verification.verdict import Trial, Verification, limits_inside, try_region, verify

TIME_LIMIT = 900.0  # seconds
LARGEST_REGION = 24  # operators. An error that needs more is rounding that adds up, and no fault
_NEAR_THE_END = 4  # operators of a region that are tried one by one
_SUBTLE = 4  # a fault this many times under the tolerance may still grow past it


@dataclass(frozen=True)
class Outcome:
    """`gave_up` says why the model is still wrong, and `fault` where. With no `verdict` it could not be run."""

    build: Build
    verdict: Verification | None
    gave_up: str = ""
    fault: Fault | None = None
    tried: tuple[Tried, ...] = ()

    @property
    def error(self) -> tuple[float, ...]:
        if self.verdict is None:
            return (math.inf,)
        return self.verdict.loss, *sorted(each.error for each in self.verdict.outputs)[-1:]


class _GiveUp(Exception):
    def __init__(self, reason: str, fault: Fault | None = None) -> None:
        super().__init__(reason)
        self.fault = fault


def repair(captured: Captured, plan: Plan, options: Options, goal: Goal, seconds: float) -> Outcome:
    """The first build that verifies, or else the least wrong. `seconds` count from the first verdict."""
    attempts: list[Outcome] = []
    mender, crash = None, None
    try:
        while True:
            try:
                attempts.append(last := _attempt(captured, plan, mender.limited() if mender else options, goal))
            except NativeError as error:
                crash = error
            else:
                last = attempts[-1] = replace(last, build=replace(last.build, options=options))
                if last.verdict is None:
                    raise _GiveUp("the program needs CPU kernels that this runtime lacks, so it cannot be checked")
                if last.verdict.ok:
                    return last
                if any(each.problem.startswith(NO_REFERENCE) for each in last.verdict.outputs):
                    raise _GiveUp(NO_REFERENCE)
            mender = mender or _Mender(captured, options, limits_inside(plan, goal), seconds)
            plan = replace(plan, repairs=(*plan.repairs, mender.next_repair(plan)))
    except _GiveUp as reason:
        if not attempts and crash:
            raise NativeError(f"{crash}\nRepair gave up: {reason}.\n{reason.fault or ''}".rstrip(), crash.log) from None
        return replace(min(attempts, key=lambda each: each.error), gave_up=str(reason), fault=reason.fault)


def _attempt(captured: Captured, plan: Plan, options: Options, goal: Goal) -> Outcome:
    built = build(captured, plan, options)
    pte, simulator = Pte(built.compiled.buffer), Simulator(options.timeout, options.verbose)
    return Outcome(
        built,
        None
        if pte.missing_kernels
        else verify([built], pte, [(captured.method, captured.inputs)], simulator, goal, False),
    )


class _Mender:
    def __init__(self, captured: Captured, options: Options, limits: Goal, seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._regions, self._options, self._limits = Regions(captured, captured.inputs), options, limits
        self._trials = 0

    def limited(self) -> Options:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise _GiveUp(f"its time limit of {self._seconds:g} s ran out (raise `repair_timeout`)")
        return replace(self._options, timeout=min(self._options.timeout, left))

    def next_repair(self, plan: Plan) -> Repair:
        subtle = replace(self._limits, tolerance=self._limits.limit / _SUBTLE)
        for reach, limits in ((NEAR, self._limits), (NEAR, subtle), (math.inf, self._limits)):
            if found := search(self._regions, lambda region: self._try(region, plan, limits).problem, reach):  # noqa: B023 (called at once)
                break
        else:
            raise _GiveUp("no part of the model is wrong by itself" + _advice(plan))
        region, problem = found
        fault = as_fault(self._regions, region, problem, self._trials, not is_quantized(plan.coarsest))
        if len(region) > LARGEST_REGION:
            raise _GiveUp(
                f"the error adds up over {len(region)} operators, with no fault among them" + _advice(plan), fault
            )
        on_cpu = functools.cache(lambda: self._try(region, plan, self._limits).on_cpu)
        for action, nodes in self._candidates(region, plan):
            candidate = Repair(action, tuple(map(name_of, nodes)), fault.region, fault.problem)
            with progress.stage(f"Trying {ACTIONS[action]} for {origin.origin_of(nodes[-1])}"):
                trial = self._try(region, replace(plan, repairs=(*plan.repairs, candidate)), limits)
                if (
                    trial.ran
                    and not trial.problem
                    and (action == ON_CPU or not trial.on_cpu or trial.on_cpu <= on_cpu())
                ):
                    alike = self._alike(region, nodes, action, plan, limits)
                    return replace(candidate, nodes=tuple(dict.fromkeys(map(name_of, [*nodes, *alike]))))
        raise _GiveUp(f"{fault.origin} is wrong in every form, and on the CPU too or it has no kernel there", fault)

    def _try(self, region: Region, plan: Plan, limits: Goal) -> Trial:
        options, self._trials = self.limited(), self._trials + 1
        trial = try_region(self._regions, region, plan, options, Simulator(options.timeout, options.verbose), limits)
        self.limited()  # a trial that was cut short says nothing
        return trial

    def _candidates(self, region: Region, plan: Plan) -> Iterator[tuple[str, Region]]:
        """Each gives a graph that none before it did, which spares a compile where an action does not apply."""
        inside = tuple(node for node in self._regions.nodes_of(region)[0] if is_operator(node))
        groups = [*((node,) for node in region[::-1][:_NEAR_THE_END]), tuple(region)]
        program = self._regions.cut(region)[0].program
        seen = {self._rewritten(program, plan)}
        for action in (each for each in ACTIONS if each not in WIDER or self._may_widen(each, plan)):
            for nodes in dict.fromkeys([*groups, inside] if action in (ALL_RULES, ON_CPU, *WIDER) else groups):
                repairs = (*plan.repairs, Repair(action, tuple(map(name_of, nodes))))
                if (graph := self._rewritten(program, replace(plan, repairs=repairs))) not in seen:
                    seen.add(graph)
                    yield action, nodes

    def _may_widen(self, precision: str, plan: Plan) -> bool:
        """Integers clip what calibration did not see, so they stand in for fp16 only if there are samples."""
        hardware = self._options.chips.hardware
        exists = {"fp16": hardware.has_fp16, "16a16w": hardware.has_16_bit_weights}.get(precision, True)
        for_range = precision == "16a16w" and self._options.calibration is not None
        return exists and (for_range or fineness(precision) > fineness(plan.coarsest))

    def _rewritten(self, program: ExportedProgram, plan: Plan) -> str:
        with quietly():
            graph = rewrite_program(program, self._options.schedule, plan, self._options.chips.hardware).program.graph
        return fingerprint(graph) + str(
            [(origin.is_kept_on_cpu(each), planned_precision(each)) for each in graph.nodes]
        )

    def _alike(self, region: Region, nodes: Region, action: str, plan: Plan, limits: Goal) -> Region:
        """The same nodes wherever the region recurs. The CPU is dear, so it takes only those that are wrong too."""
        twins = self._regions.twins(region)
        if twins and action == ON_CPU:
            wrong = self._try(sorted({twin[node] for twin in twins for node in region}), plan, limits).wrong
            steps = set(map(self._regions.step_of, wrong))
            twins = [twin for twin in twins if twin[region[-1]] in steps]
        return [twin[node] for twin in twins for node in nodes if node in twin]


def _advice(plan: Plan) -> str:
    if not is_quantized(plan.coarsest):
        return ". The model magnifies fp16's rounding: judge it by its task, or raise `tolerance`"
    return ". Quantization is the likely cause: use precision='auto', or other calibration data"
