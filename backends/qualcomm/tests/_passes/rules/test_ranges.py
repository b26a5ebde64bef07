"""Values beyond what fp16, int32 or an encoding holds, on the simulator and with no repair."""

import pytest
import torch
from helpers import Fn, assert_reproducers_pass, assert_same, compiled, export, fired, rewritten
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qnn_passes
from benchmarks import faults
from qnn_passes.verification.snippets import Reproducer, Reproducers

LOWEST = "torch.finfo(torch.float32).min"
MASK = "x = randn(2, 8, 8) * 4; m = torch.ones(8, 8).tril() * (torch.arange(8) >= 2)"
PITCH = "f = (220 + 60 * torch.sin(torch.arange(1200.0) / 300)[None]).half().float()"
PEAKS = "x = (ramp(1, 3, 100, 61) % 6100 == tensor([5000, 2051, 6099]).view(3, 1, 1)) * 1.0"
OVERFLOWS = [
    "x = randn(2, 64) * 4; ((x * 20000).pow(2) @ randn(64, 8).abs()).clamp(min=1e-10).log10()",
    "x = randn(1, 256); torch.log1p(torch.stft(x * 32768, 64, 32, window=torch.hann_window(64), return_complex=True).abs() ** 2)",
    "x = randn(2, 3000) + 40; x.cumsum(1) / torch.arange(1, 3001)",
    "x = randn(2, 3000) + 40; w = torch.rand(2, 3000).half().float(); (x * w).sum(1) / w.sum(1)",
    "x = randn(4, 32) * 200; y = randn(4, 32) * 200; (x * y).sum(1) / ((x * x).sum(1) * (y * y).sum(1)).sqrt()",
    "q = randn(1, 512, 8) * 20; k = randn(1, 512, 8) * 20; v = randn(1, 512, 8) + 1; (lambda q, k: q @ (k.mT @ v) / (q @ k.sum(1)[..., None] + 1e-6))(F.elu(q) + 1, F.elu(k) + 1)",
    "x = randn(2, 4, 32); nn.LayerNorm(32)(x + F.linear(F.gelu(F.linear(x, randn(32, 32) * 9000)), randn(32, 32) * 30, randn(32) * 1e4))",
    "x = randn(1, 8, 8, 8); nn.GroupNorm(2, 8)(F.max_pool2d(F.conv2d(F.silu(x * 500), randn(8, 8, 3, 3) * 300).relu(), 2))",
    "x = randn(2, 16) * 6 + 12; x.exp().sum(1).log()",
    "x = randn(2, 16) * 20; 3 / (x.exp() + 2)",
    "x = randn(2, 16); ((x * 300 * 300).clamp(-7, 7), (x * 1e7).tanh(), x * 400 * 400 > 1e5)",
    "x = randn(4, 8) * 300; (x @ x.t()).softmax(-1)",
    "b = (torch.rand(6, 2) * 900 + 100).half().float(); (lambda a: a / (a + a[:, None]))(b[:, 0] * b[:, 1])",
    "x = randn(8, 8) * 30; torch.where(x < 2, x.exp(), x)",
]
LOUD = (
    "q = (randn(2, 3, 8, 24) + 9).half().float(); k = (randn(2, 3, 8, 24) + 9).half().float(); v = randn(2, 3, 8, 24)"
)
LARGE_SCORES = [
    f"{LOUD}; F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)",
    f"{LOUD}; F.scaled_dot_product_attention(q[:, :, :1], k[:, :1], v[:, :1], scale=0.25, enable_gqa=True)",
    f"{LOUD}; (q @ k.mT / 5 + randn(3, 8, 8)).softmax(-1) @ v",
    f"{LOUD}; (q @ k.mT * 0.3 + (torch.arange(8) < 2) * {LOWEST}).softmax(-1)",
    f"{LOUD}; (0.25 * torch.einsum('bhtd,bhsd->bhts', q, k) - 1e4 * (torch.arange(8) > 5)).softmax(3)",
    f"{LOUD}; torch.baddbmm(randn(3, 1, 8), q[0], k[0].mT, alpha=0.25).softmax(-1, torch.float32)",
    f"{LOUD}; (k @ q.mT / 4).softmax(-2)",
    f"{LOUD}; (q @ k.mT / 4).permute(3, 1, 0, 2).softmax(0)",
    f"{LOUD}; (q @ k.mT / 4 + (v[..., :1, :8] > 0) * {LOWEST} + torch.full((8, 8), {LOWEST}).triu(1)).softmax(-1)",
    f"{LOUD}; (q @ k.mT / 4).masked_fill(v[..., :8] > 1, -1e9).softmax(-1)",
    f"{LOUD}; torch.bmm(q.flatten(0, 1) / 4, -k.flatten(0, 1).mT).view(2, 3, 8, 8).softmax(-1)",
    f"{LOUD}; (lambda s: (s - s.amax(-1, True)).exp())(q[0, 0] @ k[0, 0].t() / 4)",
]
IN_FP16 = {
    "overflows": OVERFLOWS,
    "large scores": LARGE_SCORES,
    "phases": [
        f"{PITCH}; (2 * torch.pi * (f / 16000).cumsum(-1) * tensor([[1.0], [2], [5]])).sin()",
        f"{PITCH}; (f * (2 * torch.pi / 24000)).cumsum(1).cos()",
        f"{PITCH}; (((f[..., None] * tensor([1.0, 2, 3]) / 22050) % 1).cumsum(1) * 2 * torch.pi + randn(3)).sin()",
        f"{PITCH}; (f.cumsum(1)[..., None] * tensor([1e-3, 3e-3])).sin()",
        "x = torch.linspace(-900, 1000, 64).half().float(); (x.sin(), x.cos())",
    ],
    "whole numbers": [
        f"{PEAKS}; (lambda i: (i % 61, (i / 61).floor(), i // 61, torch.div(i, 61, rounding_mode='trunc'), i.fmod(61.0)))(x.flatten(2).argmax(2).float())",
        f"{PEAKS}; (lambda i: i - (i / 61).floor() * 61)(x.flatten(2).max(2)[1].float())",
        "t = torch.arange(70000, 70008) * 3; (t.float()[1:] - t.float()[:-1], t.float() - 210000, t[:, None] * 1.0 - t)",
        "t = tensor([1, 7001, 50256, -3]); ((t * 1000003) % 1024, (t * 2654435761 + 12345) % 997, (t * 40503 * t) & 255)",
        "t = tensor([1, 7001, 50256, -3]); (lambda y: y.long())(" + "(" * 12 + "t.float()" + " + 1)" * 12 + ")",
    ],
    "ends": [
        "p = tensor([0.0, 0.5, 1]); (p.logit(1e-6), (lambda q: (q / (1 - q)).log())(p.clamp(1e-5, 1 - 1e-5)), p.log().clamp(min=-20))",
        "p = tensor([0.1, 0.45, 0.55, 0.75, 0.9]); (p.logit(0.25), p.logit(0.6), p.logit(0.75))",
        "x = tensor([[2.0, 0, 0]]); p = tensor([[0.0, 0.5, 0.5]]); (x * 4 + p.log()).softmax(-1)",
        "x = tensor([1.0, 3, -9]) / 2**22; y = tensor([2.0, 8, 9]) / 2**22; x / y",
        "x = tensor([1.0, 100, -100]); (x * 1000).isfinite()",
        "x = tensor([0.0, 1, -2, 3]); n = tensor([0.0, 0, 0, 4]); ((x / n).isnan(), (x / n).isinf(), (x / n).nan_to_num(7, 8, -9), x.sqrt().isnan())",
        "x = randn(1, 50, 8) / 4 - 12; (x * x).mean(1) - x.mean(1) ** 2",
    ],
    "masks": [
        *(f"{MASK}; (x + (1 - m) * {fill}).softmax(-1)" for fill in (LOWEST, -1e9)),
        f"{MASK}; (x - 1e30 * (1 - m) + (1 - m.t()) * {LOWEST} * m + torch.full((8, 8), -torch.inf).triu(7))[:, 2:, :].sigmoid()",
        f"{MASK}; x.masked_fill(m == 0, -torch.inf).softmax(-1).nan_to_num()",
        f"{MASK}; (lambda p: torch.where(p != p, 0.0, p))(x.masked_fill(m == 0, -torch.inf).softmax(-1) @ x)",
        f"{MASK}; (lambda y: (y.amax(1), y.relu(), y.argmax(2)[:, 2:], y.log_softmax(2)[:, 2:, 2]))(x.masked_fill(m == 0, -torch.inf))",
        f"{MASK}; F.scaled_dot_product_attention(x / 4, x / 4, x, m.bool())",
        "x = randn(2, 8, 8); m = torch.full((8, 8), -torch.inf).triu(1); F.scaled_dot_product_attention(x, x, x, m)",
    ],
}
QUANTIZED = [
    f"{PEAKS}; (lambda i: (i % 61, (i / 61).floor()))(x.flatten(2).argmax(2).float())",
    "x = randn(4, 8); k = tensor([1.0, 0, 2, -1]); (lambda k: x * (k != -1) + (k == 1) * 2.0 + (k >= 2) * x + (k < 1))(k[:, None])",
    "x = tensor([0.0, 1, 2]); n = tensor([0.0, 2, 4]); torch.where((x / n).isnan(), -1.0, x / n)",
    f"{MASK}; (x / 4).masked_fill(m == 0, -torch.inf).softmax(-1).nan_to_num()",
    "x = tensor([torch.nan, 1, -1, 2]); x.nan_to_num(0.0) * 2",
    "p = tensor([0.1, 0.45, 0.55, 0.7, 0.9]); p.logit(0.6)",
    "x = tensor([0.3, -100, 7.25, 55.1]); torch.where(x == -100, 0.0, x)",
]


