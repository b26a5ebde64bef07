"""Runs samples through a program and through the model, and judges the outputs."""

import collections
import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from .._passes.internals import tree_unflatten
from .._passes.precision import FLOAT, Precision
from ..capture.method import Method
from ..capture.program import Program
from ..capture.samples import Samples
from ..core.formats import Formats
from ..errors import QnnPassesError, first_line
from ..runtime.executable import Executable
from ..runtime.reference import REFERENCE, Reference
from ..support import progress
from .compare import NO_REFERENCE, Comparison, compare
from .metrics import Goal, joint_loss
from .near_ties import chosen_by_floats, without_ties
from .overflow import overflow_in
from .verdict import Verification

_STAND_IN = "This target cannot load the file as it ships. It ran an unshared build of the same graphs."
_SEEN = " are calibration inputs, on which a quantized model does best. Verify on other `samples` too."
Judged = tuple[Verification, Method | None]  # with the worst call


@dataclass(frozen=True)
class _JudgedCall:
    """One call with its comparisons."""

    index: int
    call: Method
    loss: float
    outputs: list[Comparison]
    latency_ms: float | None
    obstacle: str

    @property
    def rank(self) -> tuple[bool, float]:
        return not all(output.ok for output in self.outputs), self.loss


@dataclass(frozen=True)
class Judge:
    """Compares builds with the model.

    `precisions` has the narrowest of each method, and `label` names them all. `quantized` is the Q/DQ model, and
    `rewritten` has the graphs that went to the compiler. After `seconds` it starts no more samples, once every method
    has had one.
    """

    program: Program
    goal: Goal
    label: str
    precisions: Mapping[str, Precision]
    formats: Mapping[str, Formats] = field(default_factory=dict)
    quantized: Reference | None = None
    calibration: Samples | None = None
    seconds: float = math.inf
    rewritten: Mapping[str, ExportedProgram] = field(default_factory=dict)

    def verdict(self, subject: Executable | Reference, sequences: Sequence[Samples]) -> Judged:
        """Runs the samples for each chip that the target can, and returns the worst verdict."""
        if isinstance(subject, Reference):
            return replace(self, quantized=None, rewritten={})._verdict(subject, sequences, REFERENCE, "in PyTorch")
        results = {}
        for target in subject.target.for_each_chip(subject.pte):
            place = f"on {target.name}" + f" for {target.chip}" * bool(target.chip)
            results[target.chip] = self._verdict(replace(subject, target=target), sequences, target.name, place)
        soc, (verdict, call) = max(results.items(), key=lambda item: (not item[1][0].ok, item[1][0].loss))
        socs, notes = list(filter(None, results)), verdict.notes + [_STAND_IN] * subject.is_stand_in
        return replace(verdict, soc=soc if len(socs) > 1 else None, socs=socs, notes=notes), call

    def _verdict(self, subject: Executable | Reference, sequences: Sequence[Samples], name: str, place: str) -> Judged:
        """Each method must meet the goal by itself. Only its worst sample stays in memory."""
        losses, worst, seen = list[tuple[str, float]](), dict[str, _JudgedCall](), 0
        agreements = collections.defaultdict[tuple[str, str], list[Any]](list)
        methods, deadline = (
            {method for sequence in sequences for method in sequence.methods},
            time.monotonic() + self.seconds,
        )
        with (
            progress.stage(f"Verifying {place}", sum(map(len, sequences)), "sample") as advance,
            contextlib.closing(self._samples(subject, sequences)) as samples,
        ):
            for sample in samples:
                method = sample.call.name
                losses.append((method, sample.loss))
                worst[method] = max(worst.get(method, sample), sample, key=lambda other: other.rank)
                seen += sample.call.inputs in (self.calibration or ())
                for output in sample.outputs:
                    agreements[method, output.name] += [output.top1_agreement] * (output.top1_agreement is not None)
                if worst.keys() == methods and time.monotonic() > deadline:
                    break
                advance()
        verdicts, has_several = [], len(self.program.methods) > 1
        whole = Verification(name, self.label, self.goal.limit, math.inf, "", metric=self.goal.name, methods=[*worst])
        which = "The test inputs" if seen == len(losses) else f"{seen} of the {len(losses)} test inputs"
        notes = [which + _SEEN] * bool(seen)
        whole = replace(whole, losses=[loss for _, loss in losses], notes=notes)
        for method, sample in worst.items():
            loss = self.goal.over_samples([loss for name, loss in losses if name == method])
            # One sample may exceed what the mean must meet.
            passes = self.goal.metric and loss <= self.goal.limit and self.goal.htp is None
            outputs = []
            for output in sample.outputs:
                agreement = statistics.fmean(shares) if (shares := agreements[method, output.name]) else None
                outputs.append(replace(output, problem="" if passes else output.problem, top1_agreement=agreement))
            reason = self._decided_by(loss, outputs)
            verdict = replace(whole, loss=loss, decided_by=reason, outputs=outputs, latency_ms=sample.latency_ms)
            verdict = replace(verdict, worst_sample=sample.index, method=method if has_several else None)
            verdicts.append((verdict if verdict.ok else replace(verdict, obstacle=sample.obstacle), sample.call))
        return max(verdicts, key=lambda pair: (not pair[0].ok, pair[0].loss))

    def _decided_by(self, loss: float, outputs: list[Comparison]) -> str:
        if not (output := max(outputs, key=lambda output: (not output.ok, output.loss), default=None)):
            return "it has no outputs"
        is_of_all = self.goal.of_all_outputs or (self.goal.metric and loss != output.loss)
        if is_of_all and math.isfinite(output.loss) and (output.ok or loss > self.goal.limit):
            return self.goal.describe(loss)
        return f"in {output.name} " * (len(outputs) > 1) + (output.problem or output.decided_by or "it is equal")

    def _samples(self, subject: Executable | Reference, sequences: Sequence[Samples]) -> Generator[_JudgedCall]:
        count = itertools.count()
        for sequence in sequences:
            exact, quantized = Reference(self.program.exported), self.quantized and self.quantized.open()
            with contextlib.closing(subject.run_calls(sequence.calls())) as results:
                for name, inputs in sequence.calls():
                    call, index = replace(self.program.methods[name], inputs=inputs, state=exact.state), next(count)
                    try:
                        want = exact.run(name, inputs)
                    except (RuntimeError, IndexError) as error:
                        cause = first_line(error)
                        raise QnnPassesError(f"The model itself fails on sample {index} ({cause}).") from error
                    got, rounded = next(results), quantized.run(name, inputs) if quantized else [None] * len(want)
                    loss, outputs = self._compare(call, got, want, rounded)
                    obstacle = self._obstacle(call, want, outputs)
                    if name in self.rewritten and (overflow := overflow_in(self.rewritten[name], inputs, call.state)):
                        loss, outputs = (
                            math.inf,
                            [replace(output, problem=overflow, loss=math.inf) for output in outputs],
                        )
                    yield _JudgedCall(index, call, loss, outputs, got.latency_ms, obstacle)

    def _compare(self, call: Method, got: Any, want: Any, rounded: Any) -> tuple[float, list[Comparison]]:
        """Compares the model's outputs. Before them, a file may return the inputs that it writes to."""
        if len(got) < (count := len(want) - call.written_inputs):
            raise QnnPassesError(f"The model has {count} outputs, and the file {len(got)}. Give the file's own model.")
        got, want, rounded = (values[len(values) - count :] for values in (got, want, rounded))
        goal, precision = self.goal, self.precisions[call.name]
        goal.check_sees(want)
        if goal.metric in (None, "max_error"):
            got, rounded = (without_ties(call, values, want, precision != FLOAT) for values in (got, rounded))
        rows = enumerate(zip(got, want, rounded, chosen_by_floats(call), strict=True))
        outputs = [compare(f"output {index}", *row[:3], precision, goal, row[3]) for index, row in rows]
        loss = max((output.loss for output in outputs), default=0.0)
        if goal.of_all_outputs and math.isfinite(loss):
            loss = joint_loss(goal.of_all_outputs, *(tree_unflatten(values, call.structure) for values in (got, want)))
        return loss, outputs

    def _obstacle(self, call: Method, want: list[Any], outputs: list[Comparison]) -> str:
        if any(isinstance(value, Tensor) and value.isnan().any() for value in want[call.written_inputs :]):
            return NO_REFERENCE
        if any(not output.ok and output.htp_error and not output.is_off_by_rounding for output in outputs):
            return ""
        return next(_clipped(self.formats.get(call.name, Formats()), call.inputs, want), "")


def _clipped(formats: Formats, inputs: list[Any], outputs: list[Any]) -> Iterator[str]:
    for side, side_formats, values in (("input", formats.inputs, inputs), ("output", formats.outputs, outputs)):
        for index, wanted in side_formats.items():
            if clips := wanted.clips(values[index]):
                yield f"{side} {index} {clips}. Change `{side}_format`, or give inputs and calibration that it fits"
