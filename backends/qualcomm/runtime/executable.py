"""A program on a target, called with the model's own tensors whatever formats its file has."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..capture.calls import Call
from ..core.formats import Format, converted
from ..core.language import CHUNK, without_padding
from .pte import Pte
from .target import Job, Outputs, Runner, Target


@dataclass(frozen=True)
class Executable:
    """With `is_stand_in` the file is not the one that ships, which the target cannot load."""

    target: Target
    pte: Pte
    is_stand_in: bool = False

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        """From the first state."""
        return self.decoded(method, self.target.run(*self.encoded(method, inputs)))

    def run_calls(self, calls: Iterable[Call]) -> Generator[Outputs, None, None]:
        calls, ahead = itertools.tee(calls)
        with contextlib.closing(self.target.run_calls(itertools.starmap(self.encoded, ahead))) as results:
            for (method, _), outputs in zip(calls, results, strict=True):
                yield self.decoded(method, outputs)

    def open(self) -> Runner:
        return _Translating(self, self.target.open(self.pte))

    def encoded(self, method: str, inputs: Sequence[Any]) -> Job:
        inputs = without_padding(inputs) if method == CHUNK and self.pte.takes_prompts else inputs
        return (pte := self.pte.of(method)), converted(inputs, pte.formats.inputs, Format.encode)

    def decoded(self, method: str, outputs: Outputs) -> Outputs:
        outputs[:] = converted(outputs, self.pte.of(method).formats.outputs, Format.decode)
        return outputs


class _Translating:
    def __init__(self, executable: Executable, runner: Runner) -> None:
        self._executable, self._runner, self.reset, self.close = executable, runner, runner.reset, runner.close

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        pte, encoded = self._executable.encoded(method, inputs)
        return self._executable.decoded(method, self._runner.run(pte.method, encoded))
