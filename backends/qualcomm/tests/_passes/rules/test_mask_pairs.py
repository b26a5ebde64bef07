"""A causal mask and left padding hide whole rows. Each may come first, be added or filled in, and have any fill."""

import itertools

import pytest
from helpers import assert_reproducers_pass, assert_same, export, fired, rewritten
from hypothesis import given
from hypothesis import strategies as st

from qnn_passes.verification.snippets import Reproducer

INPUTS = "x = randn(2, 3, 8, 8); m = torch.arange(8) < tensor([3, 0]).view(2, 1, 1, 1)"
PADDING, FUTURE = "m", "(torch.ones(8, 8).triu(1) > 0)"
FILLS = "torch.finfo(torch.float32).min", "-1e9", "-1e4", "-torch.inf"
FORMS = (
    "({scores}).masked_fill({hidden}, {fill})",
    "torch.where(~{hidden}, {scores}, {fill})",
    "{scores} + torch.where({hidden}, {fill}, 0.0)",
    "torch.where({hidden}, {fill}, torch.arange(8.0) / 4) + ({scores})",
)


def masked_twice(order, forms, fills):
    scores = "x"
    for hidden, form, fill in zip(order, forms, fills, strict=True):
        scores = form.format(scores=scores, hidden=hidden, fill=fill)
    return f"{INPUTS}; ({scores}).softmax(-1)"


# With an infinite fill for the padding, a row may be NaN.
PAIRS = [
    masked_twice(order, forms, fills)
    for order in itertools.permutations([PADDING, FUTURE])
    for forms in itertools.product(FORMS, repeat=2)
    for fills in itertools.product(FILLS, repeat=2)
    if fills[order.index(PADDING)] != "-torch.inf"
]


FROM_NUMBERS = [
    f"x = randn(2, 8, 8); m = (torch.arange(8) >= tensor([[[3]], [[0]]])).{dtype}(); "
    f"(x * ~{FUTURE} + {FUTURE} * -1e4 + (1.0 - m.float()) * {fill}).softmax(-1)"
    for dtype in ("long", "float")
    for fill in FILLS[:3]
]


@given(st.sampled_from(PAIRS) | st.sampled_from(FROM_NUMBERS))
def test_rows_are_weighted_as_in_float32(text):
    model = Reproducer(text)
    program = export(model, *model.inputs)
    result = rewritten(program)
    assert "pair_of_masks" in fired(result)
    assert_same(program, result.program, atol=2e-3)  # beside -1e4, float32 rounds a score by as much


@pytest.mark.parametrize("soc", ["SM8650", "SM8850"])
def test_on_the_simulator(soc):
    assert_reproducers_pass(PAIRS[::29] + FROM_NUMBERS, "fp16", soc=soc)
