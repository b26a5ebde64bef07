"""Runs the cases of `qnn-passes selftest --export` on this machine's NPU, and prints their table.

    pip install onnxruntime-qnn numpy
    python run_onnx.py

It needs nothing else. On x86-64 the same package has Qualcomm's simulator, whose times mean nothing and are left out.
"""

import json
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

IS_SIMULATED = platform.machine().lower() in ("x86_64", "amd64")
TIMED_RUNS = 10
_SECONDS = 120  # for one case


def open_session(model: str | bytes) -> Any:
    """Opens a session on the QNN provider, from a path or from the bytes of a model."""
    import onnxruntime
    import onnxruntime_qnn

    def devices() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.get_ep_name()]

    if not devices():
        onnxruntime.register_execution_provider_library(
            onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
        )
    options = onnxruntime.SessionOptions()
    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "htp_performance_mode": "burst"}
    options.add_provider_for_devices(devices(), settings)
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def run(session: Any, inputs: list[Any]) -> list[Any]:
    """Runs a session on inputs that are given in order."""
    return session.run(None, {slot.name: value for slot, value in zip(session.get_inputs(), inputs, strict=True)})


def error_of(got: Any, want: Any) -> float:
    """Returns the largest error over the largest value. Integers must be equal, and infinities are not compared."""
    if want.dtype.kind != "f" or got.shape != want.shape:
        return 0.0 if np.array_equal(got, want) else float("inf")
    finite = np.abs(want) < 65504
    largest = np.abs(got[finite].astype(np.float64) - want[finite]).max(initial=0)
    return float(np.nan_to_num(largest, nan=np.inf) / max(np.abs(want[finite]).max(initial=0), 1e-3))


def measure(model: Path) -> dict[str, float]:
    """Returns a model's error and time. Its .npz has the inputs and PyTorch's outputs. The cold run is not timed."""
    session, tensors = open_session(str(model)), np.load(model.with_suffix(".npz"))
    inputs, wanted = ([tensors[name] for name in tensors if name.startswith(side)] for side in ("input", "output"))
    error, times = max(map(error_of, run(session, inputs), wanted)), []
    for _ in range(0 if IS_SIMULATED else TIMED_RUNS):
        started = time.perf_counter()
        run(session, inputs)
        times.append(1000 * (time.perf_counter() - started))
    return {"error": error, "ms": statistics.median(times or [0])}


def attempt(folder: Path, case: dict[str, Any]) -> tuple[str, float]:
    """Measures one case in a process of its own, as a fault can crash it."""
    if "file" not in case:
        return case["outcome"], 0
    try:
        command = [sys.executable, __file__, str(folder / case["file"])]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return "timed out", 0
    if not (lines := [line for line in ended.stdout.splitlines() if line.startswith('{"error"')]):
        return "crashes: " + (ended.stderr.strip().splitlines() or ["no message"])[-1][:160], 0
    found = json.loads(lines[-1])
    return "right" if found["error"] <= case["tolerance"] else "wrong", found["ms"]


def main(folder: Path) -> bool:
    """Prints the table, and returns whether every case that ran with the rules on is right."""
    suite, outcomes = json.loads((folder / "cases.json").read_text()), []
    print(f"{'Rule':<32}{'Precision':<11}{'Without it':<18}With the rule")
    for row in suite["faults"]:
        without, (outcome, _) = attempt(folder, row["without_rule"])[0], attempt(folder, row["with_rule"])
        outcomes.append(outcome)
        print(f"{row['rule']:<32}{row['precision']:<11}{without.partition(':')[0]:<18}{outcome}", flush=True)
    print(f"\n{'Operators':<32}{'Precision':<11}{'Estimated cycles':<18}{'Measured, ms':<14}Result")
    for row in suite["operators"]:
        (outcome, ms), cycles = attempt(folder, row["result"]), row["result"].get("cycles")
        outcomes.append(outcome)
        figures = f"{f'{cycles:,}' if cycles else '':<18}{f'{ms:.3g}' if ms else '':<14}"
        print(f"{row['family']:<32}{row['precision']:<11}{figures}{outcome}", flush=True)
    is_right = "right" in outcomes and set(outcomes) <= {"right", "not run"}
    verdict = "All that ran with the rules on is right." if is_right else "FAILED with the rules on."
    place = "Qualcomm's simulator" if IS_SIMULATED else "this device"
    print(f"\nCompiled for {suite['soc']} by QNN {suite['qnn_version']}, and run on {place}. {verdict}")
    return is_right


if __name__ == "__main__":
    if sys.argv[1:]:
        print("\n" + json.dumps(measure(Path(sys.argv[1]))), flush=True)
    else:
        sys.exit(0 if main(Path(__file__).resolve().parent) else 1)
