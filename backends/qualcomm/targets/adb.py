"""A phone on adb, through ExecuTorch's qnn_executor_runner."""

import contextlib
import hashlib
import shlex
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import progress
from ..errors import DeviceError
from ..options import SOCS
from . import android_files
from .adb_client import AdbClient, last_lines
from .pte import Pte, Slot
from .target import Outputs, Target

HOME = "/data/local/tmp/qnn_passes"
_CLEAN_UP_SECONDS = 10


@dataclass
class Adb(Target):
    """`host` is a remote adb server, as HOST or HOST:PORT.

    Latency is the mean of `iterations` runs after one to warm up.
    """

    serial: str | None = None
    host: str | None = None
    build_folder: str | Path | None = None
    sdk_root: str | Path | None = None
    iterations: int = 10
    timeout: float = 600
    name = "adb"

    def soc(self) -> str:
        return _soc(self._connect())

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        pte.check_inputs(inputs)
        _, slots = pte.tensor_slots("The runner")
        device = self._connect()
        pte.require_soc(_soc(device), f"device {device.serial}")
        files = android_files.find(pte, self.build_folder, self.sdk_root)
        folder = f"{HOME}/run-{uuid.uuid4().hex}"
        with progress.stage(f"Running on {device.serial}"), tempfile.TemporaryDirectory(prefix="qnn_passes-") as local:
            try:
                device.call("shell", shlex.join(["mkdir", "-p", f"{folder}/outputs"]))
                libraries = _push_libraries(device, files, folder)
                device.call("push", *map(str, _write_job(Path(local), pte, inputs)), folder)
                # A program with state would give the outputs of its last run, so it runs once.
                warm_up, iterations = (
                    (0, 1) if any(b"mutbuf_" in each for each in pte.contexts) else (1, self.iterations)
                )
                _execute(device, folder, libraries, warm_up, iterations)
                device.call("pull", f"{folder}/outputs", local)
            finally:
                with contextlib.suppress(DeviceError):
                    AdbClient(self.host, _CLEAN_UP_SECONDS, device.serial).call(
                        "shell", shlex.join(["rm", "-rf", folder])
                    )
            return _read_results(Path(local, "outputs"), slots, iterations)

    def _connect(self) -> AdbClient:
        if self.iterations < 1:
            raise DeviceError(f"iterations must be at least 1, not {self.iterations}.")
        return AdbClient(self.host, self.timeout).pick(self.serial)


def _soc(device: AdbClient) -> str:
    model = device.call("shell", "getprop ro.soc.model").strip().upper()
    known = [name for name in SOCS if model.startswith(name)]  # variants carry a suffix, as in SM8650P
    if not known:
        raise DeviceError(
            f"Device {device.serial} reports the SoC {model or 'nothing'!r}, which ExecuTorch does not "
            f"know. It knows: {', '.join(SOCS)}."
        )
    return known[0]


def _push_libraries(device: AdbClient, files: list[Path], scratch: str) -> str:
    """They live in a folder named after their content, which appears only once it is whole."""
    folder = f"{HOME}/lib-{hashlib.sha256(''.join(map(android_files.digest, files)).encode()).hexdigest()[:16]}"
    present = " && ".join(shlex.join(["test", "-f", f"{folder}/{file.name}"]) for file in files)
    if device.attempt("shell", present)[0]:
        draft = f"{scratch}/lib"
        device.call("shell", shlex.join(["mkdir", "-p", draft, folder]))
        device.call("push", *map(str, files), draft)
        steps = [
            ["chmod", "755", f"{draft}/{android_files.RUNNER}"],
            ["mv", *(f"{draft}/{file.name}" for file in files), folder],
        ]
        device.call("shell", " && ".join(map(shlex.join, steps)))
    return folder


def _write_job(folder: Path, pte: Pte, inputs: Sequence[Any]) -> list[Path]:
    names = [f"input_{index}.raw" for index in range(len(inputs))]
    contents = {
        name: value.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        for name, value in zip(names, inputs, strict=True)
    }
    contents |= {"model.pte": pte.buffer, "input_list.txt": f"{' '.join(names)}\n".encode()}
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in contents]


def _execute(device: AdbClient, folder: str, libraries: str, warm_up: int, iterations: int) -> None:
    flags = {
        "model_path": "model.pte",
        "input_list_path": "input_list.txt",
        "output_folder_path": "outputs",
        "performance_output_path": "outputs/speed.txt",
        "warm_up": warm_up,
        "iteration": iterations,
    }
    paths = [f"{name}={libraries}" for name in ("LD_LIBRARY_PATH", "ADSP_LIBRARY_PATH")]
    runner = [
        "env",
        *paths,
        f"{libraries}/{android_files.RUNNER}",
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    status, text = device.attempt("shell", f"cd {shlex.quote(folder)} && {shlex.join(runner)}")
    if status:
        raise DeviceError(
            f"The runner crashed on {device.serial} with status {status}: "
            f"{last_lines(text) or 'it printed nothing'}. `adb logcat` has more.",
            text,
        )


def _read_results(folder: Path, slots: list[Slot], iterations: int) -> Outputs:
    """The runner can exit with 0 and still have written nothing."""
    values = []
    for index, slot in enumerate(slots):
        file = folder / f"output_0_{index}.raw"
        if not file.is_file():
            raise DeviceError(
                f"The runner ended well but did not write output {index}. Check that it was built from ExecuTorch 1.6."
            )
        if len(data := file.read_bytes()) != slot.size:
            raise DeviceError(
                f"Output {index} has {len(data)} bytes, and {slot} needs {slot.size}. The device's disk may be full."
            )
        values.append(slot.from_bytes(data))
    try:
        return Outputs(
            values, float((folder / "speed.txt").read_text()) / iterations
        )  # the runner sums over iterations
    except (OSError, ValueError):
        raise DeviceError("The runner wrote its outputs but no timing. The device's disk may be full.") from None
