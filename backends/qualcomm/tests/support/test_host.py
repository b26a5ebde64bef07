"""The caller's threads, streams, logging and files."""

import io
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import compiled
from torch import nn

from qnn_passes.support.files import write_atomically
from qnn_passes.support.host import quietly


def test_threads_lower_at_once(capfd):
    def work(precision):
        lowered = compiled(models[precision], x, precision=precision)
        return lowered.report.fully_delegated and lowered.verify().ok

    models = {precision: nn.Sequential(nn.Conv1d(4, 4, 3), nn.SELU()).eval() for precision in ("fp16", "16a8w", "8a8w")}
    x, before = (
        torch.randn(1, 4, 16),
        (sys.stdout, sys.stderr, list(logging.root.handlers), logging.root.manager.disable),
    )
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, models))
    assert (sys.stdout, sys.stderr, logging.root.handlers, logging.root.manager.disable) == before
    assert capfd.readouterr() == ("", "")


def test_other_threads_are_heard_meanwhile(capsys, monkeypatch):
    def speak(word):
        print(word)
        logging.getLogger("app").warning(word)

    monkeypatch.setattr(logging.getLogger("app"), "handlers", [logging.StreamHandler(heard := io.StringIO())])
    monkeypatch.setattr(logging.root.manager, "disable", 0)  # the warm-up turned warnings off
    with quietly():
        speak("ours")
        (thread := threading.Thread(target=speak, args=["theirs"])).start()
        thread.join()
    assert (capsys.readouterr().out, heard.getvalue()) == ("theirs\n", "theirs\n")


@pytest.mark.parametrize("through_link", [False, True])
def test_a_pipe_is_written_to_and_stays(tmp_path, through_link):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(tmp_path / "link" if through_link else pipe, b"data")
    assert (os.read(reader, 9), pipe.is_fifo()) == (b"data", True)
    os.close(reader)


def test_a_file_keeps_its_permissions(tmp_path):
    (file := tmp_path / "model.pte").touch(0o600)
    write_atomically(file, b"data")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"data", 0o600)
