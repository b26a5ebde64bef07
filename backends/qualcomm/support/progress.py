"""Shows the stage of long work on standard error, when that is a terminal."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

logger = logging.getLogger("qnn_passes")


class _Displays(threading.local):
    def __init__(self) -> None:
        self.shown: list[Progress] = []


_displays = _Displays()


@contextlib.contextmanager
def stage(text: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields a function that advances the bar by one step."""
    if not _displays.shown:  # a search has dozens of stages inside it
        logger.debug(text)
    with contextlib.ExitStack() as stack:
        if not _displays.shown:
            console = Console(file=sys.stderr)
            columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
            # No refresh thread: the work forks, and a thread would leave its locks held in the child.
            options = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False, "transient": True}
            display = Progress(*columns, console=console, disable=not console.is_terminal, **options)  # type: ignore[arg-type]
            _displays.shown.append(display if display.disable else stack.enter_context(display))
            stack.callback(_displays.shown.clear)
        display = _displays.shown[0]
        task = display.add_task(text, total=total)
        stack.callback(display.remove_task, task)
        yield lambda: display.update(task, advance=1, refresh=True)


def refresh() -> None:
    for display in _displays.shown:
        display.refresh()
