"""precision="auto"."""

import functools
import itertools
import random

import pytest
import torch
from helpers import Fn, dom_of
from torch import nn

from qnn_passes import QnnPassesError, lower
from qnn_passes._passes.precision import A8W8, A16W8
from qnn_passes.pipeline import Evaluator
from qnn_passes.quantization.tradeoff import Figures, Link, Tradeoff


class Outlier(nn.Module):
    """One channel is a thousand times the others, which 8 bits cannot hold."""

    def __init__(self):
        super().__init__()
        self.words, self.wide, self.head = nn.Embedding(8000, 128), nn.Linear(128, 128), nn.Linear(128, 16)
        self.wide.bias.data[0], self.head.weight.data[:, 0] = 600, 0

    def forward(self, ids):
        return self.head(self.wide(self.words(ids))) * 4


@functools.cache
def searched():
    torch.manual_seed(0)
    model, samples = Outlier().eval(), [(torch.randint(8000, (1, 16)),) for _ in range(12)]
    with torch.inference_mode():
        lowered = lower(model, samples[0], precision="auto", calibration=iter(samples[:8]), metric="kl", tolerance=0.01)
    return model, samples, lowered


def test_mixed_plan_is_right_and_cheaper_than_any_uniform_one():
    _, samples, lowered = searched()
    tried = {attempt.name: attempt for attempt in lowered.report.tried}
    (chosen,) = (attempt for attempt in tried.values() if attempt.chosen)
    verdict = lowered.verify(samples=samples[8:])
    assert (verdict.ok, verdict.metric, verdict.notes, lowered.report.fully_delegated) == (True, "kl", [], True)
    assert tried["8a8w"].cpu_loss > 0.01 > chosen.loss
    assert lowered.estimate().cycles == chosen.cycles < 0.8 * min(tried[name].cycles for name in ("16a8w", "fp16"))


def test_plan_is_replayed_and_edited():
    model, samples, lowered = searched()
    plan = lowered.plan.to_dict()
    again = lower(model, samples[0], plan=plan, calibration=samples[:8])
    assert (plan["held_out"], again.report.tried) == ([3, 7], [])
    assert torch.equal(again(*samples[9]), lowered(*samples[9]))
    plan["modules"]["head"] = "fp16"
    edited = lower(model, samples[0], plan=plan, calibration=samples[:8]).report.operators
    assert {op.precision for op in edited if op.origin.module == "head"} == {"fp16"}


def test_page_in_a_browser(tmp_path):
    _, samples, lowered = searched()
    lowered.save_html(page := tmp_path / "right.html")
    dom = dom_of(page)
    assert '<h1 class="htp">Verified on simulator</h1>' in dom
    assert all(text in dom for text in ('<svg id="layers"', '<svg id="plans"', "(chosen)", 'class="precision">8a'))
    assert dom.count("<circle") >= 3 + sum(
        bool(attempt.cycles and (attempt.loss or attempt.cpu_loss)) for attempt in lowered.report.tried
    )
    lowered.save_html(page, lowered.verify(samples[9], tolerance=0, locate_fault=False))
    assert '<h1 class="cpu">Wrong on simulator</h1>' in page.read_text()


def test_only_the_best_build_is_held_beside_the_next(monkeypatch):
    (model, samples, _), held, prepare = searched(), [], Evaluator.prepare

    def counting(evaluator, plan):
        held.append(sum(key[0] == "prepare" and key[1] != repr(plan) for key in evaluator._results))
        return prepare(evaluator, plan)

    monkeypatch.setattr(Evaluator, "prepare", counting)
    lowered = lower(model, samples[0], precision="auto", calibration=samples[:8], metric="kl", tolerance=0.01, cache="")
    assert len(lowered.report.tried) > 3 and max(held) == 1


def test_one_near_tie_does_not_rule_out_8_bits():
    torch.manual_seed(0)
    model, samples = nn.Linear(256, 2, bias=False), torch.randn(30, 1, 256)
    difference = (model.weight[1] - model.weight[0]).detach()
    samples += 8 * difference / difference.square().sum()
    samples[2] -= difference * (samples[2] @ difference - 1e-5) / difference.square().sum()
    lowered = lower(model, samples[0], precision="auto", calibration=list(samples), metric="top1", tolerance=0.1)
    assert len(lowered.plan.held_out) == 10 and 2 in lowered.plan.held_out
    assert lowered.report.tried[0].name == "8a8w" and 0 < lowered.report.tried[0].cpu_loss < 0.1


def test_16_bit_integers_where_fp16_overflows():
    model, x = Fn(lambda x: x * x / (x * x).amax()), torch.rand(4, 8) * 900
    lowered = lower(model, x, precision="auto", calibration=[x], metric="max_error", tolerance=0.002)
    assert lowered.report.fully_delegated
    torch.testing.assert_close(lowered(x), model(x), atol=0.002, rtol=0)


def test_named_modules_stay_and_a_chip_without_fp16_gets_none():
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), list(torch.randn(4, 32, 8))
    lowered = lower(model, samples[0], "SM8635", {"": "auto", "1": "16a16w"}, calibration=samples)
    assert lowered.report.operators[1].precision == "16a16w"
    assert not any("fp16" in attempt.shares for attempt in lowered.report.tried)


@pytest.mark.sweep
def test_goal_that_nothing_meets_names_the_nearest_and_the_layers():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
    with pytest.raises(QnnPassesError, match=r"The nearest is .* comes from [01] \(") as raised:
        lower(model, x, precision="auto", calibration=[x], metric="max_error", tolerance=1e-9)
    nearest = raised.value.nearest
    (chosen,) = (attempt for attempt in nearest.report.tried if attempt.chosen)
    assert chosen.loss == nearest.verify(tolerance=0.02, metric="max_error").loss < 0.02


@pytest.mark.parametrize("seed", range(5))
def test_cut_is_the_best_of_all_choices(seed):
    draw, names = random.Random(seed).uniform, "abcdef"
    options = {name: {A8W8: Figures(draw(0, 3e4), draw(0, 1)), A16W8: Figures(draw(3e4, 6e4), 0)} for name in names}
    links = [Link(*pair, 5000, {8: draw(0, 0.3), 16: 0}) for pair in [*itertools.pairwise(names), "ad", "cf"]]
    tradeoff = Tradeoff(options, links)

    def total(choice):
        return tradeoff.figures(choice).cycles + 5e4 * tradeoff.figures(choice).noise

    choices = (dict(zip(names, choice, strict=True)) for choice in itertools.product([A8W8, A16W8], repeat=6))
    assert total(tradeoff.at_price(5e4)) == pytest.approx(min(map(total, choices)))
