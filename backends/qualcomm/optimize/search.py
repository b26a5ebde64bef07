"""precision="auto": the plan with the fewest cycles that meets a goal.

Sensitivity proposes mixed plans, the Q/DQ model on the CPU sifts them, the compiler's estimate ranks them beside the
uniform ones, and the simulator confirms the cheapest on samples that calibration did not see.
"""

import collections
import contextlib
import heapq
import itertools
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, replace

from .._passes.ops import is_float
from .._passes.origin import origin_of
from .._passes.plan import Plan, modules_around
from .._passes.precision import A8W8, A16W8, A16W16, FLOAT, Precision
from ..capture.inputs import output_values
from ..capture.samples import Samples
from ..errors import GoalMissed, NativeError, QnnPassesError
from ..pipeline import Evaluator
from ..quantization.algorithms import can_learn
from ..quantization.calibration import quantizing
from ..quantization.observed import Observed
from ..quantization.rounded_run import LossProbe
from ..quantization.survey import survey
from ..quantization.tradeoff import Choice, Tradeoff
from ..report.report import Tried
from ..runtime.reference import Reference
from ..support import progress
from ..verification.metrics import expected_changes
from ..verification.regions import name_of
from ..verification.verdict import Verification
from .choices import roles, shares, with_choice
from .repair import repair

MARGIN = 0.7  # of the tolerance, that a mixed plan may use on the simulator
_AIM = 0.5  # of the tolerance, on the CPU
_NEAR_ENOUGH = 0.6  # of the aim
_AS_ACCURATE = 1.1
_LEAST_GAIN = 1.1  # of a mixed plan over a uniform one. The estimate's own bounds are as wide
_FAR_OFF = 2.0  # times the tolerance
_SLACK = 0.06
_ROUNDS = 4
_SURVEYED, _SIFTED, _WITH_LEADS = 4, 8, 48  # samples at most
_NAMED = 5  # modules that are in the way


@dataclass
class _Candidate:
    """`noise` is what sensitivity foresaw. `cost` is the kinds of operator left on the CPU, and then the cycles."""

    name: str
    plan: Plan
    choice: Choice
    is_mixed: bool
    noise: float
    cpu_loss: float | None
    cost: tuple[int, float] | None = None
    verdict: Verification | None = None
    latency_ms: float | None = None

    @property
    def loss(self) -> float:
        """The best that is known of it."""
        return (self.cpu_loss or 0.0) if self.verdict is None else self.verdict.loss

    @property
    def rank(self) -> tuple[float, float]:
        on_cpu, cycles = self.cost or (math.inf, math.inf)
        return on_cpu, cycles * (_LEAST_GAIN if self.is_mixed else 1)


def search(evaluator: Evaluator, plan: Plan) -> Plan:
    """Returns the cheapest plan that meets the goal. The modules and nodes that `plan` names stay as they are.

    After the search's time limit it makes no new plan.
    """
    goal = evaluator.goal
    # With fewer samples, one near tie would fail every plan that rounds at all.
    wanted = math.ceil(1 / goal.limit) if goal.metric == "top1" and goal.limit else 0
    return _Search(evaluator, replace(plan, held_out=evaluator.dataset.to_hold_out(wanted))).run()


