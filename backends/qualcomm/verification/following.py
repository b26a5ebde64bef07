"""Follows a sequence of calls on the CPU, in floats and in the Q/DQ model, each with its own state."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from ..capture.samples import Sample
from ..capture.state import first_state, put_state, state_after, with_state
from ..pipeline import Draft

D = TypeVar("D", bound=Draft)


class Follower(Generic[D]):
    def __init__(self, methods: Mapping[str, D]) -> None:
        self._methods = {name: _with_own_state(each) for name, each in methods.items()}
        self.state = (first_state(each.captured.program for each in methods.values()),) * 2

    def now(self, method: str) -> D:
        """Its programs start from `state`, until the next call of this."""
        made = self._methods[method]
        put_state(made.captured.program, self.state[0])
        put_state(made.prepared, self.state[1])
        return made

    def advance(self, method: str, inputs: Sample) -> None:
        made, (exact, quantized) = self.now(method), self.state
        self.state = exact | state_after(made.captured.program, inputs), quantized | state_after(made.prepared, inputs)


def _with_own_state(made: D) -> D:
    captured = replace(made.captured, program=with_state(made.captured.program, {}))
    return replace(made, captured=captured, prepared=with_state(made.prepared, {}))
