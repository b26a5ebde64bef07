"""Parallel convolutions become one, in fp16 alone."""

import pytest
import torch
from helpers import Fn, assert_right_and_whole, export, fired, ops, rewritten, rules_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn


def norm(channels=8):
    layer = nn.BatchNorm2d(channels).eval()
    for tensor in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 1.5)
    return layer


def block(groups=1, stride=1, kernel=3):
    """As FastViT mixes tokens."""

    def mix(x, wide, narrow, identity, gain):
        total = 0 + wide(x) - narrow(x) * 0.5
        return x + gain * (identity(x) + total) if stride == 1 else total

    convs = (nn.Conv2d(8, 8, size, stride, size // 2, groups=groups, bias=size > 1) for size in (kernel, 1))
    return Fn(mix, *(nn.Sequential(conv, norm()) for conv in convs), norm(), torch.rand(8, 1, 1)).eval()


@given(st.sampled_from([1, 2, 8]), st.integers(1, 2), st.sampled_from([3, 5, 7]), st.integers(7, 10))
def test_one_convolution_is_left(groups, stride, kernel, side):
    model, x = block(groups, stride, kernel), torch.randn(2, 8, side, 12)
    assert "merge_branches" in rules_for(model, x)
    assert not {"add.Tensor", "sub.Tensor", "mul.Tensor"} & set(ops(rewritten(export(model, x)).program))


@pytest.mark.parametrize(
    ("function", "second"),
    [
        (lambda x, a, b: a(x) + b(x), nn.Conv2d(8, 8, 3, 1, 2, 2)),
        (lambda x, a, b: a(x) + b(x), nn.Conv2d(8, 8, 3, 1, 1, groups=2)),
        (lambda x, a, b: a(x) + b(x), nn.Conv2d(8, 8, (1, 5), 1, (0, 2))),
        (lambda x, a, b: a(x) + b(x), nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect")),
        (lambda x, a, b: a(x) + b(x), nn.Conv2d(8, 1, 1)),
        (lambda x, a, b: a(x) + b(x + 1), nn.Conv2d(8, 8, 1)),
        (lambda x, a, b: a(x).relu() + b(x), nn.Conv2d(8, 8, 1)),
        (lambda x, a, b: a(x) * torch.arange(8.0) + b(x), nn.Conv2d(8, 8, 1)),
        (lambda x, a, b: torch.add(a(x), b(x), alpha=2) * 1e5 + x, nn.Identity()),
    ],
)
def test_other_sums_stay(function, second):
    assert "merge_branches" not in rules_for(Fn(function, nn.Conv2d(8, 8, 3, 1, 1), second), torch.randn(1, 8, 8, 8))


@pytest.mark.parametrize("precision", ["fp16a8w", "16a8w", "8a8w"])
def test_quantized_branches_keep_their_own_scales(precision):
    assert "merge_branches" not in fired(rewritten(export(block(), (1, 8, 8, 8)), precision))


def test_on_the_simulator():
    assert_right_and_whole([(block(*sizes), (2, 8, 12, 12)) for sizes in ((1, 1, 3), (8, 1, 7), (8, 2, 3), (2, 2, 5))])
