"""Each spelling of a norm, an activation or a softmax becomes one operator. What only resembles one is left."""

import pytest
from helpers import assert_reproducers_pass, assert_same, export, ops, rewritten
from hypothesis import given
from hypothesis import strategies as st

from qnn_passes.verification.snippets import Reproducer

CENTRED = "(x - x.mean(-1, keepdim=True))"
SPELLINGS = {
    "rms_norm": [
        "randn(16) * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))",
        "randn(16) * x / ((x * x).sum(-1, keepdim=True) / 16 + 1e-6).sqrt()",
        "(x.float() * (x.float().square().mean(-1)[..., None] + 1e-5) ** -0.5).type_as(x) * (1 + randn(16))",
        "x * (1e-6 + (x.abs() ** 2).sum(1, keepdim=True)).sqrt().reciprocal()",
        "x / x.norm(dim=-1, keepdim=True) * 4",
        "x.tanh() * x * torch.rsqrt(x.pow(2).mean((-2, -1), keepdim=True) + 1e-6).expand_as(x)",
    ],
    "layer_norm": [
        f"{CENTRED} / torch.sqrt({CENTRED}.pow(2).mean(-1, keepdim=True) + 1e-6) * randn(16) + randn(16)",
        f"{CENTRED} * (x.var(-1, keepdim=True) + 1e-5).rsqrt()",
        f"{CENTRED} / x.std(-1, unbiased=False, keepdim=True)",
        f"{CENTRED} * ((x * x).mean(-1, True) - x.mean(-1, True) ** 2).clamp(min=0).add(1e-5).rsqrt()",
        "(lambda v, m: (x - m) / (v + 1e-5).sqrt())(*torch.var_mean(x, 1, correction=0, keepdim=True)) * randn(16, 1, 1)",
        "(x - x.sum(-1).unsqueeze(-1) / 16) / (x.var(-1, keepdim=True) + 1e-5) ** 0.5",
    ],
    "group_norm": ["(x - x.mean((2, 3), True)) / (x.var((2, 3), False, True) + 1e-5).sqrt() * randn(16, 1, 1)"],
    "gelu": [
        "x * 0.5 * (1.0 + torch.erf(x / 1.41421))",
        "0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))",
        "x * torch.sigmoid(1.5957691 * x * (1 + 0.044715 * x * x))",
    ],
    "silu": ["x * x.sigmoid()", "x / (1 + (-x).exp())"],
    "hardswish": ["x * F.relu6(x + 3) / 6"],
    "softmax": [
        "x.exp() / x.exp().sum(1, keepdim=True)",
        "(lambda e: e * e.sum(-1)[..., None].reciprocal())((x - x.max(-1, keepdim=True)[0]).exp())",
    ],
}
LOOKALIKES = [
    "(lambda y: y * torch.rsqrt(y.pow(2).mean(-1) + 1e-6))(x[0, :, 0])",
    "(x * x).sqrt() / (x * x).mean(-1, keepdim=True).sqrt()",
    "x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.5)",
    "x / x.pow(2).mean(-1, keepdim=True).clamp(min=4).sqrt()",
    "(x - x.mean(1, keepdim=True)) / x.var(-1, keepdim=True).sqrt()",
    "(lambda y: y.exp() / y.exp().sum(-1))(x[0, :, 0])",
    "x * (1.702 * x).sigmoid()",
    "x * 0.5 * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))",
]


def named_operators(text, precision="fp16"):
    model = Reproducer(f"x = randn(2, 16, 4, 16) * 2 + 0.5; {text}")
    program = export(model, *model.inputs)
    result = rewritten(program, precision).program
    assert_same(program, result, atol=2e-4)
    return [name for op in ops(result) if (name := op.split(".")[0]) in SPELLINGS]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_become_one_operator(name):
    assert [text for text in SPELLINGS[name] if named_operators(text) != [name]] == []


def test_lookalikes_keep_their_values():
    assert list(filter(named_operators, LOOKALIKES)) == []


@given(st.sets(st.integers(0, 3), min_size=1), st.floats(1e-8, 2), st.sampled_from([-3, 0.2, 1, 7.5]), st.booleans())
def test_norm_over_any_axes(axes, eps, gain, centres):
    y = f"(x - x.mean({tuple(axes)}, True))" if centres else "x"
    assert len(named_operators(f"{gain} * {y} / ({y}.square().sum({tuple(axes)}, True) + {eps}).sqrt()", "16a8w")) == 1


def test_right_on_the_simulator_with_outliers():
    outliers = "x = randn(2, 16, 4, 16) * 3 + (ramp(2, 16, 4, 16) % 37 == 0) * 600"
    sizes = [
        "x.pow(2).sum(-1).sqrt()",
        "(x * x).mean()",
        "(x.square().mean(1) + 1e-6).rsqrt()",
        "(x * 9).abs().sum() / 4096",
    ]
    norms = [text for name, texts in SPELLINGS.items() for text in texts if name != "softmax"]
    scores = "(x @ x.mT / 16).amax(-1)"
    assert_reproducers_pass(
        [f"{outliers}; {text}" for text in (*norms, *sizes, scores, SPELLINGS["softmax"][1])], "fp16"
    )


@pytest.mark.parametrize(("size", "offset", "is_short"), [(16, -1, True), (11, -2, True), (11, 0, False)])
def test_forward_substitution(size, offset, is_short):
    def invert(x):
        a = -(x * 0.3).tril(offset)
        for i in range(1, size):
            row, known = a[..., i, :i].clone(), a[..., :i, :i].clone()
            a[..., i, :i] = row + (row.unsqueeze(-1) * known).sum(-2)
        return a

    program = export(invert, (2, 3, 1, size, size))
    result = rewritten(program).program
    assert (ops(result).count("cat.default") == 0) == is_short
    assert_same(program, result)
