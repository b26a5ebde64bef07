"""A device in Qualcomm AI Hub's farm."""

import contextlib
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import progress
from ..errors import DeviceError, QnnPassesError, unknown_name
from ..options import SOCS
from .context_binary import ContextBinary, extract
from .pte import Pte
from .target import Job, Outputs, Target

_FIRST_POLL, _LONGEST_POLL = 0.25, 10.0  # seconds


@dataclass
class AiHub(Target):
    """`client` is a `qai_hub.Client`; by default the one that `qai-hub configure` set up.

    `timeout` covers a batch of jobs.
    """

    device: str
    client: Any = None
    timeout: float = 3600
    name = "aihub"

    def soc(self) -> str:
        with self._plain_errors():
            return _soc(self._find_device())

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        (result,) = self.run_many([(pte, inputs)])
        if isinstance(result, Exception):
            raise result
        return result

    def run_many(self, jobs: Sequence[Job]) -> list[Outputs | Exception]:
        """Submits every job before it waits for any, so that the farm runs them side by side."""
        deadline, submitted = time.monotonic() + self.timeout, []
        results: dict[int, Outputs | Exception] = {}
        try:
            with progress.stage(f"Running on {self.device}", 2 * len(jobs)) as advance:
                for index, (pte, inputs) in enumerate(jobs):
                    with self._recording(results, index):
                        pte.check_inputs(inputs)
                        pte.tensor_slots("AI Hub")
                        binary = extract(pte)
                        submitted.append((index, binary, self._submit(pte, binary, inputs, deadline)))
                    advance()
                for index, binary, job in submitted:
                    with self._recording(results, index):
                        results[index] = _collect(job, jobs[index][0], binary, deadline)
                    advance()
        except KeyboardInterrupt as interrupt:
            for index, _, job in submitted:
                if index not in results:
                    interrupt.add_note(f"This job goes on at AI Hub: {job.url}")
            raise
        return [results[index] for index in range(len(jobs))]

    def _submit(self, pte: Pte, binary: ContextBinary, inputs: Sequence[Any], deadline: float) -> Any:
        from qai_hub.client import RateLimitedError

        device = self._find_device()
        pte.require_soc(_soc(device), f"AI Hub's {device.name}")
        options = f"--qairt_version {self._runtime_version(pte)}"
        with tempfile.TemporaryDirectory(prefix="qnn_passes-") as folder:
            file = Path(folder, "forward.bin")  # the extension tells Hub the format
            file.write_bytes(binary.data)
            model = self.client.upload_model(str(file))
        listed = [each.name for specs in (model.input_spec or {}).values() for each in specs]
        names = listed if len(listed) == len(binary.inputs) else list(binary.inputs)
        own = _match(names, list(binary.inputs))
        arrays = {
            name: [inputs[binary.inputs[own[name]][0]].numpy().reshape(binary.inputs[own[name]][1])] for name in names
        }
        dataset = self.client.upload_dataset(arrays)
        for _ in _polls(deadline):
            with contextlib.suppress(RateLimitedError):
                return self.client.submit_inference_job(
                    model, device, dataset, name="qnn_passes", options=options, retry=False
                )
        raise DeviceError(
            f"AI Hub's rate limit did not lift in {self.timeout:g} s. Wait for your other jobs to end, or "
            "raise `timeout`."
        )

    def _find_device(self) -> Any:
        if self.client is None:
            import qai_hub  # slow to import, and few runs need it

            require_configuration()
            self.client = qai_hub.Client()
            self.client.set_verbose(False)
        devices = {each.name.lower(): each for each in self.client.get_devices() if "framework:qnn" in each.attributes}
        if self.device.lower() not in devices:
            names = [each.name for each in devices.values()]
            raise DeviceError(
                str(
                    unknown_name(
                        "AI Hub device", self.device, names, "`qai-hub list-devices` shows those that run QNN."
                    )
                )
            )
        return devices[self.device.lower()]

    def _runtime_version(self, pte: Pte) -> str:
        """The oldest that can load the binary."""
        offered = [each.api_version for each in self.client.get_frameworks() if each.name.upper() == "QAIRT"]
        need = pte.qnn_version or (0, 0)
        able = sorted(
            (numbers, name) for name in offered if (numbers := tuple(map(int, re.findall(r"\d+", name)[:2]))) >= need
        )
        if not able:
            raise DeviceError(
                f"The program was compiled by QNN {need[0]}.{need[1]}, and AI Hub offers only "
                f"{', '.join(offered) or 'other runtimes'}. "
                "Set QNN_SDK_ROOT to an SDK of one of those versions and lower it again."
            )
        return able[0][1]

    @contextlib.contextmanager
    def _recording(self, results: dict[int, Outputs | Exception], index: int) -> Iterator[None]:
        try:
            with self._plain_errors():
                yield
        except QnnPassesError as error:
            results[index] = error

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except QnnPassesError:
            raise
        except Exception as error:
            # A server may echo the request, and a parser the line of the file, so the token is taken out.
            try:
                text = str(error).replace(self.client.config.api_token, "[token]")
            except Exception:
                raise DeviceError(
                    "AI Hub's configuration cannot be read. Run `qai-hub configure --api_token TOKEN`."
                ) from None
            words = re.sub(r"[\s─-╿]+", " ", text).strip()
            raise DeviceError(f"AI Hub failed: {words[:400]}") from None


