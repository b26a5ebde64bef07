"""What every target offers."""

import collections
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from .._passes.internals import register_list_type
from ..errors import QnnPassesError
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
_BATCH = 64
Job = tuple[Pte, Sequence[Tensor]]


def batches(calls: Iterable[Job]) -> Iterator[tuple[Pte, list[Sequence[Tensor]]]]:
    """Calls in a row of one method. With no state to keep, a batch is small enough for one push."""
    for _, group in itertools.groupby(calls, lambda each: each[0].method):
        for pte, first in group:
            more = itertools.islice(group, None if pte.has_state else _BATCH - 1)  # noqa: B031 (takes the next ones)
            yield pte, [first, *(inputs for _, inputs in more)]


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
        for pte, inputs in calls:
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
