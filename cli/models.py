"""The commands that take a model. Each returns whether a check failed."""

import sys
from collections.abc import Mapping
from typing import Any

import qnn_passes
from qnn_passes.api import FROM_EXAMPLES
from qnn_passes.config import Config
from qnn_passes.core.chips import chip_names
from qnn_passes.errors import GoalMissed
from qnn_passes.report.page import render
from qnn_passes.support.files import write_atomically

from .arguments import model_arguments, target_of, written
from .options import show


def check(given: dict[str, Any]) -> bool:
    """`qnn-passes check`: prints where each operator would run."""
    report = qnn_passes.check(**model_arguments(given))
    show(given, report, **report.to_dict())
    if given["html"]:
        write_atomically(given["html"], render(report).encode())
    return given["require_full"] and not report.fully_delegated


def lower(given: dict[str, Any]) -> bool:
    """`qnn-passes lower`: writes the file, if it is right."""
    arguments, output = model_arguments(given), given["output"]
    is_onnx = output.suffix.lower() == ".onnx"
    has_several = (arguments.get("shapes") or isinstance(arguments["model"], Mapping)) and not given["method"]
    if is_onnx and (has_several or len(chip_names(arguments.get("soc") or Config().soc)) > 1):
        raise qnn_passes.QnnPassesError("An ONNX file holds one method for one chip. Name one --method, and one --soc.")
    result = _lowered(arguments)
    report, verdict = result.report, result.verdict
    if is_good := not report.gave_up and (report.fully_delegated or not given["require_full"]):
        result.save_onnx(output, method=given["method"]) if is_onnx else result.save(output)
    if given["save_plan"]:
        write_atomically(given["save_plan"], result.plan.to_json().encode())
    ending = written(output, result) if is_good else f"{output} was not written."
    text = "\n\n".join(str(part) for part in (report, verdict, ending) if part is not None)
    judged = None if verdict is None else verdict.to_dict()
    show(given, text, written=is_good, report=report.to_dict(), verification=judged)
    _write_findings(given, result, verdict)
    return not is_good


def verify(given: dict[str, Any]) -> bool:
    """`qnn-passes verify`: prints the verdict on a new build, or on the file of --pte."""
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
    """`qnn-passes estimate`: prints the cycles and the predicted time of each method."""
    result = qnn_passes.lower(**{"calibration": FROM_EXAMPLES, "verify": False, **model_arguments(given)})
    names = [given["method"]] if given["method"] else result.methods
    figures = [result.estimate(method=name, profile=given["profile"]) for name in names]
    methods = {figure.method: figure.to_dict() for figure in figures if figure.method}
    show(given, "\n\n".join(map(str, figures)), **figures[0].to_dict(), methods=methods)
    if given["html"]:
        result.save_html(given["html"], estimate=figures[0])


def _lowered(arguments: dict[str, Any]) -> qnn_passes.Lowered:
    """Lowers the model. If no build is right it returns the nearest, whose report has `gave_up`."""
    try:
        return qnn_passes.lower(**arguments)
    except GoalMissed as error:
        return error.nearest


def _write_findings(given: dict[str, Any], result: Any, verdict: Any) -> None:
    path, fault = given["reproducer"], None if verdict is None else verdict.fault
    if given["html"]:
        result.save_html(given["html"], verdict)
    if path and (fault or result.report.repaired_faults):
        result.save_reproducer(path, fault)
    elif path:
        print(f"{path} was not written: no operator was found at fault.", file=sys.stderr)
