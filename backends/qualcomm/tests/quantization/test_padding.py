"""A mask hides padding that no calibration sample had."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, compiled

from benchmarks.outcome import OPERATOR_TOLERANCE
from qnn_passes.verification.snippets import error_of

LOWEST = torch.finfo(torch.float32).min


def attend(x, visible, hidden, term):
    scores = x @ x.mT * 0.05
    masked = [
        scores.masked_fill(hidden, -1e9),
        scores + torch.where(visible > 0, 0.0, LOWEST),
        scores + (1 - visible.float()) * -10000,
        scores + ((1 - visible) * -10000).float(),
        scores - hidden * 1e9,
        scores + term,
    ]
    return F.scaled_dot_product_attention(x, x, x, visible.bool(), scale=0.05), *(
        scores.softmax(-1) @ x for scores in masked
    )


def masks(*lengths):
    hidden = torch.arange(8) >= torch.tensor(lengths).view(-1, 1, 1, 1)
    return (~hidden).int(), hidden, hidden * LOWEST


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_in_each_spelling(precision):
    x, padded = torch.randn(3, 2, 8, 32), masks(8, 3, 6)
    lowered = compiled(Fn(attend), (x, *masks(8, 8, 8)), precision=precision)
    errors = [error_of([got], [want]) for got, want in zip(lowered.run(x, *padded), attend(x, *padded), strict=True)]
    assert max(errors) < OPERATOR_TOLERANCE[precision], errors


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
@pytest.mark.parametrize("calibrated", [(8, 8, 8), (3, 0, 8)])
def test_a_row_that_is_hidden_entirely(precision, calibrated):
    """PyTorch gives zeros, even weights or the weights of no mask, by the spelling."""
    x, padded = torch.randn(1, 2, 8, 32).repeat(3, 1, 1, 1), masks(0, 3, 8)
    lowered = compiled(Fn(attend), (x, *masks(*calibrated)), precision=precision)
    errors = [error_of([got], [want]) for got, want in zip(lowered.run(x, *padded), attend(x, *padded), strict=True)]
    assert max(errors) < OPERATOR_TOLERANCE[precision], errors


@pytest.mark.parametrize("soc", ["SM8650", "SM8850"])
def test_an_input_may_bring_any_fill_in_fp16(soc):
    model, scores = Fn(lambda x, mask: (x + mask[:, None]).softmax(-1)), torch.randn(4, 2, 8)
    lowered = compiled(model, (scores, torch.zeros(4, 8)), soc)
    mask = torch.tensor([[-1e4], [-1e9], [LOWEST], [-torch.inf]]).repeat(1, 8)
    mask[3, :3] = 0
    torch.testing.assert_close(lowered(scores, mask), model(scores, mask), atol=0.005, rtol=0)
