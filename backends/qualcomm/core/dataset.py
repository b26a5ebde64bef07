"""Which calls calibrate a program, and which judge it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ..capture.calls import MethodCall, checked_calls, checked_method
from ..capture.evaluate import evaluate
from ..capture.program import Program, resized
from ..capture.samples import Samples
from ..errors import QnnPassesError

_SPREAD, _IN_A_ROW, _HELD_OUT = 3, 16, 16  # calibration samples that judge, at most: stateless, with state, in a search
_OBSERVED = 8  # of calibration and of samples


class Dataset:
    """The user's `calibration` and `samples`. Each sequence of a list starts from the first state."""

    def __init__(self, program: Program, calibration: Any = None, samples: Any = None, method: Any = None) -> None:
        self._program, self._method = program, method and checked_method(program.methods, method)
        self.calibration = self._read(calibration, "calibration")
        self.samples = self._read(samples, "samples")

    def _read(self, given: Any, name: str) -> Samples:
        return Samples.of(() if given is None else checked_calls(self._program.methods, given, name, self._method))

    def _examples(self, reached: Iterable[str] = ()) -> list[MethodCall]:
        wanted = {self._method} if self._method else self._program.methods.keys()
        return [(name, method.inputs) for name, method in self._program.methods.items() if name in wanted - {*reached}]

    @property
    def can_calibrate(self) -> bool:
        """Whether every method has calibration samples, or can take those of another shape."""
        return bool(self.calibration) and (self._program.by_shape or not self._examples(self.calibration.methods))

    def require_calibration(self) -> None:
        """Raises unless every method can be calibrated."""
        if not self.can_calibrate:
            whose = f" for the method {self._examples(self.calibration.methods)[0][0]}" * bool(self.calibration)
            raise QnnPassesError(
                f"Integers need `calibration` (--calibration){whose}: a dozen real inputs or more, from which their "
                "ranges come. With the ranges of one example, other inputs come out wrong."
            )

    def for_calibration(self, held_out: Iterable[int]) -> Samples:
        """Returns the samples to calibrate on. A shape with none gets the others, tiled or cut. With none at all, the
        examples serve.
        """
        given = self.calibration.without(held_out)
        if not (lacking := self._examples(given.methods)):
            return given
        added = _resized(given, lacking) if given and self._program.by_shape else lacking
        return Samples.of(itertools.chain(given.calls(), added))

    def for_ranges(self, method: str) -> list[Iterable[list[Any]]]:
        """The inputs from which the rules learn how large a method's values get."""
        given = (samples.of_method(method).spread(_OBSERVED) for samples in (self.calibration, self.samples))
        return [[self._program.methods[method].inputs], *given]

    def to_hold_out(self, wanted: int = 0) -> tuple[int, ...]:
        """Returns the positions to keep from calibration: every fourth of each method, or `wanted` if a third holds
        that many.

        With state it keeps none, as that needs its calls in a row.
        """
        positions, methods = list[int](), self.calibration.methods
        for name in () if self.samples or self._program.has_state else self._program.methods:
            places = [position for position, method in enumerate(methods) if method == name]
            count = min(max(len(places) // 4, len(places) > 1), _HELD_OUT)
            count = wanted if count < wanted <= min(len(places) // 3, 2 * _HELD_OUT) else count
            positions += [places[(index + 1) * len(places) // count - 1] for index in range(count)]
        return tuple(sorted(positions))

    def for_verdict(self, held_out: Iterable[int] = ()) -> list[Samples]:
        """Returns the sequences to verify: `samples`, or those held out, or else the examples and some of calibration.

        They reach every method.
        """
        if chosen := self.samples or self.calibration.at(n for n in held_out if n < len(self.calibration)):
            return list(filter(None, [chosen, Samples.of(self._examples(chosen.methods))]))
        examples, calibration = Samples.of(self._examples()), self.calibration
        if not self._program.has_state:
            others = (call for call in calibration.spread(_SPREAD).calls() if call[1] not in examples)
            return [Samples.of(itertools.chain(examples.calls(), others))]
        if not calibration:
            return [self._twice(examples)]
        return [examples, calibration.at(range(min(len(calibration), _IN_A_ROW)))]

    def _twice(self, examples: Samples) -> Samples:
        """State that is written wrongly shows only in the next call, if the model has room for one."""
        state: Any = {}
        with contextlib.suppress(IndexError, RuntimeError):
            for name, inputs in (calls := [*examples.calls()] * 2):
                state = evaluate(self._program.methods[name].exported, inputs, state)[1]
            return Samples.of(calls)
        return examples


def _resized(samples: Samples, examples: list[MethodCall]) -> Iterator[MethodCall]:
    for name, example in examples:
        shapes = [value.shape for value in example if isinstance(value, Tensor)]
        yield from ((name, resized(inputs, shapes)) for inputs in samples.spread(_IN_A_ROW))
