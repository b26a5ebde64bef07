"""Other sizes and spellings of the faults of docs/faults.md, on the simulator."""

import pytest
import torch
from helpers import Fn, Together, assert_reproducers_pass, compiled
from torch import nn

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
    assert_reproducers_pass([f"x = randn(3, 16, 64); {spelling}" for spelling in spellings], "fp16")


def test_4_bit_layer_after_any_slice():
    slices = ["[:, -1]", "[:, -1:]", "[:, 8:24].relu()", "[:, 1:][:, :5]", "[1:]"]
    form = "x = randn(2, 32, 128); F.linear(x.sin(){}, torch.eye(128)[::2])"
    assert_reproducers_pass(list(map(form.format, slices)), "16a4w")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_group_norm_of_any_width(precision):
    form = "x = randn(1, {1}, 8, 8); F.group_norm(F.avg_pool2d(x, 2) * x[..., ::2, ::2], {0}, randn({1}), randn({1}))"
    sizes = [(4, 96), (6, 108), (16, 112), (3, 120), (32, 160), (32, 224), (32, 288), (32, 992)]
    assert_reproducers_pass([form.format(*size) for size in sizes], precision)


def test_group_norm_of_few_rows_on_v81():
    assert_reproducers_pass(["x = randn(1, 40, 8, 8); nn.GroupNorm(2, 40)(x.sigmoid())"], "8a8w", soc="SM8850")


def test_chunks_of_any_padded_signal():
    layers = ["nn.Conv1d(32, 64, 3, 1, 2, 2)", "nn.Conv1d(32, 64, 7, 1, 3)", "nn.Conv1d(32, 64, 3, 1, 1, groups=2)"]
    texts = [f"x = randn(2, 32, 96); {layer}(x).mT.reshape(2, {n}, -1, 64)" for layer in layers for n in (2, 96)]
    column = "x = randn(1, 32, 100, 1); nn.Conv2d(32, 64, (3, 1), 1, (1, 0))(x).movedim(1, 3).reshape(1, 10, 10, 64)"
    assert_reproducers_pass([*texts, column], "fp16")


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_end_pad_of_many_rows(precision):
    forms = ["F.pad(x, (0, 1), value=1.0)", "F.pad(x, (0, 2, -1, 3))", "torch.cat([x, torch.zeros(1, 100000, 1)], -1)"]
    assert_reproducers_pass([f"x = randn(1, 100000, 3); {form}" for form in forms], precision, timeout=120)


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_products_of_many_small_matrices(precision):
    text = "x = randn(3, 4096, 2, 4); y = randn(4096, 4, 3); x @ y"
    assert_reproducers_pass([text], precision, timeout=120)


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_strided_pointwise_convolution_of_tokens(precision):
    form = "x = randn(1, {}, 64); nn.Conv1d(64, 32, 1, {}, groups={})(nn.RMSNorm(64, 1e-5)(x * 3).mT)"
    sizes = [(32, 2, 1), (88, 2, 1), (33, 2, 2), (32, 3, 2)]
    image = "x = randn(2, {}, 24, 32); nn.Conv2d(32, 16, 1, {})(nn.LayerNorm(32)(x).permute(0, 3, 1, 2))"
    images = [image.format(*sizes) for sizes in [(4, 2), (7, (2, 1)), (6, (2, 1)), (2, 3)]]
    assert_reproducers_pass([form.format(*size) for size in sizes] + images, precision)


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_first_quarter_in_any_spelling(precision):
    spellings = ["x.T[:2]", "x[:, :4][:, :2]", "x.chunk(4, 1)[0]"]
    texts = [f"x = randn(17, 8); {spelling}" for spelling in spellings]
    texts += [f"x = randn{shape}; x[..., :{shape[-1] // 4}]" for shape in [(2, 2, 1, 17, 8), (2, 3, 11, 32), (65, 64)]]
    assert_reproducers_pass(texts, precision)


