"""Runs native code in a child process, so that an abort or a hang becomes an error."""

import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import select
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from typing import IO, NoReturn, TypeVar

import torch

from . import native_log, progress
from .errors import NativeError, QnnPassesError, first_line
from .host import DEEP_RECURSION, TORCH_LOCK

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


def isolated(work: Callable[[], T], what: str, timeout: float, verbose: bool = False) -> tuple[T, str]:
    """The result of `work` and all that it printed. It runs in an empty folder, which the compiler may litter.

    The child is forked: a new interpreter would pay ten seconds of imports and copy the weights.
    """
    with (
        tempfile.TemporaryDirectory(prefix="qnn_passes-") as folder,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as reply,
    ):
        log = native_log.NativeLog(output)
        # Under the lock no other thread is tracing, or forks a child that would hold this pipe open.
        with TORCH_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about torch's idle threads, unused in the child
            native_log.flush()
            watch, alive = os.pipe()
            if not (pid := os.fork()):
                _serve(work, folder, output, reply)
            os.close(alive)
        try:
            finished = _wait(watch, time.monotonic() + timeout, log if verbose else None)
        finally:
            os.close(watch)
            os.kill(pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        reply.seek(0)
        if not finished:
            problem = f"did not finish in {timeout:g} s (raise `timeout` if it needs longer)"
        elif not reply.read(1):
            problem = f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            problem += ", which usually means that memory ran out" if status == -signal.SIGKILL else ""
        else:
            reply.seek(0)
            result, problem = pickle.load(reply)
            if isinstance(result, QnnPassesError):
                result.log = log.text
                raise result
            if problem is None:
                return result, log.text
        ending = native_log.tail(log.text.split("Traceback (most recent call last)")[0])
        raise NativeError(f"{what} {problem}." + (f" The end of its log:\n{ending}" if ending else ""), log.text)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait(pipe: int, deadline: float, echo: native_log.NativeLog | None) -> bool:
    """The pipe closes when the child ends."""
    while True:
        ended = bool(select.select([pipe], [], [], max(0.0, min(0.1, deadline - time.monotonic())))[0])
        progress.refresh()
        if echo:
            sys.stderr.write(echo.read_new())
        if ended or time.monotonic() >= deadline:
            return ended


def _serve(work: Callable[[], object], folder: str, output: IO[bytes], reply: IO[bytes]) -> NoReturn:
    try:
        import resource  # absent on Windows, where the passes still have to import

        die_with_parent()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        gc.freeze()  # a collection would touch, and so copy, every page of the parent
        gc.set_threshold(50_000)
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115 (lives as long as the process)
        logging.disable(logging.WARNING)
        os.chdir(folder)
        tempfile.tempdir = folder
        torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
        sys.setrecursionlimit(DEEP_RECURSION)
        answer: tuple[object, str | None]
        try:
            answer = work(), None
        except QnnPassesError as error:
            answer = error, None
        except Exception as error:
            native_log.flush()
            traceback.print_exc()
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            answer = None, f"failed ({first_line(cause).rstrip('.')})"
        native_log.flush()
        pickle.dump(answer, reply)
        reply.flush()
        os._exit(0)
    finally:
        os._exit(1)
