"""Keeps our work from disturbing the caller's process: its threads, its streams and its logging."""

import contextlib
import ctypes
import logging
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

# Tracing changes the state of torch for the whole process, so one thread works at a time. Compilers run side by side.
TORCH_LOCK = threading.RLock()
DEEP_RECURSION = 1_000_000  # stock's layout pass recurses along the graph
_M_MMAP_THRESHOLD = -3
_STOCK = r".*executorch[./\\]backends[./\\]qualcomm"
# Said of every model, and of no concern to its user.
_IDLE = re.compile(r"opinfo|deprecated|will be removed|Could not resolve quant range", re.IGNORECASE)
_listening: ContextVar["_Collector | None"] = ContextVar("listening", default=None)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.said, self._thread = list[str](), threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        self.hear(record.getMessage(), None, record.pathname)

    def hear(self, message: Any, _: Any, file: str, *__: Any) -> None:
        if threading.get_ident() == self._thread and re.match(_STOCK, file) and not _IDLE.search(str(message)):
            self.said.append(" ".join(str(message).split()))


@contextlib.contextmanager
def stock_warnings() -> Iterator[list[str]]:
    """Collects what the stock backend warns of in this thread, also inside `quietly`. An inner one takes over."""
    outer, collector = _listening.get(), _Collector()
    with TORCH_LOCK, warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.filterwarnings("always", module=_STOCK)
        warnings.showwarning = collector.hear  # type: ignore[assignment]
        if outer:
            logging.root.removeHandler(outer)
            undo.callback(logging.root.addHandler, outer)
        logging.root.addHandler(collector)
        undo.callback(logging.root.removeHandler, collector)
        undo.callback(_listening.reset, _listening.set(collector))
        yield collector.said


def pass_on_warning(text: str) -> None:
    """Adds a warning to those that `stock_warnings` is collecting."""
    if collector := _listening.get():
        collector.said.append(text)


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """Undoes stock's changes to the root logger. Its `basicConfig` does nothing while there is a handler."""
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
    """Takes the torch lock and drops this thread's output, as stock prints, warns and logs for each node."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > logging.WARNING or record.name == "qnn_passes"

    with TORCH_LOCK, root_logger_kept(), warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as undo:
        if _listening.get():
            warnings.filterwarnings("always", module=_STOCK)
        for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
            for handler in {*getattr(logger, "handlers", ())} - {_listening.get()}:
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
    """Raises Python's recursion limit for the block."""
    with TORCH_LOCK, contextlib.ExitStack() as undo:
        undo.callback(sys.setrecursionlimit, limit := sys.getrecursionlimit())
        sys.setrecursionlimit(max(limit, DEEP_RECURSION))
        yield


def release_memory() -> None:
    """Returns freed memory to the system. glibc would keep it, and a forked compiler would add to that."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def release_large_blocks_at_once() -> None:
    """Makes glibc return each large block when it is freed. It lasts, so call it only in a child."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