@pytest.mark.parametrize("kind", IN_FP16)
def test_right_and_whole(kind):
    assert_reproducers_pass(IN_FP16[kind], "fp16")


@pytest.mark.parametrize("kind", ["masks", pytest.param("ends", marks=pytest.mark.sweep)])
def test_on_the_chip_that_takes_infinity_for_nan(kind):
    assert_reproducers_pass(IN_FP16[kind], "fp16", soc="SM8850")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_quantized(precision):
    moments = "x = randn(1, 100, 8) * torch.linspace(1.5, 0.2, 8) - 12; (x - x.mean(1, True)) / ((x * x).mean(1, True) - x.mean(1, True) ** 2).clamp(min=1e-5).sqrt()"
    assert_reproducers_pass(QUANTIZED + [moments] * (precision == "16a8w"), precision)


def test_nothing_overflows_inside():
    model = Reproducers(OVERFLOWS + IN_FP16["masks"])
    verdict = compiled(model, model.inputs).verify(locate_fault=False)
    assert not [output.problem for output in verdict.outputs if "overflow" in output.problem]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("x = tensor([torch.nan, torch.inf, 2]); x.isnan()", "told apart"),
        ("x = tensor([torch.nan, torch.inf, 2]); x.nan_to_num(0, 1)", "told apart"),
    ],
)
def test_what_the_samples_put_beyond_the_htp_runs_on_the_cpu(text, reason):
    wrong, report = faults.wrong_ones([text], "fp16")
    assert not wrong
    assert any(reason in op.reason for op in report.cpu_ops), str(report)


