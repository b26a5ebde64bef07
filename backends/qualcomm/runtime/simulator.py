"""Qualcomm's x86 HTP simulator."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.runtime import Runtime
from torch import Tensor

from .. import sdk
from .._passes.internals import tree_map_only
from ..core.chips import htp_arch
from ..errors import QnnPassesError
from ..support import progress
from ..support.isolation import Worker
from .pte import Pte
from .target import Outputs, PteCall, Runner, Target


@dataclass
class Simulator(Target):
    """A target: Qualcomm's x86 simulator. It gives the HTP's numbers, and reports no time.

    Args:
        timeout: Seconds that one run may take.
        verbose: Shows QNN's log.
        chip: Whose part to run, in a file for several chips. None means the oldest.
    """

    timeout: float = 1800
    verbose: bool = False
    chip: str | None = None
    name, shares_state, takes_dynamic_shapes = "simulator", True, True

    def for_each_chip(self, pte: Pte) -> Sequence[Target]:
        """Returns one simulator for each HTP architecture in the file."""
        socs = [soc for method in pte.methods for soc in pte.of(method).socs]
        return [replace(self, chip=soc) for soc in {htp_arch(soc): soc for soc in socs}.values()] or [self]

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        """Runs one call from the initial state."""
        with contextlib.closing(_Loaded(self, pte, pte.methods if pte.has_state else [pte.method])) as runner:
            return runner.run(pte.method, inputs)

    def run_calls(self, calls: Iterable[PteCall]) -> Generator[Outputs, None, None]:
        """Runs calls in order in one child process."""
        with contextlib.ExitStack() as stack:
            runner = None
            for pte, inputs in calls:
                runner = runner or stack.enter_context(contextlib.closing(self.open(pte)))
                yield runner.run(pte.method, inputs)

    def open(self, pte: Pte) -> Runner:
        """Loads all methods in a child process."""
        return _Loaded(self, pte, pte.methods)


class _Loaded(Runner):
    """A program in a child process. All `methods` are loaded before any runs, as loading one resets the state."""

    def __init__(self, simulator: Simulator, pte: Pte, methods: Sequence[str]) -> None:
        sdk.require()
        for method in methods:
            _check(pte.of(method))
        loaded: dict[str, Any] = {}
        self._pte, buffer = pte, pte.buffer_for(simulator.chip)

        def answer(call: tuple[str, list[Any]] | None) -> list[Any]:
            if call:
                return tree_map_only(Tensor, torch.clone, list(loaded[call[0]].execute(call[1])))
            loaded.clear()
            program = Runtime.get().load_program(buffer)
            loaded.update({name: program.load_method(name) for name in methods})
            return []

        self._worker = Worker(answer, "The simulator", simulator.timeout, simulator.verbose)
        try:
            self.reset()
        except BaseException:
            self.close()
            raise

    def _ask(self, call: tuple[str, list[Any]] | None) -> Outputs:
        if not self._worker.is_open:
            raise QnnPassesError("The session ended when its simulator stopped, and its state is lost. Open a new one.")
        return Outputs(self._worker.ask(call)[0])

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        self._pte.of(method).check_inputs(inputs)
        with progress.stage("Running on the simulator"):
            return self._ask((method, list(inputs)))

    def reset(self) -> None:
        self._ask(None)

    def close(self) -> None:
        self._worker.close()


def _check(pte: Pte) -> None:
    if missing := pte.missing_kernels:
        raise QnnPassesError(
            f"The program needs CPU kernels that this ExecuTorch runtime lacks: {', '.join(missing)}. "
            "The report says why they are not on the HTP."
        )
    if pte.shares_weights:
        raise QnnPassesError(
            "The methods or chips of this .pte share their weights, which only a device can load. Run it "
            "through `lowered.session()`, or lower it again with share_weights=False (--no-share-weights)."
        )
