"""Models called as their users call them."""

import collections

import pytest
import torch
import transformers
from helpers import Fn, compiled
from torch import nn

from qnn_passes import QnnPassesError, check

A, B = torch.tensor([1.0, 2]), torch.tensor([10.0, 30])


class Difference(nn.Module):
    def forward(self, left, right, doubled=False):
        return {"gap": left - right * (1 + doubled), "both": (left + right, [left * right])}


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0.01, atol=0.01)


@pytest.fixture(scope="module")
def by_keywords():
    return compiled(Difference(), collections.UserDict(right=B, left=A, doubled=True))


def test_keywords_in_any_order_and_positions_as_in_forward(by_keywords):
    want = Difference()(A, B, True)
    for got in (by_keywords(left=A, right=B), by_keywords(A, B, True), by_keywords(A, right=B)):
        assert_close(got, want)
    for flat in (
        by_keywords.run(B, A, True),
        by_keywords.run({"left": A, "right": B}),
        by_keywords.run(left=A, right=B),
    ):
        assert_close(flat[0], want["gap"])
    assert by_keywords.verify({"left": B, "right": A}).ok


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"left": A, "rigth": B}, "Unknown keyword 'rigth'. Did you mean 'right'.*: right, left, doubled"),
        ({"left": A}, "lack right"),
        ({"left": A, "right": B, "doubled": False}, "doubled was fixed to True"),
    ],
)
def test_wrong_keywords(by_keywords, keywords, message):
    with pytest.raises(QnnPassesError, match=message):
        by_keywords(**keywords)


def test_wrong_keyword_in_the_example():
    with pytest.raises(QnnPassesError, match=r"Did you mean 'right'\? forward takes: left, right, doubled"):
        check(Difference(), {"left": A, "rigth": B})


@pytest.mark.parametrize("key", ["a", "batch"])
def test_a_dict_that_is_one_argument_binds_by_key(key):
    class Model(nn.Module):
        def forward(self, batch):
            return batch[key] - batch["b"]

    lowered = compiled(Model(), {key: A, "b": B})
    assert_close(
        [lowered({"b": B, key: A}), *lowered.run({"b": B, key: A}), lowered(batch={"b": B, key: A})], [A - B] * 3
    )
    with pytest.raises(QnnPassesError, match=f"Unknown key 'c'.*batch holds: {key}, b"):
        lowered({key: A, "c": B})


def test_exported_program_and_calibration_take_keywords():
    program = torch.export.export(Difference(), (A,), {"right": B})
    samples = [{"right": B * 2, "left": A}, {"left": A * -3, "right": B}]
    lowered = compiled(program, precision="16a8w", calibration=samples)
    assert_close(lowered(right=B * 2, left=A), Difference()(A, B * 2))


def test_transformers_model_with_a_batch_and_a_cache():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval()
    batch = transformers.BatchEncoding(
        {"input_ids": [[5, 6, 7], [1, 1, 9]], "attention_mask": [[1, 1, 1], [0, 0, 1]]}, tensor_type="pt"
    )
    lowered = compiled(model, batch)
    got, want = lowered(**batch), model(**batch)
    assert type(got) is type(want)
    assert_close(got.logits, want.logits)
    assert lowered.report.fully_delegated
    assert "DynamicCache" in lowered.report.notes[0]
    assert "forward" not in vars(model)


@pytest.mark.parametrize("shape", [(2, 6, 5, 1), (1, 6, 5, 3), (2, 1, 1, 4)])
def test_inputs_in_any_memory_layout(shape):
    model = Fn(lambda x, conv: conv(x) + x, nn.Conv2d(shape[3], shape[3], 3, padding=1))
    first, second = (torch.randn(shape).permute(0, 3, 1, 2) for _ in range(2))
    for lowered in (compiled(model, first), compiled(torch.export.export(model, (first,)))):
        for x in (second, second.contiguous(), second[:, :, :1].expand(second.shape)):
            assert_close(lowered(x), model(x))


@pytest.mark.parametrize("layer", [nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1)), nn.GRU(2, 2)])
def test_layers_that_keep_track_of_their_weights(layer):
    x = torch.randn(1, 2, 2)
    assert_close(compiled(layer.eval(), x)(x), layer(x))
