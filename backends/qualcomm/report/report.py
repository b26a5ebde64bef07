"""What runs where, which rules fired, and why anything is left on the CPU."""

import collections
import textwrap
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from pydantic import computed_field

from .._passes.origin import Origin
from .._passes.repairs import ACTIONS
from ..cost.latency import Prediction, rounded
from ..support.documents import Document, Real

_SHOWN = 3  # modules named for one group


@dataclass(frozen=True)
class CpuOp:
    """An operator left on the CPU. `origin` is the operator of your model that it came from."""

    op: str
    origin: Origin
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reason: str
    advice: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}"


@dataclass(frozen=True)
class Declined:
    rule: str
    origin: Origin
    reason: str


@dataclass(frozen=True)
class Repaired:
    """One finding of repair. `origins` has every operator that got `action`, and `origin` is where it was found."""

    action: str
    origin: Origin
    origins: tuple[Origin, ...]
    problem: str
    region: tuple[str, ...]

    def __str__(self) -> str:
        more = f" and {len(self.origins) - 1} more" if len(self.origins) > 1 else ""
        code = f"\n    {self.origin.code}" if self.origin.code else ""
        return _wrap(f"Repaired: {self.origin}{more}, by {ACTIONS[self.action]}. Before, {self.problem}.") + code


@dataclass(frozen=True)
class ModelOp:
    """An operator of your model. `place` is "htp", "rewritten" (and then on the HTP, or folded away) or "cpu"."""

    origin: Origin
    place: str
    rules: tuple[str, ...]
    reason: str
    precision: str = ""


@dataclass(frozen=True)
class Tried:
    """A plan that the search for precisions looked at. `cycles` is the compiler's estimate, and `loss` the simulator's.

    A figure that it had no need of is None. `shares` counts the model's operators in each precision.
    """

    name: str
    shares: dict[str, int]
    cpu_loss: Real | None = None
    cycles: int | None = None
    loss: Real | None = None
    chosen: bool = False
    tolerance: Real = 1.0
    latency_ms: float | None = None

    def __str__(self) -> str:
        figures = {"on the CPU": self.cpu_loss, "on the simulator": self.loss}
        losses = [f"loss {value:.3g} {where}" for where, value in figures.items() if value is not None]
        cost = f"{rounded(self.latency_ms)} ms predicted" if self.latency_ms else f"{self.cycles or 0:,} cycles"
        return f"{self.name}: " + ", ".join([*losses, *[cost] * bool(self.cycles)])


@dataclass(frozen=True)
class Report(Prediction, Document):
    """`rewrites` counts, for each rule, the operators of your model that it changed. `runtime` is the oldest
    version of QNN that loads the file.

    A program with several methods has a report for each in `methods`. Its own adds them up, and `delegates` is the
    most that one has. `contexts` is how many were asked for. Only a file that was verified has a predicted time.
    """

    soc: str
    precision: str
    delegates: int
    htp_ops: int
    cpu_ops: list[CpuOp]
    rewrites: dict[str, int]
    declined: list[Declined]
    missing_kernels: list[str]
    operators: list[ModelOp] = field(repr=False)
    notes: list[str] = field(default_factory=list)
    repairs: list[Repaired] = field(default_factory=list)
    gave_up: str = ""
    tried: list[Tried] = field(default_factory=list)
    methods: dict[str, "Report"] = field(default_factory=dict)
    runtime: str = ""
    contexts: int = 1

    @computed_field  # type: ignore[prop-decorator]
    @property
    def precisions(self) -> dict[str, int]:
        """How many operators of your model are in each."""
        return dict(collections.Counter(each.precision for each in self.operators if each.place != "cpu").most_common())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def htp_share(self) -> float:
        total = self.htp_ops + len(self.cpu_ops)
        return self.htp_ops / total if total else 1.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fully_delegated(self) -> bool:
        return not self.cpu_ops and self.delegates <= self.contexts

    def _outcome(self) -> list[str]:
        lines = [f"{'Chose' if plan.chosen else 'Tried'} {plan}" for plan in self.tried]
        return list(map(_wrap, lines + [f"GAVE UP: {self.gave_up}."] * bool(self.gave_up)))

    def __str__(self) -> str:
        if self.methods:
            own = [each for each in self.notes if all(each not in method.notes for method in self.methods.values())]
            parts = [f"Method {name}: {each}" for name, each in self.methods.items()]
            ending = "\n".join([*self._outcome(), *(_wrap(f"Note: {each}") for each in own)])
            return "\n\n".join(filter(None, [*parts, ending]))
        total, share = self.htp_ops + len(self.cpu_ops), int(self.htp_share * 100)
        lines = [
            f"{self.soc}, {self.precision}: {_count(self.delegates, 'delegate')}, {self.htp_ops} of "
            f"{_count(total, 'operator')} on the HTP ({share} %)"
        ]
        lines += [_wrap(self.describe_latency(bool(self.cpu_ops)))] * bool(self.latency_ms)
        lines += [f"Loads with QNN runtime {self.runtime} or later."] * bool(self.runtime)
        counts = ", ".join(f"{count} in {precision}" for precision, count in self.precisions.items())
        lines += [_wrap(f"Operators by precision: {counts}")] * (len(self.precisions) > 1)
        lines += self._outcome()
        lines += map(str, self.repairs)
        lines += [_wrap(f"Note: {each}") for each in self.notes]
        if self.rewrites:
            counts = ", ".join(f"{name}\0x{count}" for name, count in self.rewrites.items())  # no line ends at \0
            lines.append(_wrap(f"Rewrites: {counts}").replace("\0", " "))
        for (rule, reason), group in grouped(self.declined, attrgetter("rule", "reason")).items():
            lines.append(_wrap(f"Declined: {rule} x{len(group)}, first {group[0].origin}: {reason}"))
        for group in grouped(self.cpu_ops, attrgetter("origin.op", "origin.file", "origin.line", "reason")).values():
            lines += ["", *_describe(group)]
        if self.missing_kernels:
            kernels = ", ".join(self.missing_kernels)
            lines += ["", _wrap(f"This .pte will not load: ExecuTorch's runtime has no CPU kernel for {kernels}.")]
        return "\n".join(lines)


def _describe(group: list[CpuOp]) -> list[str]:
    first = group[0]
    where, ops = first.origin, list(dict.fromkeys(each.op for each in group))
    modules = list(dict.fromkeys(each.origin.module for each in group if each.origin.module))
    pieces = f", as {', '.join(ops)}" * (ops != [where.op])
    lines = [f"On the CPU: {where.op} x{len({op.origin for op in group})}{pieces}"]
    lines += [f"  at      {where.file}:{where.line}", f"          {where.code}"] if where.file else []
    lines += [f"  module  {some_of(modules)}"] if modules else []
    shapes = f"  shapes  {', '.join(first.inputs)} -> {', '.join(first.outputs)}"
    return [*lines, *(_wrap(text, 10) for text in (shapes, f"  why     {first.reason}", f"  try     {first.advice}"))]


def grouped(items: list[Any], key: Any) -> dict[Any, list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _wrap(text: str, indent: int = 2) -> str:
    return textwrap.fill(text, 100, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
