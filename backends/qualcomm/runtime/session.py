"""A program that stays loaded, and keeps its state from run to run."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .. import runtime
from ..capture.calls import MethodCall
from ..errors import QnnPassesError
from .pte import Pte
from .target import Outputs, Runner, Target

Binder = Callable[[Any, Sequence[Any], Mapping[str, Any]], tuple[MethodCall, int]]  # with the outputs to leave out


class Session:
    """A loaded program that keeps its state from run to run.

    It ends with `close`, with its `with` block, or when nothing refers to it.
    """

    def __init__(self, methods: list[str], runner: Runner, bind: Binder, another: Callable[[Any], "Session"]) -> None:
        self.methods, self._runner, self._bind, self._another, self._is_open = methods, runner, bind, another, True

    @classmethod
    def of(cls, pte: Pte, target: str | Target = "simulator") -> "Session":
        """Opens a session of a file. It takes and returns tensors in the file's own formats."""

        def bind(method: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[MethodCall, int]:
            return pte.call(method, inputs, keywords), 0

        return cls(list(pte.methods), runtime.resolve(target).open(pte), bind, functools.partial(cls.of, pte))

    def run(self, /, *inputs: Any, method: str | None = None, **keywords: Any) -> Outputs:
        """Runs one method, and returns its outputs as a flat list.

        Args:
            inputs: The method's inputs, by position.
            method: The method's name. With None, the shapes of the inputs pick it.
            keywords: Inputs by name.
        """
        self._check()
        call, written = self._bind(method, inputs, keywords)
        outputs = self._runner.run(*call)
        del outputs[:written]
        return outputs

    def reset(self) -> None:
        """Restores the values that the buffers had when the model was lowered."""
        self._check()
        self._runner.reset()

    def session(self, target: str | Target = "simulator") -> "Session":
        """Opens another session of the same program, with state of its own.

        Args:
            target: Where it runs.
        """
        return self._another(target)

    def close(self) -> None:
        """Unloads the program."""
        self._is_open = False
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self) -> None:
        if not self._is_open:
            raise QnnPassesError("The session is closed. Open a new one.")


def load(path: str | os.PathLike[str], target: str | Target = "simulator") -> Session:
    """Opens a session of a saved .pte, with no need for the model.

    Args:
        path: The file.
        target: Where it runs: "simulator", "onnxruntime", "adb", "adb:SERIAL", "aihub:DEVICE" or a Target.
    """
    return Session.of(read_pte(path), target)


def read_pte(path: str | os.PathLike[str]) -> Pte:
    """Reads and parses a file."""
    try:
        return Pte(Path(path).expanduser().read_bytes(), str(path))
    except OSError as error:
        raise QnnPassesError(f"Cannot read {path}: {error.strerror}.") from None
