"""A short run of the fuzzer, and everything that long runs have found."""

import re

import pytest

from benchmarks import fuzz, pairs, singles

FINDS = {
    "fp16": [
        "x = randn(1, 7, 64, 5, 8); nn.ConvTranspose3d(7, 2, (4, 4, 3), 1, 3, 1, dilation=3)(x)",
        "x = randn(2, 16, 1, 64); nn.Linear(2, 4)(x.reshape(64, 16, 1, 2))",
        "x = randn(8, 1, 64); z = randn(8, 8, 64, 16); nn.Linear(64, 512)(x).view(8, 8, 1, 64) @ z",
        "x = randn(2, 4, 64); nn.Linear(64, 64)(x).view(2, 2, 4, 32).sin()",
        "x = randn(1, 4, 58, 1, 7); nn.ConvTranspose3d(4, 2, (1, 5, 5), 2, 1, 1, dilation=3)(x)",
        "x = randn(1, 1, 8, 1, 2); F.group_norm(x, 1)",
        "x = torch.randint(-1, 140, (2, 50000)); torch.searchsorted(torch.arange(402).view(2, 201) // 3, x, right=True)",
        "x = randn(3, 416, 16); nn.Linear(512, 32)((x * x.sin()).reshape(3, 13, 512))",
        "x = randn(20, 1, 20); (x + randn(20)).permute(1, 2, 0).flatten()",
        "x = randn(1, 16, 1, 16); x.permute(0, 2, 3, 1).reshape(1, 16, 1, 16).sin()",
        "x = randn(2, 2, 5, 8); (nn.PReLU(2)(x) + x.mean(0, keepdim=True)) @ x.mT * 0.354",
        "x = randn(2, 8, 3, 8); y = randn(2, 8, 3, 8); nn.PReLU(8)(y) + x[:1]",
        "x = randn(1, 64, 1, 16); x.sort(0)[0][..., 7:15]",
        "x = randn(2, 8, 3, 1, 2); nn.ConvTranspose3d(8, 2, 4, (3, 3, 2), 1, 1)(x)",
        "x = randn(2, 1, 128); (lambda f: f((f(x) * x[..., :1].sin())[:, None].transpose(1, 2).flatten(2)))(nn.Linear(128, 128))",
        "x = randn(1, 3, 17, 8); F.pad(x, (1, 2, 1, 1), 'circular')",
        "x = randn(2, 4, 3, 2, 1); x.reshape(2, 4, 6, 1)",
        "x = randn(2, 16, 4, 16, 14); (x + 0.3).mean()",
        "x = randn(1); (x + randn(16)) * 3",
        "x = randn(1, 4, 4, 14); F.unfold(x * 3, 2)",
        "x = randn(1, 32, 32); nn.Conv1d(32, 32, 3, padding=15)(x.mT).mT",
        "x = randn(1, 3, 2, 2); F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2, 1)",
        "x = randn(1, 8, 6, 6); F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2)",
        "x = randn(2, 49, 512); x.topk(1, -3)[0]",
        "x = randn(2, 1, 28, 8); nn.AvgPool2d(2, 1)(F.pad(x, (3, 0, 3, 0), 'circular')[..., 1:])",
        "x = randn(2, 8, 1, 16); nn.Conv2d(8, 32, 3)(F.pad(x, [0, 0, 3, 3, 0, 0]))",
        "x = randn(1, 8, 14, 40); F.avg_pool2d(F.pad(x, [2, 0, 3, 0, 0, 0]), 3, 1, 1)",
        "x = randn(1, 2); nn.Linear(3, 8, bias=True)(F.pad(x, (0, 1), value=1.5))",
        "x = randn(1, 4, 2); nn.Conv1d(4, 2, 2, 1, 3)(x)",
        "x = randn(2, 8, 8); nn.ConvTranspose1d(8, 32, 3, 1, 2, groups=8, dilation=2, bias=False, output_padding=1)(x)",
        "x = randn(4, 1, 1, 5, 2); nn.Conv3d(1, 4, (1, 1, 2), 1, 1, bias=False)(x)",
        "x = randn(4, 4, 4, 1); nn.Conv2d(4, 8, 3, (1, 2), (0, 2), groups=4)(x)",
        "x = randn(1, 6, 8); nn.Conv1d(6, 18, 2, 3, 1, groups=6, dilation=3)(x)",
        "x = randn(1, 1, 16, 2); nn.Conv2d(1, 2, (3, 1), 1, (1, 1), bias=False)(x)",
        "x = randn(1, 12, 6, 11); F.normalize(x, dim=2)",
        "x = randn(1, 1, 2, 3, 1); nn.AdaptiveAvgPool3d((4, 6, 1))(x)",
        "x = randn(1, 3, 1, 8, 1); nn.AdaptiveAvgPool3d(4)(x)",
        "x = randn(1, 1, 5, 2, 1); (lambda f: f(f(x).tanh()))(nn.Linear(1, 1))",
        "x = randn(1, 7, 64, 8); (lambda x: x + x.amin(0, keepdim=True))(nn.AvgPool2d((3, 1), (3, 2), ceil_mode=True)(x))",
        "x = randn(6144); torch.mul(*x.chunk(2, 0))",
        "x = randn(1, 12, 3, 1, 4); x.amax()-x",
        "x = randn(1, 1, 3, 6, 8); nn.ConvTranspose3d(1, 2, 4, 1, (3, 1, 3), dilation=2, bias=False)(x)",
        "x = randn(1, 6, 32, 6); nn.Conv2d(6, 4, (1, 5), 1, (2, 0), padding_mode='circular')(x)",
        "x = randn(1, 2, 1, 5, 4); x * x.mean(-2, keepdim=True)",
        "x = randn(2, 4, 1, 5); nn.Conv2d(4, 4, 1)(x * x.mean(3, keepdim=True))",
        "x = randn(2, 1, 1, 7, 6); nn.Conv3d(1, 2, 3, 1, 3, dilation=2)(x @ randn(6, 16))",
        "x = randn(3, 77, 32); nn.AdaptiveMaxPool1d(1)(nn.Conv1d(32, 16, 5, 1, 2)(x.mT).mT)",
        "x = randn(3, 24, 56, 20); nn.ConvTranspose2d(24, 4, 1, 2, 2, groups=2, dilation=3, output_padding=1)(x)",
        "x = randn(2, 8, 5, 6); nn.Conv2d(8, 8, 3)(x)[:, None] + nn.Conv2d(8, 8, 3)(x)",
        "x = randn(2, 4, 32, 8, 3); (x + x).atan() * x.sigmoid()",
    ],
    "16a8w": [
        "x = randn(1, 7, 3, 2, 16); (lambda v: torch.cat([v, v + x.mean(4, True)], 1))(torch.cat([x * x.sin()] * 2))",
        "x = randn(1, 8, 4, 64); x + nn.PReLU(8)(x) * randn(64)",
        "x = randn(2, 1, 1, 6); nn.GroupNorm(3, 3)(torch.mul(*F.pad(x, (1, 1, 2, 1, 1, 1, 2, 0)).chunk(2, -1)))",
        "x = randn(2, 1, 2, 2); (lambda y: torch.stack([y, -y], -1))(F.interpolate(x, (12, 5), mode='bilinear'))",
        "x = randn(1, 1, 14, 4); F.pad(x, (1, 2, 2, 1), 'replicate')",
        "x = randn(96, 1, 18, 18); F.pad(nn.Conv2d(1, 1, 1)(x)[..., 1:], (0, 2))",
        "x = randn(1, 16, 16); nn.ConvTranspose1d(16, 16, 4, 2, 1, groups=2)(x)",
        "x = randn(1, 16, 1); nn.Linear(1, 4)(x + x + x).tril()",
        "x = randn(24, 1); y = randn(4); (x * 3 + 1).relu().expand(24, 4) * y",
        "x = randn(1, 512, 1); x * 3 + randn(4)",
        "x = randn(2, 64, 14, 1); x.mean((2, 3), keepdim=True).mean(1, keepdim=True)",
        "x = randn(2, 8, 4); F.pad(nn.AvgPool1d(3, 3, 1, count_include_pad=False)(x), (1, 1))",
        "x = randn(1, 4, 32, 6, 1); "
        "F.pad(F.softplus(nn.Conv3d(4, 12, 1, (3, 3, 2), (0, 1, 0), groups=4, bias=False)(x)).transpose(1, 3)[:, 1:], (2, 2))",
        "x = randn(1); nn.Linear(1, 3, bias=False)(x)",
        "x = randn(1, 8, 4, 6, 12); (x + 0.25).clamp(max=-0.3)",
        "x = randn(1, 16, 4, 1); nn.GroupNorm(1, 16, affine=False)(F.mish(x @ randn(1, 8)))",
        "x = randn(2, 4, 512, 4); F.interpolate(x, scale_factor=1.5, mode='nearest-exact')",
        "x = randn(1, 8, 20, 18); F.pad(nn.Conv2d(8, 16, 4, 2, 0, 2)(x), (0, 3, 3, 2), 'replicate')",
        "x = randn(3, 24, 7, 7); nn.Linear(2, 96)(nn.Conv2d(24, 2, (1, 5), 1, 3, bias=False)(x).permute(0, 2, 3, 1))",
        "x = randn(2, 3, 5, 23); F.pad(nn.Conv2d(3, 16, 3, 2, 0, 2)(x)[:, :, 0], (2, 1))",
        "x = randn(2, 4, 7, 1); nn.RMSNorm(1, 1e-5)(x)",
        "x = randn(2, 8, 5, 8, 6); x.index_select(-5, torch.tensor([1, 1, 0]))",
        "x = randn(1, 4, 16, 4); F.silu((lambda f: f(f(x).tanh()))(nn.Conv2d(4, 4, 1)))",
        "x = randn(1, 16, 16); nn.Linear(16, 8)(x).relu().tanh()",
        "x = randn(64, 16); torch.cat([x[:, :13].reshape(2, 8, 1, 4, 13), x[:, 3:].reshape(2, 8, 1, 4, 13) * 0.1], 3)",
        "x = randn(1, 16, 7, 18, 18); nn.Conv3d(16, 8, 3)(F.pad(nn.Conv3d(16, 16, 1, 2, 1, 2, 16)(x), [2, 2, 0, 0, 0, 0], 'reflect'))",
        "x = randn(2, 4, 16, 16); y = randn(2, 4, 16, 16); torch.stack([y[..., :8] * 3, x[..., ::2]])",
        "x = randn(2, 4, 16, 16); torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)",
        "x = randn(1, 1, 11, 17, 24); nn.Conv3d(1, 1, 1, 1, 1)(x)",
        "x = randn(2, 8, 1, 4, 16); (lambda x: torch.cat([x, nn.Linear(13, 13)(x)], 3))(x.topk(13)[0])",
        "x = randn(2, 20, 128); nn.LayerNorm(2048)(nn.Linear(128, 2048)(x * randn(20, 1)))",
        "x = randn(1, 1, 8, 7, 2); F.interpolate(x, size=1, mode='trilinear', align_corners=True)",
        "x = randn(2, 4, 2, 5, 3); y = randn(8, 1, 30); torch.cat([(x + randn(5, 1)).reshape(8, 1, 30), y * 3], 1)",
    ],
    "fp16a8w": [
        "x = randn(2, 5, 43); nn.Linear(43, 172)(x)",
        "x = randn(1, 32, 45); nn.Conv1d(32, 32, 1, 2)(x)",
        "x = randn(1, 32, 8, 8); nn.Conv2d(32, 16, 1, dilation=2)(x)",
    ],
    "16a4w": [
        "x = randn(24576, 2, 1, 1); nn.Conv2d(2, 2, 3, padding=1, groups=2)(x)",
        "x = randn(1, 40, 1, 1); F.gelu(nn.Conv2d(40, 40, 1, groups=40)(x))",
        "x = randn(1, 4, 3, 5, 9); nn.ConvTranspose3d(4, 8, 3)(x)",
        "x = randn(1, 21, 4, 8, 8); nn.Conv3d(21, 3, 3)(x)",
    ],
    "8a8w": [
        "x = randn(1, 128, 64); nn.RMSNorm(64, 1e-6)(x.erf())",
        "x = randn(1, 11); nn.GroupNorm(2, 14)(F.pad(x, (2, 1), 'reflect'))",
        "x = randn(1, 11); nn.GroupNorm(2, 14)(torch.cat([x[:, :3], x], 1) + 0.0)",
        "x = randn(1, 32, 68); F.pad(nn.Conv1d(32, 32, 3, 2)(x).unsqueeze(1), (1, 1, 3, 3))",
        "x = randn(2, 64, 5, 7, 3); nn.ConvTranspose3d(64, 6, (5, 4, 3), (2, 1, 3), groups=2)(x)",
        "x = randn(1, 8, 12, 12); nn.ConvTranspose2d(8, 32, 2, 2)(x).flatten(2).mT + randn(32)",
        "x = randn(4, 32); (lambda y: torch.stack([y, -y], 2))((x**3)[None].expand(2, 4, 32))",
        "x = randn(1, 2, 8, 16, 16); F.pad(nn.Conv3d(2, 1, 1)(x), [1] * 4) + randn(1, 1, 1, 1, 1)",
        "x = randn(2, 16, 33, 8); F.pad(x, (0, 0, 2, 2, 1, 0), value=1.5)[..., 1:]",
        "x = randn(2, 4, 12, 4); F.pad(x, (-1, 3, -1, 1))",
        "x = randn(2, 4, 12, 4); F.pad(x, (-1, 3, -1, 1), value=1.5)",
        "x = randn(1, 3, 2, 10, 14); F.pad(nn.Conv3d(3, 8, 1, 1, 1)(x), (3, 3, 0, 0, 3, 3), 'circular')",
        "x = randn(1, 8, 8, 4, 5); (lambda x: torch.stack([x, -x]))(F.pad(x, (1, 1), value=1.5).flatten(0, -3))",
        "x = randn(1, 32, 515); F.pad(nn.Conv1d(32, 3, 3, 2)(x), [2, 0], 'replicate')",
        "x = randn(2, 16, 33, 8); F.pad(x, [-1, 3, 2, 2, 1, 0], value=1.5)",
        "x = randn(1, 14, 672, 16); F.pad(x, (0, 0, 0, 0, 2, 2), value=1.5).reshape(378, 32, 16)",
        "x = randn(1, 16, 9, 14, 25); nn.Conv3d(32, 16, 2)(F.pad(nn.Conv3d(16, 32, 1, 2, 1)(x), (0, 1), value=-2.0))",
        "x = randn(2, 42, 58, 1); nn.Conv2d(42, 3, 1, 2, 1)(x)",
        "x = randn(1, 16, 12, 16); nn.Conv2d(16, 16, 1)((lambda y: torch.maximum(y, y))(x[..., 3:]))",
        "x = randn(2, 1, 64, 14); nn.Conv2d(1, 3, 5)(F.pad(x, (-1, 1, 1, 3), 'reflect'))",
        "x = randn(1, 1, 8, 3, 35); nn.Conv3d(1, 3, (3, 3, 1), 1, 3)(x.softmax(3))",
        "x = randn(1, 4, 8, 1, 1); (lambda x: x.amax()-x)(x.reshape([4, 1, 1, 1, 8]))",
        "x = randn(1, 4, 3); (lambda f: f(f(F.pad(nn.Conv1d(4, 8, 2, 3, 2, groups=4)(x), (2, 1, 0, 1))).tanh()))(nn.Conv1d(9, 9, 1))",
        "x = randn(2, 7, 1, 1); (lambda v: v + v[:1])(nn.ConvTranspose2d(7, 2, 3, 1, 1)(x))",
        "x = randn(1, 8, 12); y = randn(1, 32); nn.ConvTranspose1d(8, 32, 4, 2)(x).relu() + y.sin()[..., None]",
        "x = randn(6, 1); x.cumsum(-1)",
        "x = randn(3, 1); x.amax()-x",
        "x = randn(2, 3, 8, 4, 2); x.cumsum(-1)",
        "x = randn(2, 2, 2, 2); F.interpolate(nn.LayerNorm((2,))(x), size=(4, 5), mode='bilinear', align_corners=True)",
        "x = randn(2, 8, 10, 10); (lambda v: v[:, None] + v)(nn.AvgPool2d((3, 4), (3, 2))(x).unflatten(2, (1, -1)))",
    ],
}


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w", "mixed"])
@pytest.mark.sweep
def test_short_run(precision):
    assert fuzz.fuzz_batch(f"test/{precision}", precision) == []


