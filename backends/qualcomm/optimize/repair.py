"""The loop that verifies a model, finds the smallest region that is wrong, repairs it, and goes on."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .._passes import origin
from .._passes.plan import ON_CPU, WIDER, Plan, Repair, fingerprint
from .._passes.precision import A16W8, A16W16, FLOAT, Precision, planned_precision
from .._passes.repairs import ACTIONS, ALL_RULES
from .._passes.rewriting import rewrite_program
from ..backend.placement import is_operator
from ..capture.method import Method
from ..errors import GoalMissed, NativeError
from ..pipeline import Evaluator
from ..support import progress
from ..support.host import quietly
from ..verification.locate import NEAR, locate
from ..verification.metrics import Goal
from ..verification.regions import Region, Regions, name_of
from ..verification.trials import Trial, find_fault, limits_inside, try_region
from ..verification.verdict import Verification

LARGEST_REGION = 24  # operators. An error that needs more is rounding that adds up, and no fault
_NEAR_THE_END = 4  # operators of a region that are tried one by one
_SUBTLE = 4  # a fault this many times under the tolerance may still grow past it


def confirm(evaluator: Evaluator, plan: Plan) -> Plan:
    """Returns the plan if its file is right, and else raises. It attempts no repair."""
    if (judged := evaluator.verdict(plan := evaluator.prepare(plan).plan))[0].ok:
        return plan
    fault = find_fault(evaluator, plan, judged, evaluator.goal) if evaluator.config.locate_fault else None
    raise GoalMissed("repair is switched off", plan, fault)


def repair(evaluator: Evaluator, plan: Plan, seconds: float) -> Plan:
    """Adds repairs until the file is right, and returns that plan. `seconds` count from the first verdict."""
    crash, deadline, numbers, tried = None, math.inf, itertools.count(1), dict[tuple[float, float], Plan]()
    try:
        while True:
            plan = evaluator.prepare(plan).plan
            calls: Iterable[Method] = evaluator.program.methods.values()
            verdict = None
            try:
                with progress.stage(f"Plan {next(numbers)}"):
                    verdict, call = evaluator.verdict(plan)
            except NativeError as error:
                crash = error
            if verdict is not None:
                if verdict.ok:
                    return plan
                distance = verdict.loss, max((output.error for output in verdict.outputs), default=math.inf)
                tried.setdefault(distance, plan)
                if verdict.obstacle or not call:
                    raise GoalMissed(verdict.obstacle)
                calls = [call]
            evaluator.forget_reference(plan)
            deadline = min(deadline, time.monotonic() + seconds)
            noisy = verdict if verdict is not None and verdict.blames_quantization else None
            try:
                plan = _repaired(evaluator, plan, calls, deadline, noisy is not None)
            except GoalMissed:
                if noisy is None or time.monotonic() > deadline or not (wider := _wider(evaluator, plan, noisy)):
                    raise
                plan = wider
    except GoalMissed as missed:
        if crash and not tried:
            crash.details += f"\nRepair gave up: {missed}.\n{missed.fault or ''}".rstrip()
            raise crash from None
        missed.plan = tried[min(tried)] if tried else None
        raise


def _repaired(evaluator: Evaluator, plan: Plan, calls: Iterable[Method], deadline: float, is_noise: bool) -> Plan:
    """Returns the plan with one more repair. The noise of quantization adds up everywhere, so there it seeks only plain
    faults.
    """
    for call in calls:
        method_plan = plan.of(call.name)
        with progress.stage("Repairing"):
            found = _Repairer(evaluator, call, method_plan, deadline).next_repair(is_noise)
        if found:
            return plan.with_method(call.name, method_plan.with_repair(found))
    raise GoalMissed("no part of the model is wrong by itself" + _advice(plan))


def _wider(evaluator: Evaluator, plan: Plan, verdict: Verification) -> Plan | None:
    """Returns the plan with its noisiest operators in 16 bits, for an error that no region shows by itself.

    Such a repair has no region, and a plan gets one at most.
    """
    if any(not done.region for done in plan.repairs) or not (nodes := evaluator.noisiest(plan)):
        return None
    return plan.with_repair(Repair(A16W8, tuple(nodes), problem=verdict.decided_by))


class _Repairer:
    """For one call. `plan` is that of its method."""

    def __init__(self, evaluator: Evaluator, call: Method, plan: Plan, deadline: float) -> None:
        self._evaluator, self._regions, self._plan, self._deadline = evaluator, Regions(call), plan, deadline

    def next_repair(self, is_noise: bool) -> Repair | None:
        plan, usual = self._plan, limits_inside(self._plan, self._evaluator.goal)
        subtle = replace(usual, tolerance=usual.limit / _SUBTLE)
        for reach, limits in [(NEAR, usual), *[(NEAR, subtle), (math.inf, usual)] * (not is_noise)]:
            problem_of = lambda region: self._try(region, plan, limits).problem  # noqa: B023, E731 (called at once)
            if fault := locate(self._regions, problem_of, not plan.narrowest.is_quantized, [reach]):
                break
        else:
            return None
        region = self._regions.named(fault.region)
        if len(region) > LARGEST_REGION:
            reason = f"the error adds up over {len(region)} operators, with no fault among them"
            raise GoalMissed(reason + _advice(plan), fault=fault)
        on_cpu = functools.cache(lambda: self._try(region, plan, usual).on_cpu)
        for action, nodes in self._candidates(region, plan):
            candidate = Repair(action, tuple(map(name_of, nodes)), fault.region, fault.problem)
            with progress.stage(f"Trying {ACTIONS[action]} for {origin.origin_of(nodes[-1])}"):
                trial = self._try(region, plan.with_repair(candidate), limits)
                is_right = trial.ran and not trial.problem
                if is_right and (action == ON_CPU or not trial.on_cpu or trial.on_cpu <= on_cpu()):
                    alike = self._alike(region, nodes, action, plan, limits)
                    return replace(candidate, nodes=tuple(dict.fromkeys(map(name_of, [*nodes, *alike]))))
        reason = f"{fault.origin} is wrong in every form, and on the CPU too or it has no kernel there"
        raise GoalMissed(reason, fault=fault)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise GoalMissed("the time for repair ran out (raise `repair_timeout`)")
        return left

    def _try(self, region: Region, plan: Plan, limits: Goal) -> Trial:
        trial = try_region(self._evaluator, self._regions, plan, limits, "simulator", region, self._seconds_left())
        self._seconds_left()  # a trial that was cut short says nothing
        return trial

    def _candidates(self, region: Region, plan: Plan) -> Iterator[tuple[str, Region]]:
        """Each gives a graph that none before it did, which spares a compile where an action does not apply."""
        inside = tuple(node for node in self._regions.nodes_of(region)[0] if is_operator(node))
        groups = [*((node,) for node in region[::-1][:_NEAR_THE_END]), tuple(region)]
        part = self._regions.cut(region)[0]
        seen = {self._rewritten(part, plan)}
        for action in (action for action in ACTIONS if action not in WIDER or self._may_widen(Precision(action), plan)):
            for nodes in dict.fromkeys([*groups, inside] if action in (ALL_RULES, ON_CPU, *WIDER) else groups):
                candidate = plan.with_repair(Repair(action, tuple(map(name_of, nodes))))
                if (graph := self._rewritten(part, candidate)) not in seen:
                    seen.add(graph)
                    yield action, nodes

    def _may_widen(self, precision: Precision, plan: Plan) -> bool:
        """Integers clip what calibration did not see, so they stand in for fp16 only if there are samples."""
        hardware = self._evaluator.chips.hardware
        exists = {FLOAT: hardware.has_fp16, A16W16: hardware.has_16_bit_weights}.get(precision, True)
        for_range = precision == A16W16 and self._evaluator.dataset.can_calibrate
        return exists and (for_range or precision.width > plan.narrowest.width)

    def _rewritten(self, part: Method, plan: Plan) -> str:
        schedule, hardware = self._evaluator.schedule, self._evaluator.chips.hardware
        with quietly():
            graph = rewrite_program(part.exported, schedule, plan, hardware, [[part.inputs]]).program.graph
        return f"{fingerprint(graph)}{[(origin.is_kept_on_cpu(node), planned_precision(node)) for node in graph.nodes]}"

    def _alike(self, region: Region, nodes: Region, action: str, plan: Plan, limits: Goal) -> Region:
        """The same nodes wherever the region recurs. The CPU is slow, so it takes only those that are wrong too."""
        repeats = self._regions.repeats(region)
        if repeats and action == ON_CPU:
            wrong = self._try(sorted({repeat[node] for repeat in repeats for node in region}), plan, limits).wrong
            steps = set(map(self._regions.step_of, wrong))
            repeats = [repeat for repeat in repeats if repeat[region[-1]] in steps]
        return [repeat[node] for repeat in repeats for node in nodes if node in repeat]


def _advice(plan: Plan) -> str:
    if not plan.narrowest.is_quantized:
        return ". The model magnifies fp16's rounding: judge it by its task, or raise `tolerance`"
    return ". Quantization is the likely cause: use precision='auto', or calibration that covers these inputs"
