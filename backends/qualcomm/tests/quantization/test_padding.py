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
