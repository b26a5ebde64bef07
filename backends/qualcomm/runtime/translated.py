"""Lets the model's own tensors go in and out of a file that has an app's formats."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from .pte import Pte
from .target import Job, Outputs, Runner, Target


class Translated(Target):
    def __init__(self, target: Target) -> None:
        self._target, self.name = target, target.name

    def soc(self) -> str | None:
        return self._target.soc()

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        return _decoded(pte, self._target.run(pte, _encoded(pte, inputs)))

    def run_calls(self, calls: Iterable[Job]) -> Generator[Outputs, None, None]:
        calls, ahead = itertools.tee(calls)
        with contextlib.closing(self._target.run_calls((pte, _encoded(pte, each)) for pte, each in ahead)) as results:
            for (pte, _), outputs in zip(calls, results, strict=True):
                yield _decoded(pte, outputs)

    def open(self, pte: Pte) -> Runner:
        return _Runner(self._target.open(pte))


class _Runner(Runner):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, pte: Pte, inputs: Sequence[Any]) -> Outputs:
        return _decoded(pte, self._runner.run(pte, _encoded(pte, inputs)))

    def reset(self) -> None:
        self._runner.reset()

    def close(self) -> None:
        self._runner.close()


def _encoded(pte: Pte, inputs: Sequence[Any]) -> list[Any]:
    formats = pte.formats.inputs
    return [formats[index].encode(each) if index in formats else each for index, each in enumerate(inputs)]


def _decoded(pte: Pte, outputs: Outputs) -> Outputs:
    for index, each in pte.formats.outputs.items():
        outputs[index] = each.decode(outputs[index])
    return outputs
