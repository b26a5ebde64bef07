"""Captures what native code writes to the standard streams."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from .host import TORCH_LOCK

# Printed on every good compile or run.
_HARMLESS = re.compile(
    r"GraphHtpSettings option 66|LIBNATIVE|PassManager is deprecated|"
    r"^\s*$|^\[INFO\]|^\s*\[[# ]+\]|(Starting|Completed) stage|_bytes=|====="
)


class NativeLog:
    """The output that is being captured in a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._text, self._offset = file, "", 0

    def read_new(self) -> str:
        """Returns what was written since the last call."""
        if self._file.closed:
            return ""
        flush()
        descriptor = self._file.fileno()
        data = os.pread(descriptor, os.fstat(descriptor).st_size - self._offset, self._offset)
        self._offset += len(data)
        self._text += (new := data.decode(errors="replace"))
        return new

    @property
    def text(self) -> str:
        """All that was captured so far."""
        self.read_new()
        return self._text


def flush() -> None:
    """Flushes the standard streams of both Python and C."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def capture_logs() -> Iterator[NativeLog]:
    """Keeps QNN's output off the terminal, for a flow of your own. `lower` and `run` do this by themselves.

    It redirects the whole process's standard streams, so other threads are silent too.
    """
    with TORCH_LOCK, tempfile.TemporaryFile() as file:
        flush()
        log, saved = NativeLog(file), [os.dup(stream) for stream in (1, 2)]
        try:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
            yield log
        finally:
            log.read_new()
            for stream, copy in enumerate(saved, 1):
                os.dup2(copy, stream)
                os.close(copy)


def tail(text: str, lines: int = 8) -> str:
    """Returns the last lines of a log, without those that every good run prints."""
    return "\n".join([f"  {line.strip()[:240]}" for line in text.splitlines() if not _HARMLESS.search(line)][-lines:])


def warnings_in(text: str) -> list[str]:
    """Returns QNN's warnings, and the errors after which it went on."""
    lines = (line for line in text.splitlines() if re.match(r"\s*\[(WARNING|ERROR)\]|.*<[WE]>", line))
    return [" ".join(line.split())[:240] for line in lines if not _HARMLESS.search(line)]
