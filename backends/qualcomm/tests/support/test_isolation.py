"""Nothing native takes the process down, or outlives it."""

import contextlib
import os
import resource
import signal
import tempfile
import time

import pytest
import torch
from helpers import Fn, compiled

from qnn_passes import QnnPassesError, lower
from qnn_passes.support.isolation import isolated


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    def children():
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return listing.read()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = children()
    yield
    assert ([file for file in tmp_path.iterdir() if "torchinductor" not in file.name], children()) == ([], before)


def test_abort_becomes_an_error_with_the_end_of_the_log():
    def work():
        os.write(2, b"last words\n")
        os.abort()

    with pytest.raises(QnnPassesError, match=r"(?s)The compiler crashed with SIGABRT.*last words"):
        isolated(work, "The compiler", 60)


def test_hang_of_the_real_compiler_becomes_an_error():
    with pytest.raises(QnnPassesError, match=r"did not finish in 0\.05 s"):
        compiled(torch.nn.ReLU(), torch.randn(2), timeout=0.05)


def test_ctrl_c():
    def work():
        time.sleep(0.3)
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            isolated(work, "The compiler", 60)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_compiler_failure_names_the_operator():
    with pytest.raises(QnnPassesError, match=r"(?s)The compiler failed.*at fault is aten.sign.default at ") as caught:
        compiled(Fn(lambda x: (x + 1).sign().relu() * 2), torch.randn(2, 3, 4, 5, 6), rules=[])
    assert "ERROR" in caught.value.log


def test_more_than_1024_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    with contextlib.ExitStack() as files:
        files.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            files.enter_context(open(os.devnull))
        assert isolated(lambda: 7, "The compiler", 60)[0] == 7


def test_caller_that_ignores_sigchld():
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert lower(torch.nn.Tanh(), torch.randn(2)).estimate().cycles
        with pytest.raises(QnnPassesError, match="The compiler crashed"):
            isolated(os.abort, "The compiler", 60)
    finally:
        signal.signal(signal.SIGCHLD, previous)