def test_blank_rows_stay_blank_under_any_norm():
    form = "x = randn(2, 16, 64) * tensor([9.0, 0] * 8)[:, None]; {}"
    norms = [
        "nn.LayerNorm(64, 1e-6)(x @ x.mT @ randn(16, 64))",
        "F.normalize((x @ x.mT)[:, 1:], dim=-1)",
        "nn.GroupNorm(2, 32)((x @ x.mT @ randn(16, 32)).flatten(0, 1))",
        "F.instance_norm((x @ x.mT @ randn(16, 64)).view(2, 16, 4, 4, 4))",
        "(lambda y: y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())(nn.Linear(64, 32, bias=False)(x))",
    ]
    assert_reproducers_pass([form.format(norm) for norm in norms], "16a8w")


def test_short_sum_in_8_bits_is_right_on_average():
    forms = [(lambda x, op=op: op(x, 1), (3, terms, 320)) for op in (torch.sum, torch.mean) for terms in (2, 3, 4)]
    model = Together(forms)
    results = compiled(model, model.inputs, precision="8a8w").run(*model.inputs)
    for got, want in zip(results, model(*model.inputs), strict=True):
        assert (got - want).mean().abs() < 0.1 * (want.max() - want.min()) / 255


def test_classes_that_8_bits_round_to_zero_keep_their_order():
    layer, x = nn.Linear(32, 32, bias=False), torch.randperm(32).float()[None] * 3
    layer.weight.data = torch.eye(32)
    model = Together([(Fn(lambda x, layer: tuple(layer(x).softmax(-1).topk(5)), layer), x)])
    values, classes = compiled(model, model.inputs, precision="8a8w").run(x)
    assert torch.equal(classes, x.topk(5).indices)
    torch.testing.assert_close(values, x.softmax(-1).topk(5).values, atol=0.02, rtol=0)


def test_shifted_matrix_before_any_product():
    forms = ["x.erf() @ y", "(1 + x).sin() @ y", "((x + torch.ones(1)) * x) @ y", "(x + 9).view(1, 1, 32, 64) @ y"]
    assert_reproducers_pass([f"x = randn(32, 64); y = randn(64, 32); {form}" for form in forms], "8a8w")


def test_large_offset_is_taken_off():
    forms = [
        "nn.Conv2d(8, 8, 1)((x + 60) - 60)",
        "nn.Linear(24, 8)((x[0] - 60).relu() + (x[0] + 60).abs() - tensor([60.0]))",
        "F.avg_pool2d(x - 150, 3, 1) - -150",
        "torch.sub(F.interpolate(x + 60, scale_factor=2.0, mode='bilinear'), 30, alpha=2)",
        "(F.layer_norm(x, [24], torch.ones(24), torch.full([24], 60.0)) - 60).relu()",
        "(x * 0.02).softmax(-1) - 1 / 24",
    ]
    assert_reproducers_pass([f"x = randn(1, 8, 24, 24); {form}" for form in forms], "16a8w")


def test_sum_that_a_relu_makes_zero():
    forms = ["(x - 6).relu()", "(x + -1e4).clamp(0, 6)", "(x - 60).relu() + x.abs()", "(x + (-x.abs() - 1)).relu()"]
    forms += ["(x.clamp(max=1) - 0.99999).relu()"]
    assert_reproducers_pass([f"x = randn(8, 24, 24); nn.Linear(24, 8)({form})" for form in forms], "16a8w")


def test_8_bit_sum_of_any_tall_matrix():
    texts = [f"x = randn{shape}; x.mean(-1)" for shape in [(8128, 5), (4, 2048, 16), (16384, 20)]]
    assert_reproducers_pass([*texts, "x = randn(1, 8, 1, 8192); nn.Conv2d(8, 16, 1)(x).mean(1, True)"], "8a8w")


def test_batch_of_long_signals():
    forms = ["F.silu(x)", "x / (x.abs() + 1)", "x.tanh() * randn(2)", "F.adaptive_avg_pool2d(x + 1, (6, 2))"]
    assert_reproducers_pass([f"x = randn(2, 1, 20000, 2); {form}" for form in forms], "fp16")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_norm_after_any_join_of_channels(precision):
    forms = ["F.instance_norm(x.sin().roll(3, 1))", "F.group_norm(x.sin().repeat(1, 2, 1, 1), 4)"]
    assert_reproducers_pass([f"x = randn(1, 16, 8, 8); {form}" for form in forms], precision)


