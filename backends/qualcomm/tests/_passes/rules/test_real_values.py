"""Values that real models hold and small random ones do not, on the simulator."""

import pytest
import torch
from helpers import Fn, assert_reproducers_pass, assert_right_and_whole, assert_same, compiled, export, fired, rewritten
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, tensor

from benchmarks import faults

IDS = "i = tensor([[1, 2049, 50257], [70001, -4099, 151935]])"
BYTES = "x = torch.randint(256, (2, 8, 8, 3)).byte()"
MASK = "x = randn(2, 8, 8) * 4; m = (torch.ones(8, 8).tril() * (torch.arange(8) >= 3)).long()"
LEFT_PADDING = "x = randn(2, 8, 8); m = (torch.arange(8) < tensor([[[3]], [[0]]])).float()"
FUTURE = "torch.ones(8, 8).triu(1)"
LOWEST = "torch.finfo(torch.float32).min"
CASES = {
    "bytes": [
        f"{BYTES}; nn.Conv2d(3, 4, 3)(x.permute(0, 3, 1, 2) / 255)",
        f"{BYTES}; (x + 200, ~x, x >> 4, x & 15, x > 127, x[..., [2, 1, 0]], x.sum())",
        f"{BYTES}; (x.float() * 2 + 0.25).clamp(0, 255).to(torch.uint8).transpose(1, 2)",
        "x = torch.randint(256, (1, 3, 2, 4, 4)).byte(); x.float() / 127.5 - 1",
        "x = tensor([-1, 300, 255]); x.to(torch.uint8)",
    ],
    "wider floats": [
        "x = randn(4, 8); (x.double() * 2).softmax(-1).float()",
        "x = randn(4, 8); x.bfloat16().exp().float()",
    ],
    "ids": [
        f"{IDS}; (i > 2048.5, i <= 50256.5, i.float() == 70001, i.float() == i.flip(0).float() + 70000, i.float() != 0.5)",
        f"{IDS}; (i.float().long(), (i.float() * 3 + 1).t().long(), (i / 7).long(), (i / 7).floor().long(), i.double().int())",
        f"{IDS}; (i / 200000, i.float() * 1e-5)",
        "y = tensor([100.25, 1079.0]); x = tensor([7.5, 1919.0]); (y.floor() * 1920 + x.floor()).long()",
    ],
    "counts": [
        "x = (torch.rand(3, 300, 300) > 0.3).float(); ((x > 0.5).sum(), (x > 0.5).float().sum().long(), (x > 0.5).sum() / 270000)",
        "x = (torch.rand(300, 300) > 0.1).float(); ((x > 0.5) & (x.t() > 0.5)).sum() / (x > 0.5).sum()",
        "x = torch.randint(256, (600, 600)).byte(); x.sum()",
        "m = torch.ones(2, 3000).bool(); m.float().cumsum(-1).long()",
    ],
    "angles": [
        "p = tensor([[0, 7, 1501, 32767, 100003, -5000]]); (p[..., None] * 1e4 ** -(torch.arange(8) / 8)).cos()",
        "p = torch.arange(4090, 4098); (lambda a: torch.cat([a, a], -1).sin())(torch.outer(p / 4, tensor([1, 0.37, 0.01])))",
        "t = tensor([999.0, 500.5, 3]); (t[:, None] * (-torch.arange(16) / 2).exp()).sin()",
        "x = randn(4, 64); ((x * 3 * 77).sin(), (x / 0.004 + 1).cos())",
    ],
    "masks": [
        f"{MASK}; F.scaled_dot_product_attention(x / 4, x / 4, x, m.bool())",
        f"{MASK}; F.scaled_dot_product_attention(x / 4, x / 4, x, torch.where(m > 0, 0.0, -torch.inf))",
        *(f"{MASK}; (x + (1.0 - m) * {fill}).softmax(-1)" for fill in (LOWEST, -1e9, -1e4)),
        f"{MASK}; x.masked_fill(m == 0, -torch.inf).log_softmax(-1)[:, 3:, 3]",
        f"{MASK}; (lambda y: (y < 0, y == {LOWEST}, y.sign()))((1.0 - m) * {LOWEST})",
        f"{MASK}; (x + m.float().log())[:, 3:].softmax(-1)",
        f"{LEFT_PADDING}; (x.masked_fill({FUTURE} > 0, {LOWEST}) + m * {LOWEST}).softmax(-1)",
        f"{LEFT_PADDING}; (x.masked_fill({FUTURE} > 0, -torch.inf) + m * -1e9).softmax(-1)",
        f"{LEFT_PADDING}; (x + m * {LOWEST}).masked_fill({FUTURE} > 0, -torch.inf).softmax(-1)",
        f"{LEFT_PADDING}; (x + m * -1e9 + {FUTURE} * {LOWEST}).softmax(-1)",
    ],
    "ends of the range": [
        "x = tensor([torch.inf, -torch.inf, 2]); (x.nan_to_num(0, 9, -9), x.isinf(), ~x.isfinite(), x.isneginf())",
        "x = tensor([torch.nan, 2]); (x.nan_to_num(5), x.isnan())",
        "y = tensor([1e-4, 2e-5, -3e-6]).half().float(); x = tensor([1e-4, 2e-5, 4e-6]).half().float(); torch.atan2(y, x)",
        "x = -torch.logspace(0, 4.5, 512); (x.exp(), F.softplus(x), F.mish(x), 0.9**-x)",
    ],
    "long axes": [
        "x = randn(2, 5000); (x.softmax(-1).cumsum(-1), x.t().abs().cumsum(0))",
        "x = (ramp(2, 140000) % 140000 == 139000) * -2.0 - (ramp(2, 140000) % 140000 == 65537) * 1.0; x.topk(2, largest=False)",
    ],
    "segment sums": [
        "x = -torch.rand(2, 3, 64).pow(4).half().float() * 40; (lambda c: (c[..., None] - c[:, :, None]).clamp(max=0).exp())(x.cumsum(-1))",
        "x = -torch.rand(2, 96, 3).pow(4).half().float() * 40; (lambda c: (c[:, -1:] - c).exp())(x.cumsum(1))",
    ],
    "bits": [
        "x = torch.randint(-2**31, 2**31, (3, 5)).int(); y = x[1].flip(0); (x & y, x | y, x ^ y, x & 12, (x > 0) & y)"
    ],
}


