"""precision="auto": the plan with the fewest cycles that meets a goal.

Sensitivity proposes mixed plans, the Q/DQ model on the CPU sifts them, the compiler's estimate ranks them beside the
uniform ones, and the simulator confirms the cheapest on samples that calibration did not see.
"""

import collections
import contextlib
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from .._passes.origin import origin_of
from .._passes.plan import Plan, modules_around
from ..capture.program import Captured
from ..capture.samples import Samples
from ..cost.estimate import estimate
from ..errors import NativeError, QnnPassesError
from ..pipeline import Draft, Options, calibration_of, compiled, draft, rewritten
from ..quantization.calibration import calibrate, quantizing
from ..quantization.survey import SURVEYED, survey
from ..quantization.tradeoff import Choice, Tradeoff
from ..report.report import Tried
from ..runtime import Simulator
from ..runtime.pte import Pte
from ..support import progress
from ..verification.following import Follower
from ..verification.metrics import Goal
from ..verification.regions import name_of
from ..verification.verdict import is_calibrated, judge, verify
from .choices import shares, with_choice
from .repair import Outcome, repair

MARGIN = 0.7  # of the tolerance, that a mixed plan may use on the simulator
_AIM = 0.5  # of the tolerance, on the CPU
_NEAR_ENOUGH = 0.6  # of the aim
_AS_ACCURATE = 1.1
_SLACK = 0.06
_ROUNDS = 4
_HELD_OUT, _SURVEYED, _SIFTED = 16, 4, 8  # samples at most
_NAMED = 5  # modules that are in the way


@dataclass
class _Candidate:
    """`noise` is what sensitivity foresaw. `cost` is the kinds of operator left on the CPU, and then the cycles."""

    name: str
    made: Draft
    choice: Choice
    noise: float
    cpu_loss: float | None
    cost: tuple[int, float] | None = None
    outcome: Outcome | None = None

    @property
    def is_mixed(self) -> bool:
        return self.name.startswith("mixed")

    @property
    def loss(self) -> float:
        """The best that is known of it."""
        if self.outcome:
            return math.inf if self.outcome.verdict is None else self.outcome.verdict.loss
        return self.cpu_loss or 0.0


def search(captured: Captured, plan: Plan, options: Options, goal: Goal, seconds: float) -> Outcome:
    """With `gave_up`, it is the plan that came nearest. After `seconds` no new plan is made."""
    return _Search(captured, plan, options, goal, seconds).run()


