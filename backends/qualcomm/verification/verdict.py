"""Runs a build on a target, and judges it against the model."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from .._passes.internals import tree_unflatten
from .._passes.plan import Plan
from .._passes.precision import is_quantized
from .._passes.qdq import has_encodings
from .._passes.rules.shapes import FP16_MAX
from ..capture.evaluate import evaluate
from ..capture.methods import Call
from ..capture.program import Captured
from ..capture.samples import Sample
from ..errors import NativeError, QnnPassesError
from ..pipeline import Build, Draft, Options, build, calibration_of
from ..report.report import plain
from ..runtime.pte import Pte
from ..runtime.target import Outputs, Target
from .compare import Comparison, compare, default_tolerance
from .following import Follower
from .locate import Fault, first_sentence, locate, with_culprit
from .metrics import Goal, own_loss
from .regions import Region, Regions
from .ties import without_ties

FORMAT_VERSION = 1
_TIES = 0.1  # the share of indices or flags inside a model that rounding may change


@dataclass(frozen=True)
class Verification:
    """True when the outputs meet the goal. `fault` is the first operator that diverges, where one was found.

    `losses` has one for each sample, and `outputs` are those of the `worst_sample`, which counts from 0. In a
    program with several, `method` is that sample's.
    """

    target: str
    precision: str
    tolerance: float
    outputs: list[Comparison]
    fault: Fault | None
    latency_ms: float | None
    metric: str | None = None
    loss: float = 0.0
    losses: list[float] = field(default_factory=list)
    worst_sample: int = 0
    notes: list[str] = field(default_factory=list)
    method: str | None = None

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.outputs) and not (self.metric and self.loss > self.tolerance)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "ok": self.ok, **plain(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def __str__(self) -> str:
        latency = f", {self.latency_ms:.3g} ms" if self.latency_ms else ""
        loss = f"{self.metric} {self.loss:.3g}, " if self.metric else ""
        lines = [
            f"{'Verified' if self.ok else 'WRONG'} on {self.target} ({self.precision}, {loss}tolerance "
            f"{self.tolerance:g}{latency})"
        ]
        if len(self.losses) > 1:
            lines.append(f"  The worst of {len(self.losses)} samples is sample {self.worst_sample}, counted from 0:")
        lines += [f"  Method {self.method}:"] * bool(self.method)
        for each in self.outputs:
            lines.append(
                f"  {each.name} {each.type}: error {each.error:.2g} (absolute {each.max_abs_error:.2g}), "
                f"SQNR {each.sqnr_db:.1f} dB"
            )
            if each.quantization_error is not None:
                lines.append(
                    f"    quantization causes {each.quantization_error:.2g}, the HTP adds {each.htp_error:.2g}"
                )
            lines += [f"    {each.problem}"] if each.problem else []
        lines += [f"  Note: {each}" for each in self.notes]
        return "\n".join([*lines, *([str(self.fault)] if self.fault else [])])


def run(built: Build, pte: Pte, inputs: list[Any], target: Target) -> Outputs:
    """The model's outputs, from the first state."""
    with _naming_the_culprit(built, inputs, target):
        outputs = target.run(pte.of(built.captured.method), inputs)
    del outputs[: built.captured.written_inputs]
    return outputs


@contextlib.contextmanager
def _naming_the_culprit(built: Build, inputs: list[Any], target: Target, wanted: bool = True) -> Iterator[None]:
    try:
        yield
    except NativeError as error:
        if not wanted:
            raise
        raise with_culprit(
            error, built.captured, inputs, lambda part: _run_part(part, built.plan, built.options, target)
        ) from None


def verify(
    methods: Sequence[Build], pte: Pte, calls: Iterable[Call], target: Target, goal: Goal, locate_fault: bool
) -> Verification:
    """There must be at least one of `calls`. They run in order, and only the worst is kept in memory."""
    losses, seen, worst, first = list[float](), 0, None, methods[0]
    captures, follower = [each.captured for each in methods], Follower({each.captured.method: each for each in methods})
    calibration = calibration_of(captures, first.plan, first.options) if any(map(is_calibrated, methods)) else ()
    calls, ahead = itertools.tee(calls)
    with contextlib.closing(target.run_calls((pte.of(method), inputs) for method, inputs in ahead)) as results:
        for index, (method, inputs) in enumerate(calls):
            with _naming_the_culprit(built := follower.now(method), inputs, target, locate_fault):
                outputs = next(results)
            loss, comparisons = judge(built, outputs[built.captured.written_inputs :], inputs, goal)
            losses.append(loss)
            seen += inputs in calibration
            rank = not all(each.ok for each in comparisons), loss
            if worst is None or rank > worst[0]:
                worst = rank, index, method, inputs, comparisons, outputs.latency_ms, follower.state
            follower.advance(method, inputs)
    assert worst is not None
    _, index, method, inputs, comparisons, latency, follower.state = worst
    built = follower.now(method)
    loss, precision = goal.over_samples(losses), built.plan.coarsest
    if goal.metric and loss <= goal.limit and goal.htp is None:  # one sample may exceed what the mean must meet
        comparisons = [replace(each, problem="") for each in comparisons]
    tolerance = default_tolerance(precision) if goal.tolerance is None else goal.tolerance
    notes = [_calibration_note(seen, len(losses))] * bool(seen)
    verdict = Verification(
        target.name, built.plan.name, tolerance, comparisons, None, latency, goal.name, loss, losses, index, notes
    )
    verdict = replace(verdict, method=method if len(methods) > 1 else None)
    if verdict.ok or not locate_fault:
        return verdict
    regions, limits = Regions(built.captured, inputs), limits_inside(built.plan, goal)

    def problem_of(region: Region) -> str:
        return try_region(regions, region, built.plan, built.options, target, limits).problem

    if is_calibrated(built) and judge(built, None, inputs, goal)[0] > goal.limit:
        verdict.notes.append(
            "The quantized model is wrong on the CPU too. precision='auto' finds where it needs more bits."
        )
        return replace(verdict, fault=locate(regions, problem_of, adds_up=False))
    return replace(verdict, fault=locate(regions, problem_of, not is_quantized(precision)))


