"""Each fault of docs/faults.md: wrong with the rules off, so that we notice a mend upstream, and right with them on."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from case_table import FRACTIONS, RANKED, assign, with_random_state
from helpers import Fn, Together, assert_right_and_whole, simulator_errors
from torch import nn, tensor

import qnn_passes
from benchmarks.outcome import OPERATOR_TOLERANCE
from qnn_passes._passes.pipeline import Pipeline
from qnn_passes.errors import NativeError


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


#   name: (rule, form)
FP16 = {
    "short conv1d": ("short_conv1d", lambda: (nn.Conv1d(8, 8, 7, padding=9, dilation=3), (1, 8, 64))),
    "padded before a short conv": (
        "short_conv1d",
        lambda: (nn.Sequential(nn.ZeroPad2d((3, 3, 0, 0)), nn.Conv2d(8, 8, (1, 7))), (1, 8, 1, 16)),
    ),
    "grouped transposed": (
        "transposed_as_forward",
        lambda: (nn.ConvTranspose2d(4, 4, 3, 2, (0, 1), (0, 1), 4), (1, 4, 5, 8)),
    ),
    "padding beyond the kernel": (
        "padding_beyond_kernel",
        lambda: (nn.Conv2d(4, 2, (1, 3), padding=(0, 3)), (1, 4, 5, 10)),
    ),
    "dilated depthwise": ("depthwise_multiplier", lambda: (nn.Conv2d(8, 32, 3, dilation=2, groups=8), (2, 8, 8, 12))),
    "transposed 3-D stride": (
        "uneven_transposed_stride",
        lambda: (nn.ConvTranspose3d(4, 2, (2, 2, 1), (2, 2, 1)), (1, 4, 3, 6, 8)),
    ),
    "transposed 3-D padding": (
        "transposed_padding",
        lambda: (nn.ConvTranspose3d(4, 2, (1, 4, 4), (1, 2, 2), (0, 1, 1)), (1, 4, 3, 6, 8)),
    ),
    "flat kernel after a cat": (
        "flat_kernel_after_cat",
        lambda: (
            Fn(lambda x, conv: conv(torch.cat([x[:, :, -2:], x, x[:, :, :2]], 2)), nn.Conv2d(6, 4, 2)),
            (1, 6, 32, 16),
        ),
    ),
    "product between reshapes": (
        "product_between_reshapes",
        lambda: (lambda x, y: (x.tanh().reshape(8, 6) @ y).reshape(2, 4, 5), (2, 6, 4), (6, 5)),
    ),
    "linear between reshapes": (
        "product_between_reshapes",
        lambda: (Fn(lambda x, layer: layer(x.tanh().reshape(2, 3, 4, 6)).flatten(2), nn.Linear(6, 5)), (2, 3, 24)),
    ),
    "product before rank 5": (
        "product_before_rank_5",
        lambda: (Fn(lambda x, y: (x @ y).reshape(1, 1, 4, 6, 1), torch.randn(3, 6)), (4, 3)),
    ),
    "two halves": ("product_of_halves", lambda: (lambda x: x[:, :512] * x[:, 512:], (2, 1024))),
    "narrow RMSNorm": ("narrow_rms_norm", lambda: (nn.RMSNorm(8, 1e-5), (2, 32, 8))),
    "large angle": ("fourier_feature", lambda: (lambda x: (x * (128 * torch.pi)).sin(), (2, 64))),
    "sin squared": ("short_power", lambda: (lambda x: (x * 0.01).sin().pow(2), (1, 8, 256))),
    "adding zeros": (
        "drop_zero_term",
        lambda: (Fn(lambda x, zeros: x.relu() + zeros, torch.zeros(1, 4, 1, 1, 1)), (1, 4, 4, 6, 8)),
    ),
    "selu": ("scaled_elu", lambda: (F.selu, (2, 8))),
    "prelu": ("prelu", lambda: (with_random_state(nn.PReLU(4)), -torch.ones(1, 4, 6))),
    "asinh": ("asinh", lambda: (torch.asinh, tensor([-8.0, -30, -100, 30]))),
    "cast to integer": ("truncating_cast", lambda: (lambda x: x.long().float(), FRACTIONS)),
    "cast to bool": ("cast_to_bool", lambda: (lambda x: x.bool(), FRACTIONS)),
    "integer division": (
        "rounded_division",
        lambda: (lambda x: x // 3, tensor([4999, -4999, 70001], dtype=torch.int32)),
    ),
    "nearest": ("nearest_resize", lambda: (nn.Upsample((6, 6)), ramp(1, 1, 4, 4))),
    "linear 1-D": ("linear_resize", lambda: (nn.Upsample(scale_factor=2, mode="linear"), ramp(1, 1, 4))),
    "bilinear scale": ("linear_resize", lambda: (nn.Upsample(scale_factor=1.7, mode="bilinear"), ramp(1, 1, 4, 4))),
    "bicubic scale": ("filtered_resize", lambda: (nn.Upsample(scale_factor=1.7, mode="bicubic"), ramp(1, 1, 4, 4))),
    "batch norm eps": ("batch_norm", lambda: (nn.BatchNorm2d(4, eps=1.0), (1, 4, 4, 4))),
    "instance norm eps": ("instance_norm", lambda: (nn.InstanceNorm2d(1, eps=1e-3), ramp(1, 1, 4, 4) * 0.005)),
    "group norm batch": ("group_norm_at_rank_4", lambda: (nn.GroupNorm(2, 4), (2, 4, 6))),
    "large norm": ("vector_norm", lambda: (lambda x: torch.linalg.vector_norm(x * 200, dim=1), (2, 32))),
    "adaptive max pool": ("adaptive_max_pool", lambda: (nn.AdaptiveMaxPool2d(4), -ramp(1, 1, 7, 7))),
    "average pool ceil": ("average_pool", lambda: (nn.AvgPool2d(2, ceil_mode=True), torch.ones(1, 1, 5, 5))),
    "pad before an average pool": (
        "average_pool",
        lambda: (nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(2, 1)), (1, 3, 2, 2)),
    ),
    "average pool padding": ("average_pool", lambda: (nn.AvgPool2d(2, 2, 1), (1, 8, 9, 10))),
    "max pool 3-D": ("max_pool", lambda: (nn.MaxPool3d(2), (1, 2, 4, 4, 4))),
    "topk indices": ("int32_indices", lambda: (lambda x: x.topk(2)[1], RANKED)),
    "two index tensors": (
        "advanced_index",
        lambda: (lambda x, i, j: x[i, j], ramp(4, 4), tensor([[3], [2], [1], [0]]), tensor([1, 3])),
    ),
    "any": ("any_or_all", lambda: (lambda x: (x > 0).any(), (2, 3))),
    "negative pad": ("constant_pad", lambda: (lambda x: F.pad(x, (-1, 2)), (1, 3, 9))),
    "end pad": ("innermost_end_pad", lambda: (nn.Sequential(nn.ConstantPad1d((0, 1), 1.5), nn.Linear(3, 8)), (1, 2))),
    "mistaken for pixel_unshuffle": (
        "permute_rank",
        lambda: (
            lambda x: x.reshape(1, 4, 4, 2, 4, 2).permute(0, 2, 4, 3, 5, 1).reshape(1, -1, 4, 4).relu(),
            (1, 4, 8, 8),
        ),
    ),
}
QUANTIZED = {
    "row assignment": (
        "slice_assignment",
        lambda: (lambda x, row: assign(x, (slice(None), 1), row * 5), (3, 4, 5), (3, 5)),
    ),
    "power of a number": ("power_of_number", lambda: (lambda x: 3.0**x, ramp(2, 8) / 8)),
    "thin depthwise": ("thin_depthwise", lambda: (nn.Conv2d(4, 4, 2, 2, groups=4), (1, 4, 8, 9))),
    "fill value": ("constant_pad", lambda: (lambda x: F.pad(x, (1, 1), value=7.5), (2, 3, 8))),
    "two axes padded": ("innermost_end_pad", lambda: (lambda x: F.pad(x, (0, 2, 1, 3)), (1, 3, 8, 9))),
    "cat of zeros": (
        "innermost_end_fill",
        lambda: (
            Fn(lambda x, zeros, layer: layer(torch.cat([x[:, :3], zeros], 2)), torch.zeros(5, 3, 3), nn.Linear(10, 6)),
            (5, 6, 7),
        ),
    ),
    "outer product": (
        "outer_product",
        lambda: (lambda x: x[:192].reshape(4, 1, 48) * x[192:].reshape(1, 4, 48), (384,)),
    ),
}
FAULTS = {name: ("fp16", *each) for name, each in FP16.items()} | {
    name: ("8a8w", *each) for name, each in QUANTIZED.items()
}
FAULTS["SiLU"] = ("16a8w", "silu_in_16_bits", lambda: (nn.Sequential(nn.Conv2d(32, 32, 3), nn.SiLU()), (1, 32, 16, 8)))
FAULTS["Haar"] = ("16a8w", "hadamard_weight", lambda: (Fn(torch.matmul, tensor([[1.0, 1], [1, -1]])), (4, 2)))
FAULTS["narrow log"] = ("16a8w", None, lambda: (lambda x: (x + 1).log(), ramp(2, 8) / 16))


@pytest.mark.parametrize("name", FAULTS)
def test_stock_still_has_the_fault(name):
    precision, rule, form = FAULTS[name]
    model, pipeline = Together([form()]), Pipeline.choose()
    try:
        errors = simulator_errors(
            model, qnn_passes.lower(model, model.inputs, precision=precision, rules=[], locate_fault=False)
        )
    except NativeError:
        errors = [float("inf")]
    assert max(errors) > OPERATOR_TOLERANCE[precision]
    if rule:
        pipeline.on_program(torch.export.export(model, model.inputs), quantized=precision != "fp16")
        assert rule in {fired for fired, _ in pipeline.journal.fired}
        assert f"`{rule}`" in (Path(__file__).parents[3] / "docs/faults.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("precision", ["fp16", "8a8w", "16a8w"])
def test_rules_mend_them(precision):
    assert_right_and_whole(
        [form() for own, _, form in FAULTS.values() if own == precision or "fp16" not in (own, precision)], precision
    )


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
def test_our_own_encodings_trip_no_fault(precision):
    """Per-channel weights and shared ranges, which stock does not use, have traps of their own."""

    def twice(x, layer):
        return layer(x * 0.2), layer(x * 3)

    forms = [
        (Fn(twice, nn.Conv2d(4, 4, 1)), (1, 4, 8, 8)),
        (Fn(twice, nn.Linear(8, 4)), (3, 8)),
        (lambda x, y: torch.cat([y, x.softmax(-1)], 1), (3, 4, 3), (3, 1, 3)),
        (lambda x: F.pad(x[..., ::2].transpose(0, 1), (1, 0, 2, 0), value=1.5), (2, 3, 5)),
    ]
    assert_right_and_whole(forms, precision)


def test_puts_of_any_size():
    rows = tensor([3, -1])
    assert_right_and_whole(
        [
            (lambda x, i, new: assign(x, (slice(None), i), new), (2048, 12, 8), rows, (2048, 2, 8)),
            (lambda x, i, new: assign(x, (..., i), new), (2, 4, 2, 9), rows, (2, 4, 2, 2)),
            (assign, (4, 40000), rows, (2, 40000)),
            (assign, (4, 5), tensor([True, False, True, True]), (3, 5)),
        ]
    )


def test_short_conv1d_across_its_range():
    windows = [(5, 2, 1), (7, 3, 1), (7, 9, 3), (11, 25, 5)]
    assert_right_and_whole(
        [
            (nn.Conv1d(4, 4, k, padding=p, dilation=d), (1, 4, w))
            for w in (7, 8, 12, 16, 24, 72, 200)
            for k, p, d in windows
        ]
    )


def test_fp16_neither_overflows_nor_cancels():
    large, small = tensor([[300.0, -2000, 900, 12000]]), tensor([[1e-3, -2e-3, 4e-4, 3e-3]])
    on_large = [
        torch.std,
        torch.asinh,
        F.softplus,
        F.normalize,
        lambda x: x.hypot(x.flip(1)),
        lambda x: x.logsumexp(1),
        lambda x: x.abs().acosh(),
    ]
    on_small = [
        torch.log1p,
        torch.expm1,
        torch.sinh,
        torch.asinh,
        torch.atanh,
        torch.asin,
        torch.std,
        lambda x: x * 1e6,
    ]
    assert_right_and_whole([(each, large) for each in on_large] + [(each, small) for each in on_small], tolerance=0.01)


def test_indices_above_2048_stay_exact():
    peak = (torch.arange(5001) == 4999).float()[None]
    forms = [
        (each, peak)
        for each in (lambda x: x.argmax(1), lambda x: x.topk(1)[1], lambda x: (x == 0).sum(), lambda x: x.max(1)[1] * 3)
    ]
    assert_right_and_whole([*forms, (lambda x, i, j: x[i, j], (70, 71), tensor([69, -2]), tensor([70, 33]))])
