"""What every target offers."""

import collections
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from .._passes.internals import register_list_type
from ..errors import DeviceError, QnnPassesError
from .pte import Pte


class Outputs(list[Any]):
    """The flat outputs of one run.

    `latency_ms` comes from a device and is None on the simulator; `profile` from AI Hub.
    """

    def __init__(
        self, values: Iterable[Any] = (), latency_ms: float | None = None, profile: dict[str, Any] | None = None
    ) -> None:
        super().__init__(values)
        self.latency_ms, self.profile = latency_ms, profile


register_list_type(Outputs)
Job = tuple[Pte, Sequence[Tensor]]


class Runner(Protocol):
    """A loaded file. Each `pte` is one of its methods."""

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Target(Protocol):
    name: str

    def soc(self) -> str | None:
        """The chip to compile for, or None if any will do."""

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        """From the first state."""

    def run_calls(self, calls: Iterable[Job]) -> Generator[Outputs, None, None]:
        """Of one file and in order, each from the state that the last one left."""
        for index, (pte, inputs) in enumerate(calls):
            if index and pte.has_state:
                raise DeviceError(f"The target {self.name} keeps no state from one run to the next. Use adb.")
            yield self.run(pte, inputs)

    def open(self, pte: Pte) -> Runner:
        return _Replay(self)

    def run_many(self, jobs: Sequence[Job]) -> list[Outputs | Exception]:
        """A job that fails gives its error in place of outputs."""
        results: list[Outputs | Exception] = []
        for pte, inputs in jobs:
            try:
                results.append(self.run(pte, inputs))
            except QnnPassesError as error:
                results.append(error)
        return results


class _Replay(Runner):
    """For a target that cannot stay loaded: it reaches the state by running all the earlier calls again."""

    def __init__(self, target: Target) -> None:
        self._target, self._calls = target, list[Job]()

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        if not pte.has_state:
            return self._target.run(pte, inputs)
        (last,) = collections.deque(self._target.run_calls([*self._calls, (pte, inputs)]), 1)
        self._calls.append((pte, inputs))
        return last

    def reset(self) -> None:
        self._calls.clear()

    close = reset
