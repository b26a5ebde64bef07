"""The compiled model that `lower` returns."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from . import runtime
from ._passes.internals import tree_unflatten
from ._passes.plan import Repair
from ._passes.precision import by_width
from .capture.calls import MethodCall, checked_call, checked_method
from .capture.inputs import parameters_of
from .capture.method import Method
from .core.chips import soc_name
from .core.dataset import Dataset
from .cost.estimate import Estimate
from .cost.footprint import memory_bytes
from .cost.profile import profiled
from .errors import NativeError, QnnPassesError
from .pipeline import Evaluator
from .report.page import render
from .report.report import Repaired
from .result import Result
from .runtime.executable import Executable
from .runtime.onnx_model import onnx_model
from .runtime.reference import Reference
from .runtime.session import Session
from .runtime.target import Outputs, Target
from .support.files import write_atomically
from .verification.layer_errors import errors_along
from .verification.locate import FaultyOperator
from .verification.metrics import Metric, make_goal
from .verification.regions import Regions
from .verification.reproducer import script
from .verification.trials import find_fault, name_culprit
from .verification.verdict import Verification


class Lowered:
    """A compiled model, as `lower` returns it.

    Args:
        buffer: The bytes of the .pte.
        report: What runs where, what was rewritten or repaired, and why.
        verdict: The verification of this very file, or None with `verify=False`.
        plan: Every decision that was made. `lower(plan=...)` builds the same again.
        methods: The names of the methods in the file.
        log: QNN's own output while it compiled.
    """

    def __init__(self, evaluator: Evaluator, result: Result) -> None:
        self.plan, self.report, self.verdict, self.log = result.plan, result.report, result.verdict, result.log
        self._evaluator, self._methods = evaluator, evaluator.program.methods
        self.buffer, self.methods = evaluator.compile(self.plan).buffer, list(self._methods)
        self.aliases: Mapping[str, str] = {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the .pte.

        Args:
            path: A file, which is replaced atomically, or a pipe or a device, which is written to.
        """
        write_atomically(path, self.buffer)

    def save_onnx(self, path: str | os.PathLike[str], *, method: str | None = None, soc: str | None = None) -> None:
        """Writes the same binaries as a model for ONNX Runtime's QNN provider.

        Args:
            path: The file to write.
            method: The one method to write, if there are several.
            soc: The one chip to write, if there are several.
        """
        socs = self._evaluator.chips.names
        for noun, given, names in (("method", method, self.methods), ("soc", soc, socs)):
            if given is None and len(names) > 1:
                raise QnnPassesError(f"An ONNX file holds one {noun}. Name it with {noun}=: {', '.join(names)}.")
        if (chip := soc_name(soc or socs[0])) not in socs:
            raise QnnPassesError(f"The program was compiled for {', '.join(socs)}. Lower it again with soc={chip!r}.")
        pte = self._evaluator.executable(self.plan, "onnxruntime").pte
        write_atomically(path, onnx_model(pte.of(self._method(method).name), chip))

    def save_html(
        self, path: str | os.PathLike[str], verification: Verification | None = None, estimate: Estimate | None = None
    ) -> None:
        """Writes one page with the verdict, the error along the layers, the plans tried and the model by module.

        Args:
            path: The file to write.
            verification: A result of `verify` to show in place of `verdict`.
            estimate: A result of `estimate` to show, with its profile if it has one.
        """
        verdict, prepared = self.verdict if verification is None else verification, self._evaluator.prepare(self.plan)
        method = self._method(getattr(verdict, "method", None))
        quantized = prepared.programs[method.name]
        layers = errors_along(method.exported, quantized, method.inputs) if prepared.is_calibrated else []
        write_atomically(path, render(self.report, verdict, layers, estimate).encode())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs on the simulator, with the model's own arguments and its own structure of outputs."""
        method, inputs = self._call(kwargs.pop("method", None), args, kwargs, as_model=True)
        return tree_unflatten(self._run(method, inputs, "simulator"), self._methods[method].structure)

    def run(
        self, /, *inputs: Any, target: str | Target = "simulator", method: str | None = None, **keywords: Any
    ) -> Outputs:
        """Runs the file once, from its first state, and returns the outputs as a flat list.

        The list also has `latency_ms` from a device, and `profile` from AI Hub.

        Args:
            inputs: The inputs, in the order of the example.
            target: "simulator", "reference" (the Q/DQ model in PyTorch), "onnxruntime", "adb[:SERIAL]", "aihub:DEVICE",
                an `Adb` or an `AiHub`.
            method: The method to run. With None, the shapes of the inputs pick it.
            keywords: Inputs by their names.
        """
        return self._run(*self._call(method, inputs, keywords), target)

    def session(self, target: str | Target = "simulator") -> Session:
        """Loads the file once, and returns a Session, which keeps its state from run to run.

        Args:
            target: Where to run, as in `run`.
        """

        def bind(method: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[MethodCall, int]:
            return (call := self._call(method, inputs, keywords)), self._methods[call[0]].written_inputs

        return Session(self.methods, self._on(target).open(), bind, self.session)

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
        """Runs the file, and compares it with the model in PyTorch.

        Args:
            inputs: The arguments of one call.
            samples: Several calls, which run in order. With neither these nor `inputs`, it runs what `lower` verified.
            method: The one method to run. None means all.
            metric: As in `lower`. None means the metric that `lower` was given.
            target: Where to run, as in `run`.
            tolerance: As in `lower`. None means the tolerance that `lower` was given, unless you name a metric.
            htp_tolerance: The greatest error that the HTP may add to that of the quantized model.
            locate_fault: Whether to find the first operator that diverges, by lowering parts of the model.
        """
        if inputs is not None and samples is not None:
            raise QnnPassesError("Give either `inputs`, which is one call, or `samples`, which are several.")
        evaluator, is_usual = self._evaluator, inputs is None and samples is None and method is None
        if metric is None:
            metric, tolerance = evaluator.goal.metric, evaluator.goal.tolerance if tolerance is None else tolerance
        goal = make_goal(metric, tolerance, htp_tolerance)
        if is_usual and self.verdict is not None and (goal, target) == (evaluator.goal, "simulator"):
            return self.verdict
        given = samples if inputs is None else [inputs]
        dataset = evaluator.dataset if is_usual else Dataset(evaluator.program, None, given, method)
        sequences = dataset.for_verdict(self.plan.held_out * is_usual)[: None if inputs is None else 1]
        with self._naming_the_culprit(self._methods.values() if locate_fault else (), target):
            verdict, call = evaluator.judge(self.plan, goal).verdict(self._on(target), sequences)
        if not locate_fault or runtime.is_reference(target):
            return verdict
        return replace(verdict, fault=find_fault(evaluator, self.plan, (verdict, call), goal, target))

    def save_reproducer(
        self, path: str | os.PathLike[str], fault: FaultyOperator | Repair | Repaired | None = None
    ) -> None:
        """Writes a small script with the operators of a fault and random weights, for a bug report.

        Args:
            path: The file to write.
            fault: The `fault` of a verification, or one of `report.repairs`. None means the first repair, or else what
                `verify` finds.
        """
        fault = fault or getattr(self.verdict, "fault", None) or next(iter(self.report.repaired_faults), None)
        fault = fault or self.verify().fault
        for name in sorted(self.methods, key=lambda name: not self.plan.of(name).repairs) if fault else ():
            regions = Regions(self._methods[name])
            if fault and (region := regions.named(fault.region)):
                options = {key: self.plan.options[key] for key in ("soc", "rules", "skip", "strategy")}
                options["precision"] = min(map(self.plan.of(name).precision_of, region), key=by_width)
                return write_atomically(path, script(regions.cut(region)[0], options).encode())
        raise QnnPassesError("No operator of this model is known to be wrong, so there is nothing to reproduce.")

    def estimate(self, soc: str | None = None, *, method: str | None = None, profile: bool = False) -> Estimate:
        """Returns the predicted time and memory of one method, and the compiler's estimate of its cycles.

        Args:
            soc: The chip whose time to predict. None means the chip compiled for. The cycles are for QCS9100 or SA8797,
                whichever is nearer to it.
            method: The method. None means the first.
            profile: Whether to split the cycles by module, which takes a few times as long.
        """
        chosen, prepared = self._method(method), self._evaluator.prepare(self.plan)
        whole = replace(
            self._evaluator.cost(self.plan, chosen.name, soc), method=chosen.name if self.methods[1:] else None
        )
        whole = replace(whole, memory_bytes=memory_bytes(self._evaluator.pte(self.plan).of(chosen.name)))
        return (
            profiled(replace(chosen, exported=prepared.programs[chosen.name]), prepared.job, whole)
            if profile
            else whole
        )

    def _method(self, name: str | None) -> Method:
        return self._methods[
            self.methods[0] if name is None else checked_method(self.methods, self.aliases.get(name, name))
        ]

    def _call(
        self, method: Any, inputs: Sequence[Any], keywords: Mapping[str, Any], as_model: bool = False
    ) -> MethodCall:
        if method is not None and method not in self.methods and "method" in parameters_of(self._method(None).exported):
            method, keywords = None, {**keywords, "method": method}  # the model's own argument
        return checked_call(self._methods, method, inputs, keywords, as_model)

    def _on(self, target: str | Target) -> Executable | Reference:
        evaluator, plan = self._evaluator, self.plan
        return evaluator.reference(plan) if runtime.is_reference(target) else evaluator.executable(plan, target)

    def _run(self, method: str, inputs: list[Any], target: str | Target) -> Outputs:
        with self._naming_the_culprit([replace(self._methods[method], inputs=inputs)], target):
            outputs = self._on(target).run(method, inputs)
        del outputs[: self._methods[method].written_inputs]
        return outputs

    @contextlib.contextmanager
    def _naming_the_culprit(self, calls: Iterable[Method], target: str | Target) -> Iterator[None]:
        try:
            yield
        except NativeError as error:
            name_culprit(error, self._evaluator, self.plan, calls, target)
            raise
