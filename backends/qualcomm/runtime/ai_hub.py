"""A device in Qualcomm AI Hub's farm."""

import contextlib
import itertools
import re
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

from ..core.chips import SOCS
from ..errors import DeviceError, QnnPassesError, RunFailed, unknown_name
from ..support import progress
from .context_binary import calls_of, place_of, require_only_delegates
from .pte import Pte, Slot
from .target import Outputs, PteCall, Target, batches

InputLists = Sequence[Sequence[Any]]
_FIRST_POLL, _LONGEST_POLL = 0.25, 10.0  # seconds
_CONFIGURE = "Run `qai-hub configure --api_token TOKEN`."


@dataclass(frozen=True)
class _Binary:
    """A context binary, and how its tensors map to the program's.

    `inputs` maps a tensor's name to the program's input and its shape. `outputs` names each output of the program.
    """

    data: bytes
    inputs: dict[str, tuple[int, tuple[int, ...]]]
    outputs: list[str]
    output_order: list[str]


@dataclass
class AiHub(Target):
    """A target: a device at Qualcomm AI Hub. The compiled binary and the inputs are uploaded.

    Args:
        device: Its name, as `qai-hub list-devices` shows it, in any letter case.
        client: A `qai_hub.Client`. None means the one that `qai-hub configure` set up.
        timeout: Seconds that one job may take.
    """

    device: str
    client: Any = None
    timeout: float = 3600
    name, takes_int64 = "aihub", False

    def soc(self) -> str:
        """Asks AI Hub for the device's chip."""
        with self._plain_errors():
            return _soc(self._find_device())

    def run_calls(self, calls: Iterable[PteCall]) -> Generator[Outputs, None, None]:
        """Submits consecutive calls of one method as one job."""
        for pte, samples in batches(calls):
            deadline = time.monotonic() + self.timeout
            with progress.stage(f"Running on {self.device}"), self._plain_errors():
                binary, job = self._submit(pte, samples, deadline)
                try:
                    outputs = _collect(job, pte, samples, binary, deadline)
                except KeyboardInterrupt as interrupt:
                    interrupt.add_note(f"This job goes on at AI Hub: {job.url}")
                    raise
            yield from outputs

    def _submit(self, pte: Pte, samples: InputLists, deadline: float) -> tuple[_Binary, Any]:
        from qai_hub.client import RateLimitedError

        samples = [[_narrowed(*pair) for pair in itertools.zip_longest(sample, pte.inputs)] for sample in samples]
        for sample in samples:
            pte.check_inputs(sample)
        pte.tensor_slots("AI Hub")
        device = self._find_device()
        pte.require_soc(soc := _soc(device), f"AI Hub's {device.name}")
        binary = _only_binary(pte, soc)
        options = f"--qairt_version {self._runtime_version(pte)}"
        with tempfile.TemporaryDirectory(prefix="qnn_passes-") as folder:
            file = Path(folder, "forward.bin")  # the extension tells Hub the format
            file.write_bytes(binary.data)
            model = self.client.upload_model(str(file))
        columns = {name: [sample[index] for sample in samples] for name, (index, _) in binary.inputs.items()}
        arrays = {name: [x.numpy().reshape(binary.inputs[name][1]) for x in column] for name, column in columns.items()}
        given = model, device, self.client.upload_dataset(arrays)
        for _ in _polls(deadline):
            with contextlib.suppress(RateLimitedError):
                return binary, self.client.submit_inference_job(*given, name="qnn_passes", options=options, retry=False)
        way_out = "Wait for your other jobs to end, or raise `timeout`."
        raise DeviceError(f"AI Hub's rate limit did not lift in {self.timeout:g} s. {way_out}")

    def _find_device(self) -> Any:
        if self.client is None:
            import qai_hub  # slow to import, and few runs need it

            require_configuration()
            self.client = qai_hub.Client()
            self.client.set_verbose(False)
        devices = {
            device.name.lower(): device for device in self.client.get_devices() if "framework:qnn" in device.attributes
        }
        if self.device.lower() not in devices:
            names = [device.name for device in devices.values()]
            hint = "`qai-hub list-devices` shows those that run QNN."
            raise DeviceError(str(unknown_name("AI Hub device", self.device, names, hint)))
        return devices[self.device.lower()]

    def _runtime_version(self, pte: Pte) -> str:
        """Returns AI Hub's oldest QNN runtime that can load the binary."""
        offered = [
            framework.api_version for framework in self.client.get_frameworks() if framework.name.upper() == "QAIRT"
        ]
        need = pte.qnn_version or (0, 0)
        versions = {tuple(map(int, re.findall(r"\d+", name)[:2])): name for name in sorted(offered, reverse=True)}
        if not (able := [numbers for numbers in versions if numbers >= need]):
            raise DeviceError(
                f"The program was compiled by QNN {need[0]}.{need[1]}, and AI Hub offers only "
                f"{', '.join(offered) or 'other runtimes'}. "
                "Install the onnxruntime-qnn of one of those versions (docs/android.md), and lower it again."
            )
        return versions[min(able)]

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
                raise DeviceError(f"AI Hub's configuration cannot be read. {_CONFIGURE}") from None
            words = re.sub(r"[\s─-╿]+", " ", text).strip()
            raise DeviceError(f"AI Hub failed: {words[:400]}") from None


