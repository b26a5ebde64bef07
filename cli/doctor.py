"""What this machine has for lowering and running."""

import importlib.metadata
from collections.abc import Callable

import torch

import qnn_passes
from qnn_passes import sdk


def examine() -> list[dict[str, str]]:
    """Rows of check, status and detail. The status is "ok", "failed" or, for what only devices need, "absent"."""
    packages = ("executorch-qnn-passes", "executorch", "torch")
    rows = [{"check": name, "status": "ok", "detail": importlib.metadata.version(name)} for name in packages]
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("QNN", _sdk, "failed"),
        ("compile and run", _round_trip, "failed"),
        ("adb", _adb, "absent"),
        ("AI Hub", _ai_hub, "absent"),
    ]
    for name, check, otherwise in checks:
        try:
            rows.append({"check": name, "status": "ok", "detail": check()})
        except qnn_passes.QnnPassesError as error:
            rows.append({"check": name, "status": otherwise, "detail": str(error)})
    return rows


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
    sdk.require()
    from qnn_passes.runtime.adb_client import AdbClient

    return ", ".join(f"{serial} ({state})" for serial, state in AdbClient(None, 20).devices().items())


def _ai_hub() -> str:
    sdk.require()
    from qnn_passes.runtime.ai_hub import require_configuration

    require_configuration()
    return "configured (not contacted)"
