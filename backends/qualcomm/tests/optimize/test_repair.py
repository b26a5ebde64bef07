"""Repair, its plan and its script for a bug report. The faults are real ones, with their rules switched off."""

import json
import logging
import os
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, assert_same, compiled, export
from torch import nn

from qnn_passes import QnnPassesError, lower
from qnn_passes._passes.hardware import Hardware
from qnn_passes._passes.phases import select
from qnn_passes._passes.plan import Plan, Repair
from qnn_passes._passes.rewriting import rewrite_program
from qnn_passes.pipeline import Evaluator
from qnn_passes.support import progress
from qnn_passes.verification.snippets import Reproducer

SKIP = "product_of_halves"
pytestmark = pytest.mark.xdist_group("repair")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 1024), nn.Linear(512, 8), nn.LayerNorm(8)

    def forward(self, x):
        wide = F.layer_norm(self.up(x), [1024])
        gated = wide[:, :512] * wide[:, 512:]
        return self.norm(x + self.down(gated) * 4)


def encoder(layers=3):
    torch.manual_seed(0)
    return nn.Sequential(*(Gated() for _ in range(layers))).eval(), torch.randn(2, 8)


@pytest.fixture(scope="module")
def repaired():
    return lower(*encoder(), skip=SKIP)


def test_a_fault_in_every_layer_is_found_once(repaired):
    (found,) = repaired.report.repairs
    assert (found.action, found.origin.file) == ("barrier", __file__)
    assert found.origin.code == "gated = wide[:, :512] * wide[:, 512:]"
    assert sorted(place.module for place in found.origins) == list("012")
    assert repaired.report.fully_delegated
    assert repaired.verify(encoder()[1]).ok
    assert "Repaired: aten.mul.Tensor in 0 at" in str(repaired.report)


@pytest.mark.rule_off
def test_trials_lower_parts_and_not_the_whole(monkeypatch):
    sizes, for_part = [], Evaluator.for_part

    def counting(self, part, *rest):
        sizes.append(len(part.exported.graph.nodes))
        return for_part(self, part, *rest)

    monkeypatch.setattr(Evaluator, "for_part", counting)
    model, x = encoder(1)
    model = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(24)], model).eval()
    assert lower(model, x, skip=SKIP).verify().ok
    assert 0 < sum(sizes) < 2 * len(export(model, x).graph.nodes)


def test_plan_builds_the_same_with_no_search(repaired, tmp_path):
    text = repaired.plan.to_json().replace("\n", "\r\n")
    (file := tmp_path / "my plan.json").write_text(text, encoding="utf-8-sig")
    again = compiled(*encoder(), plan=file)
    assert again.plan == repaired.plan
    assert again.report.rewrites == repaired.report.rewrites
    assert torch.equal(again(encoder()[1]), repaired(encoder()[1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan | {"version": 2}, "has version 2"),
        (lambda plan: json.dumps(plan)[:-9], "not a whole plan"),
        (lambda plan: {"version": 1, "soc": "SM8650"}, "not a whole plan"),
        (lambda plan: plan | {"repairs": [{"action": "barier", "nodes": []}]}, "Did you mean 'barrier'"),
        (lambda plan: plan | {"repairs": [{"action": "cpu", "nodes": ["mul_99"]}]}, "Unknown node in the plan"),
        (lambda plan: "missing.json", "Cannot read the plan missing.json"),
    ],
)
def test_bad_plans_are_refused(repaired, change, message):
    with pytest.raises(QnnPassesError, match=message):
        compiled(*encoder(), plan=change(repaired.plan.to_dict()))


def test_plan_of_another_model_or_shape_is_refused(repaired):
    for model, x in (encoder(2), (encoder()[0], torch.randn(3, 8))):
        with pytest.raises(QnnPassesError, match="made for another model"):
            compiled(model, x, plan=repaired.plan)


def test_script_shows_the_fault_with_none_of_the_weights(repaired, tmp_path):
    repaired.save_reproducer(file := tmp_path / "bug.py")
    assert len(file.read_text()) < 2000
    assert "Gated" not in file.read_text()
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(file), run_name="__main__")
    assert ending.value.code is True