@pytest.mark.parametrize("text", ["t = tensor([1, 50256]); (t * 1000003) // 999983", "t = tensor([2**40]); t % 100003"])
def test_integer_past_32_bits_is_refused(text):
    model = Reproducer(text)
    with pytest.raises(qnn_passes.QnnPassesError, match=r"snippets.py:\d+: .* past the 32 bits"):
        compiled(model, model.inputs)


@pytest.mark.parametrize("soc", ["SM8450", "SM8650", "SM8850"])
def test_negative_zero_keeps_its_sign_though_no_sample_has_one(soc):
    model, x = Fn(lambda x: (x.signbit(), torch.ones(8).copysign(x))), torch.tensor([0.0, 1e-7, 1, 6e4])
    lowered, x = qnn_passes.lower(model, torch.randn(8), soc, repair=False), torch.cat([x, -x])
    assert lowered.report.fully_delegated and lowered.verify(x)
    torch.testing.assert_close(lowered(x), model(x))


def test_negative_zero_keeps_a_quantized_sign_on_the_cpu():
    program = export(lambda x: torch.ones(2).copysign(x), torch.tensor([-0.0, 1]))
    assert "-0.0" in "".join(rewritten(program, "16a8w").journal.declined.values())


def test_mask_that_the_example_does_not_have():
    model, scores = Fn(lambda x, mask: (x + mask).softmax(-1)), torch.randn(4, 4)
    lowered = compiled(model, (scores, torch.zeros(4, 4)), "SM8850")
    assert lowered.verify((scores, torch.full((4, 4), -torch.inf).triu(1)), locate_fault=False).ok


