"""The compiled model that `lower` returns."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from . import runtime
from ._passes.internals import tree_unflatten
from ._passes.plan import Repair
from ._passes.precision import fineness
from .capture.inputs import parameters_of
from .capture.methods import Call, checked_call, checked_calls, checked_method
from .cost.estimate import Estimate, estimate
from .cost.profile import profiled
from .errors import QnnPassesError
from .optimize.repair import Outcome
from .pipeline import twin
from .report.page import render
from .report.report import Repaired, Report, joined, make_report, sharing_notes
from .runtime.pte import Pte
from .runtime.session import Session
from .runtime.target import Outputs, Target
from .runtime.translated import Translated
from .support.files import write_atomically
from .verification.layers import errors_along
from .verification.locate import Fault
from .verification.metrics import Goal, Metric, make_goal
from .verification.regions import Regions
from .verification.reproducer import script
from .verification.verdict import Verification, is_calibrated, run, verify

_TWIN = "This target cannot load shared weights. It ran a twin of the program, which shares none."


class Lowered:
    """A compiled model. `buffer` holds the .pte, `report` says what runs where, and `log` is QNN's own output.

    `plan` is what was decided, and builds the same again. `methods` has the names of what can be called.
    """

    def __init__(self, outcomes: Sequence[Outcome], goal: Goal) -> None:
        self._goal, self._outcomes = goal, {each.build.captured.method: each for each in outcomes}
        self._builds = {name: each.build for name, each in self._outcomes.items()}
        self._captured = {name: each.captured for name, each in self._builds.items()}
        self._build, *others = self._builds.values()
        self.buffer, self.log, self.methods = self._build.compiled.buffer, self._build.compiled.log, [*self._builds]
        self._twins: dict[bool, Pte] = {}
        self.plan = replace(self._build.plan, methods={each.captured.method: each.plan for each in others})

    @functools.cached_property
    def _pte(self) -> Pte:
        return Pte(self.buffer)

    def _needs_twin(self, target: Target) -> bool:
        shares = self._build.compiled.shares_weights or self._build.options.chips.pool_weights
        return shares and target.name in ("simulator", "aihub")

    def _file_for(self, target: Target) -> Pte:
        types = {getattr(each, "dtype", None) for method in self._captured.values() for each in method.inputs}
        if not (narrow := target.name == "aihub" and torch.int64 in types) and not self._needs_twin(target):
            return self._pte
        if narrow not in self._twins:
            self._twins[narrow] = Pte(twin([*self._builds.values()], narrow))
        return self._twins[narrow]

    @functools.cached_property
    def report(self) -> Report:
        reports = {}
        for name, each in self._outcomes.items():
            whole = not any(place.reason for place in each.build.compiled.placements)
            reports[name] = make_report(
                each.build, [] if whole else self._pte.of(name).missing_kernels, each.gave_up, each.tried
            )
        return joined(reports, sharing_notes([*self._builds.values()]))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.buffer)

    def save_html(
        self, path: str | os.PathLike[str], verification: Verification | None = None, estimate: Estimate | None = None
    ) -> None:
        """One page: the verdict, the error along the layers, the plans tried, a profile and the modules."""
        verdict = self._known if verification is None else verification
        made = self._builds.get(getattr(verdict, "method", ""), self._build)
        layers = errors_along(made.captured.program, made.prepared, made.captured.inputs) if is_calibrated(made) else []
        write_atomically(path, render(self.report, verdict, layers, estimate).encode())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs on the simulator, with the model's own arguments and its own structure of outputs."""
        method, inputs = self._call(kwargs.pop("method", None), args, kwargs, as_model=True)
        return tree_unflatten(self._run(method, inputs, "simulator"), self._captured[method].structure)

    def run(
        self, /, *inputs: Any, target: str | Target = "simulator", method: str | None = None, **keywords: Any
    ) -> Outputs:
        """The model's outputs as a flat list, from its first state. Positions are those of the example inputs.

        `target` is "simulator", "adb[:SERIAL]", "aihub:DEVICE", an Adb or an AiHub. With no `method`, the shapes of the
        inputs pick it.
        """
        return self._run(*self._call(method, inputs, keywords), target)

    def _run(self, method: str, inputs: list[Any], target: str | Target) -> Outputs:
        place = self._target(target)
        return run(self._builds[method], self._file_for(place), inputs, place)

    def _call(self, method: Any, inputs: Sequence[Any], keywords: Mapping[str, Any], as_model: bool = False) -> Call:
        if (
            method is not None
            and method not in self.methods
            and "method" in parameters_of(self._build.captured.program)
        ):
            method, keywords = None, {**keywords, "method": method}  # the model's own argument
        return checked_call(self._captured, method, inputs, keywords, as_model)

    def session(self, target: str | Target = "simulator") -> Session:
        """Loads the program once, and keeps its state from run to run."""

        def bind(method: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Call, int]:
            call = self._call(method, inputs, keywords)
            return call, self._captured[call[0]].written_inputs

        place = self._target(target)
        return Session(self._file_for(place), place, bind, self.session)

    @property
    def _known(self) -> Verification | None:
        """The verdict that repair or the search has reached."""
        return self._outcomes[self.methods[0]].verdict if len(self.methods) == 1 else None

    def verify(
        self,
        inputs: Any = None,
        *,
        samples: Iterable[Any] | None = None,
        method: str | None = None,
        metric: Metric | None = None,
        target: str | Target = "simulator",
        tolerance: float | None = None,
        htp_tolerance: float | None = None,
        locate_fault: bool = True,
    ) -> Verification:
        """Runs `inputs`, or `samples` in order, or else the example of each method, and judges the outputs.

        When they are wrong, finds the first operator that diverges, by lowering parts of the model.
        """
        if inputs is not None and samples is not None:
            raise QnnPassesError("Give either `inputs`, which is one call, or `samples`, which are several.")
        asked, known, first = self._goal, self._known, self._outcomes[self.methods[0]]
        names = self.methods if method is None else [checked_method(self.methods, method)]
        if metric is None and (asked.metric or first.tried):
            metric, tolerance = asked.metric, asked.tolerance if tolerance is None else tolerance
        goal, is_example = make_goal(metric, tolerance, htp_tolerance), inputs is None and samples is None
        if is_example and target == "simulator" and known is not None and goal == asked and not first.tried:
            return replace(known, fault=first.fault if locate_fault else None)
        given = checked_calls(self._captured, [inputs] if samples is None else samples, "samples", method)
        calls = [(name, self._captured[name].inputs) for name in names] if is_example else given
        place = self._target(target)
        verdict = verify([*self._builds.values()], self._file_for(place), calls, place, goal, locate_fault)
        return replace(verdict, notes=verdict.notes + [_TWIN] * self._needs_twin(place))

    def save_reproducer(self, path: str | os.PathLike[str], fault: Fault | Repair | Repaired | None = None) -> None:
        """A small script with the operators of a fault and random weights, for a bug report.

        `fault` is a verdict's or one of the repairs. By default it is the first repair, or else what `verify` finds.
        """
        known = (found for each in self._outcomes.values() for found in (each.fault, *each.build.plan.repairs) if found)
        fault = fault or next(known, None) or self.verify().fault
        for made in sorted(self._builds.values(), key=lambda each: not each.plan.repairs) if fault else ():
            regions = Regions(made.captured, made.captured.inputs)
            if fault and (region := regions.named(fault.region)):
                options = {
                    "precision": min(map(made.plan.precision_of, region), key=fineness),
                    **{name: made.plan.options[name] for name in ("soc", "rules", "skip", "strategy")},
                }
                return write_atomically(path, script(regions.cut(region)[0], options).encode())
        raise QnnPassesError("No operator of this model is known to be wrong, so there is nothing to reproduce.")

    def estimate(self, soc: str | None = None, *, method: str | None = None, profile: bool = False) -> Estimate:
        """The compiler's cycle estimate of one method, by default the first.

        It is for QCS9100 or SA8797, by default the one nearer to the chip compiled for. With `profile` it has the
        cycles by module, which takes a few times as long.
        """
        name = self.methods[0] if method is None else checked_method(self.methods, method)
        whole = replace(estimate(self._builds[name], soc), method=name if len(self.methods) > 1 else None)
        return profiled(self._builds[name], whole) if profile else whole

    def _target(self, target: str | Target) -> Target:
        place, options = runtime.resolve(target), self._build.options
        is_default_simulator = place is not target and place.name == "simulator"
        place = runtime.Simulator(options.timeout, options.verbose) if is_default_simulator else place
        return Translated(place) if options.formats else place
