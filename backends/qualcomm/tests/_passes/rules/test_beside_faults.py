"""Other sizes and spellings of the faults of docs/faults.md, on the simulator."""

import pytest
import torch
from helpers import Together, assert_reproducers_pass, compiled

pytestmark = pytest.mark.sweep


def test_long_topk_gives_each_place_once_among_equal_values():
    steps = torch.randint(-3, 4, (2, 1024)).float()
    rows = [steps, torch.cat([steps[:, :20] + 4, torch.zeros(2, 1004)], 1)]
    cases = [(x, largest) for x in rows for largest in (True, False)]
    model = Together([(lambda x, largest=largest: x.topk(100, largest=largest), x) for x, largest in cases])
    results = compiled(model, model.inputs, precision="16a8w").run(*model.inputs)
    for (x, largest), values, places in zip(cases, results[::2], results[1::2], strict=True):
        expected = x.topk(100, largest=largest).values
        torch.testing.assert_close(values, expected, atol=0.01, rtol=0)
        assert torch.equal(x.gather(1, places), expected)
        assert [len(row.unique()) for row in places] == [100, 100]


def test_constant_row_of_an_8_bit_layer_norm_at_any_width():
    form = "x = randn(1, 8, {0}) * tensor([1.0, 0] * 4)[:, None]; nn.LayerNorm({0}, 1e-12)(x)"
    assert_reproducers_pass([form.format(width) for width in (25, 64, 193, 200, 800)], "8a8w")


def test_sigmoid_after_a_broadcast_in_any_spelling():
    spellings = [
        "(x * randn(1, 16, 64)).sigmoid()",
        "(x + randn(16, 64)).flatten(0, 1).sigmoid()",
        "(x - x[:1].cos()).sigmoid()",
        "F.silu(x + randn(16, 64))",
    ]
    assert_reproducers_pass([f"x = randn(3, 16, 64); {each}" for each in spellings], "fp16")


def test_4_bit_layer_after_any_slice():
    slices = ["[:, -1]", "[:, -1:]", "[:, 8:24].relu()", "[:, 1:][:, :5]", "[1:]"]
    form = "x = randn(2, 32, 128); F.linear(x.sin(){}, torch.eye(128)[::2])"
    assert_reproducers_pass(list(map(form.format, slices)), "16a4w")
