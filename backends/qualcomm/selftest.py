"""Finds out which known faults a target has, whether their work-arounds hold there, and what a few operators take."""

import functools
import itertools
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import computed_field

from ._passes.engine.rule import Fault, Kind, Rule
from ._passes.internals import tree_leaves
from ._passes.phases import select
from .api import lower
from .capture.inputs import own_copy
from .core.chips import hardware_of
from .errors import NativeError, QnnPassesError, RunFailed, TimedOut
from .lowered import Lowered
from .runtime import run_onnx
from .runtime.target import Target
from .support import progress
from .support.documents import VERSION, adapter
from .support.files import new_folder
from .verification.snippets import Reproducer, Reproducers, error_of

TOLERANCE = {"8a8w": 0.05}  # of the largest value; 0.02 in the others
HANG = 20  # seconds, for a reproducer that compiles in one or two
OPERATORS = {
    "conv": "x = randn(1, 32, 56, 56); nn.Conv2d(32, 32, 3, padding=1, groups=32)(nn.Conv2d(32, 32, 3)(x).relu())",
    "transposed conv": "x = randn(1, 16, 16, 16); nn.ConvTranspose2d(16, 8, 4, 2, 1)(x)",
    "pad": "x = randn(1, 8, 4, 16, 16); nn.Conv3d(8, 8, 3)(F.pad(x, [1] * 6, 'reflect'))",
    "linear": "x = randn(32, 256); nn.Linear(512, 256)(F.gelu(nn.Linear(256, 512)(x)))",
    "attention": "x = randn(1, 4, 32, 32); F.scaled_dot_product_attention(x, x * 0.1, x, is_causal=True)",
    "norm": "x = randn(2, 16, 8, 32); (nn.GroupNorm(4, 16)(x), nn.LayerNorm(32)(x))",
    "pooling": "x = randn(1, 16, 32, 32); (F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 5))",
    "resize": "x = randn(1, 8, 16, 16); (F.interpolate(x, 32), F.interpolate(x, 24, mode='bilinear'))",
    "activation": "x = randn(8, 256); (F.silu(x), F.selu(x), x.erf())",
    "movement": "x = randn(2, 4, 3, 2, 5, 6); x.permute(0, 3, 1, 5, 2, 4).roll(1, 2)",
    "indexing": "x = randn(16, 32); i = tensor([3, 0, 9]).int(); x[i]",
    "reduction": "x = randn(16, 64); (x.std(1), x.amax(0), x.cumsum(1), x.topk(3)[0])",
    "spectral": "x = randn(1, 256); torch.view_as_real(torch.fft.rfft(x))",
}
_WORDS = {"wrong": "has it", "crashes": "has it: crashes", "right": "not seen"}


@dataclass(frozen=True)
class CaseResult:
    """`outcome` is "right", "wrong", "crashes", "no compile", "timed out" or "not run". `detail` says why.

    A case that was exported has not run. It has its `file`, and the `tolerance` to judge it by.
    """

    outcome: str
    detail: str = ""
    latency_ms: float | None = None
    cycles: int | None = None
    file: str | None = None
    tolerance: float | None = None

    def __str__(self) -> str:
        return self.outcome + f": {self.detail}" * bool(self.detail)


Attempt = Callable[..., CaseResult]


@dataclass(frozen=True)
class FaultRow:
    """One known fault, with the results of its reproducer without its work-around and with it."""

    rule: str
    fault: str
    precision: str
    without_rule: CaseResult
    with_rule: CaseResult


@dataclass(frozen=True)
class OperatorRow:
    """The result of one family of operators in one precision."""

    family: str
    precision: str
    result: CaseResult


@dataclass(frozen=True)
class Selftest:
    """The results of all cases on one target."""

    target: str
    soc: str
    qnn_version: str | None
    faults: list[FaultRow]
    operators: list[OperatorRow]

    @property
    def _outcomes(self) -> list[str]:
        return [fault.with_rule.outcome for fault in self.faults] + [op.result.outcome for op in self.operators]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Whether some case ran with the rules on, and all that did are right."""
        return "right" in self._outcomes and set(self._outcomes) <= {"right", "not run"}

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields of its JSON document."""
        return adapter(Selftest).dump_python(self, mode="json", exclude_defaults=True)

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{'Rule':<32}{'Precision':<11}{'Its fault':<18}With the rule"
        for row in self.faults:
            without, result = row.without_rule.outcome, row.with_rule
            yield f"{row.rule:<32}{row.precision:<11}{_WORDS.get(without, without):<18}{result}"
        yield f"\n{'Operators':<32}{'Precision':<11}{'Estimated cycles':<18}{'Measured, ms':<14}Result"
        for op in self.operators:
            result = op.result
            cycles = f"{result.cycles:,}" if result.cycles else ""
            time = f"{result.latency_ms:.3g}" if result.latency_ms else ""
            yield f"{op.family:<32}{op.precision:<11}{cycles:<18}{time:<14}{result}"
        seen = sum(row.without_rule.outcome in ("wrong", "crashes") for row in self.faults)
        skipped = self._outcomes.count("not run")
        verdict = "All that ran with the rules on is right." if self.ok else "FAILED with the rules on."
        place = f"{self.target}, {self.soc}, QNN {self.qnn_version}"
        yield f"\n{place}: {seen} of {len(self.faults)} faults seen. {verdict}"
        yield f"{skipped} could not run there." * bool(skipped)


