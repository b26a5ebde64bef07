"""Runs native code in a child process, so that an abort or a hang becomes an error."""

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import IO, Any, NoReturn, TypeVar

import torch

from ..errors import NativeError, QnnPassesError, TimedOut, first_line
from . import native_log, progress
from .host import DEEP_RECURSION, TORCH_LOCK

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


def isolated(work: Callable[[], T], what: str, timeout: float, verbose: bool = False) -> tuple[T, str]:
    """Runs `work` in a child process, and returns its result and all that it printed."""

    def answer(_: None) -> T:
        die_with_parent()
        return work()

    with contextlib.closing(Worker(answer, what, timeout, verbose)) as worker:
        return worker.ask(None)


def die_with_parent() -> None:
    """Has Linux kill this process when the thread that forked it ends. Not for a child that outlives it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Worker:
    """A child process that applies `answer` to each question, until it is closed, is dropped or crashes.

    It is forked, as a new interpreter would pay ten seconds of imports and copy the weights. It runs in an empty
    folder, where the compiler may leave files.
    """

    def __init__(self, answer: Callable[[Any], Any], what: str, timeout: float, verbose: bool = False) -> None:
        self._what, self._timeout, self._verbose, self._lock = what, timeout, verbose, threading.Lock()
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="qnn_passes-"))
            output, self._message_file = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            self._log = native_log.NativeLog(output)
            # Under the lock no other thread is tracing, or forks a child that would hold this socket open.
            with TORCH_LOCK, warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about torch's idle threads, unused in the child
                native_log.flush()
                self._socket, theirs = socket.socketpair()
                if not (pid := os.fork()):
                    self._socket.close()
                    _serve(answer, folder, output, self._message_file, theirs)
                theirs.close()
            stack.enter_context(self._socket)
            self._end = weakref.finalize(self, _end, os.getpid(), pid, stack.pop_all())

    @property
    def is_open(self) -> bool:
        """Whether the child can still be asked."""
        return self._end.alive

    def close(self) -> None:
        """Ends the child."""
        self._end()

    def ask(self, question: Any) -> tuple[Any, str]:
        """Returns the answer, and what the child printed meanwhile. A crash or a time-out raises."""
        with self._lock:
            try:
                _send(self._message_file, question, self._socket)
                has_answered, log = self._wait()
            except BaseException:
                self.close()
                raise
            if has_answered:
                result, problem = _receive(self._message_file)
            else:
                status = self._end()
                late = f"did not finish in {self._timeout:g} s (raise `timeout` or --timeout if it needs longer)"
                result, problem = None, late if has_answered is None else _ending(status)
        if isinstance(result, QnnPassesError):
            result.log = log
            raise result
        if problem is None:
            return result, log
        tail = native_log.tail(log.split("Traceback (most recent call last)")[0])
        kind = TimedOut if has_answered is None else NativeError
        raise kind(f"{self._what} {problem}", f" The end of its log:\n{tail}" * bool(tail), log)

    def _wait(self) -> tuple[bool | None, str]:
        """Waits for the child. Returns True for an answer, False if it ended or None if time ran out, and its log."""
        deadline, log = time.monotonic() + self._timeout, ""
        while True:
            ready = wait([self._socket], min(0.1, deadline - time.monotonic()))
            progress.refresh()
            log += (new := self._log.read_new())
            if self._verbose:
                sys.stderr.write(new)
            if ready or time.monotonic() >= deadline:
                return _wait_for_message(self._socket) if ready else None, log


def _end(parent: int, child: int, files: contextlib.ExitStack) -> int | None:
    """Ends the child and returns its exit status, or None if the caller ignores SIGCHLD. Other forks leave it alone."""
    if os.getpid() != parent:
        return None
    with files, contextlib.suppress(ChildProcessError, ProcessLookupError):
        if not (ended := os.waitpid(child, os.WNOHANG))[0]:  # else its id may be another process's by now
            os.kill(child, signal.SIGKILL)
            ended = os.waitpid(child, 0)
        return os.waitstatus_to_exitcode(ended[1])
    return None


def _ending(status: int | None) -> str:
    if status is None:
        return "crashed"
    problem = f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return problem + ", which usually means that memory ran out" * (status == -signal.SIGKILL)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch writes a tensor of uint16, and cannot read it back."""
        is_uint16 = isinstance(value, torch.Tensor) and value.dtype == torch.uint16
        return (torch.from_numpy, (value.numpy(),)) if is_uint16 else NotImplemented


def _send(message_file: IO[bytes], message: Any, channel: socket.socket) -> None:
    """Sends a message through a file, which takes a compiled model with no second copy in memory."""
    with open(message_file.fileno(), "wb", closefd=False) as file:
        file.seek(0)
        _Pickler(file).dump(message)
    with contextlib.suppress(ConnectionError):
        channel.send(b"!", socket.MSG_NOSIGNAL)


def _receive(message_file: IO[bytes]) -> Any:
    with open(message_file.fileno(), "rb", closefd=False) as file:
        file.seek(0)
        return pickle.load(file)


def _wait_for_message(channel: socket.socket) -> bool:
    with contextlib.suppress(ConnectionError):
        return bool(channel.recv(1))
    return False


def _serve(
    answer: Callable[[Any], Any], folder: str, output: IO[bytes], message_file: IO[bytes], channel: socket.socket
) -> NoReturn:
    try:
        import resource  # absent on Windows, where the passes still have to import

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides: Ctrl-C at a prompt must not end a session
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # stock reads the status of the programs that it starts
        gc.freeze()  # a collection would touch, and so copy, every page of the parent
        gc.set_threshold(50_000)
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115 (lives as long as the process)
        logging.disable(logging.INFO)
        logging.root.setLevel(logging.WARNING)
        os.chdir(folder)
        tempfile.tempdir = folder
        torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
        sys.setrecursionlimit(DEEP_RECURSION)
        while _wait_for_message(channel):
            reply = _reply(answer, _receive(message_file))
            native_log.flush()
            _send(message_file, reply, channel)
        os._exit(0)
    finally:
        os._exit(1)


def _reply(answer: Callable[[Any], Any], question: Any) -> tuple[Any, str | None]:
    try:
        return answer(question), None
    except QnnPassesError as error:
        return error, None
    except Exception as error:
        native_log.flush()
        traceback.print_exc()
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return None, f"failed ({first_line(cause).rstrip('.')})"
