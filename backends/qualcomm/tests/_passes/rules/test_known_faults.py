"""Each fault of docs/faults.md: right with its rule on. `make faults` checks that it shows with the rule off."""

import dataclasses
import math
import re

import pytest
import torch
import torch.nn.functional as F
from case_table import assign
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from helpers import (
    ROOT,
    Fn,
    Together,
    assert_reproducers_pass,
    assert_right_and_whole,
    assert_same,
    compiled,
    export,
    fired,
    ops,
    rewritten,
)
from torch import nn, tensor

import qnn_passes
from benchmarks import faults, routes
from qnn_passes import sdk
from qnn_passes._passes.engine.driver import Phase, Schedule
from qnn_passes._passes.hardware import Hardware
from qnn_passes._passes.phases import REGISTRY
from qnn_passes._passes.plan import Plan
from qnn_passes._passes.rewriting import rewrite_program
from qnn_passes._passes.rules.shapes import barrier
from qnn_passes.verification.snippets import Reproducer

# What the Quantizer's encodings avoid, with no rule of their own.
ENCODING_FAULTS = {
    "16a8w": "x = ramp(2, 8) / 16; (x + 1).log()",
    "8a8w": "x = randn(3, 4, 5); row = randn(3, 5); x.select_scatter(row * 5, 1, 1)",
}


@pytest.mark.parametrize("name", faults.FAULTS)
def test_reproducer_meets_its_rule(name):
    rule, fault = faults.FAULTS[name]
    model = Reproducer(fault.reproducer)
    assert rule.name in fired(rewritten(export(model, *model.inputs), fault.precisions[0]))


def test_time_out_does_not_count_as_the_fault_showing(monkeypatch):
    assert faults.shows("outer_square#0") is True
    monkeypatch.setattr(faults, "SECONDS", 0.01)
    assert faults.shows("outer_square#0") is None


@pytest.mark.parametrize("precision", ENCODING_FAULTS)
@pytest.mark.rule_off
def test_fault_shows_with_stocks_encodings(precision):
    assert faults.wrong_ones([ENCODING_FAULTS[precision]], precision, rules=[])[0]


@pytest.mark.parametrize(
    "precision",
    ["fp16", "8a8w", "16a4w", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("16a8w", "fp16a8w"))],
)
def test_rules_avoid_them(precision):
    texts = faults.reproducers_in(precision) + list(ENCODING_FAULTS.values()) * (precision in ENCODING_FAULTS)
    wrong, report = faults.wrong_ones(texts, precision)
    assert not wrong
    assert all("casts the stored integers" in cpu_op.reason for cpu_op in report.cpu_ops), str(report)


def test_faint_channel_of_a_strided_depthwise_layer_spares_the_others():
    weight = "(ramp(32, 1, 3, 3) * 7).sin() * tensor([0.001] + [0.3] * 31).view(32, 1, 1, 1)"
    layer = f"x = randn(1, 32, 11, 11); F.conv2d(x, {weight}, tensor([3.0] * 31 + [-5]), 2, groups=32)"
    assert not faults.wrong_ones([layer, f"{layer}.relu()"], "16a8w")[0]


def test_softmax_of_nearly_equal_scores_in_16_bits():
    forms = ["x.softmax(-1)", "x.softmax(1)", "(x * 0.1).softmax(-1)", "F.scaled_dot_product_attention(x, x, x * 50)"]
    assert not faults.wrong_ones([f"x = randn(2, 4, 8, 8) * 0.02; {form}" for form in forms], "16a8w")[0]


def test_even_softmax_in_8_bits_adds_up_to_one():
    ends = [lambda p: p, lambda p: torch.cat([p, p.flip(0) * 0.5])[:8], lambda p: p @ torch.eye(p.shape[1])]
    forms = [(lambda x, end=end: end((x * 0.3).softmax(-1)), (8, size)) for end in ends for size in (64, 197, 1024)]
    model = Together(forms)
    for result in compiled(model, model.inputs, precision="8a8w").run(*model.inputs):
        torch.testing.assert_close(result.sum(-1), torch.ones(8), atol=0.015, rtol=0)