def _calibration_note(seen: int, count: int) -> str:
    which = "The test inputs are" if seen == count else f"{seen} of the {count} test inputs are"
    return f"{which} calibration inputs, on which a quantized model does best. Verify on other `samples` too."


def judge(made: Draft, outputs: list[Any] | None, inputs: Sample, goal: Goal) -> tuple[float, list[Comparison]]:
    """The loss on one sample. Without `outputs` it is that of the Q/DQ model on the CPU."""
    captured, precision = made.captured, made.plan.coarsest
    expected, quantized = _references(made, inputs)
    got = quantized if outputs is None else outputs
    if callable(goal.metric):
        own = own_loss(goal.metric, *(tree_unflatten(each, captured.structure) for each in (got, expected)))
    elif goal.metric in (None, "max_error"):
        got, quantized = (
            without_ties(captured.program, inputs, each, expected, precision != "fp16") for each in (got, quantized)
        )
    rows = enumerate(zip(got, expected, quantized, strict=True))
    comparisons = [compare(f"output {index}", *row, precision, goal) for index, row in rows]
    loss = max((each.loss for each in comparisons), default=0.0)
    return own if callable(goal.metric) and math.isfinite(loss) else loss, comparisons


def limits_inside(plan: Plan, goal: Goal) -> Goal:
    """For a few operators inside the model, of which a task's metric says nothing."""
    is_own = goal.metric in (None, "max_error") and goal.tolerance is not None
    return Goal(None, goal.tolerance if is_own else default_tolerance(plan.coarsest), goal.htp)


@dataclass(frozen=True)
class Trial:
    """`wrong` has the nodes whose results are, or the whole region after a crash. Without `ran`, nothing is known."""

    ran: bool
    problem: str = ""
    wrong: Sequence[Node] = ()
    on_cpu: int = 0


def try_region(regions: Regions, region: Region, plan: Plan, options: Options, target: Target, limits: Goal) -> Trial:
    part, results = regions.cut(region)
    try:
        built, outputs = _run_part(part, plan, options, target)
    except NativeError as error:
        return Trial(True, first_sentence(error), region)
    except QnnPassesError:
        return Trial(False)
    rows = zip(results, outputs, *_references(built, part.inputs), strict=True)
    found = {node: _compare_inside(node, row, plan.coarsest, limits) for node, *row in rows}
    on_cpu = sum(bool(each.reason) for each in built.compiled.placements)
    return Trial(True, first_problem(found.values()), [node for node in found if found[node].problem], on_cpu)


def _compare_inside(node: Node, row: Sequence[Any], precision: str, limits: Goal) -> Comparison:
    """On the way to an output, a mask may saturate and a near tie may fall the other way."""
    got, want, quantized = row
    if all(user.op != "output" for user in node.users) and (got.shape, got.dtype) == (want.shape, want.dtype):
        if want.is_floating_point():
            fits = want.abs() <= FP16_MAX
            got, want, quantized = (each if each is None else each.where(fits, 0) for each in row)
        elif (got != want).double().mean() < _TIES:
            got, quantized = want, None
    return compare(node.name, got, want, quantized, precision, limits)


def _run_part(part: Captured, plan: Plan, options: Options, target: Target) -> tuple[Build, Outputs]:
    built = build(part, plan, options.for_parts)
    return built, target.run(Pte(built.compiled.buffer), part.inputs)


def is_calibrated(made: Draft) -> bool:
    return has_encodings(made.prepared.graph) and not has_encodings(made.captured.program.graph)


def _references(made: Draft, inputs: Sample) -> tuple[list[Any], list[Any]]:
    """PyTorch's outputs, and those of the Q/DQ model on the CPU."""
    first = made.captured.written_inputs
    expected = evaluate(made.captured.program, inputs)[first:]
    return expected, evaluate(made.prepared, inputs)[first:] if is_calibrated(made) else [None] * len(expected)


def first_problem(comparisons: Iterable[Comparison]) -> str:
    return next((f"error {each.error:.2g}, {each.problem}" for each in comparisons if each.problem), "")
