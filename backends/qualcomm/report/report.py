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
    """A rule that an operator needed, and why it could not apply."""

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
    """What runs where, which rules fired, and why anything is left on the CPU.

    The report of a verified file also has the fields of a `Prediction`.

    Args:
        soc: The chips that the file is for.
        precision: The precisions of the build.
        delegates: The number of delegates. With several methods, the most that one has.
        htp_ops: The number of operators on the HTP.
        cpu_ops: Each operator on the CPU, with its `op`, `inputs`, `outputs`, `reason`, `advice` and `origin`.
        rewrites: For each rule, how many operators of the model it changed.
        declined: The rules that would have helped and could not, with their reasons.
        missing_kernels: CPU operators that this machine's ExecuTorch runtime lacks.
        operators: Each operator of the model, with its `precision`.
        notes: Costs, limits and the backend's warnings.
        repairs: Each repair, with its `action`, `problem`, `origin` (where it was found), `origins` (all that it
            changed) and `region`.
        gave_up: Why no right file was found, or "".
        tried: Each plan that a search tried, with its `name`, `shares`, `cpu_loss`, `loss`, `cycles`, `latency_ms`,
            `tolerance` and `chosen`.
        methods: A report for each method, in a file with several. This report adds those up.
        runtime: The oldest version of QNN that loads the file.
        contexts: The number of contexts that were asked for.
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
        """The number of your model's operators in each precision."""
        return dict(collections.Counter(op.precision for op in self.operators if op.place != "cpu").most_common())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def htp_share(self) -> float:
        """The share of the final operators that run on the HTP."""
        total = self.htp_ops + len(self.cpu_ops)
        return self.htp_ops / total if total else 1.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fully_delegated(self) -> bool:
        """Whether nothing runs on the CPU, and there are no more delegates than were asked for."""
        return not self.cpu_ops and self.delegates <= self.contexts

    @property
    def repaired_faults(self) -> list[Repaired]:
        """Those of `repairs` that fix a faulty region, and not rounding that adds up."""
        return [repair for repair in self.repairs if repair.region]

    def _outcome(self) -> list[str]:
        lines = [f"{'Chose' if plan.chosen else 'Tried'} {plan}" for plan in self.tried]
        return list(map(_wrap, lines + [f"GAVE UP: {self.gave_up}."] * bool(self.gave_up)))

    def __str__(self) -> str:
        if self.methods:
            general = [note for note in self.notes if all(note not in method.notes for method in self.methods.values())]
            parts = [f"Method {name}: {report}" for name, report in self.methods.items()]
            ending = "\n".join([*self._outcome(), *(_wrap(f"Note: {note}") for note in general)])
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
        lines += [_wrap(f"Note: {note}") for note in self.notes]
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
    where, ops = first.origin, list(dict.fromkeys(cpu_op.op for cpu_op in group))
    modules = list(dict.fromkeys(cpu_op.origin.module for cpu_op in group if cpu_op.origin.module))
    pieces = f", as {', '.join(ops)}" * (ops != [where.op])
    lines = [f"On the CPU: {where.op} x{len({op.origin for op in group})}{pieces}"]
    lines += [f"  at      {where.file}:{where.line}", f"          {where.code}"] if where.file else []
    lines += [f"  module  {some_of(modules)}"] if modules else []
    shapes = f"  shapes  {', '.join(first.inputs)} -> {', '.join(first.outputs)}"
    return [*lines, *(_wrap(text, 10) for text in (shapes, f"  why     {first.reason}", f"  try     {first.advice}"))]


def grouped(items: list[Any], key: Any) -> dict[Any, list[Any]]:
    """Groups the items by a key, in the order of their first appearance."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _wrap(text: str, indent: int = 2) -> str:
    return textwrap.fill(text, 100, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some_of(names: list[str]) -> str:
    """Lists the first few names, and counts the rest."""
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
