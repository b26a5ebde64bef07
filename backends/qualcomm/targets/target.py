"""What every target offers."""

from collections.abc import Iterable, Sequence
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
Job = tuple[Pte, Sequence[Tensor]]


@runtime_checkable
class Target(Protocol):
    name: str

    def soc(self) -> str | None:
        """The chip to compile for, or None if any will do."""

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs: ...

    def run_many(self, jobs: Sequence[Job]) -> list[Outputs | Exception]:
        """A job that fails gives its error in place of outputs."""
        results: list[Outputs | Exception] = []
        for pte, inputs in jobs:
            try:
                results.append(self.run(pte, inputs))
            except QnnPassesError as error:
                results.append(error)
        return results
