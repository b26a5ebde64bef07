"""The default checks follow common sense, and metrics judge over samples."""

import functools
import json
import math
import re

import pytest
import torch
from helpers import Fn, compiled
from torch import nn

from qnn_passes import QnnPassesError, lower
from qnn_passes._passes.precision import Precision
from qnn_passes.capture.program import capture
from qnn_passes.verification.compare import compare
from qnn_passes.verification.metrics import Goal, named_loss
from qnn_passes.verification.near_ties import chosen_by_floats, without_ties
from qnn_passes.verification.verdict import Verification


def problem(got, want, precision="8a8w"):
    return compare("y", got, want, None, Precision(precision), Goal()).problem


def noisy(x, decibels):
    return x + torch.randn_like(x) * x.std() * 10 ** (-decibels / 20)


def in_8_bits(x):
    step = (x.max() - x.min().clamp(max=0)) / 255
    return (x / step).round() * step


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w", "16a4w"])
@pytest.mark.parametrize(("rows", "classes"), [(1, 1), (100, 1), (8400, 80)])
def test_scores_beside_boxes_are_judged_on_their_own_scale(precision, rows, classes):
    want = torch.cat([100 + torch.rand(1, rows, 4) * 540, 0.3 + torch.rand(1, rows, classes) * 0.6], 2)
    for turn in (lambda x: x, lambda x: x.mT):
        assert "on their own scale" in problem(turn(want * (want > 1)), turn(want), precision)
        assert not problem(turn(want * 1.002), turn(want), precision)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(1, 1000) + 12 * (torch.arange(1000) == 7)).softmax(-1),
        lambda: torch.tensor([[1.2, -0.5, 0.8, 0.004]]),
        lambda: (torch.randn(1, 64, 7, 7) + torch.linspace(-3.2, 1, 64)[:, None, None]).relu(),
        lambda: 5 + torch.randn(4, 32) * 0.001,
    ],
)
def test_values_that_are_small_by_chance_fail_nothing(make):
    assert not problem(in_8_bits(want := make()), want)


def test_one_stray_in_a_million_passes_and_a_wrong_border_does_not():
    want = torch.randn(1, 4, 500, 500)
    stray, border = noisy(want, 35), noisy(want, 60)
    stray[0, 1, 2, 3] += 4
    border[..., 0, :100] = 0
    assert not problem(stray, want, "fp16")
    assert problem(border, want, "fp16")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w", "16a4w", "16a2w"])
def test_language_model_with_wrong_tokens_fails_in_every_precision(precision):
    want = torch.randn(1, 20, 5000) * 3 - 90
    assert problem(want + torch.randn_like(want) * 2, want, precision)
    assert not problem(want + torch.randn_like(want) * 0.1, want, precision)


@pytest.mark.parametrize(
    ("function", "tied", "wrong"),
    [
        (lambda x: x.argmax(-1), [1], [2]),
        (lambda x: x.max(1, keepdim=True)[1].int().flatten(), [1], [7]),
        (lambda x: x.topk(2)[1], [[1, 0]], [[0, 0]]),
        (lambda x: x > 4.9995, [[True, True, False, False]], [[True, False, True, False]]),
    ],
)
def test_near_ties_are_right(function, tied, wrong):
    x = torch.tensor([[5.0, 4.999, 1.0, -3.0]])
    method, want = capture(Fn(function), x).methods["forward"], function(x)
    for got, is_right in ((tied, True), (wrong, False)):
        (judged,) = without_ties(method, [torch.tensor(got, dtype=want.dtype)], [want], quantized=False)
        assert torch.equal(judged, want) == is_right


def test_named_metrics():
    want, got = torch.tensor([[0.0, math.log(3)], [2.0, 0.0]]), torch.tensor([[0.0, -1e-9], [2.0, 0.0]])
    assert named_loss("kl", got, want) == pytest.approx((0.25 * math.log(0.5) + 0.75 * math.log(1.5)) / 2)
    assert named_loss("top1", got, want) == 0.5
    assert named_loss("max_error", got, want) == pytest.approx(math.log(3) / 2)
    assert named_loss("cosine", got, want) == pytest.approx(2)
    assert named_loss("kl", got * math.nan, want) == math.inf


@functools.cache
def small():
    samples = [(torch.randn(4, 16),) for _ in range(6)]
    model = Fn(lambda x, layer: {"logits": layer(x)}, nn.Linear(16, 8))
    return compiled(model, samples[0], precision="16a8w", calibration=samples), samples


def test_worst_sample_is_named():
    lowered, samples = small()
    given = [(samples[0][0] * 0.5,), (samples[1][0] * 30,), samples[2]]
    verdict = lowered.verify(samples=iter(given), metric=" Cosine", tolerance=1e-3, locate_fault=False)
    assert (verdict.ok, verdict.worst_sample, verdict.metric, len(verdict.losses)) == (False, 1, "cosine", 3)
    assert json.loads(verdict.to_json())["loss"] == verdict.losses[1] > 100 * verdict.losses[0]
    assert "is sample 1" in str(verdict)
    assert "1 of the 3 test inputs are calibration inputs" in str(verdict)
    assert lowered.verify(samples=given[:1]).notes == []


