"""The report, its page, and the estimate."""

import dataclasses
import json

import pytest
import torch
from helpers import Fn, compiled, dom_of
from torch import nn

import qnn_passes
from qnn_passes.cost import htp_profile
from qnn_passes.report.page import render
from qnn_passes.report.report import Tried
from qnn_passes.verification.layer_errors import errors_along

HOSTILE = "<img src=x onerror=document_title=1>"


class Odd(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1)


@pytest.fixture(scope="module")
def report():
    model = nn.Sequential(nn.ReflectionPad3d(1), Odd(), Odd(), nn.Tanh())
    return qnn_passes.check(model, torch.randn(1, 2, 3, 4, 5), skip=["rank"])


def test_each_cpu_operator_has_its_line_and_reason(report):
    lgamma, _, tanh = report.cpu_ops
    assert (lgamma.origin.module, lgamma.origin.file, lgamma.origin.code) == (
        "1",
        __file__,
        "return torch.lgamma(x.abs() + 1)",
    )
    assert (lgamma.inputs, lgamma.reason) == (("float32[1, 2, 5, 6, 7]",), "the HTP backend has no such operator")
    assert tanh.reason.startswith("the HTP does not take this operator at rank 5")
    assert "incorrect Rank 5" in tanh.reason
    assert report.rewrites["border_pad"] == 1
    assert [op.place for op in report.operators] == ["rewritten", *["htp", "htp", "cpu"] * 2, "cpu"]


def test_repeats_are_grouped(report):
    assert str(report).count("On the CPU") == 2
    assert "aten.lgamma.default x2" in str(report)


def test_json(report):
    data = json.loads(report.to_json())
    assert (data["version"], data["delegates"], data["cpu_ops"][0]["origin"]["op"]) == (1, 2, "aten.lgamma.default")
    assert data["htp_share"] == data["htp_ops"] / (data["htp_ops"] + 3)


def test_declined_rule_gives_its_reason():
    report = qnn_passes.check(Fn(lambda x: x.sort(stable=True)[1]), torch.randn(2, 5000))
    assert [(declined.rule, declined.reason[:18]) for declined in report.declined] == [("sort", "the table of pairs")]
    assert "Declined: sort" in str(report)


def test_provenance_survives_quantization():
    report = qnn_passes.check(nn.Sequential(nn.Linear(4, 4), Odd()), torch.randn(2, 4), precision="8a8w")
    assert [(cpu_op.origin.module, cpu_op.origin.file) for cpu_op in report.cpu_ops] == [("1", __file__)]


def test_page_of_5000_operators_in_a_browser(report, tmp_path):
    many = [
        dataclasses.replace(
            op,
            origin=dataclasses.replace(op.origin, module=f"{HOSTILE}.{index}.block", code="</code><script>1</script>"),
        )
        for index in range(625)
        for op in report.operators
    ]
    page = tmp_path / "report.html"
    page.write_text(render(dataclasses.replace(report, operators=many)), encoding="utf-8")
    dom = dom_of(page)
    assert (dom.count('<div class="op '), dom.count('<div class="op cpu')) == (5000, 3 * 625)
    assert "&lt;img src=x" in dom
    assert not any(tag in dom for tag in ("<img", "<script", "<link"))


def test_estimate():
    def estimate(channels, **options):
        model = nn.Sequential(nn.Conv2d(channels, channels, 3), nn.Sigmoid())
        return compiled(model, torch.randn(1, channels, 32, 32), **options).estimate()

    small, large = estimate(8, keep_on_cpu="sigmoid", soc="SM8850"), estimate(128)
    assert (small.soc, small.not_counted, large.soc, large.not_counted) == (
        "SA8797",
        ["aten.sigmoid.default"],
        "QCS9100",
        [],
    )
    assert 0 < small.cycles < large.cycles_low < large.cycles < large.cycles_high
    assert large.ddr_bytes >= 128 * 128 * 9 * 2  # the weights
    assert (large.transposes, large.uncosted_ops) == (2, 0)
    assert "estimate for QCS9100" in str(large)


def test_estimate_refuses_an_unknown_api(monkeypatch):
    monkeypatch.setattr(htp_profile, "INTERFACE_BYTES", {(2, 1): 8})
    with pytest.raises(qnn_passes.QnnPassesError, match=r"does not know version 2\.40"):
        compiled(nn.ReLU(), torch.randn(2)).estimate()


def test_plan_that_never_ran_is_not_drawn(report):
    tried = [Tried("8a8w", {}, 0.5, 1000, 0.6, True), Tried("fp16", {}, None, 2000)]
    assert render(dataclasses.replace(report, tried=tried)).count("<circle") == 1


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.GELU(), nn.Softmax(-1)])
def test_values_that_are_clipped_on_purpose_are_no_error_of_their_layer(activation):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), activation), torch.randn(16, 32)
    model[1].weight.data *= 12
    lowered = compiled(model, x, precision="16a8w")
    layers = errors_along(
        lowered._methods["forward"].exported, lowered._evaluator.prepare(lowered.plan).programs["forward"], [x]
    )
    assert min(layer.sqnr_db for layer in layers) > 25
