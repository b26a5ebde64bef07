"""State from call to call, on the simulator."""

import copy
import gc
import os
import signal
import threading

import pytest
import torch
from helpers import Fn, compiled
from torch import nn

import qnn_passes
from benchmarks.outcome import error_of
from qnn_passes import QnnPassesError
from qnn_passes.runtime.pte import Pte


class Overwrites(nn.Module):
    """Each buffer is read only after its write, or never."""

    def __init__(self):
        super().__init__()
        for name in ("by_index", "by_assignment", "by_slice", "by_mask", "by_scatter"):
            self.register_buffer(name, torch.randn(2, 6, 8), persistent=name != "by_mask")
        self.register_buffer("large", torch.zeros(2, 512, 64))
        self.register_buffer("unread", torch.ones(2, 1, 8))

    def forward(self, x, position):
        self.by_index.index_copy_(1, position, x)
        self.by_assignment[:, position] = x * 2
        self.by_slice[:, 2:3] = x.sin()
        self.by_mask.copy_(torch.where((torch.arange(6) == position)[:, None], x, self.by_mask))
        self.by_scatter.scatter_(1, position.expand(2, 1, 8), -x)
        self.large[:, position] = x.repeat(1, 1, 8)
        self.unread.copy_(x.cos())
        return [
            buffer * 0.5
            for buffer in (self.by_index, self.by_assignment, self.by_slice, self.by_mask, self.by_scatter, self.large)
        ]


class Carries(nn.Module):
    """Each new value needs the old one."""

    def __init__(self):
        super().__init__()
        for name in ("total", "window", "assigned", "swapped", "added_at"):
            self.register_buffer(name, torch.randn(2, 6, 8))
        self.register_buffer("count", torch.tensor([2]))
        self.register_buffer("started", torch.tensor([False]))

    def forward(self, x, position):
        self.total += x
        self.window.copy_(torch.cat([self.window[:, 1:], x], 1))
        self.assigned = self.assigned * 0.5 + x
        before = self.swapped.sum(1)
        self.swapped[:, position] = x
        self.added_at[:, 1:3] += x
        self.count += 1
        first = torch.where(self.started, x, -x)
        self.started.fill_(True)
        return self.total * 2, self.window.sum(1), self.assigned, before, self.added_at, self.count * 2, first


def steps():
    return [(torch.randn(2, 1, 8) * (1 + index), torch.tensor([place])) for index, place in enumerate((0, 3, 3, 5))]


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
@pytest.mark.parametrize("kind", [Overwrites, Carries])
def test_state_follows_the_model_in_every_spelling(kind, precision):
    model, calls = kind().eval(), steps()
    eager, before = copy.deepcopy(model), copy.deepcopy(dict(model.named_buffers()))
    lowered = compiled(model, calls[0], precision=precision, calibration=calls)
    expected = [[output.clone() for output in eager(*call)] for call in calls]
    with lowered.session() as session:
        for call, outputs in zip(calls, expected, strict=True):
            assert error_of(session.run(*call), outputs) < 0.005
        session.reset()
        assert error_of(session.run(*calls[0]), expected[0]) < 0.005
    assert lowered.verify(samples=calls, tolerance=0.005, locate_fault=False).ok
    assert lowered.report.fully_delegated
    assert (
        bool(Pte(lowered.buffer).cpu_kernels)
        == any("CPU copies" in note for note in lowered.report.notes)
        == (kind is Carries)
    )
    torch.testing.assert_close(dict(model.named_buffers()), before)


def test_verify_finds_what_goes_wrong_only_later():
    ones = [torch.ones(3)] * 6
    lowered = compiled(
        Fn(lambda x, total: total.add_(x) * 2, torch.zeros(3)), ones[0], precision="16a8w", calibration=ones[:2]
    )
    assert lowered.verify(samples=ones[:2]).ok
    verdict = lowered.verify(samples=ones, locate_fault=False)
    assert (verdict.ok, verdict.worst_sample) == (False, 5)


@pytest.fixture(scope="module")
def counter():
    return compiled(Fn(lambda x, total: total.add_(x) * 2, torch.full([3], 5.0)), torch.ones(3))


def count(session):
    return round(session.run(torch.ones(3))[0][0].item(), 2)


def children():
    with open(f"/proc/self/task/{os.getpid()}/children") as listing:
        return set(map(int, listing.read().split()))


def test_saved_file_keeps_state_in_each_session(counter, tmp_path):
    counter.save(tmp_path / "a counter.pte")
    with qnn_passes.load(tmp_path / "a counter.pte") as loaded, loaded.session() as other:
        assert [count(loaded), count(loaded), count(other), count(counter), count(counter)] == [12, 14, 12, 12, 12]
        with pytest.raises(QnnPassesError, match=r"must be float32\[3\], not float32\[4\]"):
            loaded.run(torch.ones(4))
        assert count(loaded) == 16
    with pytest.raises(QnnPassesError, match="closed"):
        count(loaded)
    with pytest.raises(QnnPassesError, match=r"Cannot read .*absent"):
        qnn_passes.load(tmp_path / "absent.pte")


def test_child_lives_as_long_as_the_session(counter):
    before = children()
    session = counter.session()
    (child,) = children() - before
    session.reset()
    assert (count(session), children() - before) == (12, {child})
    del session
    gc.collect()
    assert children() == before


def test_session_outlives_the_thread_that_opened_it(counter):
    opened = []
    thread = threading.Thread(target=lambda: opened.append(counter.session()))
    thread.start()
    thread.join()
    with opened[0] as session:
        assert [count(session), count(session)] == [12, 14]


def test_crash_is_one_error(counter):
    before = children()
    with counter.session() as session:
        os.kill((children() - before).pop(), signal.SIGSEGV)
        with pytest.raises(QnnPassesError, match="The simulator crashed with SIGSEGV"):
            count(session)
        with pytest.raises(QnnPassesError, match="state is lost"):
            count(session)
        assert children() == before