def test_page_is_current():
    page = (ROOT / "docs/faults.md").read_text(encoding="utf-8")
    for name, table in faults.tables().items():
        assert re.search(f"(?s)<!-- {name} -->\n(.*?)<!-- /{name} -->", page)[1] == table, "run `make faults`"


@pytest.mark.parametrize(
    ("arch", "version", "precision", "applies"),
    [
        (75, "2.51", "fp16", True),
        (75, "2.51", "fp16a8w", True),
        (75, "2.51", "8a8w", False),
        (79, "2.51", "fp16", False),
        (79, "9.99", "fp16", True),
        (None, None, "fp16", True),
    ],
)
def test_workaround_applies_where_its_fault_is_or_may_be(arch, version, precision, applies):
    rule = REGISTRY["product_of_halves"]
    rule = dataclasses.replace(rule, faults=[dataclasses.replace(rule.faults[0], architectures=(75,))])
    program = export(lambda x: x[:, :512] * x[:, 512:], (2, 1024))
    result = rewrite_program(program, Schedule([Phase("", [rule])]), Plan(precision), Hardware(None, arch, version))
    assert bool(fired(result)) == applies


def test_report_says_that_the_qnn_version_is_new(monkeypatch):
    assert qnn_passes.check(nn.ReLU(), torch.randn(2)).notes == []
    monkeypatch.setitem(vars(sdk.require()), "version", "2.60.1")
    assert "this is QNN 2.60. Every work-around stays on" in " ".join(
        str(qnn_passes.check(nn.ReLU(), torch.randn(2))).split()
    )


def test_workaround_that_declines_leaves_its_node_on_the_cpu():
    text = "x = randn(1, 140000); x.sin().topk(40000)[1]"
    model = Reproducer(text)
    report = qnn_passes.check(model, model.inputs)
    assert [cpu_op.op for cpu_op in report.cpu_ops] == ["aten.topk.default"]
    assert re.search("gets this form wrong; rule long_topk declined: .* fewer", report.cpu_ops[0].reason)
    with pytest.warns(UserWarning, match="aten.topk.default.*gets this form wrong"):
        qnn_passes.rewrite(export(model, *model.inputs))


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
@pytest.mark.usefixtures("no_qat_folding")
def test_graph_that_stock_quantized_gets_the_workaround_or_the_cpu(precision):
    names = "silu_in_16_bits broadcast_before_norm outer_product thin_depthwise quantized_cumulative_sum batch_norm"
    texts = [fault.reproducer for name in names.split() for fault in REGISTRY[name].faults]
    model = faults.Reproducers([*texts, "x = randn(1, 32, 16); nn.Conv1d(32, 64, 3, dilation=3, groups=32)(x)"])
    lowered = compiled(routes.quantized(export(model, *model.inputs), model.inputs, precision, QnnQuantizer))
    assert lowered.verify(tolerance=0.05, locate_fault=False).ok
    assert {"broadcast_before_norm", "outer_product"} <= set(lowered.report.rewrites)
    assert all("gets this form wrong" in cpu_op.reason for cpu_op in lowered.report.cpu_ops), str(lowered.report)


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_barrier_changes_no_value(precision):
    if precision == "fp16":
        x = torch.arange(-(2**15), 2**15).short().view(torch.half).float().nan_to_num(0, math.inf, -math.inf)
    else:
        x = torch.linspace(-1e5, 3e5, 2**16)
    plain, fenced = (
        compiled(Fn(lambda x, f=f: f(x * 0.5 * 2)), x, precision=precision).run(x)[0] for f in (torch.clone, barrier)
    )
    assert torch.equal(plain, fenced)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_table_before_a_norm_in_any_spelling(precision):
    rms = "(lambda y: y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-5) * randn(128))"
    spellings = [
        "nn.LayerNorm(128)(randn(16, 128) + x)",
        "nn.LayerNorm(128)(x * randn(1, 16, 128))",
        "nn.LayerNorm(128)(x + randn(1, 16, 128).expand(3, -1, -1))",
        "nn.LayerNorm(128)(x + x[:1].cos())",
        "nn.LayerNorm(128)(nn.Dropout()(x + nn.Embedding(20, 128)(torch.arange(16))))",
        "nn.LayerNorm(128)(torch.add(x, randn(16, 128), alpha=2) * 3 + x.sin() + randn(128))",
        "nn.LayerNorm(128)((x + randn(16, 128)).reshape(48, 128))",
        "nn.LayerNorm(128)(torch.addcmul(randn(16, 128), x, x))",
        "F.layer_norm(x[None] + randn(16, 128), [128])",
        "F.layer_norm(x.view(3, 2, 8, 128) + randn(3, 1, 8, 128), [128])",
        "F.normalize(x + randn(16, 128), dim=-1)",
        f"{rms}(x + randn(16, 128))",
    ]
    assert_reproducers_pass([f"x = randn(3, 16, 128); {spelling}" for spelling in spellings], precision)


