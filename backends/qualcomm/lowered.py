"""The compiled model that `lower` returns."""

import functools
import os
from typing import Any

from . import targets
from ._passes.internals import tree_unflatten
from .analysis.compare import Tolerance, default_tolerance
from .analysis.estimate import Estimate, estimate
from .analysis.page import render
from .analysis.report import Report, make_report
from .analysis.verification import Verification, run, verify
from .capture.inputs import checked_inputs
from .errors import QnnPassesError
from .files import write_atomically
from .lowering.stages import Build
from .targets.pte import Pte
from .targets.target import Outputs, Target


class Lowered:
    """A compiled model. `buffer` holds the .pte, `report` says what runs where, and `log` is QNN's own output."""

    def __init__(self, build: Build) -> None:
        self._build, self._program = build, build.captured.program
        self.buffer, self.log = build.compiled.buffer, build.compiled.log

    @functools.cached_property
    def _pte(self) -> Pte:
        return Pte(self.buffer)

    @functools.cached_property
    def report(self) -> Report:
        whole = not any(each.reason for each in self._build.compiled.placements)
        return make_report(self._build, [] if whole else self._pte.missing_kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.buffer)

    def save_html(self, path: str | os.PathLike[str], verification: Verification | None = None) -> None:
        """One self-contained page of the model by module."""
        write_atomically(path, render(self.report, verification).encode())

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
        target: str | Target = "simulator",
        tolerance: float | None = None,
        htp_tolerance: float | None = None,
        locate_fault: bool = True,
    ) -> Verification:
        """Runs the program and compares each output with the original model's. `inputs` default to the example inputs.

        When an output is wrong, finds the first operator that diverges, in about log n more compilations.
        """
        flat = self._build.captured.inputs if inputs is None else checked_inputs(self._program, inputs)
        total = default_tolerance(self._build.plan.precision).total if tolerance is None else tolerance
        if not (total >= 0 and (htp_tolerance or 0) >= 0):
            raise QnnPassesError("A tolerance must be a number that is zero or more.")
        return verify(self._build, self._pte, flat, self._target(target), Tolerance(total, htp_tolerance), locate_fault)

    def estimate(self, soc: str | None = None) -> Estimate:
        """The compiler's cycle estimate, for QCS9100 or SA8797: by default the one nearer to the chip compiled for."""
        return estimate(self._build, soc)

    def _target(self, target: str | Target) -> Target:
        place, options = targets.resolve(target), self._build.options
        is_default_simulator = place is not target and place.name == "simulator"
        return targets.Simulator(options.timeout, options.verbose) if is_default_simulator else place
