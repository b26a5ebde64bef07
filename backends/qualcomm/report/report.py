"""What runs where, which rules fired, and why anything is left on the CPU."""

import collections
import json
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch.fx import Node

from .._passes.hardware import KNOWN_QNN_VERSIONS
from .._passes.internals import tree_map_only
from .._passes.ops import CONVERT
from .._passes.origin import Origin, origin_of, record
from .._passes.precision import fineness, planned_precision
from .._passes.repairs import ACTIONS
from ..backend.placement import is_operator
from ..pipeline import Build
from .advice import explain_refusal

FORMAT_VERSION = 1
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
        return _wrap(f"Repaired: {self.origin}{more}, by {ACTIONS[self.action]}. It was: {self.problem}.") + code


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
    cpu_loss: float | None = None
    cycles: int | None = None
    loss: float | None = None
    chosen: bool = False
    tolerance: float = 1.0

    def __str__(self) -> str:
        figures = {"on the CPU": self.cpu_loss, "on the simulator": self.loss}
        losses = [f"loss {value:.3g} {where}" for where, value in figures.items() if value is not None]
        return f"{self.name}: " + ", ".join([*losses, *[f"{self.cycles or 0:,} cycles"] * bool(self.cycles)])


@dataclass(frozen=True)
class Report:
    """`rewrites` counts, for each rule, the operators of your model that it changed. `runtime` is the oldest
    version of QNN that loads the file.

    A program with several methods has a report for each in `methods`. Its own adds them up, and `delegates` is the
    most that one has.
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

    @property
    def precisions(self) -> dict[str, int]:
        """How many operators of your model are in each."""
        return dict(collections.Counter(each.precision for each in self.operators if each.place != "cpu").most_common())

    @property
    def htp_share(self) -> float:
        total = self.htp_ops + len(self.cpu_ops)
        return self.htp_ops / total if total else 1.0

    @property
    def fully_delegated(self) -> bool:
        return not self.cpu_ops and self.delegates <= 1

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "htp_share": self.htp_share,
            "fully_delegated": self.fully_delegated,
            "precisions": self.precisions,
            **plain(replace(self, methods={})),
            "methods": {name: each.to_dict() for name, each in self.methods.items()},
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def __str__(self) -> str:
        if self.methods:
            own = [each for each in self.notes if all(each not in method.notes for method in self.methods.values())]
            parts = [f"Method {name}: {each}" for name, each in self.methods.items()]
            return "\n\n".join([*parts, *(_wrap(f"Note: {each}") for each in own)])
        total, share = self.htp_ops + len(self.cpu_ops), int(self.htp_share * 100)
        lines = [
            f"{self.soc}, {self.precision}: {_count(self.delegates, 'delegate')}, {self.htp_ops} of "
            f"{_count(total, 'operator')} on the HTP ({share} %)"
        ]
        lines += [f"Loads with QNN runtime {self.runtime} or later."] * bool(self.runtime)
        if len(self.precisions) > 1:
            lines.append(
                _wrap("Operators by precision: " + ", ".join(f"{n} in {p}" for p, n in self.precisions.items()))
            )
        lines += [_wrap(f"{'Chose' if each.chosen else 'Tried'} {each}") for each in self.tried]
        lines += [_wrap(f"Repair GAVE UP: {self.gave_up}.")] if self.gave_up else []
        lines += map(str, self.repairs)
        lines += [_wrap(f"Note: {each}") for each in self.notes]
        if self.rewrites:
            lines.append(
                _wrap("Rewrites: " + ", ".join(f"{name}\0x{count}" for name, count in self.rewrites.items())).replace(
                    "\0", " "
                )
            )
        for (rule, reason), group in _grouped(self.declined, lambda each: (each.rule, each.reason)).items():
            lines.append(_wrap(f"Declined: {rule} x{len(group)}, first {group[0].origin}: {reason}"))
        for group in _grouped(
            self.cpu_ops, lambda each: (each.origin.op, each.origin.file, each.origin.line, each.reason)
        ).values():
            lines += ["", *_describe(group)]
        if self.missing_kernels:
            lines += [
                "",
                _wrap(
                    "This .pte will not load: ExecuTorch's runtime has no CPU kernel for "
                    f"{', '.join(self.missing_kernels)}."
                ),
            ]
        return "\n".join(lines)


def _describe(group: list[CpuOp]) -> list[str]:
    first = group[0]
    where, ops = first.origin, list(dict.fromkeys(each.op for each in group))
    modules = list(dict.fromkeys(each.origin.module for each in group if each.origin.module))
    lines = [
        f"On the CPU: {where.op} x{len({each.origin for each in group})}"
        + (f", as {', '.join(ops)}" if ops != [where.op] else "")
    ]
    lines += [f"  at      {where.file}:{where.line}", f"          {where.code}"] if where.file else []
    lines += [f"  module  {_some(modules)}"] if modules else []
    shapes = f"  shapes  {', '.join(first.inputs)} -> {', '.join(first.outputs)}"
    return [*lines, *(_wrap(text, 10) for text in (shapes, f"  why     {first.reason}", f"  try     {first.advice}"))]


def _grouped(items: list[Any], key: Any) -> dict[Any, list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _wrap(text: str, indent: int = 2) -> str:
    return textwrap.fill(text, 100, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _notes(build: Build) -> Iterator[str]:
    if (version := build.options.chips.hardware.qnn_version) not in KNOWN_QNN_VERSIONS:
        yield (
            f"The known faults are those of QNN {', '.join(KNOWN_QNN_VERSIONS)}, and this is QNN {version}. Every "
            "work-around stays on, and it may have other faults: run verify."
        )
    for name in build.captured.dropped:
        yield f"The model returns a {name}, which PyTorch cannot export. It is left out of the outputs."
    if len(build.options.chips.names) > 1 and not build.options.chips.pool_weights:
        yield "Each chip has its own copy of the weights. With share_weights=True they have one, for devices only."
    if copied := list(build.compiled.copied):
        yield f"The CPU copies the new value of {_some(copied)} to its buffer after each run."
    for text in dict.fromkeys([*build.warnings, *build.compiled.warnings]):
        yield f"The backend warns: {text}"
    costs = build.journal.costs
    for cost, origins in _grouped(list(costs), costs.get).items():
        modules = list(dict.fromkeys(each.module or "the model" for each in origins))
        yield f"In {_some(modules)}, {cost}."


def _some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def _precisions(build: Build, nodes: list[Node]) -> dict[str, str]:
    """By the name of each operator: that of its coarsest piece, or as planned if it has none left."""
    found = {record(node)["node"]: build.plan.precision_of(node) for node in nodes}
    pieces = [node for node in build.prepared.graph.nodes if is_operator(node) and node.target is not CONVERT]
    for node in sorted(
        filter(planned_precision, pieces), key=lambda each: fineness(planned_precision(each)), reverse=True
    ):
        found[record(node)["node"]] = planned_precision(node)
    return found


def make_report(build: Build, missing_kernels: list[str], gave_up: str = "", tried: Sequence[Tried] = ()) -> Report:
    nodes = [node for node in build.captured.program.graph.nodes if is_operator(node) and node.users]
    known = {each.node: each for each in map(origin_of, nodes)}
    origins, placements = list(known.values()), build.compiled.placements
    fired: dict[str, dict[str, None]] = collections.defaultdict(dict)
    declined: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for rule, origin in build.journal.fired:
        fired[origin.node][rule] = None
    for (rule, origin), reason in build.journal.declined.items():
        if rule not in fired.get(origin.node, ()):
            declined[origin.node][rule] = reason
            known.setdefault(origin.node, origin)
    cpu_ops = [
        CpuOp(
            each.op,
            known.get(each.origin.node, each.origin),
            each.inputs,
            each.outputs,
            *explain_refusal(each, declined.get(each.origin.node, {})),
        )
        for each in placements
        if each.reason
    ]
    reasons = {each.origin.node: each.reason for each in cpu_ops}
    precisions = _precisions(build, nodes)
    operators = [
        ModelOp(
            each,
            "cpu" if each.node in reasons else "rewritten" if each.node in fired else "htp",
            tuple(fired.get(each.node, ())),
            reasons.get(each.node, ""),
            precisions[each.node],
        )
        for each in origins
    ]
    rewrites = dict(
        collections.Counter(rule for rules in fired.values() for rule in rules if rule not in ACTIONS).most_common()
    )
    refusals = [
        Declined(rule, known[node], reason) for node, rules in declined.items() for rule, reason in rules.items()
    ]
    return Report(
        str(build.options.chips),
        build.plan.name,
        build.compiled.delegates,
        len(placements) - len(cpu_ops),
        cpu_ops,
        rewrites,
        refusals,
        missing_kernels,
        operators,
        list(_notes(build)),
        [
            Repaired(each.action, places[0], places, each.problem, each.region)
            for each in build.plan.repairs
            if (places := tuple(known[name] for name in each.nodes if name in known))
        ],
        gave_up,
        list(tried),
        runtime=(build.options.chips.hardware.qnn_version or "") * bool(build.compiled.delegates),
    )


def joined(methods: Mapping[str, Report], notes: Sequence[str]) -> Report:
    reports = list(methods.values())
    if len(reports) == 1:
        return reports[0]

    def chained(name: str) -> list[Any]:
        return [item for each in reports for item in getattr(each, name)]

    return replace(
        reports[0],
        delegates=max(each.delegates for each in reports),
        htp_ops=sum(each.htp_ops for each in reports),
        rewrites=dict(
            sum((collections.Counter(each.rewrites) for each in reports), collections.Counter()).most_common()
        ),
        missing_kernels=list(dict.fromkeys(chained("missing_kernels"))),
        notes=list(dict.fromkeys([*chained("notes"), *notes])),
        gave_up="; ".join(f"in {name}, {each.gave_up}" for name, each in methods.items() if each.gave_up),
        methods=dict(methods),
        cpu_ops=chained("cpu_ops"),
        declined=chained("declined"),
        operators=chained("operators"),
        repairs=chained("repairs"),
    )


def sharing_notes(methods: Sequence[Build]) -> list[str]:
    """What it costs if methods with the same weights each have their own copy."""
    first, chips = methods[0], methods[0].options.chips
    if not first.captured.shares_weights or first.compiled.shares_weights:
        return []
    if not chips.shares_weights:
        why = f"{chips.oldest} cannot share weights, which needs HTP v73"
    elif first.options.share_weights:
        why = "Methods share weights only if they have as many delegates"
    else:
        why = "Sharing is switched off"
    size = f"{len(first.compiled.buffer) / 1e6:.3g} MB, " * bool(first.compiled.buffer)
    return [
        f"{why}. Each method has its own copy, in the file and in memory: {size}up to {len(methods)} times as much."
    ]


def plain(record: Any) -> dict[str, Any]:
    """JSON has no infinity, so that is written as a string."""
    return tree_map_only(float, lambda value: value if math.isfinite(value) else str(value), asdict(record))
