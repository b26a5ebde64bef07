"""What this machine has for lowering and running."""

import importlib.metadata
from typing import Any

import torch

import qnn_passes
from qnn_passes import sdk

from .options import show


def doctor(given: dict[str, Any]) -> bool:
    """Prints a row for each check: "ok", "failed" or, for what only devices need, "absent". Returns whether
    one failed.
    """
    packages = ("executorch-qnn-passes", "executorch", "torch")
    rows = [{"check": name, "status": "ok", "detail": importlib.metadata.version(name)} for name in packages]
    for name, check in {"QNN": _sdk, "compile and run": _round_trip, "adb": _adb, "AI Hub": _ai_hub}.items():
        try:
            sdk.require()
            status, detail = "ok", check()
        except qnn_passes.QnnPassesError as error:
            status, detail = "absent" if check in (_adb, _ai_hub) else "failed", str(error)
        rows.append({"check": name, "status": status, "detail": detail})
    show(given, "\n".join(f"{row['check']:<22} {row['status']:<7} {row['detail']}" for row in rows), checks=rows)
    return any(row["status"] == "failed" for row in rows)


def _sdk() -> str:
    found = sdk.require()
    source = "the onnxruntime-qnn package" if found.from_wheel else "QNN_SDK_ROOT"
    return f"{found.version}, from {source}: {found.libraries}"


def _round_trip() -> str:
    lowered = qnn_passes.lower(torch.nn.Conv2d(2, 2, 3), torch.randn(1, 2, 8, 8), repair=False, cache="")
    if not lowered.report.fully_delegated:
        raise qnn_passes.QnnPassesError(str(lowered.report))
    return f"a Conv2d on the simulator, error {lowered.verify().outputs[0].error:.1g}"


def _adb() -> str:
    from qnn_passes.runtime.adb_client import AdbClient

    return ", ".join(f"{serial} ({state})" for serial, state in AdbClient(None, 20).devices().items())


def _ai_hub() -> str:
    from qnn_passes.runtime.ai_hub import require_configuration

    require_configuration()
    return "configured (not contacted)"