def test_metric_of_your_own_sees_the_structure():
    def gap(got, want):
        return (got["logits"] - want["logits"]).abs().max()

    lowered, samples = small()
    assert lowered.verify(samples=samples[:2], metric=gap, tolerance=0.05).ok
    assert not lowered.verify(metric=gap, tolerance=1e-6, locate_fault=False).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "cosin"}, "Did you mean 'cosine'"),
        ({"metric": max}, "needs a `tolerance`"),
        ({"metric": lambda got, want: got.nothing, "tolerance": 1}, "The metric failed"),
        ({"tolerance": -1}, "zero or more"),
        ({"samples": []}, "samples is empty"),
        ({"samples": [torch.zeros(4, 16), torch.zeros(3)]}, "in sample 1 of samples"),
        ({"samples": [], "inputs": ()}, "either"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(QnnPassesError, match=message):
        small()[0].verify(**options)


@pytest.mark.parametrize("metric", ["kl", "top1", "cosine"])
@pytest.mark.parametrize("function", [lambda x: x.sum(-1, keepdim=True), lambda x: (x, x.sum())])
def test_metric_that_cannot_see_an_output_is_an_error(metric, function):
    with pytest.raises(QnnPassesError, match=f"The metric {metric} cannot see output"):
        lower(Fn(function), torch.randn(4, 8), metric=metric)


@pytest.mark.parametrize(
    ("goal", "text"),
    [
        ({}, r"(the SQNR is [\d.]+ dB \(at least 17 dB\)|of the largest value \(limit 2 %\))"),
        ({"tolerance": 0.05}, r"the largest error is [\d.]+ % of the largest value \(limit 5 %\)"),
        ({"metric": "cosine"}, r"1 - cosine is [\d.e-]+ \(limit 0.01\)"),
        ({"metric": "kl"}, r"the KL divergence is [\d.e-]+ nats \(limit 0.03 nats\)"),
    ],
)
def test_verdict_and_page_give_the_limit_that_decided(goal, text, tmp_path):
    lowered, samples = small()
    verdict = lowered.verify(samples=samples[:2], **goal)
    lowered.save_html(page := tmp_path / "page.html", verdict)
    assert verdict.loss <= verdict.tolerance
    assert re.search(text, str(verdict).splitlines()[0]) and re.search(text, page.read_text())
    assert ("top-1 agreement 100 %" in str(verdict)) == (goal.get("metric") != "cosine")


def test_noise_that_passes_is_shown_beside_the_limit_that_it_met():
    want = torch.randn(1, 4, 32, 32)
    (got := want.clone())[0, 0, 0, 0] += 0.14 * want.abs().max()
    assert compare("y", got, want, None, Precision("16a8w"), Goal()).decided_by.endswith(
        "14 % of the largest value (limit 30 %)"
    )


@pytest.mark.parametrize(("count", "is_choice", "is_right"), [(12, True, True), (160, True, False), (1, False, False)])
def test_few_pixels_of_a_mask_may_differ_and_no_sum_of_integers(count, is_choice, is_right):
    want = torch.zeros(1, 160, 160, dtype=torch.long)
    (got := want.clone())[0, 0, :count] = 1
    found = compare("y", got, want, None, Precision("fp16"), Goal(), is_choice)
    assert (found.ok, found.decided_by.startswith(f"{count} of 25,600 elements differ")) == (is_right, True)
    method = capture(Fn(lambda x, ids: (x.argmax(0).T + 1, ids + 1)), (torch.ones(2, 2, 2), want)).methods["forward"]
    assert chosen_by_floats(method) == [True, False]


@pytest.mark.parametrize(("got", "blames_quantization"), [([1.0, -0.4], True), ([1.0, -0.9], False)])
def test_an_error_as_large_as_the_quantized_models_is_blamed_on_quantization(got, blames_quantization):
    got, want, rounded = map(torch.tensor, (got, [1.0, 0.0], [1.0, 0.4]))
    found = compare("y", got, want, rounded, Precision("8a8w"), Goal())
    assert Verification("simulator", "8a8w", 1, 2, "", [found]).blames_quantization == blames_quantization


def test_both_parts_of_an_error_have_its_scale():
    want = torch.tensor([1.0, 0.0])
    found = compare("y", want * 0.7, want, want * 0.4, Precision("8a8w"), Goal())
    assert (found.error, found.quantization_error, found.htp_error) == pytest.approx((0.3, 0.6, 0.3))
    assert "partly in the other direction" in str(Verification("simulator", "8a8w", 1, 2, "", [found]))
