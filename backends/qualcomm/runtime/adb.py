"""A phone on adb, through ExecuTorch's qnn_executor_runner."""

import contextlib
import functools
import hashlib
import shlex
import tempfile
import uuid
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..capture.samples import digest
from ..core.chips import SOCS
from ..errors import DeviceError, RunFailed
from ..support import progress
from . import android_files
from .adb_client import AdbClient, last_lines
from .pte import Pte, Slot
from .target import Outputs, PteCall, Target, batches

HOME = "/data/local/tmp/qnn_passes"
_CLEAN_UP_SECONDS = 10
_FULL = "The device's disk may be full."


@dataclass
class Adb(Target):
    """A target: a phone on adb, which runs the file with ExecuTorch's `qnn_executor_runner`.

    Outputs come from one run of each sample. The latency is the mean of further runs of the first sample.

    Args:
        serial: The device. None means the one in ANDROID_SERIAL, or the only one.
        host: A remote adb server, as HOST or HOST:PORT.
        build_folder: ExecuTorch's build-android folder. None means EXECUTORCH_ANDROID_BUILD, or ./build-android.
        sdk_root: A QNN SDK that has the Android libraries. None means QNN_SDK_ROOT.
        iterations: How many runs are timed.
        timeout: Seconds that one adb command may take.
    """

    serial: str | None = None
    host: str | None = None
    build_folder: str | Path | None = None
    sdk_root: str | Path | None = None
    iterations: int = 10
    timeout: float = 600
    name, loads_shared_weights = "adb", True

    def soc(self) -> str:
        """Asks the device for its chip."""
        return _soc(self._connect())

    def run_calls(self, calls: Iterable[PteCall]) -> Generator[Outputs, None, None]:
        """Pushes consecutive calls of one method together. The runner keeps its state from one to the next."""
        stateful = None
        for pte, samples in batches(calls):
            if pte.has_state and stateful:
                raise DeviceError(
                    f"ExecuTorch's runner calls one method, so {pte.method} would not see the state that {stateful} "
                    "left. Run one method at a time, or use the simulator."
                )
            stateful = pte.method if pte.has_state else stateful
            yield from self._run(pte, samples)

    def _run(self, pte: Pte, samples: Sequence[Sequence[Any]]) -> list[Outputs]:
        for sample in samples:
            pte.check_inputs(sample)
        _, slots = pte.tensor_slots("The runner")
        device = self._connect()
        pte.require_soc(soc := _soc(device), f"device {device.serial}")
        files = android_files.find(pte, soc, self.build_folder, self.sdk_root)
        folder = f"{HOME}/run-{uuid.uuid4().hex}"
        # The runner sets the inputs once for all its iterations. Where a run spoils them, the list repeats them, and
        # no run can warm up. Then the cold first run is timed alone, and taken off.
        warm_up, iterations, repeats = (0, 1, self.iterations + 1) if pte.reuses_inputs else (1, self.iterations, 1)
        with progress.stage(f"Running on {device.serial}"), tempfile.TemporaryDirectory(prefix="qnn_passes-") as local:
            try:
                device.shell(["mkdir", "-p", *(f"{folder}/{run}" for run in ("outputs", "timed", "cold"))])
                libraries = _push_libraries(device, files, folder)
                device.call("push", *map(str, _write_job(Path(local), pte, samples, repeats)), folder)
                execute = functools.partial(_execute, device, folder, libraries, pte)
                execute("outputs", 0, 1)
                try:
                    execute("timed", warm_up, iterations)
                    if not warm_up:
                        execute("cold", 0, 1)
                except RunFailed:
                    if not pte.has_state:  # which may not bear the same input that often
                        raise
                    iterations = 0
                device.call("pull", f"{folder}/outputs", local)
            finally:
                with contextlib.suppress(DeviceError):
                    replace(device, timeout=_CLEAN_UP_SECONDS).shell(["rm", "-rf", folder])
            values = [_read_outputs(Path(local, "outputs"), index, slots) for index in range(len(samples))]
            latency = self._latency(Path(local, "outputs"), repeats) if iterations else None
            return [Outputs(value, latency) for value in values]

    def _latency(self, folder: Path, repeats: int) -> float | None:
        """Returns the milliseconds of a warm run, or None if noise in the cold run hides them."""
        cold = _read_milliseconds(folder, "cold") if repeats > 1 else 0
        warm = _read_milliseconds(folder, "timed") * repeats - cold
        return warm / self.iterations if warm > 0 else None

    def _connect(self) -> AdbClient:
        if self.iterations < 1:
            raise DeviceError(f"iterations must be at least 1, not {self.iterations}.")
        return AdbClient(self.host, self.timeout).pick(self.serial)


