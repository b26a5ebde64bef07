"""Shows the stage of long work: on standard error when that is a terminal, and to the logger "qnn_passes"."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

logger = logging.getLogger("qnn_passes")
_PAUSE = 2.0  # seconds between two lines of the log, as a search has thousands of steps


class _OpenStages(threading.local):
    def __init__(self) -> None:
        self.display: Progress | None = None
        self.texts: list[str] = []  # of the open stages, from the outermost
        self.logged = 0.0
        self.is_hidden = False


_stages = _OpenStages()


@contextlib.contextmanager
def stage(text: str, total: int | None = None, noun: str = "step") -> Iterator[Callable[[], None]]:
    """Shows "text: noun 1 of total", and yields a function that moves on."""
    depth, number = len(_stages.texts), 0

    def advance() -> None:
        nonlocal number
        number += 1
        if not total or number <= total:
            _stages.texts[depth:] = [f"{text}: {noun} {number} of {total}" if total else text]
            _show(always=number == 1 and depth < 2)

    with contextlib.ExitStack() as stack:
        if not depth and not _stages.is_hidden and (console := Console(file=sys.stderr)).is_terminal:
            columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
            # No refresh thread: the work forks, and a thread would leave its locks held in the child.
            options = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False, "transient": True}
            _stages.display = stack.enter_context(Progress(*columns, console=console, **options))  # type: ignore[arg-type]
            _stages.display.add_task(text)
            stack.callback(setattr, _stages, "display", None)
        stack.callback(_stages.texts.__delitem__, slice(depth, None))
        advance()
        yield advance


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Hides the stages inside the block."""
    was_hidden, _stages.is_hidden = _stages.is_hidden, True
    try:
        yield
    finally:
        _stages.is_hidden = was_hidden


def _show(always: bool) -> None:
    line, now = " > ".join(_stages.texts), time.monotonic()
    if _stages.display:
        _stages.display.update(_stages.display.task_ids[0], description=line, refresh=True)
    if not _stages.is_hidden and (always or now - _stages.logged > _PAUSE):
        _stages.logged = now
        logger.debug("%s", line)


def refresh() -> None:
    """Redraws the spinner, which has no thread of its own."""
    if _stages.display:
        _stages.display.refresh()
