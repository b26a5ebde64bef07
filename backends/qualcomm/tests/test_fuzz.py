"""A short run of the fuzzer, and everything that long runs have found."""

import pytest

from benchmarks import fuzz

FINDS = {
    "fp16": [
        ((1, 2), ["F.pad(x, (0, 1), value=1.5)", "nn.Linear(3, 8, bias=True)"]),
        ((1, 4, 2), ["nn.Conv1d(4, 2, 2, 1, 3)"]),
        ((2, 8, 8), ["nn.ConvTranspose1d(8, 32, 3, 1, 2, groups=8, dilation=2, bias=False, output_padding=1)"]),
        ((4, 1, 1, 5, 2), ["nn.Conv3d(1, 4, (1, 1, 2), 1, 1, bias=False)"]),
        ((4, 4, 4, 1), ["nn.Conv2d(4, 8, 3, (1, 2), (0, 2), groups=4)"]),
        ((1, 6, 8), ["nn.Conv1d(6, 18, 2, 3, 1, groups=6, dilation=3)"]),
        ((1, 1, 16, 2), ["nn.Conv2d(1, 2, (3, 1), 1, (1, 1), bias=False)"]),
        ((1, 12, 6, 11), ["F.normalize(x, dim=2)"]),
        ((1, 1, 2, 3, 1), ["nn.AdaptiveAvgPool3d((4, 6, 1))"]),
        ((1, 3, 1, 8, 1), ["nn.AdaptiveAvgPool3d(4)"]),
        ((1, 1, 5, 2, 1), ["twice(nn.Linear(1, 1))"]),
        ((1, 7, 64, 8), ["nn.AvgPool2d((3, 1), (3, 2), ceil_mode=True)", "x + x.amin(0, keepdim=True)"]),
        ((6144,), ["torch.mul(*x.chunk(2, 0))"]),
        ((1, 12, 3, 1, 4), ["x.amax()-x"]),
        ((1, 1, 3, 6, 8), ["nn.ConvTranspose3d(1, 2, 4, 1, (3, 1, 3), dilation=2, bias=False)"]),
        ((1, 6, 32, 6), ["nn.Conv2d(6, 4, (1, 5), 1, (2, 0), padding_mode='circular')"]),
    ],
    "16a8w": [
        ((2, 4, 7, 1), ["nn.RMSNorm(1, 1e-5)"]),
        ((2, 8, 5, 8, 6), ["x.index_select(-5, torch.tensor([1, 1, 0]))"]),
        ((1, 4, 16, 4), ["twice(nn.Conv2d(4, 4, 1))", "F.silu(x)"]),
    ],
    "8a8w": [
        ((1, 1, 8, 3, 35), ["x.softmax(3)", "nn.Conv3d(1, 3, (3, 3, 1), 1, 3)"]),
        ((1, 4, 8, 1, 1), ["x.reshape([4, 1, 1, 1, 8])", "x.amax()-x"]),
        ((1, 4, 3), ["nn.Conv1d(4, 8, 2, 3, 2, groups=4)", "F.pad(x, (2, 1, 0, 1))", "twice(nn.Conv1d(9, 9, 1))"]),
        ((6, 1), ["x.cumsum(-1)"]),
        ((3, 1), ["x.amax()-x"]),
        ((2, 3, 8, 4, 2), ["x.cumsum(-1)"]),
        ((2, 2, 2, 2), ["nn.LayerNorm((2,))", "F.interpolate(x, size=(4, 5), mode='bilinear', align_corners=True)"]),
    ],
}


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_short_run(precision):
    assert fuzz.fuzz_batch(f"test/{precision}", precision) == []


@pytest.mark.parametrize("precision", FINDS)
def test_past_finds(precision):
    assert not any(fuzz.problems(FINDS[precision], precision))


def test_a_fault_is_found_and_shrunk(monkeypatch):
    lower = fuzz.qnn_passes.lower
    monkeypatch.setattr(fuzz.qnn_passes, "lower", lambda *args, **kwargs: lower(*args, **kwargs, rules=[]))
    assert fuzz.shrink(((2, 8), ["x*3+1", "F.selu(x)", "x.abs()"]), "", "fp16")[0] == ((2, 8), ["F.selu(x)"])
