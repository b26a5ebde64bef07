"""The report as one self-contained HTML page."""

import collections
from dataclasses import dataclass, field

import jinja2

from .report import ModelOp, Report
from .verification import Verification


@dataclass
class _Module:
    name: str
    operators: list[ModelOp] = field(default_factory=list)
    children: dict[str, "_Module"] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)


def render(report: Report, verification: Verification | None = None) -> str:
    root, at_fault = _Module("model"), verification.fault.origin.node if verification and verification.fault else None
    for operator in report.operators:
        path = [root]
        for name in filter(None, operator.origin.module.split(".")):
            path.append(path[-1].children.setdefault(name, _Module(name)))
        path[-1].operators.append(operator)
        for module in path:
            module.counts.update([operator.place, "all", *["fault"] * (operator.origin.node == at_fault)])
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return pages.get_template("page.html").render(
        report=report, verification=verification, root=root, at_fault=at_fault
    )
