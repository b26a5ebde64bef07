"""Verdicts, and finding the operator at fault."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, compiled
from torch import nn

from qnn_passes._passes.precision import A8W8, FLOAT
from qnn_passes.verification.compare import compare
from qnn_passes.verification.metrics import Goal


class Snake(nn.Module):
    def forward(self, x):
        wave = (x * 0.01).sin()
        return wave.pow(2)


@pytest.mark.rule_off
def test_fault_of_two_operators_is_placed_and_can_be_kept_on_the_cpu(tmp_path):
    model = nn.Sequential(nn.Hardtanh(-3, 3), nn.LeakyReLU(0.9), nn.ELU(2.0), Snake(), nn.Hardtanh(), nn.Tanh())
    x = torch.randn(1, 8, 256)
    lowered = compiled(model, x, rules=[])
    verdict = lowered.verify((x,))
    fault = verdict.fault
    assert not verdict.ok
    assert (fault.origin.op, fault.origin.module, fault.origin.file) == ("aten.pow.Tensor_Scalar", "3", __file__)
    assert (fault.origin.code, fault.outputs) == ("return wave.pow(2)", ("float32[1, 8, 256]",))
    assert fault.region == ("sin", "pow_1")
    assert json.loads(verdict.to_json())["fault"]["origin"]["line"] == fault.origin.line
    lowered.save_html(page := tmp_path / "page.html", verdict)
    assert page.read_text().count("First operator at fault.</b>") == 1
    repaired = compiled(model, x, rules=[], keep_on_cpu=[fault.keep_on_cpu])
    assert [cpu_op.origin for cpu_op in repaired.report.cpu_ops] == [fault.origin]
    assert repaired.verify().ok


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_module_kept_on_the_cpu(precision):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.SELU()), nn.Linear(4, 4))
    lowered = compiled(model, torch.randn(3, 4), precision=precision, keep_on_cpu="1")
    assert ({cpu_op.origin.module for cpu_op in lowered.report.cpu_ops}, lowered.report.delegates) == (
        {"1.0", "1.1"},
        2,
    )
    assert lowered.verify(tolerance=0.05).ok


def test_overflow_inside_the_model_is_named_and_placed():
    verdict = compiled(
        Fn(lambda x: (x * 300).exp().log()), torch.tensor([[0.01, 0.05]]), skip="scale_into_range"
    ).verify()
    assert (verdict.ok, verdict.fault.origin.op) == (False, "aten.exp.default")
    assert "fp16 overflow" in str(verdict)


def test_quantized_verdict_shows_both_errors_and_obeys_tolerances():
    lowered = compiled(nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU()), torch.randn(1, 3, 8, 8), precision="8a8w")
    verdict = lowered.verify()
    (output,) = verdict.outputs
    assert verdict.ok
    assert 0.001 < output.quantization_error < 0.05
    assert output.htp_error < 0.05
    assert 25 < output.sqnr_db < 60
    assert "the quantized model in PyTorch is off by" in str(verdict)
    assert not lowered.verify(tolerance=1e-4, locate_fault=False).ok


def test_reference_is_the_model_before_any_rule():
    import qnn_passes

    wrong = qnn_passes.rule(torch.ops.aten.selu)(lambda x: x.relu())
    assert not compiled(Fn(F.selu), torch.randn(2, 8), extra_rules=[wrong]).verify().ok


@pytest.mark.parametrize(
    ("got", "want", "problem"),
    [
        ([1.0, 2.01], [1.0, 2.0], ""),
        ([1.0, 2.1], [1.0, 2.0], "5 % of the largest value (limit 2 %)"),
        ([1.0, math.nan], [1.0, 2.0], "holds NaN"),
        ([1.0, 131008.0], [1.0, 2.0], "holds infinity"),
        ([1.0, 131008.0], [1.0, 1e5], "fp16 overflow"),
        ([1.0, -131008.0], [1.0, -math.inf], ""),
        ([1.0, 0.0], [1.0, -math.inf], "gives infinity"),
        ([1.0, 2.0], [1.0, math.nan], "PyTorch itself gives NaN"),
        ([[1.0]], [1.0], "is float32[1, 1], not float32[1]"),
        ([1.0], [1], "is float32[1], not int64[1]"),
        ([1, 5000], [1, 5001], "1 of 2 elements differ, which is 50 % (limit 0 %)"),
    ],
)
def test_problems_are_named(got, want, problem):
    found = compare("y", torch.tensor(got), torch.tensor(want), None, FLOAT, Goal(None, 0.02)).problem
    assert problem in found
    assert bool(found) == bool(problem)


def test_error_added_by_the_htp_fails_within_the_total_tolerance():
    want = torch.tensor([1.0, 2.0])
    assert "the HTP differs" in compare("y", want * 1.2, want, want * 1.01, A8W8, Goal(None, 0.3)).problem
