"""`cache=`."""

import copy
import os

import pytest
import torch
from torch import nn

from qnn_passes import QnnPassesError, lower, pipeline, result
from qnn_passes.support.cache import Cache

X = torch.linspace(-1, 1, 8).view(2, 4)
pytestmark = pytest.mark.xdist_group("cache")


class Missed(Exception):
    pass


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    model, options = (
        nn.Linear(4, 4),
        {"precision": "16a8w", "calibration": [X], "cache": tmp_path_factory.mktemp("a b")},
    )
    return model, options, lower(model, X, **options)


@pytest.fixture
def no_stage_runs(stored, monkeypatch):
    def miss(*_):
        raise Missed

    monkeypatch.setattr(pipeline, "rewrite_program", miss)


def test_second_call_runs_no_stage_and_gives_the_same(stored, no_stage_runs, monkeypatch):
    model, options, first = stored
    monkeypatch.setenv("QNN_PASSES_CACHE", str(options["cache"]))
    again = lower(copy.deepcopy(model), X.clone(), **options | {"cache": None})
    assert (again.buffer, again.plan, again.report, again.verify()) == (
        first.buffer,
        first.plan,
        first.report,
        first.verdict,
    )
    assert torch.equal(again(X), first(X))
    monkeypatch.undo()
    assert torch.equal(again.run(X, target="reference")[0], first.run(X, target="reference")[0])


@pytest.mark.parametrize(
    "change",
    [
        {"calibration": [X * 2]},
        {"samples": [X]},
        {"inputs": -X},
        {"soc": "SM8750"},
        {"tolerance": 0.5},
        {"verify": False},
        {"keep_on_cpu": "linear"},
        {"model": nn.Linear(4, 4)},
        {"cache": ""},
    ],
)
def test_other_content_is_a_miss(stored, no_stage_runs, change):
    with pytest.raises(Missed):
        lower(**{"model": stored[0], "inputs": X, **stored[1], **change})


def test_other_source_is_a_miss(stored, no_stage_runs, monkeypatch):
    monkeypatch.setattr(result, "source_digest", lambda: "edited")
    with pytest.raises(Missed):
        lower(stored[0], X, **stored[1])


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-30], lambda data: data[:900] + b"?" + data[901:]]
)
def test_damaged_entry_is_a_miss(stored, no_stage_runs, tmp_path, damage):
    (entry,) = stored[1]["cache"].iterdir()
    (tmp_path / entry.name).write_bytes(damage(entry.read_bytes()))
    with pytest.raises(Missed):
        lower(stored[0], X, **stored[1] | {"cache": tmp_path})


def test_cap_drops_the_entry_used_longest_ago_and_no_other_file(tmp_path):
    (tmp_path / "mine").write_bytes(bytes(9000))
    cache = Cache(tmp_path, 0.0025)
    for age, key in enumerate("ab"):
        cache.store(key, {".pte": bytes(1000)})
        os.utime(tmp_path / f"{key}.qnn_passes", (age, age))
    cache.load("a")
    cache.store("c", {".pte": bytes(1000)})
    cache.store("too large", {".pte": bytes(5000)})
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["a", "c", "mine"]
    with pytest.raises(QnnPassesError, match="Cannot keep a cache"):
        Cache(tmp_path / "mine", 1)