class _Search:
    def __init__(self, captured: Captured, plan: Plan, options: Options, goal: Goal, seconds: float) -> None:
        self._captured, self._options, self._goal, self._graph = captured, options, goal, captured.program.graph
        self._start, self._seconds, self._hardware = time.monotonic(), seconds, options.chips.hardware
        samples = options.calibration or Samples.of([(captured.method, captured.inputs)])
        count = min(max(len(samples) // 4, len(samples) > 1), _HELD_OUT)
        self._plan = replace(plan, held_out=tuple((index + 1) * len(samples) // count - 1 for index in range(count)))
        self._unseen = samples.at(self._plan.held_out) or samples
        self._seen = calibration_of([captured], self._plan, options)
        self._tried: list[_Candidate] = []
        self._tradeoff = Tradeoff()

    def run(self) -> Outcome:
        self._survey()
        for precision in ["8a8w", "16a8w", *["fp16"] * self._hardware.has_fp16]:
            self._try(precision, replace(self._plan, precision=precision), self._tradeoff.uniform(precision))
        self._explore(_AIM * self._goal.limit)
        if found := self._cheapest() or self._finest() or self._repaired():
            return self._result(found)
        nearest = min(self._tried, key=lambda each: each.loss)
        while not nearest.outcome:
            self._confirm(nearest)
            nearest = min(self._tried, key=lambda each: each.loss)
        if self._meets(nearest, margin=1.0):
            return self._result(nearest)
        return replace(self._result(nearest), gave_up=self._obstacles(nearest))

    def _has_time(self, share: float = 1.0) -> bool:
        return time.monotonic() - self._start < share * self._seconds

    def _survey(self) -> None:
        plan, options = replace(self._plan, precision=SURVEYED), self._options
        nodes = [node for node in self._graph.nodes if node.op == "call_function"]
        named = [
            node
            for node in nodes
            if name_of(node) in plan.precisions or plan.modules.keys() & set(modules_around(node))
        ]
        fixed = {name_of(node): plan.precision_of(node) for node in named}
        program = rewritten(self._captured, replace(plan, modules={}, precisions={}), options).prepared
        (observed,) = calibrate({self._captured.method: program}, self._seen, options.chips.oldest).values()
        with quantizing("Measuring how much each layer matters"):
            unseen, metric = self._unseen.spread(_SURVEYED), self._goal.metric
            self._tradeoff = survey(observed, self._seen, unseen, metric, self._hardware, fixed, options.memo)

    def _try(self, name: str, plan: Plan, choice: Choice) -> _Candidate:
        with progress.stage(f"Trying {name} on the CPU"):
            made, loss = draft(self._captured, plan, self._options), None
            if is_calibrated(made):
                loss = self._cpu_loss(made, self._unseen)
                # A few samples may be easy ones. Those of calibration are easier still, and there are more of them.
                if loss <= self._goal.limit and plan.held_out:
                    loss = max(loss, self._cpu_loss(made, self._seen.spread(_SIFTED)))
        self._tried.append(_Candidate(name, made, choice, self._tradeoff.figures(choice).noise, loss))
        return self._tried[-1]

    def _cpu_loss(self, made: Draft, samples: Samples) -> float:
        follower, losses = Follower({made.captured.method: made}), []
        for method, inputs in samples.calls():
            losses.append(judge(follower.now(method), None, inputs, self._goal)[0])
            follower.advance(method, inputs)
        return self._goal.over_samples(losses)

    def _try_mixed(self, noise: float) -> _Candidate | None:
        """None if that plan has been tried."""
        choice = self._tradeoff.within(noise)
        if any(each.choice == choice for each in self._tried):
            return None
        name = f"mixed {sum(each.is_mixed for each in self._tried) + 1}"
        return self._try(name, with_choice(self._plan, self._graph, choice), choice)

    def _explore(self, aim: float) -> None:
        """Each round corrects the noise that it allows by the losses measured so far.

        Where a uniform precision is right and yet above the aim, it looks for plans with hardly more noise than that.
        """
        right = [each for each in self._tried if each.cpu_loss and self._meets(each)]
        floor = min((each.noise for each in right), default=0.0) * all(each.loss > aim for each in right)
        for number in range(_ROUNDS):
            noise = floor * (1 + _SLACK / 2**number) if floor else self._noise_for(aim)
            found = self._try_mixed(noise) if self._has_time(0.5) else None
            if self._meets(found) and found.loss >= _NEAR_ENOUGH * aim if found else not floor:
                return

    def _noise_for(self, aim: float) -> float:
        """A little under the aim, between the nearest plans on either side of it."""
        known = sorted((each.noise, each.loss) for each in self._tried if each.cpu_loss is not None and each.noise)
        above = next((each for each in known if each[1] > aim), None)
        below = next((each for each in known[::-1] if each[1] <= aim and (not above or each < above)), None)
        if above and below:
            has_slope = below[1] > 0 and math.isfinite(above[1])
            share = math.log(0.9 * aim / below[1]) / math.log(above[1] / below[1]) if has_slope else 0.5
            return below[0] * (above[0] / below[0]) ** min(max(share, 0.1), 0.9)
        noise, loss = above or below or (0.0, aim)
        power = 1 if self._goal.metric in ("kl", "cosine") else 2  # the others grow with the root of the noise
        return noise * min(max(0.9 * aim / loss if loss else math.inf, 0.01), 100) ** power

    def _meets(self, candidate: _Candidate, margin: float = MARGIN) -> bool:
        """A uniform precision that is right needs no margin, as nothing dearer may be chosen. Nor does a mixed plan
        that is as accurate on the CPU.
        """
        if (candidate.outcome and not candidate.outcome.verdict) or candidate.loss > self._goal.limit:
            return False
        uniform = (
            (each for each in self._tried if not each.is_mixed and each.cpu_loss and self._meets(each))
            if candidate.is_mixed
            else None
        )
        return (
            uniform is None
            or candidate.loss <= self._goal.limit * margin
            or any((candidate.cpu_loss or 0) <= _AS_ACCURATE * (each.cpu_loss or 0) for each in uniform)
        )

    def _cheapest(self) -> _Candidate | None:
        """A plan that fails on the simulator rules out the noisier mixes, and asks for a finer one."""
        aims, too_noisy = [MARGIN, _AIM], math.inf
        while hopeful := [
            each for each in self._tried if self._meets(each) and not (each.is_mixed and each.noise >= too_noisy)
        ]:
            # Of the mixed plans, those with less noise only cost more.
            noisiest = max((each for each in hopeful if each.is_mixed), key=lambda each: each.noise, default=None)
            hopeful = [each for each in hopeful if not each.is_mixed or each is noisiest]
            with progress.stage("Estimating the cycles of each plan"), ThreadPoolExecutor(2) as pool:
                list(pool.map(self._estimate, [each for each in hopeful if not each.cost]))
            best = min(hopeful, key=lambda each: each.cost or ())
            if self._confirm(best):
                return best
            if best.outcome and best.cpu_loss is not None and math.isfinite(best.loss):
                too_noisy = min(too_noisy, best.noise or math.inf)
                if aims and self._has_time():
                    self._try_mixed(self._noise_for(aims.pop(0) * self._goal.limit))
        return None

    def _estimate(self, candidate: _Candidate) -> None:
        try:
            found = estimate(candidate.made, None)
            candidate.cost = len(found.not_counted), found.cycles
        except NativeError:
            candidate.cost = len(self._graph.nodes), math.inf

    def _confirm(self, candidate: _Candidate) -> bool:
        """On as many unseen samples as the simulator runs in an eighth of the time."""
        if candidate.outcome:
            return self._meets(candidate)
        with progress.stage(f"Confirming {candidate.name} on the simulator"):
            try:
                built = compiled(candidate.made)
                pte, end = Pte(built.compiled.buffer), time.monotonic() + self._seconds / 8
                samples = (each for n, each in enumerate(self._unseen.calls()) if not n or time.monotonic() < end)
                simulator = Simulator(self._options.timeout, self._options.verbose)
                verdict = None if pte.missing_kernels else verify([built], pte, samples, simulator, self._goal, False)
                candidate.outcome = Outcome(built, verdict)
            except NativeError:
                if len(self._tried) == 1:
                    raise
                self._tried.remove(candidate)
                return False
        return self._meets(candidate)

    def _finest(self) -> _Candidate | None:
        if self._has_time():
            self._try_mixed(0.0)
        if self._hardware.has_16_bit_weights and self._has_time():
            self._try("16a16w", replace(self._plan, precision="16a16w"), self._tradeoff.uniform("16a16w"))
        return self._cheapest()

    def _repaired(self) -> _Candidate | None:
        """Where no precision of the HTP is right, a few operators go to the CPU."""
        start = next(
            (each for each in self._tried if each.name == "fp16"), min(self._tried, key=lambda each: each.loss)
        )
        if not self._has_time():
            return None
        with contextlib.suppress(QnnPassesError):
            verdict = start.outcome.verdict if start.outcome else None
            worst = 0 if verdict is None else verdict.worst_sample
            captured = replace(self._captured, inputs=next(iter(self._unseen.at([worst]))))
            left = self._seconds - (time.monotonic() - self._start)
            plan = repair(captured, start.made.plan, self._options, self._goal, left).build.plan
            if plan.repairs != start.made.plan.repairs:
                found = self._try(f"{start.name}, repaired", plan, start.choice)
                self._estimate(found)
                return found if self._confirm(found) else None
        return None

    def _result(self, chosen: _Candidate) -> Outcome:
        assert chosen.outcome
        tried = (
            Tried(
                each.name,
                shares(each.made.plan, self._graph),
                each.cpu_loss,
                int(each.cost[1]) if each.cost and math.isfinite(each.cost[1]) else None,
                each.loss if each.outcome else None,
                each is chosen,
                self._goal.limit,
            )
            for each in self._tried
        )
        self._options.memo.clear()
        return replace(chosen.outcome, tried=tuple(tried))

    def _obstacles(self, nearest: _Candidate) -> str:
        places = {name_of(node): origin_of(node) for node in self._graph.nodes}
        noise = collections.Counter[str]()
        for name, precision in nearest.choice.items():
            if place := places.get(name):
                noise[place.module or str(place)] += self._tradeoff.options[name][precision].noise  # type: ignore[assignment]
        worst = [f"{name} ({each / noise.total():.0%})" for name, each in noise.most_common(_NAMED) if each]
        return (
            f"No precision keeps to {self._goal}. The nearest is {nearest.name}, with a loss of {nearest.loss:.3g} on "
            f"the simulator. "
            + f"Most of its rounding error comes from {', '.join(worst)}. " * bool(worst)
            + "Raise `tolerance`, or keep those on the CPU (`keep_on_cpu`)"
            + ("." if self._has_time() else ", or raise `search_timeout`, which ran out.")
        )
