"""A layer whose result is only taken apart becomes several, in any spelling."""

import pytest
from helpers import assert_reproducers_pass, assert_same, export, fired, ops, rewritten
from hypothesis import given
from hypothesis import strategies as st

from qnn_passes.verification.snippets import Reproducer

TOKENS, IMAGE = (
    "x = randn(2, 9, 16); (lambda y: {})(nn.Linear(16, 192)(x))",
    "x = randn(2, 8, 3, 3); (lambda y: {})(nn.Conv2d(8, 192, 1)(x))",
)
ATTEND = "(lambda q, k, v: (q @ k.mT * 0.1).softmax(-1) @ v)(*{})"
SPLIT = [
    TOKENS.format(ATTEND.format("y.reshape(2, 9, 3, 4, 16).permute(2, 0, 3, 1, 4).unbind(0)")),
    TOKENS.format(ATTEND.format("[y.view(2, 9, 4, 3, 16)[:, :, :, n].transpose(1, 2) for n in range(3)]")),
    TOKENS.format(ATTEND.format("y.view(2, 9, 4, 48).transpose(1, 2).chunk(3, -1)")),
    TOKENS.format(ATTEND.format("y.split([48, 48, 96], 2)")),
    TOKENS.format("y[..., ::2].sigmoid() * y[..., 1::2]"),
    TOKENS.format("F.glu(y)"),
    IMAGE.format(ATTEND.format("y.reshape(2, 3, 4, 16, 9).unbind(1)")),
    IMAGE.format(ATTEND.format("y.reshape(2, 4, 48, 9).chunk(3, 2)")),
]
WHOLE = [
    TOKENS.format("y[:, :4] * y[:, 4:8]"),
    TOKENS.format("y[..., :128] * y[..., 64:]"),
    TOKENS.format("y[..., :96] * y.mean(-1, True)"),
    TOKENS.format("y[..., :4] * y[..., 4:8]"),
    TOKENS.format("y.flatten(1)[:, :96] * y.flatten(1)[:, 96:192]"),
    IMAGE.format("F.glu(y, 1)"),
]


def is_split(text):
    model = Reproducer(text)
    program = export(model, *model.inputs)
    result = rewritten(program)
    assert_same(program, result.program)
    return "split_layer" in fired(result) and "slice.Tensor" not in ops(result.program)


@pytest.mark.parametrize("text", SPLIT + WHOLE)
def test_only_parts_of_the_features_get_layers(text):
    assert is_split(text) == (text in SPLIT)


@given(st.permutations([2, 3, 32]), st.permutations(range(5)))
def test_parts_along_any_factor_of_the_features(factors, order):
    axis = order.index(2 + factors.index(3))
    assert is_split(TOKENS.format(f"sum(y.view(2, 9, *{factors}).permute({order}).unbind({axis}))"))


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_split_layers_on_the_simulator(precision):
    assert_reproducers_pass(SPLIT, precision)
