"""The compiled model that `lower` returns."""

import functools
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from . import targets
from ._passes.internals import tree_unflatten
from ._passes.plan import Repair
from ._passes.precision import fineness
from .analysis.estimate import Estimate, estimate
from .analysis.layers import errors_along
from .analysis.locate import Fault
from .analysis.metrics import Goal, Metric, make_goal
from .analysis.page import render
from .analysis.regions import Regions
from .analysis.repair import Outcome
from .analysis.report import Repaired, Report, make_report
from .analysis.reproducer import script
from .analysis.verification import Verification, is_calibrated, run, verify
from .capture.inputs import checked_inputs, checked_samples
from .errors import QnnPassesError
from .files import write_atomically
from .targets.pte import Pte
from .targets.target import Outputs, Target


class Lowered:
    """A compiled model. `buffer` holds the .pte, `report` says what runs where, and `log` is QNN's own output.

    `plan` is what was decided, and builds the same again.
    """

    def __init__(self, outcome: Outcome, goal: Goal) -> None:
        self._goal = goal
        self._outcome, self._build, self._program = outcome, outcome.build, outcome.build.captured.program
        self.buffer, self.log, self.plan = self._build.compiled.buffer, self._build.compiled.log, self._build.plan

    @functools.cached_property
    def _pte(self) -> Pte:
        return Pte(self.buffer)

    @functools.cached_property
    def report(self) -> Report:
        whole = not any(each.reason for each in self._build.compiled.placements)
        return make_report(
            self._build, [] if whole else self._pte.missing_kernels, self._outcome.gave_up, self._outcome.tried
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.buffer)

    def save_html(self, path: str | os.PathLike[str], verification: Verification | None = None) -> None:
        """One self-contained page: the verdict, the error along the layers, the plans tried and the model by module."""
        made, verdict = self._build, self._outcome.verdict if verification is None else verification
        layers = errors_along(self._program, made.prepared, made.captured.inputs) if is_calibrated(made) else []
        write_atomically(path, render(self.report, verdict, layers).encode())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs on the simulator, with the model's own arguments and its own structure of outputs."""
        captured = self._build.captured
        inputs = checked_inputs(self._program, args, kwargs, captured.positional)
        return tree_unflatten(run(self._build, self._pte, inputs, self._target("simulator")), captured.structure)

    def run(self, /, *inputs: Any, target: str | Target = "simulator", **keywords: Any) -> Outputs:
        """The model's outputs as a flat list. Positions are those of the example inputs.

        `target` is "simulator", "adb[:SERIAL]", "aihub:DEVICE", an Adb or an AiHub.
        """
        return run(self._build, self._pte, checked_inputs(self._program, inputs, keywords), self._target(target))

    def verify(
        self,
        inputs: Any = None,
        *,
        samples: Iterable[Any] | None = None,
        metric: Metric | None = None,
        target: str | Target = "simulator",
        tolerance: float | None = None,
        htp_tolerance: float | None = None,
        locate_fault: bool = True,
    ) -> Verification:
        """Runs the program on `inputs` or on each of `samples`, by default on the example, and judges its outputs.

        When they are wrong, finds the first operator that diverges, by lowering parts of the model.
        """
        if inputs is not None and samples is not None:
            raise QnnPassesError("Give either `inputs`, which is one call, or `samples`, which are several.")
        asked, known = self._goal, self._outcome.verdict
        if metric is None and (asked.metric or self._outcome.tried):
            metric, tolerance = asked.metric, asked.tolerance if tolerance is None else tolerance
        goal, is_example = make_goal(metric, tolerance, htp_tolerance), inputs is None and samples is None
        if is_example and target == "simulator" and known is not None and goal == asked and not self._outcome.tried:
            return replace(
                known, fault=self._outcome.fault if locate_fault else None
            )  # repair has run it, and searched
        given = checked_samples(self._program, [inputs] if samples is None else samples, "samples")
        flat = [self._build.captured.inputs] if is_example else given
        return verify(self._build, self._pte, flat, self._target(target), goal, locate_fault)

    def save_reproducer(self, path: str | os.PathLike[str], fault: Fault | Repair | Repaired | None = None) -> None:
        """A small script with the operators of a fault and random weights, for a bug report.

        `fault` is a verdict's or one of the repairs. By default it is the first repair, or else what `verify` finds.
        """
        fault = fault or self._outcome.fault or next(iter(self.plan.repairs), None) or self.verify().fault
        regions = Regions(self._build.captured, self._build.captured.inputs)
        if not fault or not (region := regions.named(fault.region)):
            raise QnnPassesError("No operator of this model is known to be wrong, so there is nothing to reproduce.")
        options = {"precision": min(map(self.plan.precision_of, region), key=fineness), **self.plan.options}
        write_atomically(path, script(regions.cut(region)[0], options).encode())

    def estimate(self, soc: str | None = None) -> Estimate:
        """The compiler's cycle estimate, for QCS9100 or SA8797: by default the one nearer to the chip compiled for."""
        return estimate(self._build, soc)

    def _target(self, target: str | Target) -> Target:
        place, options = targets.resolve(target), self._build.options
        is_default_simulator = place is not target and place.name == "simulator"
        return targets.Simulator(options.timeout, options.verbose) if is_default_simulator else place