@pytest.mark.parametrize("precision", FINDS)
@pytest.mark.sweep
def test_past_finds(precision):
    assert not any(fuzz.problems(FINDS[precision], precision))


@pytest.mark.sweep
def test_past_finds_on_v69():
    texts = [
        "x = randn(2, 32, 11, 7); nn.ConvTranspose2d(32, 8, 2, 2, 1)(F.pad(x, (-1, -1, 0, 1), 'circular'))",
        "x = randn(64, 16); x.mT @ x.sigmoid()",
    ]
    assert fuzz.problems(texts, "16a4w", soc="SM8450") == ["", ""]


@pytest.mark.sweep
def test_pairs_find_a_fault_with_its_rule_off():
    chains = [("x+randn({w})", "x*0.25"), ("x.relu()", "x.reshape({five})")]
    assert [problem for _, problem in pairs.run_batch("test", chains, "fp16", rank=4)] == ["", ""]
    results = pairs.run_batch("test", chains, "fp16", rank=4, skip=["term_before_factor"])
    assert [bool(problem) for _, problem in results] == [True, False]


@pytest.mark.sweep
def test_short_run_of_single_operators():
    assert {problem for _, problem in singles.run_batch("test", list(singles.KINDS), "8a8w")} == {""}


@pytest.mark.rule_off
def test_a_fault_is_found_and_cut_down():
    text = "x = randn(2, 8); F.selu(x * 3 + 1).abs()"
    assert fuzz.problems([text], "fp16", rules=[])[0].startswith("error")
    assert re.findall(r"aten\.(\w+)", fuzz.minimised(text, "fp16", rules=[])) == ["selu"]