def require_configuration() -> None:
    """Without contacting Hub."""
    from qai_hub.api_utils import get_config_path

    if not Path(get_config_path()).is_file():
        raise DeviceError("AI Hub is not configured. Run `qai-hub configure --api_token TOKEN`.")


def _soc(device: Any) -> str:
    chips = [each.removeprefix("chipset:").upper() for each in device.attributes if each.startswith("chipset:")]
    known = [name for name in SOCS for chip in chips if chip.removeprefix("QUALCOMM-").startswith(name)]
    if not known:
        raise DeviceError(
            f"AI Hub's {device.name} has the chipset {', '.join(chips).lower()}, which ExecuTorch does not know."
        )
    return known[0]


def _polls(deadline: float) -> Iterator[None]:
    pause = _FIRST_POLL
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_POLL)
        progress.refresh()
        yield


def _match(theirs: list[str], ours: list[str]) -> dict[str, str]:
    """Hub may respell names, or number them. They pair by their letters and digits, and failing that by order."""
    if len(theirs) != len(ours):
        raise DeviceError(f"AI Hub speaks of the tensors {theirs}, and the program has {ours}.")
    plain = {re.sub(r"[\W_]", "", name): name for name in ours}
    found = [plain.get(re.sub(r"[\W_]", "", name)) for name in theirs]
    return dict(zip(theirs, ours if None in found or len(plain) < len(ours) else map(str, found), strict=True))


def _collect(job: Any, pte: Pte, binary: ContextBinary, deadline: float) -> Outputs:
    if not any(job.get_status().finished for _ in _polls(deadline)):
        raise DeviceError(
            f"The AI Hub job did not finish in time, and goes on at {job.url}. Raise `timeout` to wait longer."
        )
    if not (status := job.get_status()).success:
        raise DeviceError(f"The AI Hub job failed: {status.message}. See {job.url}")
    data = job.download_output_data() or {}
    arrays = {own: np.array(data[name][0]) for name, own in _match(list(data), binary.output_order).items()}
    values = []
    for name, slot in zip(binary.outputs, pte.tensor_slots("AI Hub")[1], strict=True):
        if arrays[name].size * slot.dtype.itemsize != slot.size:
            raise DeviceError(
                f"AI Hub returned {name} with shape {arrays[name].shape}, where {slot} was due. See {job.url}"
            )
        values.append(torch.from_numpy(arrays[name]).to(slot.dtype).reshape(slot.shape))
    profile = job.download_profile()
    summary = profile.get("execution_summary", {})
    microseconds = summary.get("estimated_inference_time")
    details = {
        "url": job.url,
        "peak_memory_bytes": summary.get("estimated_inference_peak_memory"),
        "layers": profile.get("execution_detail", []),
    }
    return Outputs(values, microseconds / 1000 if microseconds else None, details)