def _soc(device: AdbClient) -> str:
    model = device.call("shell", "getprop ro.soc.model").strip().upper()
    if not (known := [name for name in SOCS if model.startswith(name)]):  # variants carry a suffix, as in SM8650P
        problem = f"Device {device.serial} reports the SoC {model or 'nothing'!r}, which ExecuTorch does not know"
        raise DeviceError(f"{problem}. It knows: {', '.join(SOCS)}.")
    return known[0]


def _push_libraries(device: AdbClient, files: list[Path], scratch: str) -> str:
    """Pushes the runner and its libraries unless the device has them, and returns their folder.

    The folder is named after its content, and a file appears there only when it is complete.
    """
    folder = f"{HOME}/lib-{digest(hashlib.sha256(file.read_bytes()).digest() for file in files).hex()[:16]}"
    present = " && ".join(shlex.join(["test", "-f", f"{folder}/{file.name}"]) for file in files)
    if device.attempt("shell", present)[0]:
        staging = f"{scratch}/lib"
        device.shell(["mkdir", "-p", staging, folder])
        device.call("push", *map(str, files), staging)
        staged = [f"{staging}/{file.name}" for file in files]
        device.shell(["chmod", "755", f"{staging}/{android_files.RUNNER}"], ["mv", *staged, folder])
    return folder


def _write_job(folder: Path, pte: Pte, samples: Sequence[Sequence[Any]], repeats: int) -> list[Path]:
    """Writes the program, the inputs and one input list for each run. A list is named after its output folder."""
    lines = []
    for number, inputs in enumerate(samples):
        names = [f"input_{number}_{index}.raw" for index in range(len(inputs))]
        for name, value in zip(names, inputs, strict=True):
            (folder / name).write_bytes(value.contiguous().flatten().view(torch.uint8).numpy().tobytes())
        lines.append(" ".join(names) + "\n")
    (folder / "outputs.txt").write_text("".join(lines))
    (folder / "timed.txt").write_text(lines[0] * repeats)
    (folder / "cold.txt").write_text(lines[0])
    (folder / "model.pte").write_bytes(pte.buffer_for_one_method)
    return sorted(folder.iterdir())


def _execute(device: AdbClient, folder: str, libraries: str, pte: Pte, run: str, warm_up: int, iterations: int) -> None:
    flags = {
        "model_path": "model.pte",
        "method_index": pte.index,
        "input_list_path": f"{run}.txt",
        "output_folder_path": run,
        "performance_output_path": f"outputs/{run}_speed.txt",
        "warm_up": warm_up,
        "iteration": iterations,
        "shared_buffer": str(pte.shared_buffer).lower(),
    }
    paths = [f"{name}={libraries}" for name in ("LD_LIBRARY_PATH", "ADSP_LIBRARY_PATH")]
    runner = ["env", *paths, f"{libraries}/{android_files.RUNNER}"]
    runner += [f"--{name}={value}" for name, value in flags.items()]
    status, text = device.attempt("shell", f"cd {shlex.quote(folder)} && {shlex.join(runner)}")
    if status:
        said = f"{last_lines(text) or 'it printed nothing'}. `adb logcat` has more."
        raise RunFailed(f"The runner crashed on {device.serial} with status {status}: {said}", text)


def _read_outputs(folder: Path, sample: int, slots: list[Slot]) -> list[Any]:
    """Reads one sample's outputs. The runner can exit with 0 and still have written nothing."""
    values = []
    for index, slot in enumerate(slots):
        file = folder / f"output_{sample}_{index}.raw"
        if not file.is_file():
            raise DeviceError(f"The runner ended well but did not write output {index}. Build it from ExecuTorch 1.6.")
        if len(data := file.read_bytes()) != slot.size:
            raise DeviceError(f"Output {index} has {len(data)} bytes, and {slot} needs {slot.size}. {_FULL}")
        values.append(slot.from_bytes(data))
    return values


def _read_milliseconds(folder: Path, run: str) -> float:
    """Reads the runner's timing: the total of its iterations, averaged over its input list."""
    try:
        return float((folder / f"{run}_speed.txt").read_text())
    except (OSError, ValueError):
        raise DeviceError(f"The runner wrote its outputs but no timing. {_FULL}") from None