@pytest.mark.parametrize("kind", CASES)
def test_right_and_whole(kind):
    assert_reproducers_pass(CASES[kind], "fp16")


def test_late_positions_when_quantized():
    assert_reproducers_pass(CASES["angles"][:2], "16a8w")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("x = randn(2, 8).double(); x.sin() * 2", "no float64"),
        ("x = torch.eye(300); (x > 0).float().sum().sqrt()", "may count past 65,504"),
        ("x = torch.randperm(70000)[None].int(); x.sort()[1]", "more than 65,536 together"),
    ],
)
def test_what_the_htp_cannot_hold_runs_on_the_cpu(text, reason):
    wrong, report = faults.wrong_ones([text], "fp16")
    assert not wrong
    assert report.cpu_ops
    assert all(reason in cpu_op.reason for cpu_op in report.cpu_ops), str(report)


def test_channels_last_weights():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), Fn(lambda x: x.permute(0, 2, 3, 1).view(2, -1, 4)))
    layers = layers.to(memory_format=torch.channels_last)
    assert_right_and_whole([(layers, (2, 3, 8, 8))])
    assert layers[0].weight.is_contiguous(memory_format=torch.channels_last)


@given(st.integers(-(2**31) + 1, 2**31 - 1), st.floats(1e-5, 50), st.sampled_from(["fp16", "16a8w"]))
def test_angle_of_any_position(position, frequency, precision):
    rates, positions = tensor([frequency, 1.0]), tensor([[position], [position % 1000]])
    result = rewritten(export(Fn(lambda p, rates: (p * rates).sin(), rates), positions), precision).program
    exact = (positions.double() * rates.double()).sin()
    torch.testing.assert_close(result.module()(positions).double(), exact, atol=4e-3, rtol=0)


@given(st.integers(-(2**31), 2**31 - 1), st.integers(-(2**31), 2**31 - 1), st.floats(-1e6, 1e6, width=32))
@settings(max_examples=6)
def test_integers_stay_exact(x, y, limit):
    program = export(
        lambda x, y: (x & y, x ^ y, x | 5, x >> 7, x % 2**20 > limit, x % 2**20 <= limit), tensor([x]), tensor([y])
    )
    assert_same(program, rewritten(program).program, atol=0, rtol=0)


def test_bounds_do_not_come_from_the_example():
    model = Fn(lambda p, rates: ((p[:, None] * rates).sin(), p.float().long()), tensor([1.0, 0.3]))
    assert compiled(model, torch.arange(4)).verify(tensor([3001, 70001, 5, 123457])).ok


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.RMSNorm(4, 1e-5), nn.GroupNorm(2, 4)], ids=str)
@pytest.mark.parametrize(("weight", "needs_clamp"), [(1.0, False), (30.0, True)])
def test_bounds_come_from_the_weights(norm, weight, needs_clamp):
    """The example is all zeros. The HTP's `exp` works up to 88."""
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.weight, weight)
    program = export(Fn(lambda x, norm, layer: layer(norm(x)).exp(), norm, layer), torch.zeros(1, 4, 2, 4))
    assert ("within_domain" in fired(rewritten(program))) == needs_clamp