def test_any_power_of_few_values():
    forms = ["{}[0, 0, 0, 1] ** 3", "{}.relu() ** 0.3", "{} ** 7", "({}.abs() + 1) ** -3", "{}.abs() ** (y + 1)"]
    inputs, few = "x = randn(1, 4, 4, 12); y = torch.rand(1); ", "F.pad(x, (1, 0))[:, :, :1, :4]"
    assert_reproducers_pass([inputs + form.format(few) for form in forms], "fp16")


def test_any_kernel_that_outgrows_vtcm():
    texts = [
        "x = randn(1, 100, 20, 11); nn.Conv2d(100, 24, 11, 1, 5)(x)",
        "x = randn(1, 384, 9, 9); nn.Conv2d(384, 16, 9, 3, groups=8)(x)",
        "x = randn(1, 8, 33, 51); nn.Conv2d(8, 16, 33, 2, 1, groups=8)(x)",
        "x = randn(1, 256, 85, 5); nn.Conv2d(256, 1, (25, 3), 4, dilation=2)(x)",
        "x = randn(1, 3, 804); nn.Conv1d(3, 40, 801, 1, 400)(x)",
        "x = randn(1, 96, 5, 2); nn.ConvTranspose2d(96, 2, 16, 4, 8, 1, groups=2)(x)",
        "x = randn(1, 256, 3); nn.ConvTranspose1d(256, 8, 129, 2, 5, 1)(x)",
        "x = randn(2, 2, 3, 4); nn.ConvTranspose2d(2, 4, (25, 31), 1, (3, 7))(x)",
        "x = randn(1, 3, 5, 2); nn.ConvTranspose2d(3, 120, (33, 5), 1, 2, groups=3, dilation=2)(x)",
    ]
    report = assert_reproducers_pass(texts, "fp16", vtcm_mb=1)
    assert {"large_kernel", "large_transposed_kernel", "long_filter"} <= set(report.rewrites)


def test_any_signal_before_rank_5():
    texts = [
        "x = randn(2, 1, 1, 64, 1); nn.AvgPool3d((1, 3, 1), (3, 3, 1), ceil_mode=True)(x)",
        "x = randn(2, 3, 22, 1); nn.Conv2d(3, 12, 1)(x).permute(0, 2, 3, 1).reshape(2, 22, 1, 2, 6)",
    ]
    assert_reproducers_pass(texts, "fp16")


@pytest.mark.parametrize("soc", ["SM8350", "SM8450"])
def test_batch_norm_that_mostly_shifts(soc):
    form = "x = randn(1, 8, 4, 4); F.batch_norm(F.max_pool2d(x, 2), randn(8), torch.ones(8), randn(8) * {}, randn(8))"
    assert_reproducers_pass([form.format(gain) for gain in (0.03, 0.01, 1e-4)], "8a8w", soc=soc)


def test_tanh_and_mish_keep_the_precision_of_fp16():
    x, y = torch.rand(2, 1, 8, 8, 32).half().float() * 0.3
    cases = [(lambda x, y: (x + y).tanh(), x, y), (nn.functional.mish, x * -20), (nn.functional.mish, x * 60)]
    cases.append((lambda x, y: (x @ y.mT).tanh(), x, y / 2))
    model = Together(cases)
    for got, want in zip(compiled(model, model.inputs).run(*model.inputs), model(*model.inputs), strict=True):
        torch.testing.assert_close(got, want, atol=1e-5, rtol=5e-3)


def test_tokens_that_are_padded_in_front_in_any_spelling():
    spellings = [
        "nn.Linear(64, 64)(x).sigmoid() * F.pad(x.cos()[:, 2:-3], (0, 0, 2, 3))",
        "nn.Linear(64, 64)(x) - F.pad(x.cos()[:, 1:], (0, 0, 1, 0), value=0.5)",
        "nn.Linear(64, 64)(x) - F.pad(x.cos()[:, 1:], (0, 0, 2, 0))[:, :77]",
        "nn.Linear(64, 64)(x[0]) - F.pad(x[0].cos(), (0, 0, 1, -1))",
        "F.pad(x.cos(), (0, 0, 1, -1)) @ x.sin().mT",
    ]
    assert_reproducers_pass([f"x = randn(1, 77, 64); {spelling}" for spelling in spellings], "16a8w")


def test_16_bit_functions_of_faint_values():
    assert_reproducers_pass([f"x = randn(4, 64); (x * 3e-4).{name}()" for name in ("tanh", "atan", "sin")], "16a8w")
