"""Makes the report from what the stages have recorded."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Node

from .._passes.hardware import KNOWN_QNN_VERSIONS
from .._passes.ops import CONVERT
from .._passes.origin import origin_of, record
from .._passes.precision import by_width, planned_precision
from .._passes.repairs import ACTIONS
from .._passes.suppression import SUPPRESS
from ..backend.compiler import Compiled
from ..backend.placement import is_operator
from ..capture.method import Method
from ..cost.latency import Prediction
from ..pipeline import Evaluator, Prepared
from ..runtime.pte import Pte
from .report import CpuOp, Declined, ModelOp, Repaired, Report, grouped, some_of


def make_report(
    evaluator: Evaluator,
    prepared: Prepared,
    compiled: Compiled,
    pte: Pte | None = None,
    times: Mapping[str, Prediction] = {},
) -> Report:
    """Makes the report of all methods. A dry run has no `pte`. `times` has the predicted time of each method."""
    methods = {
        name: _of_method(method, prepared, compiled, pte.of(name).missing_kernels if pte else [])
        for name, method in evaluator.program.methods.items()
    }
    methods |= {name: replace(methods[name], **time.predicted()) for name, time in times.items()}
    first, *others = methods.values()
    whole = _merged(methods, list(_sharing_notes(evaluator, compiled))) if others else first
    return replace(whole, tried=evaluator.tried)


def _of_method(method: Method, prepared: Prepared, compiled: Compiled, missing_kernels: list[str]) -> Report:
    plan, journal, job = prepared.plan.of(method.name), prepared.journals[method.name], prepared.job
    placements, delegates = compiled.placements[method.name], compiled.delegates[method.name]
    nodes = [node for node in method.exported.graph.nodes if is_operator(node) and node.users]
    known = {place.node: place for place in map(origin_of, nodes)}
    origins = list(known.values())
    fired: dict[str, dict[str, None]] = collections.defaultdict(dict)
    declined: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for rule, origin in journal.fired:
        fired[origin.node][rule] = None
    for (rule, origin), reason in journal.declined.items():
        if rule not in fired.get(origin.node, ()):
            declined[origin.node][rule] = reason
            known.setdefault(origin.node, origin)
    cpu_ops = []
    for place in placements:
        if place.refusal:
            origin = known.get(place.origin.node, place.origin)
            rules = "".join(f"; rule {rule} declined: {why}" for rule, why in declined.get(origin.node, {}).items())
            reason, advice = place.refusal
            cpu_ops.append(CpuOp(place.op, origin, place.inputs, place.outputs, reason + rules, advice))
    reasons = {op.origin.node: op.reason for op in cpu_ops}
    precisions = {record(node).node: plan.precision_of(node) for node in nodes}
    precisions |= _narrowest_pieces(prepared.programs[method.name].graph.nodes)
    operators = []
    for origin in origins:
        where = "cpu" if (name := origin.node) in reasons else "rewritten" if name in fired else "htp"
        operators.append(ModelOp(origin, where, tuple(fired.get(name, ())), reasons.get(name, ""), precisions[name]))
    rewrites = collections.Counter(rule for rules in fired.values() for rule in rules if rule not in ACTIONS)
    refusing = [Declined(rule, known[node], why) for node, rules in declined.items() for rule, why in rules.items()]
    repairs = [
        Repaired(repair.action, places[0], places, repair.problem, repair.region)
        for repair in plan.repairs
        if (places := tuple(known[name] for name in repair.nodes if name in known))
    ]
    placed = str(job.chips), plan.name, delegates, len(placements) - len(cpu_ops), cpu_ops
    report = Report(*placed, dict(rewrites.most_common()), refusing, missing_kernels, operators, repairs=repairs)
    runtime = (job.chips.hardware.qnn_version or "") * bool(delegates)
    return replace(report, notes=list(_notes(method, prepared, compiled)), runtime=runtime, contexts=job.contexts)


def _narrowest_pieces(nodes: list[Node]) -> dict[str, Any]:
    pieces = [node for node in nodes if is_operator(node) and node.target is not CONVERT and planned_precision(node)]
    pieces.sort(key=lambda node: by_width(planned_precision(node)), reverse=True)
    return {record(node).node: planned_precision(node) for node in pieces}


def _notes(method: Method, prepared: Prepared, compiled: Compiled) -> Iterator[str]:
    chips, costs = prepared.job.chips, prepared.journals[method.name].costs
    if (version := chips.hardware.qnn_version) not in KNOWN_QNN_VERSIONS:
        yield (
            f"The known faults are those of QNN {', '.join(KNOWN_QNN_VERSIONS)}, and this is QNN {version}. Every "
            "work-around stays on, and it may have other faults."
        )
    for node in method.exported.graph.find_nodes(op="call_function", target=SUPPRESS)[:1]:
        yield (
            f"`nms` chooses among the {len(node.meta['val'])} best boxes (nms_candidates). Its results have a fixed "
            "length: after the boxes that it keeps come zeros, and -1 in integers."
        )
    for name in method.dropped:
        yield f"The model returns a {name}, which PyTorch cannot export. It is left out of the outputs."
    if len(chips.names) > 1 and not chips.pool_weights:
        yield "Each chip has its own copy of the weights. With share_weights=True they have one, for devices only."
    if copied := compiled.copied.get(method.name):
        yield f"The CPU copies the new value of {some_of(copied)} to its buffer after each run."
    for text in dict.fromkeys([*prepared.warnings, *compiled.warnings]):
        yield f"The backend warns: {text}"
    for cost, origins in grouped(list(costs), costs.get).items():
        yield f"In {some_of(list(dict.fromkeys(origin.module or 'the model' for origin in origins)))}, {cost}."


def _merged(methods: Mapping[str, Report], notes: list[str]) -> Report:
    reports = list(methods.values())

    def chained(name: str) -> list[Any]:
        return [item for report in reports for item in getattr(report, name)]

    rewrites = sum((collections.Counter(report.rewrites) for report in reports), collections.Counter())
    return replace(
        reports[0],
        delegates=max(report.delegates for report in reports),
        htp_ops=sum(report.htp_ops for report in reports),
        rewrites=dict(rewrites.most_common()),
        missing_kernels=list(dict.fromkeys(chained("missing_kernels"))),
        notes=list(dict.fromkeys([*chained("notes"), *notes])),
        methods=dict(methods),
        **{name: chained(name) for name in ("cpu_ops", "declined", "operators", "repairs")},  # type: ignore[arg-type]
    )


def _sharing_notes(evaluator: Evaluator, compiled: Compiled) -> Iterator[str]:
    """What it costs that methods with the same weights share them, or have a copy each."""
    has_chunks = evaluator.program.has_chunks
    if has_chunks and compiled.shares_weights:
        yield (
            "ExecuTorch's runner will read a prompt one token a call. With share_weights=False it reads chunks, and "
            "the file holds the weights twice."
        )
    if evaluator.program.shares_weights and not compiled.shares_weights:
        why = "Methods share weights only if they have as many delegates"
        if not evaluator.chips.shares_weights:
            why = f"{evaluator.chips.oldest} cannot share weights, which needs HTP v73"
        elif evaluator.config.share_weights is False and has_chunks:
            why = "So that ExecuTorch's runner reads a prompt in chunks, share_weights is off"
        elif evaluator.config.share_weights is False:
            why = "Sharing is switched off"
        size, count = f"{len(compiled.buffer) / 1e6:.3g} MB, " * bool(compiled.buffer), len(compiled.delegates)
        yield f"{why}. Each method has its own copy, in the file and in memory: {size}up to {count} times as much."
