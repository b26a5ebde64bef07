"""The errors that the package raises."""

import difflib
from collections.abc import Iterable
from typing import Any


class QnnPassesError(Exception):
    """The base of every error that this package raises.

    Where `lower` built only wrong files, the error's `nearest` is the Lowered that came nearest to being right.

    Args:
        message: The cause, and the way out.
        log: QNN's native output, where there is any.
    """

    nearest: Any = None

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class NativeError(QnnPassesError):
    """The compiler or the simulator failed, crashed or hung. `summary` says which, without the log."""

    def __init__(self, summary: str, details: str = "", log: str = "") -> None:
        super().__init__(summary, log)
        self.summary, self.details = summary, details

    def __str__(self) -> str:
        return f"{self.summary}.{self.details}"


class TimedOut(NativeError):
    """The compiler or the simulator ran past its time limit. It may have hung, or the machine may be slow."""


class DeviceError(QnnPassesError):
    """A phone or AI Hub could not run the program."""


class RunFailed(DeviceError):
    """The program reached the device, and failed there."""


class GoalMissed(QnnPassesError):
    """No build is right. `plan` is the one that came nearest, and `fault` the operator at fault, if it is known."""

    def __init__(self, message: str, plan: Any = None, fault: Any = None) -> None:
        super().__init__(message)
        self.plan, self.fault = plan, fault


def unknown_name(kind: str, name: object, known: Iterable[str], hint: str = "") -> QnnPassesError:
    """An error that suggests the nearest known name, and then gives `hint` or else all the names."""
    by_lowercase = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.4)
    guess = f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""
    hint = hint or f"Choose from: {', '.join(by_lowercase.values())}."
    return QnnPassesError(f"Unknown {kind} {name!r}.{guess} {hint}")


def first_line(error: BaseException) -> str:
    """Returns the type of a foreign exception and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
