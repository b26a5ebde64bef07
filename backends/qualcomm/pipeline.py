"""The stages from a plan to a file, and the Evaluator, which runs each of them once for a plan."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch.export import ExportedProgram

from . import runtime
from ._passes.engine.editor import Journal
from ._passes.phases import select
from ._passes.plan import Plan
from ._passes.precision import A8W8, A16W8, FLOAT
from ._passes.rewriting import Rewritten, rewrite_program
from .backend.app_formats import pin_inputs, with_formats, with_int32_inputs
from .backend.compiler import Compiled, compile_job
from .backend.job import Job
from .capture.inputs import input_names, output_values
from .capture.method import FORWARD, Method
from .capture.program import Program
from .capture.samples import Samples
from .capture.state import hold_state, only_read, overwritten
from .config import Config
from .core.chips import Chips
from .core.dataset import Dataset
from .core.formats import FileFormats, RequestedFormats
from .cost.estimate import Estimate, estimate
from .errors import QnnPassesError
from .quantization.algorithms import NAMES, SURVEYED, Algorithms, can_learn
from .quantization.calibration import calibrate, convert, quantizing
from .quantization.concats import WIDENED, widen_concats
from .quantization.observed import Observed
from .quantization.weights import Memo
from .quantization.widening import MOST_CYCLES, Needs, noisiest_activations, with_folded_layers
from .report.report import Tried
from .runtime.executable import Executable
from .runtime.pte import Pte
from .runtime.reference import Reference, fake_quantized
from .runtime.target import Target
from .support import progress
from .support.host import quietly, stock_warnings
from .verification.judge import Judge, Judged
from .verification.metrics import Goal, make_goal
from .verification.verdict import Verification

T = TypeVar("T")
_SAMPLING = 1 / 8  # of the search's time limit, for the samples of one verdict that the user did not choose


@dataclass(frozen=True)
class Prepared:
    """Everything that goes to the compiler. `plan` includes the precisions that calibration widened.

    `programs` are rewritten, and have Q and DQ nodes if quantized. The programs of `job` also have the app's formats.
    """

    plan: Plan
    programs: Mapping[str, ExportedProgram]
    journals: Mapping[str, Journal]
    job: Job
    is_calibrated: bool = False
    warnings: Sequence[str] = ()


def _once(stage: Callable[..., T]) -> Callable[..., T]:
    """Remembers a stage's result by the content of the plan and of its other arguments."""

    @functools.wraps(stage)
    def remembered(self: "Evaluator", plan: Plan, *arguments: Any) -> T:
        if (key := (stage.__name__, repr(plan), *arguments)) not in self._results:
            self._results[key] = stage(self, plan, *arguments)
        return self._results[key]

    return remembered