class _Search:
    def __init__(self, evaluator: Evaluator, plan: Plan) -> None:
        self._evaluator, self._plan, self._goal = evaluator, plan, evaluator.goal
        self._graphs = {name: exported.graph for name, exported in evaluator.program.exported.items()}
        self._start, self._seconds = time.monotonic(), evaluator.config.search_timeout
        self._seen, self._unseen = evaluator.calibration(plan), evaluator.dataset.for_verdict(plan.held_out)
        self._tried: list[_Candidate] = []
        self._in_8_bits: _Candidate | None = None
        self._roles: dict[str, dict[str, Hashable]] = {}
        self._tradeoff, self._too_noisy = Tradeoff(), math.inf
        outputs = (value for exported in evaluator.program.exported.values() for value in output_values(exported))
        self._predicts_changes = self._goal.metric == "top1" and bool(plan.held_out) and all(map(is_float, outputs))

    def run(self) -> Plan:
        self._survey()
        # 8a8w takes longest to build. Where 16 bits are far off, that time is better spent on mixes.
        if self._try_uniform(A16W8).loss <= _FAR_OFF * self._goal.limit:
            self._in_8_bits = self._try_uniform(A8W8)
            self._tried.reverse()  # the report lists the narrowest first
        if self._evaluator.chips.hardware.has_fp16:
            self._try_uniform(FLOAT)
        self._explore(_AIM * self._goal.limit)
        chosen = self._cheapest() or self._widest() or self._repaired()
        while not chosen or chosen.verdict is None:
            if (chosen := min(self._tried, key=lambda candidate: candidate.loss)).verdict is None:
                self._confirm(chosen)
                chosen = None
        self._evaluator.tried = [self._record(candidate, candidate is chosen) for candidate in self._tried]
        if not chosen.verdict.ok:
            raise GoalMissed(self._obstacles(chosen), chosen.plan)
        return chosen.plan

    def _has_time(self, share: float = 1.0) -> bool:
        return time.monotonic() - self._start < share * self._seconds

    def _survey(self) -> None:
        evaluator = self._evaluator
        # Where algorithms take much of the noise out of 8 bits, the survey must see what is left.
        surveyed = A8W8 if can_learn(evaluator.program.exported, self._seen) else self._plan.precision
        for name, observed in evaluator.calibrate(
            self._plan.everywhere(precision=surveyed, modules={}, precisions={})
        ).items():
            method_plan, graph = self._plan.of(name), self._graphs[name]
            inside = [node for node in graph.nodes if method_plan.modules.keys() & set(modules_around(node))]
            fixed = {name_of(node): method_plan.precision_of(node) for node in inside} | {**method_plan.precisions}
            with quantizing("Measuring how much each layer matters"):
                hardware, samples = evaluator.chips.hardware, self._to_survey(name, observed)
                found = survey(observed, self._seen, samples, self._goal.metric, hardware, fixed, evaluator.rounded)
            self._roles[name] = roles(graph, fixed)
            self._tradeoff.absorb(found, self._roles[name])

    def _to_survey(self, method: str, observed: Observed) -> Samples:
        """Where the worst sample decides, those that lose most of all that will judge a plan."""
        unseen = max((sequence.of_method(method) for sequence in self._unseen), key=len)
        if self._goal.metric in ("kl", "top1") or observed.state or not self._plan.held_out:
            return unseen.spread(_SURVEYED)
        samples = Samples.of([*unseen.calls(), *self._seen.spread(_SIFTED).of_method(method).calls()])
        losses = LossProbe(observed, samples, self._goal.metric).losses(observed)
        return samples.at(sorted(heapq.nlargest(_SURVEYED, range(len(samples)), losses.__getitem__)))

    def _try(self, name: str, plan: Plan, choice: Choice, is_mixed: bool = False) -> _Candidate:
        """Only the best build stays in memory. Any other is made again if its turn comes."""
        with progress.stage(f"Plan {len(self._tried) + 1} ({name})"):
            prepared = self._evaluator.prepare(plan)
            loss = self._cpu_loss(prepared.plan) if prepared.is_calibrated else None
            widened = prepared.plan.precisions.items() - plan.precisions.items()
            roles = self._roles[next(iter(self._graphs))]
            choice = {
                **choice,
                **{
                    roles[node]: precision
                    for node, precision in widened
                    if self._is_offered(roles.get(node), precision)
                },
            }
            noise = self._tradeoff.figures(choice).noise
            self._tried.append(candidate := _Candidate(name, prepared.plan, choice, is_mixed, noise, loss))
            if self._meets(candidate):
                self._estimate(candidate)
        self._evaluator.keep_only((self._best() or candidate).plan)
        return candidate

    def _is_offered(self, role: Hashable, precision: Precision) -> bool:
        return precision in self._tradeoff.options.get(role, {})

    def _cpu_loss(self, plan: Plan) -> float:
        model = self._evaluator.reference(plan)
        if self._predicts_changes:
            return self._expected_changes(model)
        judge = self._evaluator.judge(plan, self._goal)
        loss = judge.verdict(model, self._unseen)[0].loss
        # A few samples may be easy ones. Those of calibration are easier still, and there are more of them.
        if loss <= self._goal.limit and plan.held_out:
            loss = max(loss, judge.verdict(model, [self._seen.spread(_SIFTED)])[0].loss)
        return loss

    def _expected_changes(self, model: Reference) -> float:
        """Whether one of a few answers changes is chance, and the HTP rounds otherwise than the CPU.

        The weights are fitted to the samples of calibration, so the errors on those are too small to count.
        """
        floats = Reference(self._evaluator.program.exported)
        calls = [call for samples in self._unseen for call in samples.calls()]
        results = zip(model.run_calls(calls), floats.run_calls(calls), strict=True)
        seen = itertools.chain.from_iterable(floats.run_calls(self._seen.spread(_WITH_LEADS).calls()))
        return expected_changes((pair for outputs in results for pair in zip(*outputs, strict=True)), seen)

    def _try_uniform(self, precision: Precision) -> _Candidate:
        return self._try(precision, self._plan.everywhere(precision=precision), self._tradeoff.uniform(precision))

    def _try_mixed(self, noise: float) -> _Candidate | None:
        """None if that plan has been tried, or cannot gain enough on 8 bits that are right."""
        choice, plan, narrow = self._tradeoff.within(noise), self._plan, self._in_8_bits
        if any(candidate.choice == choice for candidate in self._tried):
            return None
        if narrow and self._meets(narrow):
            cycles, of_8_bits = (self._tradeoff.figures(option).cycles for option in (choice, narrow.choice))
            if cycles * _LEAST_GAIN > of_8_bits:
                return None
        for name, graph in self._graphs.items():
            precisions = {node: choice[role] for node, role in self._roles[name].items() if role in choice}
            plan = plan.with_method(name, with_choice(plan.of(name), graph, precisions))
        return self._try(f"mixed {sum(candidate.is_mixed for candidate in self._tried) + 1}", plan, choice, True)

    def _explore(self, aim: float) -> None:
        """Each round corrects the noise that it allows by the losses measured so far.

        Where a uniform precision is right and yet above the aim, it looks for plans with hardly more noise than that.
        """
        right = [attempt for attempt in self._tried if attempt.cpu_loss and self._meets(attempt)]
        floor = min((candidate.noise for candidate in right), default=0.0) * all(
            candidate.loss > aim for candidate in right
        )
        for number in range(_ROUNDS):
            noise = floor * (1 + _SLACK / 2**number) if floor else self._noise_for(aim)
            found = self._try_mixed(noise) if self._has_time(0.5) else None
            if self._meets(found) and found.loss >= _NEAR_ENOUGH * aim if found else not floor:
                return

    def _noise_for(self, aim: float) -> float:
        """A little under the aim, between the nearest plans on either side of it."""
        known = sorted(
            (attempt.noise, attempt.loss) for attempt in self._tried if attempt.cpu_loss is not None and attempt.noise
        )
        above = next((point for point in known if point[1] > aim), None)
        below = next((point for point in known[::-1] if point[1] <= aim and (not above or point < above)), None)
        if above and below:
            has_slope = below[1] > 0 and math.isfinite(above[1])
            share = math.log(0.9 * aim / below[1]) / math.log(above[1] / below[1]) if has_slope else 0.5
            return below[0] * (above[0] / below[0]) ** min(max(share, 0.1), 0.9)
        noise, loss = above or below or (0.0, aim)
        power = 1 if self._goal.metric in ("kl", "cosine") else 2  # the others grow with the root of the noise
        return noise * min(max(0.9 * aim / loss if loss else math.inf, 0.01), 100) ** power

    def _meets(self, candidate: _Candidate) -> bool:
        """Whether the candidate meets the goal, with a margin where one is needed.

        A mixed plan must stay under MARGIN of the tolerance, unless on the CPU it is as accurate as a uniform plan that
        passes. A uniform plan needs no margin. The exception is a predicted share of changed answers, which is
        uncertain by a third, so there every plan needs one.
        """
        if self._predicts_changes and (candidate.cpu_loss or 0) > self._goal.limit * MARGIN:
            return False
        if (candidate.verdict is not None and not candidate.verdict.ok) or candidate.loss > self._goal.limit:
            return False
        if not candidate.is_mixed or candidate.loss <= self._goal.limit * MARGIN:
            return True
        uniform = (other.cpu_loss for other in self._tried if not other.is_mixed and self._meets(other))
        return any(loss and (candidate.cpu_loss or 0) <= _AS_ACCURATE * loss for loss in uniform)

    def _best(self) -> _Candidate | None:
        allowed = (attempt for attempt in self._tried if not attempt.is_mixed or attempt.noise < self._too_noisy)
        return min(filter(self._meets, allowed), key=lambda candidate: candidate.rank, default=None)

    def _cheapest(self) -> _Candidate | None:
        """A plan that fails on the simulator rules out the noisier mixes, and asks for a wider one."""
        aims = [MARGIN, _AIM]
        while best := self._best():
            if self._confirm(best):
                return best
            if best.verdict is not None and best.cpu_loss is not None and math.isfinite(best.loss):
                self._too_noisy = min(self._too_noisy, best.noise or math.inf)
                if aims and self._has_time():
                    self._try_mixed(self._noise_for(aims.pop(0) * self._goal.limit))
        return None

    def _estimate(self, candidate: _Candidate) -> None:
        try:
            costs = [self._evaluator.cost(candidate.plan, name, None) for name in self._graphs]
            candidate.cost = sum(len(cost.not_counted) for cost in costs), sum(cost.cycles for cost in costs)
            candidate.latency_ms = sum(cost.latency_ms or 0 for cost in costs) or None
        except NativeError:
            candidate.cost = sum(len(graph.nodes) for graph in self._graphs.values()), math.inf

    def _confirm(self, candidate: _Candidate) -> bool:
        try:
            with progress.stage(f"Plan {self._tried.index(candidate) + 1} ({candidate.name})"):
                candidate.verdict = self._evaluator.verdict(candidate.plan)[0]
        except NativeError:
            if len(self._tried) == 1:
                raise
            self._tried.remove(candidate)
            return False
        return self._meets(candidate)

    def _widest(self) -> _Candidate | None:
        if self._has_time():
            self._try_mixed(0.0)
        if self._evaluator.chips.hardware.has_16_bit_weights and self._has_time():
            self._try_uniform(A16W16)
        return self._cheapest()

    def _repaired(self) -> _Candidate | None:
        """Where no precision of the HTP is right, a few operators go to the CPU."""
        start = min(self._tried, key=lambda candidate: (candidate.plan.precision != FLOAT, candidate.loss))
        if not self._has_time() or not self._evaluator.config.repair:
            return None
        with contextlib.suppress(QnnPassesError):
            plan = repair(self._evaluator, start.plan, self._seconds - (time.monotonic() - self._start))
            if plan != start.plan:
                found = self._try(f"{start.name}, repaired", plan, start.choice, start.is_mixed)
                return found if self._confirm(found) else None
        return None

    def _record(self, candidate: _Candidate, is_chosen: bool) -> Tried:
        cycles = int(candidate.cost[1]) if candidate.cost and math.isfinite(candidate.cost[1]) else None
        loss = None if candidate.verdict is None else candidate.loss
        counts = shares(candidate.plan, self._evaluator.program)
        figures = candidate.cpu_loss, cycles, loss, is_chosen, self._goal.limit, candidate.latency_ms
        return Tried(candidate.name, counts, *figures)

    def _obstacles(self, nearest: _Candidate) -> str:
        nodes = [(name, node) for name, graph in self._graphs.items() for node in graph.nodes]
        places = {self._roles[name][name_of(node)]: origin_of(node) for name, node in nodes}
        noise = collections.Counter[str]()
        for role, precision in nearest.choice.items():
            if place := places.get(role):
                noise[place.module or str(place)] += self._tradeoff.options[role][precision].noise  # type: ignore[assignment]
        worst = [f"{name} ({part / noise.total():.0%})" for name, part in noise.most_common(_NAMED) if part]
        return (
            f"no precision meets the goal. The nearest is {nearest.name}. "
            + f"Most of its rounding error comes from {', '.join(worst)}. " * bool(worst)
            + "Raise `tolerance`, or keep those on the CPU (`keep_on_cpu`)"
            + ", or raise `search_timeout`, which ran out" * (not self._has_time())
        )
