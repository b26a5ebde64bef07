"""An error of one sign is taken off, as it would add up from layer to layer."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, Together, assert_same, compiled, export, fired, rewritten
from torch import nn

from qnn_passes._passes.hardware import Hardware

V75 = Hardware(None, 75)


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
        gain = (got.double() * want).sum() / want.double().square().sum()
        assert abs(gain - 1) < 8e-5  # 1.7e-4 with the rule off


def test_hardswish_is_corrected_once():
    program = export(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Hardswish()), (1, 4, 8, 8))
    once = rewritten(program, hardware=V75)
    assert "hardswish_drift" in fired(once)
    assert_same(program, once.program, rtol=2e-4)
    assert "hardswish_drift" not in fired(rewritten(once.program, hardware=V75))


@pytest.mark.parametrize(
    ("function", "precision", "hardware"),
    [
        (lambda x, conv: F.hardswish(conv(x)), "fp16", Hardware(None, 69)),
        (lambda x, conv: F.hardswish(conv(x)), "16a8w", V75),
        (lambda x, conv: F.hardswish(conv(F.hardswish(conv(x)))), "fp16", V75),
        (lambda x, conv: (F.hardswish(y := conv(x)), y), "fp16", V75),
    ],
    ids=["not fused", "quantized", "shared weights", "second reader"],
)
def test_other_weights_stay(function, precision, hardware):
    program = export(Fn(function, nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 8, 8))
    assert "hardswish_drift" not in fired(rewritten(program, precision, hardware))
