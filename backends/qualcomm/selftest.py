"""Finds out which known faults a target has, whether their work-arounds hold there, and what a few operators take."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import computed_field

from ._passes.engine.rule import Kind
from ._passes.internals import tree_leaves
from ._passes.phases import select
from .api import lower
from .core.chips import hardware_of
from .errors import NativeError, QnnPassesError, RunFailed, TimedOut
from .runtime.target import Target
from .support import progress
from .support.documents import adapter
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
class Result:
    """`outcome` is "right", "wrong", "crashes", "no compile", "timed out" or "not run". `detail` says why."""

    outcome: str
    detail: str = ""
    latency_ms: float | None = None
    cycles: int | None = None

    def __str__(self) -> str:
        return self.outcome + f": {self.detail}" * bool(self.detail)


@dataclass(frozen=True)
class FaultRow:
    rule: str
    fault: str
    precision: str
    without_rule: Result
    with_rule: Result


@dataclass(frozen=True)
class OperatorRow:
    family: str
    precision: str
    result: Result


@dataclass(frozen=True)
class Selftest:
    target: str
    soc: str
    qnn_version: str | None
    faults: list[FaultRow]
    operators: list[OperatorRow]

    @property
    def _outcomes(self) -> list[str]:
        return [each.with_rule.outcome for each in self.faults] + [each.result.outcome for each in self.operators]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return "right" in self._outcomes and set(self._outcomes) <= {"right", "not run"}

    def to_dict(self) -> dict[str, Any]:
        return adapter(Selftest).dump_python(self, mode="json", exclude_defaults=True)

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{'Rule':<32}{'Precision':<11}{'Its fault':<18}With the rule"
        for row in self.faults:
            without, result = row.without_rule.outcome, row.with_rule
            yield f"{row.rule:<32}{row.precision:<11}{_WORDS.get(without, without):<18}{result}"
        yield f"\n{'Operators':<32}{'Precision':<11}{'Estimated cycles':<18}{'Measured, ms':<14}Result"
        for each in self.operators:
            result = each.result
            cycles = f"{result.cycles:,}" if result.cycles else ""
            time = f"{result.latency_ms:.3g}" if result.latency_ms else ""
            yield f"{each.family:<32}{each.precision:<11}{cycles:<18}{time:<14}{result}"
        seen = sum(row.without_rule.outcome in ("wrong", "crashes") for row in self.faults)
        skipped = self._outcomes.count("not run")
        verdict = "All that ran with the rules on is right." if self.ok else "FAILED with the rules on."
        place = f"{self.target}, {self.soc}, QNN {self.qnn_version}"
        yield f"\n{place}: {seen} of {len(self.faults)} faults seen. {verdict}"
        yield f"{skipped} could not run there." * bool(skipped)


def selftest(target: Target, soc: str | None = None, only: Sequence[str] | None = None) -> Selftest:
    """`only` has rules or families, as `skip` takes them, or the families of operators."""
    soc, hardware = (chip := soc or target.soc() or "SM8650"), hardware_of(chip)
    families = [name for name in OPERATORS if only is None or name in only]
    rules = select(None if only is None else [each for each in only if each not in OPERATORS]).rules
    usable = [
        (rule, fault, precision)
        for rule in dict.fromkeys(rules)
        for fault in (rule.faults if rule.kind is Kind.WORKAROUND else ())
        for precision in [each for each in fault.precisions if hardware.has_fp16 or not each.startswith("fp16")][:1]
    ]
    attempt = functools.partial(_attempt, target, soc)
    with torch.random.fork_rng(devices=[]), progress.stage("Testing", len(usable) + len(families), "case") as advance:
        # A target that cannot run anything is an error, and no finding.
        lower(torch.nn.Tanh(), x := torch.ones(2), soc, "8a8w", calibration=[x], verify=False).run(x, target=target)
        faults, operators, together = [], [], dict[str, Result]()
        for rule, fault, precision in usable:
            if precision not in together:
                together[precision] = attempt([row[1].reproducer for row in usable if row[2] == precision], precision)
            alone = functools.partial(attempt, [fault.reproducer], precision)
            with_rule = Result("right") if together[precision].outcome == "right" else alone()
            without = alone(skip=rule.name, timeout=HANG)
            faults.append(FaultRow(rule.name, fault.description, precision, without, with_rule))
            advance()
        for family in families:
            for precision in ["fp16" if hardware.has_fp16 else "16a8w", "8a8w"]:
                operators.append(OperatorRow(family, precision, attempt([OPERATORS[family]], precision, timed=True)))
            advance()
    return Selftest(target.name, soc, hardware.qnn_version, faults, operators)


def _attempt(target: Target, soc: str, texts: list[str], precision: str, timed: bool = False, **options: Any) -> Result:
    model: Any = Reproducers(texts) if len(texts) > 1 else Reproducer(texts[0])
    try:
        options |= {"calibration": [model.inputs], "verify": False, "locate_fault": False, "cache": ""}
        lowered = lower(model, model.inputs, soc, precision, **options)
    except NativeError as error:
        return Result("timed out" if isinstance(error, TimedOut) else "no compile", error.summary)
    try:
        with lowered.session(target) as session:
            outputs = session.run(*model.inputs)
    except QnnPassesError as error:
        outcome = "crashes" if isinstance(error, NativeError | RunFailed) else "not run"
        return Result("timed out" if isinstance(error, TimedOut) else outcome, error.args[0].splitlines()[0][:160])
    with torch.no_grad():
        is_right = error_of(outputs, tree_leaves(model(*model.inputs))) <= TOLERANCE.get(precision, 0.02)
    figures = (outputs.latency_ms, lowered.estimate().cycles) if timed else ()
    return Result("right" if is_right else "wrong", "", *figures)
