"""SiLU stays in a convolution only where the model's results do not show it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, compiled, export, fired, rewritten
from torch import nn

from qnn_passes._passes.hardware import Hardware
from qnn_passes._passes.rules.tuning.fused_silu import coarse_silu

V75 = Hardware(None, 75)
SHAPE = 1, 32, 96, 96


@pytest.mark.parametrize("soc", ["SM8550", "SM8850"])
def test_the_model_of_the_kernel_is_the_kernel(soc):
    x = torch.linspace(-14, 14, 32**3).reshape(1, 32, 32, 32).half().float()
    model = Fn(lambda x, weight: F.silu(F.conv2d(x, weight)), torch.eye(32)[..., None, None])
    [got] = compiled(model, (x,), soc=soc, skip="activation_after_layer").run(x)
    assert (got - F.silu(x)).abs().max() > 0.015
    torch.testing.assert_close(got, coarse_silu(x), atol=3e-4, rtol=1e-3)


def block(weight, end=lambda y: y):
    """A branch that counts so much beside its input."""

    def call(x, first, last):
        return end(last(x + F.silu(first(x)) * weight))

    return Fn(call, nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1))


def is_fused(model, x, precision="fp16", hardware=V75):
    return "fuse_silu" in fired(rewritten(export(model, x), precision, hardware))


def test_a_layer_that_counts_little_is_fused_and_right():
    model, x = block(0.3), torch.randn(SHAPE)
    lowered, apart = compiled(model, (x,)), compiled(model, (x,), skip="fuse_silu")
    assert lowered.estimate().cycles < apart.estimate().cycles
    other = torch.randn(SHAPE)
    [got] = lowered.run(other)
    assert (got - model(other)).norm() < 0.002 * model(other).norm()


@pytest.mark.parametrize(
    "end",
    [lambda y: y, lambda y: y.argmax(1), lambda y: (y - 1000).sigmoid() + 1, lambda y: torch.cat([y, y + 1000])],
    ids=["plain", "argmax", "saturated", "beside large values"],
)
def test_a_layer_that_counts_stays_apart(end):
    assert not is_fused(block(100, end), torch.randn(SHAPE))


def test_zeros_are_no_evidence():
    model = nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.SiLU())
    assert not is_fused(model, torch.zeros(SHAPE))


@pytest.mark.parametrize(
    ("side", "precision", "hardware"), [(32, "fp16", V75), (96, "16a8w", V75), (96, "fp16", Hardware(None, 69))]
)
def test_nothing_is_fused_where_that_saves_little(side, precision, hardware):
    assert not is_fused(block(0.3), torch.randn(1, 32, side, side), precision, hardware)