def selftest(target: Target, soc: str | None = None, only: Sequence[str] | None = None) -> Selftest:
    """Runs the cases on a target. `only` names rules or families, as `skip` does, or families of operators."""
    soc, together = soc or target.soc() or "SM8650", dict[str, CaseResult]()
    faults, attempt = _faults(soc, only), functools.partial(_attempt, functools.partial(_run, target), soc)

    def with_rules(texts: list[str], precision: str) -> CaseResult:
        """One build tells that all are right."""
        if precision not in together:
            together[precision] = attempt(
                [fault.reproducer for _, fault, tested_in in faults if tested_in == precision], precision
            )
        return CaseResult("right") if together[precision].outcome == "right" else attempt(texts, precision)

    # A target that cannot run anything is an error, and no finding.
    lower(torch.nn.Tanh(), x := torch.ones(2), soc, "8a8w", calibration=[x], verify=False).run(x, target=target)
    return _suite(target.name, soc, only, attempt, with_rules)


def export_selftest(folder: Path, soc: str, only: Sequence[str] | None = None) -> Selftest:
    """Writes the cases for ONNX Runtime into a new folder, with the script that runs them."""
    with new_folder(folder) as staging:
        attempt = functools.partial(_attempt, functools.partial(_export, staging, itertools.count()), soc)
        suite = _suite("onnxruntime", soc, only, attempt, attempt)
        (staging / "cases.json").write_text(json.dumps({"version": VERSION, **suite.to_dict()}, indent=1))
        shutil.copy(run_onnx.__file__, staging)
    return suite


def _faults(soc: str, only: Sequence[str] | None) -> list[tuple[Rule, Fault, str]]:
    """Returns the faults that have work-arounds, each with the first of its precisions that the chip has."""
    rules = select(None if only is None else [name for name in only if name not in OPERATORS]).rules
    has_fp16 = hardware_of(soc).has_fp16
    return [
        (rule, fault, precision)
        for rule in dict.fromkeys(rules)
        for fault in (rule.faults if rule.kind is Kind.WORKAROUND else ())
        for precision in [name for name in fault.precisions if has_fp16 or not name.startswith("fp16")][:1]
    ]


def _suite(name: str, soc: str, only: Sequence[str] | None, attempt: Attempt, with_rules: Attempt) -> Selftest:
    hardware, usable, faults, operators = hardware_of(soc), _faults(soc, only), [], []
    families = [family for family in OPERATORS if only is None or family in only]
    with torch.random.fork_rng(devices=[]), progress.stage("Testing", len(usable) + len(families), "case") as advance:
        for rule, fault, precision in usable:
            with_rule = with_rules([fault.reproducer], precision)
            without = attempt([fault.reproducer], precision, skip=rule.name, timeout=HANG)
            faults.append(FaultRow(rule.name, fault.description, precision, without, with_rule))
            advance()
        for family in families:
            for precision in ["fp16" if hardware.has_fp16 else "16a8w", "8a8w"]:
                operators.append(OperatorRow(family, precision, attempt([OPERATORS[family]], precision, timed=True)))
            advance()
    return Selftest(name, soc, hardware.qnn_version, faults, operators)


def _attempt(
    finish: Attempt, soc: str, texts: list[str], precision: str, timed: bool = False, **options: Any
) -> CaseResult:
    """Lowers the reproducers, and calls `finish` with the build, its inputs, PyTorch's outputs and their tolerance."""
    model: Any = Reproducers(texts) if len(texts) > 1 else Reproducer(texts[0])
    try:
        options |= {"calibration": [model.inputs], "verify": False, "locate_fault": False, "cache": ""}
        lowered = lower(model, model.inputs, soc, precision, **options)
    except NativeError as error:
        return CaseResult("timed out" if isinstance(error, TimedOut) else "no compile", error.summary)
    with torch.no_grad():
        wanted = tree_leaves(model(*own_copy(model.inputs)))
    try:
        result = finish(lowered, model.inputs, wanted, TOLERANCE.get(precision, 0.02))
    except QnnPassesError as error:
        outcome = "crashes" if isinstance(error, NativeError | RunFailed) else "not run"
        return CaseResult("timed out" if isinstance(error, TimedOut) else outcome, error.args[0].splitlines()[0][:160])
    return replace(result, cycles=lowered.estimate().cycles) if timed else replace(result, latency_ms=None)


def _run(target: Target, lowered: Lowered, inputs: Any, wanted: list[Any], tolerance: float) -> CaseResult:
    with lowered.session(target) as session:
        outputs = session.run(*inputs)
    return CaseResult("right" if error_of(outputs, wanted) <= tolerance else "wrong", latency_ms=outputs.latency_ms)


def _export(
    folder: Path, numbers: Iterator[int], lowered: Lowered, inputs: Any, wanted: list[Any], tolerance: float
) -> CaseResult:
    lowered.save_onnx(file := folder / f"case_{next(numbers):03}.onnx")
    sides = {"input": inputs, "output": wanted}
    arrays: Any = {f"{side}_{n}": x.detach().numpy() for side, tensors in sides.items() for n, x in enumerate(tensors)}
    np.savez_compressed(file.with_suffix(".npz"), **arrays)
    return CaseResult("not run", file=file.name, tolerance=tolerance)
