"""The commands that take a model."""

import sys
from typing import Any

import qnn_passes
from qnn_passes.api import FROM_EXAMPLES
from qnn_passes.errors import GoalMissed
from qnn_passes.report.page import render
from qnn_passes.support.files import write_atomically

from .arguments import model_arguments, target_of, written
from .options import show


def check(given: dict[str, Any]) -> bool:
    report = qnn_passes.check(**model_arguments(given))
    show(given, report, **report.to_dict())
    if given["html"]:
        write_atomically(given["html"], render(report).encode())
    return given["require_full"] and not report.fully_delegated


def lower(given: dict[str, Any]) -> bool:
    result = _lowered(model_arguments(given))
    report, verdict, output = result.report, result.verdict, given["output"]
    if is_good := not report.gave_up and (report.fully_delegated or not given["require_full"]):
        result.save(output)
    if given["save_plan"]:
        write_atomically(given["save_plan"], result.plan.to_json().encode())
    ending = written(output, result) if is_good else f"{output} was not written."
    text = "\n\n".join(str(part) for part in (report, verdict, ending) if part is not None)
    judged = None if verdict is None else verdict.to_dict()
    show(given, text, written=is_good, report=report.to_dict(), verification=judged)
    _write_findings(given, result, verdict)
    return not is_good


def verify(given: dict[str, Any]) -> bool:
    arguments, pte = model_arguments(given), given["pte"]
    asked = {"samples": arguments.pop("samples", None), "method": given["method"], "target": target_of(given)}
    if pte and (given["html"] or given["reproducer"]):
        raise qnn_passes.QnnPassesError("A .pte holds no report. Leave out --pte, or --html and --reproducer.")
    if pte:
        goal: dict[str, Any] = {name: arguments.get(name) for name in ("metric", "tolerance")}
        result, verdict = None, qnn_passes.verify(pte, arguments["model"], arguments["inputs"], **asked, **goal)
    else:
        result = _lowered(arguments | {"verify": False})
        verdict = result.verify(**asked, locate_fault=given["locate_fault"] is not False)
    show(given, verdict, **verdict.to_dict())
    _write_findings(given, result, verdict)
    return not verdict.ok


def estimate(given: dict[str, Any]) -> None:
    result = qnn_passes.lower(**{"calibration": FROM_EXAMPLES, "verify": False, **model_arguments(given)})
    names = [given["method"]] if given["method"] else result.methods
    figures = [result.estimate(method=name, profile=given["profile"]) for name in names]
    methods = {own.method: own.to_dict() for own in figures if own.method}
    show(given, "\n\n".join(map(str, figures)), **figures[0].to_dict(), methods=methods)
    if given["html"]:
        result.save_html(given["html"], estimate=figures[0])


def _lowered(arguments: dict[str, Any]) -> qnn_passes.Lowered:
    """Where no build is right it is the nearest, whose report has `gave_up`."""
    try:
        return qnn_passes.lower(**arguments)
    except GoalMissed as error:
        return error.nearest


def _write_findings(given: dict[str, Any], result: Any, verdict: Any) -> None:
    path, fault = given["reproducer"], None if verdict is None else verdict.fault
    if given["html"]:
        result.save_html(given["html"], verdict)
    if path and (fault or result.report.repairs):
        result.save_reproducer(path, fault)
    elif path:
        print(f"{path} was not written: no operator was found at fault.", file=sys.stderr)
