"""Forms that keep 16 bits from costing more than fp16."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, assert_reproducers_pass, compiled, rules_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qnn_passes.verification.snippets import Reproducer


@given(st.integers(2, 64), st.sampled_from([(256,), (2, 132), (4, 3, 64)]), st.sampled_from([1e-12, 1e-5, 0.1, None]))
def test_narrow_rms_norm(width, rows, eps):
    norm = nn.RMSNorm(width, eps)
    nn.init.normal_(norm.weight)
    assert "rms_as_layer_norm" in rules_for(norm, torch.randn(*rows, width) + 1, precision="16a8w")


@given(st.sampled_from([torch.maximum, torch.minimum]), st.integers(8, 40), st.integers(1, 9))
def test_extremum(op, fours, width):
    x, y = torch.randn(2, 1, 4 * fours, width)
    assert ("extremum_in_rows" in rules_for(Fn(op), x, y, precision="16a8w")) == (fours % 2 == 0)


@given(st.sampled_from([lambda y: y * 0.125, lambda y: 0.3 * y, lambda y: y / 7]), st.integers(1, 20))
def test_scaled_scores_need_no_barrier(scale, tokens):
    model = Fn(lambda q, k: scale(q @ k.mT).softmax(-1))
    assert "softmax_after_factor" not in rules_for(model, *torch.randn(2, 2, 3, tokens, 8), precision="16a8w")


WINDOWS = (
    "x = randn(16, 9, 64); (lambda q, k, v: (q @ k.mT * 0.18 + randn(2, 9, 9)).softmax(-1) @ v)"
    "(*nn.Linear(64, 192)(x).view(16, 9, 3, 2, 32).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)"
)


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_windows_on_the_simulator(precision):
    assert "heads_apart" in assert_reproducers_pass([WINDOWS], precision).rewrites


SHIFTED_WINDOWS = (
    "x = randn(16, 9, 64); (lambda q, k, v: ((F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * 3 + randn(2, 9, 9))"
    ".unflatten(0, (2, 8)) + -100 * (randn(8, 1, 9, 9) > 1) * (1 - torch.eye(9))).flatten(0, 1).softmax(-1) @ v)"
    "(*nn.Linear(64, 192)(x).view(16, 9, 3, 2, 32).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)"
)


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_shifted_windows_with_cosine_attention(precision):
    model = Reproducer(SHIFTED_WINDOWS)
    rules = rules_for(model, *model.inputs, precision=precision)
    assert "heads_apart" in rules
    assert ("merge_tables" in rules) == (precision == "16a8w")
    assert_reproducers_pass([SHIFTED_WINDOWS], precision)


def test_16_bits_on_the_simulator():
    texts = [
        "x = randn(4, 2, 32, 32); F.normalize(x, dim=-1)",
        "x = randn(1, 256, 64) * tensor([9.0, 0] * 128)[:, None]; nn.RMSNorm(64, 1e-6)(x)",
        "x = randn(1, 256, 48) * tensor([9.0, 0] * 128)[:, None]; F.normalize(nn.Linear(48, 20, False)(x), dim=-1)",
        "x = randn(1, 64, 40); torch.minimum(x, nn.Linear(40, 40)(x))",
        "x = randn(1, 64, 32); nn.Linear(64, 32)(torch.cat([F.pad(x[:, 1:], (0, 0, 0, 1)), x], 2))",
        "x = randn(1, 32, 13, 13); nn.Conv2d(32, 8, 3)(F.silu(nn.Conv2d(32, 32, 1)(x)))",
    ]
    rewrites = assert_reproducers_pass(texts, "16a8w").rewrites
    assert rewrites["rms_as_layer_norm"] == 3 and rewrites["extremum_in_rows"] >= 2
    assert "silu_in_16_bits" not in rewrites


@pytest.mark.parametrize(
    ("rule", "function", "shape"),
    [
        ("rms_as_layer_norm", lambda x, layer: layer(F.normalize(layer(x), dim=-1)), (16, 64, 32)),
        ("extremum_in_rows", lambda x, layer: layer(torch.maximum(x, layer(x))), (1, 128, 32)),
    ],
)
def test_fewer_cycles(rule, function, shape):
    model, inputs = Fn(function, nn.Linear(32, 32)), (torch.randn(shape),)
    ours, plain = (compiled(model, inputs, precision="16a8w", skip=skip).estimate().cycles for skip in ((), rule))
    assert ours < 0.7 * plain
