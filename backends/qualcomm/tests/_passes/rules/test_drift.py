"""An error of one sign is taken off, as it would add up from layer to layer."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, Together, assert_same, compiled, export, fired, rewritten
from torch import nn

from qnn_passes._passes.hardware import Hardware

V75 = Hardware(None, 75)


def gain(got, want):
    return (got.double() * want).sum() / want.double().square().sum()


def test_hardswish_after_a_convolution_keeps_its_size():
    layers = [
        (nn.Conv2d(32, 32, 1), (1, 32, 32, 32)),
        (nn.Conv2d(32, 32, 5, 2, groups=32, bias=False), (1, 32, 64, 64)),
        (nn.Conv1d(32, 32, 3), (1, 32, 1024)),
    ]
    for layer, _ in layers:  # results of unit variance, as after a batch norm
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    model = Together([(nn.Sequential(layer, nn.Hardswish()), shape) for layer, shape in layers])
    results = compiled(model, model.inputs).run(*model.inputs)
    for got, want in zip(results, model(*model.inputs), strict=True):
        assert abs(gain(got, want) - 1) < 8e-5  # 1.7e-4 with the rule off


def test_silu_after_a_convolution_keeps_its_size():
    layers = [(nn.Conv2d(128, 256, 3), (1, 128, 32, 32)), (nn.Conv1d(256, 256, 3), (1, 256, 1024))]
    for layer, _ in layers:  # so many weights that their own rounding has no sign
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    model = Together([(nn.Sequential(layer, nn.SiLU()), shape) for layer, shape in layers])
    results = compiled(model, model.inputs).run(*model.inputs)
    for got, want in zip(results, model(*model.inputs), strict=True):
        assert abs(gain(got, want) - 1) < 2e-5  # 4e-5 with the rule off


@pytest.mark.parametrize(
    ("rule", "function"),
    [("hardswish_drift", F.hardswish), ("silu_drift", F.silu), ("silu_drift", lambda y: y * y.sigmoid())],
)
def test_a_layer_is_corrected_once(rule, function):
    program = export(Fn(lambda x, conv: function(conv(x)), nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 8, 8))
    once = rewritten(program, hardware=V75)
    assert rule in fired(once)
    assert_same(program, once.program, rtol=2e-4)
    assert rule not in fired(rewritten(once.program, hardware=V75))


@pytest.mark.parametrize(
    ("function", "precision", "hardware"),
    [
        (lambda x, conv: F.hardswish(conv(x)), "fp16", Hardware(None, 69)),
        (lambda x, conv: F.hardswish(conv(x)), "16a8w", V75),
        (lambda x, conv: F.hardswish(conv(F.hardswish(conv(x)))), "fp16", V75),
        (lambda x, conv: (F.hardswish(y := conv(x)), y), "fp16", V75),
        (lambda x, conv: F.hardswish(conv(x.reshape(1, 4, 1, 64))), "fp16", V75),
    ],
    ids=["not fused", "quantized", "shared weights", "second reader", "one row"],
)
def test_other_weights_stay(function, precision, hardware):
    program = export(Fn(function, nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 8, 8))
    assert "hardswish_drift" not in fired(rewritten(program, precision, hardware))


@pytest.mark.parametrize(
    "function",
    [lambda x, conv: F.silu(conv(x.relu()) + x), lambda x, conv: F.silu(conv(x).clamp(min=-1.0))],
    ids=["residual", "the model's own clamp"],
)
def test_silu_of_more_than_a_layer_stays(function):
    program = export(Fn(function, nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 8, 8))
    assert "silu_drift" not in fired(rewritten(program, hardware=V75))
