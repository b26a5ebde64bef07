"""Lowers and runs regions of a method, to find the operator at fault."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from .._passes.plan import Plan
from .._passes.precision import Precision
from .._passes.rules.shapes import FP16_MAX
from ..capture.evaluate import evaluate
from ..capture.method import FORWARD, Method
from ..errors import NativeError, QnnPassesError
from ..pipeline import Evaluator
from ..runtime.target import Target
from .compare import Comparison, compare, default_tolerance
from .judge import Judged
from .locate import NEAR, FaultyOperator, locate
from .metrics import Goal
from .overflow import overflow_in
from .regions import Region, Regions

_TIES = 0.1  # the share of indices or flags inside a model that rounding may change


@dataclass(frozen=True)
class Trial:
    """The result of one region. `wrong` has the nodes that are wrong, or all after a crash. Without `ran`, nothing is
    known.
    """

    ran: bool
    problem: str = ""
    wrong: Sequence[Node] = ()
    on_cpu: int = 0


def limits_inside(plan: Plan, goal: Goal) -> Goal:
    """Returns the goal for a few operators inside the model, of which a task's metric says nothing."""
    is_own = goal.metric in (None, "max_error") and goal.tolerance is not None
    return Goal(None, goal.tolerance if is_own else default_tolerance(plan.narrowest), goal.htp)


def try_region(
    whole: Evaluator, regions: Regions, plan: Plan, limits: Goal, target: Any, region: Region, timeout: float = math.inf
) -> Trial:
    """Compiles a region, runs it for each chip and compares it. `plan` is that of the region's method."""
    part, results = regions.cut(region)
    evaluator, found = whole.for_part(part, timeout), dict[Node, Comparison]()
    try:
        executable = evaluator.executable(plan, target)
        runs = [chip.run(executable.pte, part.inputs) for chip in executable.target.for_each_chip(executable.pte)]
    except NativeError as error:
        return Trial(True, error.summary, region)
    except QnnPassesError:
        return Trial(False)
    want, is_calibrated = evaluate(part.exported, part.inputs, {})[0], evaluator.prepare(plan).is_calibrated
    rounded = evaluator.reference(plan).run(FORWARD, part.inputs) if is_calibrated else [None] * len(want)
    for node, *row in (row for got in runs for row in zip(results, got, want, rounded, strict=True)):
        if not (comparison := _compare_inside(node, row, plan.narrowest, limits)).ok:
            found.setdefault(node, comparison)
    on_cpu = sum(bool(place.refusal) for place in evaluator.compile(plan).placements[FORWARD])
    if not found and (overflow := overflow_in(evaluator.prepare(plan).programs[FORWARD], part.inputs, {})):
        return Trial(True, overflow, results, on_cpu)
    return Trial(True, next((comparison.problem for comparison in found.values()), ""), list(found), on_cpu)


def _compare_inside(node: Node, row: Sequence[Any], precision: Precision, limits: Goal) -> Comparison:
    """Compares a value inside the model, where a mask may saturate and a near tie may fall the other way."""
    got, want, quantized = row
    if all(user.op != "output" for user in node.users) and (got.shape, got.dtype) == (want.shape, want.dtype):
        if want.is_floating_point():
            fits = want.abs() <= FP16_MAX
            got, want, quantized = (value if value is None else value.where(fits, 0) for value in row)
        elif (got != want).double().mean() < _TIES:
            got, quantized = want, None
    return compare(node.name, got, want, quantized, precision, limits)


def find_fault(
    evaluator: Evaluator, plan: Plan, judged: Judged, goal: Goal, target: str | Target = "simulator"
) -> FaultyOperator | None:
    """Returns the first operator that diverges in the verdict's worst call, or None if there is none to blame."""
    verdict, call = judged
    if verdict.ok or verdict.obstacle or not call:
        return None
    method_plan, regions = plan.of(call.name), Regions(call)
    trial = functools.partial(try_region, evaluator, regions, method_plan, limits_inside(method_plan, goal), target)
    reaches = [NEAR] if verdict.blames_quantization else [NEAR, math.inf]
    return locate(regions, lambda region: trial(region).problem, not method_plan.narrowest.is_quantized, reaches)


def name_culprit(
    error: NativeError, evaluator: Evaluator, plan: Plan, calls: Iterable[Method], target: str | Target | None
) -> None:
    """Adds to a crash the first operator that also crashes alone: in the compiler, or on `target` if there is one."""

    def crash_of(regions: Regions, method_plan: Plan, region: Region) -> str:
        part = evaluator.for_part(method := regions.cut(region)[0])
        try:
            part.executable(method_plan, target).run(FORWARD, method.inputs) if target else part.compile(method_plan)
        except QnnPassesError as again:
            return again.summary if isinstance(again, NativeError) else ""
        return ""

    for call in calls:
        crashes = functools.partial(crash_of, regions := Regions(call), plan.of(call.name))
        if fault := locate(regions, crashes, False, [NEAR, math.inf]):
            error.details += f"\n{fault}"
            return
