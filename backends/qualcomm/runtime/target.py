"""What every target offers."""

import abc
import collections
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

from torch import Tensor

from .._passes.internals import register_list_type
from .pte import Pte


class Outputs(list[Any]):
    """The flat outputs of one run. Only a device gives `latency_ms`, and only AI Hub a `profile`."""

    def __init__(self, values: Iterable[Any] = (), latency_ms: float | None = None, profile: Any = None) -> None:
        super().__init__(values)
        self.latency_ms, self.profile = latency_ms, profile


register_list_type(Outputs)
_BATCH = 64
PteCall = tuple[Pte, Sequence[Tensor]]


def batches(calls: Iterable[PteCall]) -> Iterator[tuple[Pte, list[Sequence[Tensor]]]]:
    """Groups consecutive calls of one method. A method with no state gets batches that are small enough for
    one push.
    """
    for _, group in itertools.groupby(calls, lambda call: call[0].method):
        for pte, first in group:
            more = itertools.islice(group, None if pte.has_state else _BATCH - 1)  # noqa: B031 (takes the next ones)
            yield pte, [first, *(inputs for _, inputs in more)]


class Runner(Protocol):
    """A loaded program, which keeps its state."""

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        """Runs one method on flat inputs."""

    def reset(self) -> None:
        """Goes back to the initial state."""

    def close(self) -> None:
        """Unloads the program."""


class Target(abc.ABC):
    """Where a .pte runs. The flags say what it can load, and whether its methods see each other's state."""

    name: ClassVar[str]
    chip: str | None = None  # where the target can be any
    loads_shared_weights: ClassVar = False
    takes_int64: ClassVar = True
    takes_dynamic_shapes: ClassVar = False
    shares_state: ClassVar = False

    def soc(self) -> str | None:
        """Returns the chip to compile for, or None if any will do."""
        return self.chip

    @abc.abstractmethod
    def run_calls(self, calls: Iterable[PteCall]) -> Generator[Outputs, None, None]:
        """Runs calls of one file in order, each from the state that the last one left."""

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        """Runs one call from the initial state."""
        (outputs,) = self.run_calls([(pte, inputs)])
        return outputs

    def for_each_chip(self, pte: Pte) -> Sequence["Target"]:
        """Returns targets that together run all parts of the file that this one can. A device runs only its own."""
        return [self]

    def open(self, pte: Pte) -> Runner:
        """Loads the program. By default each run replays the earlier calls to reach their state."""
        return _Replay(self, pte)


class _Replay(Runner):
    """For a target that cannot stay loaded: it reaches the state by running all the earlier calls again."""

    def __init__(self, target: Target, pte: Pte) -> None:
        self._target, self._pte, self._calls = target, pte, list[PteCall]()

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        if not (pte := self._pte.of(method)).has_state:
            return self._target.run(pte, inputs)
        (last,) = collections.deque(self._target.run_calls([*self._calls, (pte, inputs)]), 1)
        self._calls.append((pte, inputs))
        return last

    def reset(self) -> None:
        self._calls.clear()

    close = reset
