"""The report as one self-contained HTML page."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import jinja2

from ..cost.estimate import Estimate
from ..verification.layer_errors import LayerError
from ..verification.metrics import percent
from ..verification.verdict import Verification
from . import charts
from .report import ModelOp, Report

_DROPS = 5  # operators that are named under the chart


@dataclass
class _Module:
    name: str
    operators: list[ModelOp] = field(default_factory=list)
    children: dict[str, "_Module"] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    precisions: collections.Counter[str] = field(default_factory=collections.Counter)


def render(
    report: Report,
    verdict: Verification | None = None,
    layers: Sequence[LayerError] = (),
    estimate: Estimate | None = None,
) -> str:
    """Returns the page's HTML."""
    fault = None if verdict is None else verdict.fault
    root, at_fault = _Module("model"), fault.origin.node if fault else None
    methods = report.methods or {"": report}
    for method, operator in ((name, op) for name, part in methods.items() for op in part.operators):
        path = [root]
        for name in filter(None, [method, *operator.origin.module.split(".")]):
            path.append(path[-1].children.setdefault(name, _Module(name)))
        path[-1].operators.append(operator)
        for module in path:
            module.counts.update([operator.place, "all", *["fault"] * (operator.origin.node == at_fault)])
            module.precisions.update([operator.precision] * (operator.place != "cpu"))
    loader = jinja2.PackageLoader(__package__, "")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    losses = [(plan.cpu_loss if plan.loss is None else plan.loss, plan) for plan in report.tried]
    plans = [(plan.latency_ms or plan.cycles, loss, plan) for loss, plan in losses if plan.cycles and loss is not None]
    return pages.get_template("page.html").render(
        report=report,
        verification=verdict,
        estimate=estimate,
        in_ms=any(plan.latency_ms for plan in report.tried),
        root=root,
        at_fault=at_fault,
        charts=charts,
        percent=percent,
        layers=charts.chart([(index, layer.sqnr_db, layer) for index, layer in enumerate(layers)]),
        drops=sorted(itertools.pairwise(layers), key=lambda pair: pair[1].sqnr_db - pair[0].sqnr_db)[:_DROPS],
        plans=charts.chart(plans, report.tried[0].tolerance) if plans else None,
    )
