"""What the released versions wrote, for a Linear(3, 2) with these weights and then an lgamma."""

import json
from pathlib import Path

import pytest
import torch
from helpers import Fn, compiled
from torch import nn

import qnn_passes
from qnn_passes.report.contents import contents
from qnn_passes.runtime import Simulator
from qnn_passes.runtime.pte import Pte
from qnn_passes.selftest import selftest

STORED = Path(__file__).with_name("stored") / "v1"
X = torch.tensor([[1.0, 2, 3]])


def linear():
    layer = nn.Linear(3, 2).eval()
    layer.load_state_dict({"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)})
    return layer


def documents():
    lowered = compiled(linear(), X)
    report = qnn_passes.check(Fn(lambda x, layer: layer(x).lgamma(), linear()), X)
    return {"report": report, "verification": lowered.verify(), "estimate": lowered.estimate()}


def fields(value, path=""):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    return set().union(*(fields(item, path) for item in value)) if isinstance(value, list) else {(path, type(value))}


def test_pte_runs():
    (result,) = Simulator().run(Pte((STORED / "linear.pte").read_bytes()), [X])
    assert result[0].tolist() == pytest.approx([9, 27], rel=1e-3)


def test_pte_with_methods_state_and_formats():
    """A total starts at (1, 2, 3). `add` adds to it and gives twice that, and `scale` gives a product with it."""
    quarters = torch.tensor([4, 8, 2], dtype=torch.uint8)
    with qnn_passes.load(STORED / "methods.pte") as session:
        results = [session.run(quarters, method=method)[0] for method in ("add", "scale")]
    assert torch.cat(results).tolist() == pytest.approx([4, 8, 7, 2, 8, 1.75], rel=1e-5)


def test_inspect_and_selftest_keep_their_fields():
    found = {
        "inspect": contents(Pte((STORED / "methods.pte").read_bytes())),
        "selftest": selftest(Simulator(), only=["outer_square", "norm"]),
    }
    for name, document in found.items():
        now = json.loads(json.dumps({"version": 1, **document.to_dict()}))
        assert fields(json.loads((STORED / f"{name}.json").read_text())) <= fields(now)


def test_plan_is_replayed():
    lowered = compiled(linear(), X, plan=STORED / "plan.json")
    assert [repair.action for repair in lowered.report.repairs] == ["halves"]
    assert lowered(X)[0].tolist() == pytest.approx([9, 27], rel=1e-3)


def test_json_keeps_its_fields():
    for name, document in documents().items():
        stored, now = json.loads((STORED / f"{name}.json").read_text()), json.loads(document.to_json())
        assert stored["version"] == now["version"]
        assert fields(stored) <= fields(now)