class Evaluator:
    """Builds, judges and costs the plans of one program. `tried` has the plans that a search has looked at."""

    def __init__(self, program: Program, config: Config, dataset: Dataset) -> None:
        self.program, self.config, self.dataset = program, config, dataset
        self.chips, self.goal = Chips.of(config), make_goal(config.metric, config.tolerance)
        self.schedule = select(config.rules, config.skip, config.strategy, config.extra_rules)
        self.formats = RequestedFormats.parse(config.input_format, config.output_format)
        self.formats.check(program.methods.values())
        for method in program.methods.values():
            self.goal.check_sees(output_values(method.exported)[method.written_inputs :])
        self.rounded: Memo = {}
        self.tried: list[Tried] = []
        self._results: dict[tuple[Any, ...], Any] = {}
        self._why_widened: dict[str, list[tuple[str, Needs]]] = {}  # by the wider plan, for each method

    def for_part(self, part: Method, timeout: float = math.inf) -> "Evaluator":
        """Returns an Evaluator for a region of a method, which is calibrated on the values that reach it."""
        plain = {"contexts": 1, "input_format": None, "output_format": None, "share_weights": False, "metric": None}
        config = self.config.model_copy(update=plain | {"timeout": min(timeout, self.config.timeout)})
        return Evaluator(program := Program({FORWARD: part}), config, Dataset(program))

    def keep_only(self, plan: Plan) -> None:
        """Frees the builds of all other plans, and the weights in floats that the reference has made."""
        self.forget_reference(plan)
        kept = {repr(plan), *(repr(plan.of(name)) for name in self.program.methods)}
        self._results = {key: result for key, result in self._results.items() if key[1] in kept}

    def forget_reference(self, plan: Plan) -> None:
        """Frees the dequantized weights of that plan's reference model."""
        self._results.pop(("_fake_quantized", repr(plan)), None)

    def restore(self, plan: Plan, compiled: Compiled) -> None:
        """Takes `compiled` as that plan's file, which the cache had."""
        self._results["compile", repr(plan)] = compiled

    def needs_calibration(self, plan: Plan) -> bool:
        """Whether the plan quantizes a model that is still in floats."""
        return plan.used != {FLOAT} and not self.program.is_quantized

    @_once
    def rewrite(self, plan: Plan, method: str) -> Rewritten:
        """Applies the rules to one method, whose plan `plan` is. The result is still in floats."""
        exported, samples = self.program.methods[method].exported, self.dataset.for_ranges(method)
        with progress.stage("Rewriting"), quietly():
            result = rewrite_program(exported, self.schedule, plan, self.chips.hardware, samples)
        hold_state(result.program, only_read(exported))
        self.program.share_weights(result.program)
        return result

    def calibrate(self, plan: Plan) -> dict[str, Observed]:
        """Rewrites all methods, and observes their ranges on the calibration samples."""
        programs = {name: self.rewrite(plan.of(name), name).program for name in self.program.methods}
        return calibrate(programs, self._algorithms(plan, programs), self.chips.oldest, not self.schedule.rules)

    def _algorithms(self, plan: Plan, programs: Mapping[str, ExportedProgram]) -> Algorithms:
        names = NAMES if self.schedule.rules else ()
        return Algorithms(self.calibration(plan), self.goal.metric, names).suiting(programs)

    def calibration(self, plan: Plan) -> Samples:
        """Returns the calibration samples, without those that the plan holds out."""
        return self.dataset.for_calibration(plan.held_out)

    @_once
    def prepare(self, plan: Plan) -> Prepared:
        """Rewrites and quantizes. Where calibration asks for more bits, that is a new plan, as rules depend on it."""
        rewritten = {name: self.rewrite(plan.of(name), name) for name in self.program.methods}
        journals = {name: result.journal for name, result in rewritten.items()}
        programs = {name: result.program for name, result in rewritten.items()}
        if not self.needs_calibration(plan):
            return Prepared(plan, programs, journals, self._job(plan, programs))
        with stock_warnings() as said:
            observed, algorithms = self.calibrate(plan), self._algorithms(plan, programs)
        del rewritten, programs  # their folded weights are floats
        for name in observed:
            self._results.pop(("rewrite", repr(plan.of(name)), name), None)
        needs = {name: self._needs(plan, name, observed[name], algorithms) for name in observed if self.schedule.rules}
        if (wider := _widened(plan, needs)) != plan:
            del observed
            self._why_widened[repr(wider)] = [*self._why_widened.get(repr(plan), ()), *needs.items()]
            return self.prepare(wider)
        for name, widened in self._why_widened.get(repr(plan), ()):
            journals[name].costs |= {place: why.format(precision) for place, (precision, why) in widened.items()}
        for name, method in self.program.methods.items():
            pin_inputs(observed[name], self.formats.of(method))
        programs = convert(observed, algorithms, self.rounded, self.program.share_weights)
        return Prepared(plan, programs, journals, self._job(plan, programs), True, said)

    def _needs(self, plan: Plan, method: str, observed: Observed, algorithms: Algorithms) -> Needs:
        """Returns the operators that calibration wants in more bits.

        A plan with precisions for single nodes or modules has been widened or repaired, or is the user's choice.
        """
        graph, wishes = self.program.exported[method].graph, []
        has_wider = plan.precision == A8W8 or (plan.precision == A16W8 and self.chips.hardware.has_16_bit_weights)
        if has_wider and plan.used == {plan.precision} and not (plan.precisions or plan.modules):
            with quantizing("Measuring how much each layer matters"):
                wishes = algorithms.widen(observed, plan.precision, self.rounded)
                wishes = [with_folded_layers(wish, graph, observed) for wish in wishes]
        for_concats = {
            place: (precision, WIDENED) for place, precision in widen_concats(observed, self.chips.hardware).items()
        }
        sensitive = self._first_affordable(plan, method, wishes) if wishes else {}
        return sensitive | with_folded_layers(for_concats, graph, observed)

    def noisiest(self, plan: Plan) -> list[str]:
        """Returns the operators of a plan in 8a8w that most of its rounding error comes from, if they are few."""
        samples = self.calibration(plan)
        if plan.precision != A8W8 or plan.modules or not can_learn(self.program.exported, samples):
            return []
        ((method, observed),) = self.calibrate(plan).items()
        with quantizing("Measuring how much each layer matters"):
            wishes = noisiest_activations(observed, samples.spread(SURVEYED), self.goal.metric)
        graph = self.program.exported[method].graph
        return [place.node for wish in wishes for place in with_folded_layers(wish, graph, observed)]

    def _first_affordable(self, plan: Plan, method: str, wishes: list[Needs]) -> Needs:
        """Returns the first of `wishes` that adds few enough cycles, in quick builds that are calibrated on the example
        alone.
        """
        quick, plan = Evaluator(self.program, self.config, Dataset(self.program)), replace(plan, held_out=())
        with contextlib.suppress(QnnPassesError):  # where the compiler gives no estimate, none is
            for needs in wishes:
                narrow, wide = (
                    quick.cost(candidate, method, None) for candidate in (plan, _widened(plan, {method: needs}))
                )
                if wide.cycles <= MOST_CYCLES * narrow.cycles and len(wide.not_counted) <= len(narrow.not_counted):
                    return needs
                quick.keep_only(plan)
        return {}

    def _job(self, plan: Plan, programs: Mapping[str, ExportedProgram]) -> Job:
        def calibration(method: str) -> Iterator[tuple[list[Any], list[Any]]]:
            model = Reference(self.program.exported)
            results = ((name, inputs, model.run(name, inputs)) for name, inputs in self.calibration(plan).calls())
            return ((inputs, outputs) for name, inputs, outputs in results if name == method)

        formatted, formats, config, exported = {}, {}, self.config, self.program.exported
        for name, method in self.program.methods.items():
            wanted = self.formats.of(method)
            formatted[name], formats[name] = with_formats(programs[name], wanted, functools.partial(calibration, name))
        looks_like_fp16 = plan.narrowest != FLOAT and not plan.widest.is_quantized
        shares_weights = self.chips.shares_weights and self.program.shares_weights
        return replace(
            Job(formatted, self.chips, plan.widest, config.timeout, config.verbose, config.contexts),
            shares_weights=shares_weights and config.share_weights is not False,
            overwritten={name: overwritten(program) for name, program in exported.items()},
            input_names={name: input_names(program) for name, program in exported.items()},
            constants=self.program.constants,
            may_take_prompts=self.program.has_chunks,
            formats=FileFormats(formats, plan.narrowest if looks_like_fp16 else None, config.nms_candidates),
        )

    @_once
    def compile(self, plan: Plan) -> Compiled:
        """Compiles the file that ships."""
        return compile_job(self.prepare(plan).job)

    @_once
    def pte(self, plan: Plan) -> Pte:
        """Returns the compiled file, parsed."""
        return Pte(self.compile(plan).buffer)

    @_once
    def _stand_in(self, plan: Plan, narrows_inputs: bool) -> Pte:
        """Compiles the same graphs with static shapes and unshared weights, and if asked with int32 inputs
        for int64.
        """
        job = replace(self.prepare(plan).job, may_take_prompts=False)
        programs = {
            name: with_int32_inputs(program) if narrows_inputs else program for name, program in job.programs.items()
        }
        chips = replace(job.chips, pool_weights=False)
        return Pte(compile_job(replace(job, programs=programs, chips=chips, shares_weights=False)).buffer)

    def executable(self, plan: Plan, target: str | Target) -> Executable:
        """Returns the file on that target, or an unshared build where the target cannot load the file itself."""
        place = runtime.resolve(target, self.config.timeout, self.config.verbose)
        methods = list(map((pte := self.pte(plan)).of, self.program.methods))
        narrows_inputs = not place.takes_int64 and any(method.takes_int64 for method in methods)
        cannot_load = not place.loads_shared_weights and any(method.shares_weights for method in methods)
        if narrows_inputs or cannot_load or (pte.takes_prompts and not place.takes_dynamic_shapes):
            return Executable(place, self._stand_in(plan, narrows_inputs), is_stand_in=True)
        return Executable(place, pte)

    @_once
    def _fake_quantized(self, plan: Plan) -> Mapping[str, ExportedProgram]:
        return fake_quantized(self.prepare(plan).programs)

    def reference(self, plan: Plan) -> Reference:
        """Returns the Q/DQ model in PyTorch, at its first state."""
        return Reference(self._fake_quantized(plan), self.prepare(plan).job.formats.methods)

    def judge(self, plan: Plan, goal: Goal, seconds: float = math.inf) -> Judge:
        """Returns a Judge for that plan's builds, which starts no sample after `seconds`."""
        prepared = self.prepare(plan)
        formats = prepared.job.formats.methods
        precisions = {name: plan.of(name).narrowest for name in prepared.programs}
        quantized = self.reference(plan) if prepared.is_calibrated or any(formats.values()) else None
        seen = self.calibration(plan) if prepared.is_calibrated else None
        return Judge(self.program, goal, plan.name, precisions, formats, quantized, seen, seconds, prepared.programs)

    @_once
    def verdict(self, plan: Plan) -> Judged:
        """Verifies the file that ships on the simulator: every method and each HTP architecture, in the
        file's formats.
        """
        if missing := [kernel for name in self.program.methods for kernel in self.pte(plan).of(name).missing_kernels]:
            cause = f"it needs CPU kernels that this runtime lacks: {', '.join(dict.fromkeys(missing))}"
            return Verification("simulator", plan.name, self.goal.limit, math.inf, cause, obstacle=cause), None
        seconds = math.inf if self.dataset.samples else _SAMPLING * self.config.search_timeout
        judge = self.judge(plan, self.goal, seconds)
        return judge.verdict(self.executable(plan, "simulator"), self.dataset.for_verdict(plan.held_out))

    @_once
    def cost(self, plan: Plan, method: str, soc: str | None) -> Estimate:
        """Returns the compiler's estimate for one method."""
        return estimate(self.prepare(plan).job, method, soc)


def _widened(plan: Plan, needs: Mapping[str, Needs]) -> Plan:
    for name, widened in needs.items():
        method_plan = plan.of(name)
        precisions = {**method_plan.precisions, **{place.node: precision for place, (precision, _) in widened.items()}}
        plan = plan.with_method(name, replace(method_plan, precisions=precisions)) if widened else plan
    return plan