@pytest.mark.parametrize("soc", ["SM8450", "SM8650", "SM8850"])
@pytest.mark.sweep
def test_integer_division_is_exact_and_short(soc):
    edges = [0, 1, 7, 2047, 2049, 65537, 2**24 + 1, 2**31 - 1]
    x = torch.cat([tensor(edges), -tensor(edges), torch.randint(-(2**31) + 1, 2**31, (4080,))]).view(2, 4, 512)
    assert len(ops(qnn_passes.rewrite(export(lambda x: (x // 2, x % 8), x)))) <= 20
    forms = [(lambda x, y=y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")), x) for y in (2, -7, 70001)]
    divisors = torch.randint(1, 5000, (4, 1)) * tensor([[1], [-1], [1], [-1]])
    forms += [(lambda x, y: (x // y, x % y), x, divisors), (lambda x: x // 3, x.view(2, 2, 2, 2, 256).int())]
    assert_right_and_whole([*forms, (lambda x: x % 5, tensor(-7))], soc=soc)


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
def test_our_own_encodings_trip_no_fault(precision):
    """Per-channel weights and shared ranges, which stock does not use, have traps of their own."""

    def twice(x, layer):
        return layer(x * 0.2), layer(x * 3)

    forms = [
        (Fn(twice, nn.Conv2d(4, 4, 1)), (1, 4, 8, 8)),
        (Fn(twice, nn.Linear(8, 4)), (3, 8)),
        (lambda x, y: torch.cat([y, x.softmax(-1)], 1), (3, 4, 3), (3, 1, 3)),
        (lambda x: F.pad(x[..., ::2].transpose(0, 1), (1, 0, 2, 0), value=1.5), (2, 3, 5)),
    ]
    assert_right_and_whole(forms, precision)


def test_puts_of_any_size():
    rows = tensor([3, -1])
    assert_right_and_whole(
        [
            (lambda x, i, new: assign(x, (slice(None), i), new), (2048, 12, 8), rows, (2048, 2, 8)),
            (lambda x, i, new: assign(x, (..., i), new), (2, 4, 2, 9), rows, (2, 4, 2, 2)),
            (assign, (4, 40000), rows, (2, 40000)),
            (assign, (4, 5), tensor([True, False, True, True]), (3, 5)),
        ]
    )


def test_short_conv1d_across_its_range():
    windows = [(5, 2, 1), (7, 3, 1), (7, 9, 3), (11, 25, 5)]
    assert_right_and_whole(
        [
            (nn.Conv1d(4, 4, k, padding=p, dilation=d), (1, 4, w))
            for w in (7, 8, 12, 16, 24, 72, 200)
            for k, p, d in windows
        ]
    )


def test_fp16_neither_overflows_nor_cancels():
    large, small = tensor([[300.0, -2000, 900, 12000]]), tensor([[1e-3, -2e-3, 4e-4, 3e-3]])
    on_large = [
        torch.std,
        torch.asinh,
        F.softplus,
        F.normalize,
        lambda x: x.hypot(x.flip(1)),
        lambda x: x.logsumexp(1),
        lambda x: x.abs().acosh(),
    ]
    on_small = [
        torch.log1p,
        torch.expm1,
        torch.sinh,
        torch.asinh,
        torch.atanh,
        torch.asin,
        torch.std,
        lambda x: x * 1e6,
    ]
    assert_right_and_whole(
        [(function, large) for function in on_large] + [(function, small) for function in on_small], tolerance=0.01
    )


def test_indices_above_2048_stay_exact():
    peak = (torch.arange(5001) == 4999).float()[None]
    forms = [
        (function, peak)
        for function in (
            lambda x: x.argmax(1),
            lambda x: x.topk(1)[1],
            lambda x: (x == 0).sum(),
            lambda x: x.max(1)[1] * 3,
        )
    ]
    assert_right_and_whole([*forms, (lambda x, i, j: x[i, j], (70, 71), tensor([69, -2]), tensor([70, 33]))])


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_end_pad_beside_a_permute_in_a_batch_of_one(precision):
    functions = [
        lambda x: F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 5), value=1.5),
        lambda x: torch.cat([x, torch.zeros(1, x.shape[1], 3, 11)], -2).permute(0, 3, 1, 2),
    ]
    forms = [(function, shape) for function in functions for shape in ((1, 8, 6, 11), (1, 1, 1, 11))]
    assert_right_and_whole(forms, precision=precision, tolerance=0.02)


def test_16_bit_attention_before_v73():
    texts = ["x = randn(2, 4, 8, 16); nn.LayerNorm(16)(F.scaled_dot_product_attention(x, x.tanh(), x.sin()))"]
    texts += ["x = randn(8, 8); x @ x", "x = randn(2, 8, 8); torch.bmm(x, x)"]
    inputs = "q = randn(1, 1, 8, 16) / 8; k = randn(1, 1, 8, 16) / 8"
    texts += [f"{inputs}; F.scaled_dot_product_attention(q, k, k, is_causal=True)"]
    assert_reproducers_pass(texts, "16a8w", soc="SM8350")


def test_step_of_attention_in_16_bits_on_v69():
    inputs = "q = randn({0}, 4, {1}, 64); k = randn({0}, 4, 40, 64); v = randn({0}, 4, 40, 64)"
    texts = [f"{inputs.format(*sizes)}; F.scaled_dot_product_attention(q, k, v)" for sizes in ((1, 1), (2, 31))]
    assert_reproducers_pass(texts, "16a8w", soc="SM8450")


@pytest.mark.parametrize(
    "text",
    [
        "nn.Conv2d(8, 8, 3, 2)(F.pad(x, (0, 1, 0, 1)))",
        "nn.Conv2d(8, 8, 5, 2, groups=8)(F.pad(x, (1, 2, 1, 2)))",
        "nn.Conv2d(8, 8, 3, padding=1, padding_mode='replicate')(x)",
        "nn.Conv2d(8, 8, 7, padding=3, padding_mode='reflect')(x)",
        "nn.Conv2d(12, 8, 3)(torch.cat([x, x[:, :4].relu()], 1))",
    ],
)
def test_usual_views_cost_no_barrier(text):
    model = Reproducer(f"x = randn(1, 8, 32, 32); {text}")
    assert "maximum.default" not in ops(rewritten(export(model, *model.inputs), "8a8w").program)


@pytest.mark.parametrize("soc", ["SM8350", "SM8450"])
def test_products_keep_16_bits_before_v73(soc):
    """An outlier leaves the other keys and values a few levels of one byte."""
    scale = tensor([30.0] + [1] * 15)
    forms = [
        (lambda q, k: q[..., 1:] @ (k * scale).mT[:, 1:], (2, 40, 16), (2, 40, 16)),
        (lambda p, v: (p.softmax(-1) @ (v * scale))[..., 1:], (2, 40, 40), (2, 40, 16)),
    ]
    assert_right_and_whole(forms, "16a8w", tolerance=0.01, soc=soc)


def test_cache_of_keys_stays_in_one_byte():
    for queries, is_split in ((1, False), (256, True)):
        program = export(lambda q, k: q @ k.mT, (4, queries, 64), (4, 256, 64))
        result = rewritten(program, "16a8w", Hardware("SM8450", 69))
        assert ("product_by_bytes" in fired(result)) == is_split
        assert_same(program, result.program)