def require_configuration() -> None:
    """Raises unless AI Hub's client is configured. It does not contact AI Hub."""
    from qai_hub.api_utils import get_config_path

    if not Path(get_config_path()).is_file():
        raise DeviceError(f"AI Hub is not configured. {_CONFIGURE}")


def _soc(device: Any) -> str:
    """Returns the chip by its `soc-model`, which is QNN's number. Chipset names follow marketing, as in IQ-9075."""
    numbers = [
        attribute.removeprefix("soc-model:") for attribute in device.attributes if attribute.startswith("soc-model:")
    ]
    chips = [
        attribute.removeprefix("chipset:").upper()
        for attribute in device.attributes
        if attribute.startswith("chipset:")
    ]
    by_name = [name for name in SOCS for chip in chips if chip.removeprefix("QUALCOMM-").startswith(name)]
    known = [name for name in SOCS if str(QcomChipset[name].value) in numbers] if numbers else by_name
    if not known:
        chipset = ", ".join(chips).lower()
        raise DeviceError(f"AI Hub's {device.name} has the chipset {chipset}, which ExecuTorch does not know.")
    return known[0]


def _only_binary(pte: Pte, soc: str) -> _Binary:
    """Returns the binary for that chip. It refuses a method that is more than one call of one delegate."""
    require_only_delegates(pte, "AI Hub")
    if (count := len(pte.plan.delegates)) != 1:
        raise DeviceError(f"AI Hub runs one QNN context binary, and this program has {count} delegates. Use adb.")
    ((graph, values),), plan = calls_of(pte, soc), pte.plan
    places = {name: place_of(plan, index) for name, index in values.items()}
    inputs, outputs = ([place_of(plan, index) for index in side] for side in (plan.inputs, plan.outputs))
    by_place = {places[name]: name for name in graph.outputs}
    if any(places[name] not in inputs for name in graph.inputs) or not by_place.keys() >= set(outputs):
        raise DeviceError("AI Hub runs only the delegate, and this program returns an input or a constant. Use adb.")
    mapped = {name: (inputs.index(places[name]), shape) for name, shape in graph.inputs.items()}
    if wide := [index for index, _ in mapped.values() if getattr(pte.inputs[index], "dtype", None) == torch.int64]:
        raise DeviceError(
            f"Input {wide[0]} is int64, which AI Hub is not known to pass to a context binary. Use `lowered.run`, "
            "which sends a build with int32, or lower the model with `ids.int()`."
        )
    return _Binary(graph.data, mapped, [by_place[place] for place in outputs], list(graph.outputs))


def _narrowed(value: Any, slot: Slot | None) -> Any:
    return value.int() if slot and (getattr(value, "dtype", None), slot.dtype) == (torch.int64, torch.int32) else value


def _polls(deadline: float) -> Iterator[None]:
    pause = _FIRST_POLL
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_POLL)
        progress.refresh()
        yield


def _match(theirs: list[str], ours: list[str]) -> dict[str, str]:
    """Pairs AI Hub's tensor names with ours by their letters and digits, or else by order. Hub may respell them."""
    if len(theirs) != len(ours):
        raise DeviceError(f"AI Hub speaks of the tensors {theirs}, and the program has {ours}.")
    plain = {re.sub(r"[\W_]", "", name): name for name in ours}
    found = [plain.get(re.sub(r"[\W_]", "", name)) for name in theirs]
    return dict(zip(theirs, ours if None in found or len(plain) < len(ours) else map(str, found), strict=True))


def _casts_safely(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast to `dtype` is safe. Hub may change a width, but floats for integers would be dequantized."""
    if tensor.is_floating_point() or dtype.is_floating_point:
        return tensor.is_floating_point() and dtype.is_floating_point
    return tensor.to(dtype).long().equal(tensor.long())


def _collect(job: Any, pte: Pte, samples: InputLists, binary: _Binary, deadline: float) -> list[Outputs]:
    if not any(job.get_status().finished for _ in _polls(deadline)):
        raise DeviceError(f"The AI Hub job did not finish in time, and goes on at {job.url}. Raise `timeout`.")
    if not (status := job.get_status()).success:
        raise RunFailed(f"The AI Hub job failed: {status.message}. See {job.url}")
    data = job.download_output_data() or {}
    arrays = {output: data[name] for name, output in _match(list(data), binary.output_order).items()}
    columns = []
    for name, slot in zip(binary.outputs, pte.tensor_slots("AI Hub")[1], strict=True):
        if [array.size * slot.dtype.itemsize for array in arrays[name]] != [slot.size] * len(samples):
            shapes = [array.shape for array in arrays[name]]
            raise DeviceError(f"AI Hub returned {name} with the shapes {shapes}, where {slot} was due. See {job.url}")
        tensors = [torch.from_numpy(np.array(array)) for array in arrays[name]]
        if other := next((tensor.dtype for tensor in tensors if not _casts_safely(tensor, slot.dtype)), None):
            raise DeviceError(f"AI Hub returned {name} as {other}, where {slot} was due. See {job.url}")
        columns.append([tensor.to(slot.dtype).reshape(slot.shape) for tensor in tensors])
    profile = job.download_profile()
    summary = profile.get("execution_summary", {})
    latency, peak = summary.get("estimated_inference_time"), summary.get("estimated_inference_peak_memory")
    details = {"url": job.url, "peak_memory_bytes": peak, "layers": profile.get("execution_detail", [])}
    return [Outputs(row, latency / 1000 if latency else None, details) for row in zip(*columns, strict=True)]
