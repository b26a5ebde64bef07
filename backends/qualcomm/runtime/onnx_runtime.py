"""The same binaries through ONNX Runtime's QNN provider."""

import contextlib
import functools
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import DeviceError
from ..support import progress
from ..support.isolation import Worker
from . import run_onnx
from .onnx_model import onnx_model
from .pte import Pte
from .target import Outputs, PteCall, Target


@dataclass
class OnnxRuntime(Target):
    """A target: ONNX Runtime's QNN provider. On x86-64 that is Qualcomm's simulator, so it reports no time.

    Args:
        timeout: Seconds that one run may take.
        verbose: Shows QNN's log.
    """

    timeout: float = 1800
    verbose: bool = False
    name = "onnxruntime"

    def run_calls(self, calls: Iterable[PteCall]) -> Generator[Outputs, None, None]:
        """Runs each method as an ONNX model, in a child process."""
        with contextlib.ExitStack() as stack:
            workers: dict[str, Worker] = {}
            for pte, inputs in calls:
                if pte.method not in workers:
                    workers[pte.method] = stack.enter_context(contextlib.closing(self._load(pte)))
                pte.check_inputs(inputs)
                with progress.stage("Running on ONNX Runtime"):
                    arrays, _ = workers[pte.method].ask([value.detach().numpy() for value in inputs])
                yield Outputs(map(torch.from_numpy, arrays))

    def _load(self, pte: Pte) -> Worker:
        model = onnx_model(pte, next(iter(pte.socs), ""))
        session = functools.cache(lambda: run_onnx.open_session(model))

        def answer(inputs: list[Any]) -> list[Any]:
            try:
                return run_onnx.run(session(), inputs)
            except ImportError as error:
                raise DeviceError(f"This target needs the package onnxruntime-qnn ({error}).") from None

        return Worker(answer, "ONNX Runtime", self.timeout, self.verbose)
