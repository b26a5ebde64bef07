"""A transformer on a multiple of 8 tokens."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right_and_whole, compiled, rules_for
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from qnn_passes._passes.rows import READ_RUN
from qnn_passes.verification.layer_errors import errors_along


def rotary(x):
    angles = torch.arange(x.shape[2])[:, None] * torch.linspace(0.1, 1, x.shape[3])
    return x * angles.cos() + torch.cat([-x[..., 16:], x[..., :16]], 3) * angles.sin()


ATTENTIONS = {
    "plain": lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v),
    "causal": lambda q, k, v, _: F.scaled_dot_product_attention(rotary(q), rotary(k), v, is_causal=True),
    "padded": lambda q, k, v, keys: F.scaled_dot_product_attention(q, k, v, keys[:, None, None]),
}
WITH_BORDERS = {
    "by pairs": lambda q, k, v, keys: (
        (q @ k.mT / 6 - 3.0 * (keys[:, None, None] ^ keys[:, None, :, None])).softmax(-1) @ v
    ),
    "over queries": lambda q, k, v, _: (q @ k.mT / 6).softmax(-2) @ v,
    "linear": lambda q, k, v, _: q.relu() @ (k.relu().mT @ v) / 40,
    "symmetric": lambda q, k, v, _: (lambda scores: scores + scores.mT)(q @ k.mT / 6).softmax(-1) @ v,
    "own keys": lambda q, k, v, _: (q @ q.mT / 6).softmax(-1) @ (v - k.mean(2, True)),
    "shifted": lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v).roll(1, 2).cumsum(2) / 9,
}


class Transformer(nn.Module):
    def __init__(self, attend, tokens):
        super().__init__()
        self.attend, self.first, self.positions = attend, *map(nn.Parameter, (torch.randn(64), torch.randn(tokens, 64)))
        layers = ([nn.LayerNorm(64), nn.Linear(64, 192), *(nn.Linear(64, 64) for _ in range(3))] for _ in range(2))
        self.blocks = nn.ModuleList(map(nn.ModuleList, layers))

    def forward(self, x):
        x = torch.cat([self.first.expand(len(x), 1, 64), x], 1) + self.positions
        keys = self.positions[:, 0].expand(len(x), -1) + (x[..., 1] > 99) > -1
        for norm, qkv, out, up, down in self.blocks:
            heads = qkv(norm(x)).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            x = x + out(self.attend(*heads, keys).transpose(1, 2).flatten(2))
            x = x + down(F.gelu(up(x)))
        return x


@settings(max_examples=8)
@given(
    st.sampled_from(list(ATTENTIONS)), st.integers(30, 58), st.sampled_from([(1, "16a8w"), (1, "8a8w"), (3, "8a8w")])
)
def test_eagerly(name, tokens, setting):
    batch, precision = setting
    rules = rules_for(Transformer(ATTENTIONS[name], tokens), torch.randn(batch, tokens - 1, 64), precision=precision)
    assert ("pad_tokens" in rules) == (tokens > 32 and tokens % 8 != 0)


@pytest.mark.parametrize("name", WITH_BORDERS)
def test_added_tokens_never_reach_the_others(name, monkeypatch):
    monkeypatch.setattr("qnn_passes._passes.rules.tuning.tokens._usually_pays", lambda *_: True)
    assert "pad_tokens" in rules_for(Transformer(WITH_BORDERS[name], 37), torch.randn(2, 36, 64), precision="8a8w")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_on_the_simulator(precision):
    forms = [(Transformer(ATTENTIONS[name], 50), (1, 49, 64)) for name in ("causal", "padded")]
    assert {"pad_tokens", "heads_apart"} <= set(assert_right_and_whole(forms, precision).report.rewrites)


def test_the_error_along_the_layers_leaves_them_out():
    model, x = Transformer(ATTENTIONS["plain"], 37).eval(), torch.randn(1, 36, 64)
    lowered = compiled(model, (x,), precision="16a8w")
    evaluator = lowered._evaluator
    layers = errors_along(
        evaluator.program.exported["forward"], evaluator.prepare(lowered.plan).programs["forward"], [x]
    )
    assert len(layers) >= 10 and min(layer.sqnr_db for layer in layers) > 25


class Rotary(nn.Module):
    def __init__(self, width, swap):
        super().__init__()
        self.register_buffer("table", torch.randn(40, 2 * width))
        self.swap = swap

    def forward(self, x, start):
        cos, sin = READ_RUN(self.table, start, x.shape[1])[None, None].chunk(2, 3)
        x = x.transpose(1, 2)
        return x * cos + torch.cat(self.swap(x[..., : x.shape[3] // 2], x[..., x.shape[3] // 2 :]), 3) * sin


SWAPS = {"rotation": lambda a, b: [-b, a], "no swap": lambda a, b: [-a, b], "other sign": lambda a, b: [b, -a]}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([1, 3, 8, 16]), st.integers(2, 3), st.sampled_from([64, 128]), st.sampled_from(list(SWAPS)))
def test_rotary_in_rows(tokens, heads, width, swap):
    model, inputs = Rotary(width, SWAPS[swap]), (torch.randn(1, tokens, heads, width), torch.tensor([5]))
    assert ("rotary_in_rows" in rules_for(model, *inputs, precision="16a8w")) == (swap == "rotation")
