"""A program on a target, called with the model's own tensors whatever formats its file has."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..capture.calls import MethodCall
from ..core.formats import Format, converted
from ..core.language import CHUNK, without_padding
from .pte import Pte
from .target import Outputs, PteCall, Runner, Target


@dataclass(frozen=True)
class Executable:
    """A .pte on a target. With `is_stand_in` it is an equivalent build, as the target cannot load the real file."""

    target: Target
    pte: Pte
    is_stand_in: bool = False

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        """Runs one call from the initial state."""
        return self.decoded(method, self.target.run(*self.encoded(method, inputs)))

    def run_calls(self, calls: Iterable[MethodCall]) -> Generator[Outputs, None, None]:
        """Runs calls in order, each from the state that the last one left."""
        calls, ahead = itertools.tee(calls)
        with contextlib.closing(self.target.run_calls(itertools.starmap(self.encoded, ahead))) as results:
            for (method, _), outputs in zip(calls, results, strict=True):
                yield self.decoded(method, outputs)

    def open(self) -> Runner:
        """Loads the program, which then keeps its state."""
        return _Translating(self, self.target.open(self.pte))

    def encoded(self, method: str, inputs: Sequence[Any]) -> PteCall:
        """Converts the model's inputs to the file's formats."""
        inputs = without_padding(inputs) if method == CHUNK and self.pte.takes_prompts else inputs
        return (pte := self.pte.of(method)), converted(inputs, pte.formats.inputs, Format.encode)

    def decoded(self, method: str, outputs: Outputs) -> Outputs:
        """Converts the file's outputs to the model's tensors, in place."""
        outputs[:] = converted(outputs, self.pte.of(method).formats.outputs, Format.decode)
        return outputs


class _Translating:
    def __init__(self, executable: Executable, runner: Runner) -> None:
        self._executable, self._runner, self.reset, self.close = executable, runner, runner.reset, runner.close

    def run(self, method: str, inputs: Sequence[Any]) -> Outputs:
        pte, encoded = self._executable.encoded(method, inputs)
        return self._executable.decoded(method, self._runner.run(pte.method, encoded))