@pytest.mark.parametrize(
    ("text", "options", "action"),
    [
        ("x = randn(2, 8); F.selu(x * 4).abs()", {"skip": "scaled_elu"}, "formula"),
        ("x = randn(1, 8, 64); nn.Conv1d(8, 8, 7, padding=9, dilation=3)(x)", {"skip": "short_conv1d"}, "halves"),
        ("x = randn(1, 2, 4, 4, 4); F.max_pool3d(x, 2)", {"rules": []}, "rules"),
        ("x = tensor([[0.01, 0.2]]); (x * 300).exp().log() + 1", {}, "cpu"),
        (
            "x = randn(2, 8, 4, 8, 8); x.flatten(0, 1).sigmoid().reshape(2, 8, 4, 8, 8)",
            {"skip": "activation_between_reshapes"},
            "barrier",
        ),
        (
            "x = randn(1, 32, 16, 8); F.silu(nn.Conv2d(32, 32, 3)(x))",
            {"skip": "silu_in_16_bits", "precision": "16a8w"},
            "rows",
        ),
    ],
    ids=["another form", "a layer's form", "no CPU kernel", "overflow", "compiler crash", "quantized"],
)
@pytest.mark.rule_off
def test_first_remedy_that_is_right(text, options, action):
    model = Reproducer(text)
    lowered = lower(model, model.inputs, calibration=[model.inputs] if "precision" in options else None, **options)
    assert [repair.action for repair in lowered.report.repairs] == [action] * (1 + (action == "cpu"))  # exp, then log
    assert lowered.verify(model.inputs).ok
    assert lowered.report.fully_delegated == (action != "cpu")
    assert all("repair moved it" in cpu_op.reason for cpu_op in lowered.report.cpu_ops)


def test_cpu_takes_only_the_repeats_that_are_wrong():
    inputs = [torch.tensor([largest, 1.0]) for largest in (60.0, 2.0, 50.0)]  # no one scale holds both exponentials
    lowered = lower(Fn(lambda *xs: [x.exp().log() for x in xs]), inputs)
    assert {cpu_op.origin.node for cpu_op in lowered.report.cpu_ops} == {"exp", "log", "exp_2", "log_2"}


@pytest.mark.parametrize("action", ["barrier", "rows", "halves", "formula"])
def test_remedies_change_no_value(action):
    layers = nn.Conv2d(4, 6, 3, 2, (1, 2), groups=2), nn.GroupNorm(3, 6), nn.SiLU(), nn.Conv2d(6, 5, 1), nn.LeakyReLU()
    norms = nn.Linear(5, 3, bias=False), nn.LayerNorm(3), nn.GELU("tanh"), nn.RMSNorm(3)
    ending = Fn(lambda x: F.selu((x @ x.mT).softmax(-1) * x[..., :1].sigmoid()))
    program = export(nn.Sequential(*layers, *norms, ending), (2, 4, 8, 8))
    plan = Plan(repairs=(Repair(action, tuple(node.name for node in program.graph.nodes)),))
    result = rewrite_program(program, select(), plan, Hardware())
    assert sum(rule == action for rule, _ in result.journal.fired) >= 4
    assert_same(program, result.program)


def test_a_right_model_needs_no_repair():
    lowered = lower(nn.Linear(4, 4), torch.randn(2, 4))
    assert (lowered.plan.repairs, lowered.report.gave_up) == ((), "")
    with pytest.raises(QnnPassesError, match="nothing to reproduce"):
        lowered.save_reproducer("never.py")


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (F.selu, {"repair_timeout": 0.01}, "time for repair ran out"),
        (F.selu, {"repair": False}, "repair is switched off"),
        (torch.log, {}, "PyTorch itself gives NaN"),
        (lambda x: x.cumprod(1), {}, "CPU kernels that this runtime lacks"),
    ],
)
def test_wrong_file_is_never_returned(function, options, reason):
    with pytest.raises(QnnPassesError, match=f"(?s)WRONG on simulator.*{reason}") as raised:
        lower(Fn(function), torch.randn(2, 8), rules=[], **options)
    nearest = raised.value.nearest
    assert reason in nearest.report.gave_up
    assert nearest.buffer and not nearest.verify().ok
    if "repair" in options:
        assert "at fault is aten.selu" in str(raised.value)


def test_progress_is_shown_and_ctrl_c_leaves_nothing(tmp_path, monkeypatch):
    said = []

    def interrupt():
        if any("Looking for the operators at fault" in line for line in said):
            raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("qnn_passes"), "debug", lambda _, line: said.append(line))
    monkeypatch.setattr(progress, "refresh", interrupt)
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    before = children.read_text()
    with pytest.raises(KeyboardInterrupt):
        lower(*encoder(1), skip=SKIP)
    assert (children.read_text(), list(tmp_path.iterdir())) == (before, [])