def test_samples_show_an_overflow_that_the_example_does_not():
    model, loud = Fn(lambda x: (x * x + 1).log()), torch.linspace(200, 3000, 8)
    assert qnn_passes.lower(model, torch.ones(8), samples=[loud], repair=False).report.fully_delegated


@given(st.sampled_from(OVERFLOWS), st.sampled_from([1e-2, 0.3, 1.5]))
def test_scaling_holds_for_other_inputs(text, gain):
    model = Reproducer(text)
    program = export(model, *model.inputs)
    assert_same(program, rewritten(program).program, *(x * gain for x in model.inputs), atol=2e-3, rtol=2e-3)


def test_ordinary_values_are_not_scaled():
    layers = Fn(lambda x, m, layer: (layer(x * 100) + (1 - m) * -1e4).softmax(-1), nn.Linear(8, 8))
    assert "scale_into_range" not in fired(rewritten(export(layers, (2, 8), torch.eye(2, 8))))


def test_scores_that_are_assigned_beside_boxes():
    def head(x):
        rows = torch.zeros(20, 7)
        rows[:, :4] = x[:, :4].sigmoid() * 640
        rows[:, 4:6] = x[:, 4:6].sigmoid()
        rows[:, 6] = x[:, 6].sigmoid()
        return rows

    x = torch.randn(20, 7)
    scores = compiled(Fn(head), x, precision="8a8w")(x)[:, 4:]
    torch.testing.assert_close(scores, head(x)[:, 4:], atol=0.03, rtol=0)


@given(st.sampled_from(LARGE_SCORES), st.sampled_from([-0.1, 0.3]))
def test_large_scores_hold_for_other_inputs(text, gain):
    model = Reproducer(text)
    program = export(model, *model.inputs)
    result = rewritten(program)
    assert "shift_large_scores" in fired(result)
    assert_same(program, result.program, *(x * gain for x in model.inputs), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "reader",
    [
        lambda scores: (scores / 100).softmax(-1),
        lambda scores: scores.softmax(0),
        lambda scores: (scores.softmax(-1), scores),
        lambda scores: scores.flatten().softmax(-1),
        lambda scores: scores.clamp(max=300).softmax(-1),
        lambda scores: scores.masked_fill(torch.eye(8) > 0, 300).softmax(-1),
    ],
)
def test_scores_stay_where_they_end_small_or_their_level_counts(reader):
    program = export(lambda q, k: reader(q @ k.mT), *torch.randn(2, 3, 8, 16) + 4)
    assert "shift_large_scores" not in fired(rewritten(program))
