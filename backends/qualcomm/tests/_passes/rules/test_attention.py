"""Attention in its cheaper forms: each head apart, and a mask as a term of the scores."""

import pytest
import torch
from helpers import Fn, assert_reproducers_pass, export, ops, rewritten, rules_for
from hypothesis import given
from hypothesis import strategies as st

from qnn_passes.verification.snippets import Reproducer

KEYS = "(x[:, None, None, :, 0] > -0.5)"
TRIANGLE = "torch.ones(32, 32).tril()"
SCORES = "(q @ k.mT * 0.2)"
MASKED = [
    "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    f"F.scaled_dot_product_attention(q, k, v, {KEYS}.expand(-1, 1, 32, 32))",
    f"F.scaled_dot_product_attention(q, k, v, {KEYS} & ({TRIANGLE} > 0))",
    f"{SCORES}.masked_fill(~{KEYS}, -torch.inf).softmax(-1) @ v",
    f"torch.where({TRIANGLE} > 0, {SCORES}, -1e9).softmax(-1) @ v",
]
OTHERS = [
    "F.scaled_dot_product_attention(q, k, v)",
    f"({SCORES} + randn(4, 32, 32)).softmax(3) @ v",
    f"({SCORES} * randn(1, 4, 1, 1)).tanh().softmax(-1) @ v",
    f"{SCORES}.masked_fill(~{KEYS}.mT, -1e9).softmax(-1) @ v",
    f"{SCORES}.masked_fill({TRIANGLE} > 0, -1e9).softmax(-1) @ v",
    "q.relu() @ (k.relu().mT @ v) * 0.1",
]
TREATMENTS = [
    "{}",
    "F.rms_norm({}, [64], randn(64), 1e-6)",
    "(lambda t, a: t * a.cos() + torch.cat([-t[..., 32:], t[..., :32]], 3) * a.sin())({}, randn(32, 64))",
]
MIXED = [
    f"{SCORES}.softmax(1) @ v",
    f"({SCORES} + {SCORES}.mean(1, True)).softmax(-1) @ v",
    f"{SCORES}.softmax(-1) @ v.flip(1)",
    f"{SCORES}.softmax(-1) @ torch.cat([v[:, 2:], v[:, :2]], 1)",
    f"{SCORES}.softmax(-1) @ v.reshape(-1, 32, 4, 64).transpose(1, 2)",
    f"{SCORES}.softmax(-1) @ v + k.mean()",
]


def attention(core, treatment="{}", groups=4, batch=2):
    def project(count, treated):
        heads = treated.format(f"nn.Linear(16, {64 * count})(x).view({batch}, 32, {count}, 64).transpose(1, 2)")
        return heads if count == 4 else f"({heads}).repeat_interleave({4 // count}, 1)"

    operands = ", ".join([project(4, treatment), project(groups, treatment), project(groups, "{}")])
    return f"x = randn({batch}, 32, 16); (lambda q, k, v: {core})({operands}).transpose(1, 2).flatten(2)"


def rules(text, precision):
    model = Reproducer(text)
    return rules_for(model, *model.inputs, precision=precision)


@given(st.sampled_from(MASKED + OTHERS), st.sampled_from(TREATMENTS), st.sampled_from([2, 4]), st.integers(1, 4))
def test_heads_apart(core, treatment, groups, batch):
    assert "heads_apart" in rules(attention(core, treatment, groups, batch), "16a8w")


@pytest.mark.parametrize("tokens", [256, 768])
def test_heads_of_a_long_sequence_are_apart_in_fp16(tokens):
    heads = [f"nn.Linear(16, 64)(x).view(1, {tokens}, 2, 32).transpose(1, 2)"] * 3
    text = f"x = randn(1, {tokens}, 16); F.scaled_dot_product_attention({', '.join(heads)}).transpose(1, 2).flatten(2)"
    assert ("heads_apart" in rules(text, "fp16")) == (tokens == 768)
    assert_reproducers_pass([text], "fp16")


@pytest.mark.parametrize("core", MIXED)
def test_heads_that_meet_stay_together(core):
    assert "heads_apart" not in rules(attention(core), "16a8w")


@pytest.mark.parametrize("core", MASKED + OTHERS)
def test_a_mask_is_a_term_unless_its_fill_levels_a_row(core):
    assert ("mask_as_term" in rules(attention(core), "fp16")) == (core in MASKED)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_attention_on_the_simulator(precision):
    cores = [attention(core) for core in [*MASKED[1:], OTHERS[1]]]
    assert_reproducers_pass([*cores, attention(MASKED[0], TREATMENTS[2], groups=2)], precision)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
@pytest.mark.parametrize("tokens", [20, 300])
@pytest.mark.parametrize(("by_query", "hidden"), [(True, 0), (False, 0), (True, 1), (False, 1)])
def test_a_mask_that_hides_nothing_leaves_no_operator(by_query, hidden, tokens, precision):
    def attend(x):
        visible = torch.arange(tokens) >= hidden
        mask = (visible[:, None] if by_query else visible).expand(1, 1, tokens, tokens)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x = torch.randn(1, 2, tokens, 8)
    result = rewritten(export(Fn(attend), x), precision).program
    torch.testing.assert_close(result.module()(x), attend(x), atol=1e-4, rtol=1e-4)
    plain = ["mul.Tensor", "permute.default", "matmul.default", "softmax.int", "matmul.default"]
    assert (ops(result) == plain) == (not hidden)
