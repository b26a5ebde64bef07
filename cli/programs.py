"""The commands that take no model: they work on a .pte, a device or an operator."""

import dataclasses
from typing import Any

from qnn_passes import QnnPassesError
from qnn_passes.capture.inputs import describe
from qnn_passes.core.chips import soc_name
from qnn_passes.report.contents import contents
from qnn_passes.report.explain import explain as explanations
from qnn_passes.runtime import resolve
from qnn_passes.runtime.session import read_pte
from qnn_passes.selftest import export_selftest
from qnn_passes.selftest import selftest as test_target
from qnn_passes.support.files import write_atomically

from .arguments import target_of
from .loading import TensorReader, existing, save_tensors
from .options import document, show


def run(given: dict[str, Any]) -> None:
    """`qnn-passes run`: runs one call of a .pte."""
    pte = read_pte(existing(given["program"]))
    tensors = TensorReader.for_file(pte, given["method"]).inputs(given["files"] or ())
    method, inputs = pte.call(given["method"], *(((), tensors) if isinstance(tensors, dict) else (tensors, {})))
    values = resolve(target_of(given)).run(pte.of(method), inputs)
    if given["output"]:
        save_tensors(given["output"], values)
    types = list(map(describe, values))
    lines = [f"output {index}: {text}" for index, text in enumerate(types)]
    lines += [f"latency: {values.latency_ms:.3g} ms"] if values.latency_ms else []
    show(given, "\n".join(lines), outputs=types, latency_ms=values.latency_ms, profile=values.profile)


def inspect(given: dict[str, Any]) -> None:
    """`qnn-passes inspect`: prints what a .pte holds and needs."""
    found = contents(read_pte(given["program"]))
    show(given, found, **found.to_dict())


def selftest(given: dict[str, Any]) -> bool:
    """`qnn-passes selftest`: runs or exports the known faults. Returns whether a case failed."""
    names = [name.strip() for typed in given["only"] or () for name in typed.split(",")]
    soc, folder = given["soc"] and soc_name(given["soc"]), given["export"]
    if folder and (not soc or given["target"]):
        raise QnnPassesError(
            "--export takes no --target, and needs --soc: SC8380XP for a Snapdragon X Elite or X Plus."
        )
    if folder:
        result = export_selftest(folder, soc, names or None)
    else:
        result = test_target(resolve(target_of(given)), soc, names or None)
    advice = f"Wrote {folder}. Copy it to the device, install onnxruntime-qnn and numpy there, and run run_onnx.py."
    show(given, advice if folder else result, **result.to_dict())
    if given["output"]:
        write_atomically(given["output"], document(**result.to_dict()).encode())
    return not folder and not result.ok


def explain(given: dict[str, Any]) -> None:
    """`qnn-passes explain`: prints who handles an operator."""
    found = explanations(given["op"])
    show(given, "\n\n".join(map(str, found)), operators=list(map(dataclasses.asdict, found)))
