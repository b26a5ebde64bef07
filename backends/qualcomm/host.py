"""Good manners in the caller's process: its threads, its streams and its logging."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

# Tracing changes the state of torch for the whole process, so one thread works at a time. Compilers run side by side.
TORCH_LOCK = threading.RLock()
DEEP_RECURSION = 1_000_000  # stock's layout pass recurses along the graph


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """Stock calls `logging.basicConfig`, which does nothing while there is a handler, and sets the level."""
    root, level = logging.root, logging.root.level
    stand_in = None if root.handlers else logging.lastResort
    root.addHandler(placeholder := stand_in or logging.NullHandler())
    try:
        yield
    finally:
        root.removeHandler(placeholder)
        root.setLevel(level)


class _MutedHere:
    """A stream that drops what this thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.thread = stream, threading.current_thread()

    def write(self, text: str) -> int:
        return len(text) if threading.current_thread() is self.thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds the lock, and drops this thread's output: stock prints, warns and logs for each node."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > logging.WARNING

    with TORCH_LOCK, root_logger_kept(), warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
            for handler in getattr(logger, "handlers", ()):
                handler.addFilter(passes)
                undo.callback(handler.removeFilter, passes)
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                setattr(sys, name, muted := _MutedHere(stream))
                undo.callback(_restore, name, muted, stream)
        yield


def _restore(name: str, muted: _MutedHere, stream: Any) -> None:
    muted.thread = threading.Thread()  # whoever kept it meanwhile, such as a new log handler, is heard again
    if getattr(sys, name) is muted:
        setattr(sys, name, stream)


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    with TORCH_LOCK:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, DEEP_RECURSION))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
