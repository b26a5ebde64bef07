"""What real models hold and random ones do not: dead channels, masks, mixed scales and integers."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, Together, assert_reproducers_pass, assert_right_and_whole, compiled
from torch import nn

from qnn_passes.quantization.observers import ActivationRange, ChannelWeights, Use
from qnn_passes.quantization.rounding import Moments, round_weights, rows_of

FLAGS = "x = randn(2, 16, 16); m = (torch.rand(2, 1, 16) > 0.3).float(); "
MASKS = [
    FLAGS + "(x + (1 - m) * torch.finfo().min).softmax(-1)",
    FLAGS + "(x.mT - (1 - m.mT) * 1e4).softmax(1)",
    FLAGS + "((x * 9 + (m - 1) * 1e9) / 8).softmax(-1)",
    FLAGS + "(x + m.log()).softmax(-1)",
    FLAGS + "x.masked_fill(m == 0, -torch.inf).amax(-1)",
    FLAGS + "(x + torch.where(m > 0, 0.5, 3e38)).sigmoid()",
    "x = randn(8, 8); m = (1 - torch.ones(8, 8).tril(-2)) * -3e38; (x + m).softmax(-1)",
]
INTEGERS = [
    "x = torch.arange(256).byte(); x.float() / 255",
    "x = randn(2, 8); m = torch.arange(8) % 2; x * m / m.sum()",
    "x = tensor([0.3, 3.4, -2.6, 7.5]); (x.long(), x.int().float(), x.long().view(2, 2).float())",
    "x = torch.rand(1, 5000); x.cumsum(-1)",
]


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_masks_and_integers(precision):
    assert_reproducers_pass(MASKS + INTEGERS, precision)


def test_exp_keeps_its_steps_for_the_values_that_show():
    texts = [
        "x = -torch.rand(8, 8, 8) ** 4 * 400; x.masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf).exp()",
        "x = torch.rand(8, 64) * 30 - 24; x.exp()",
    ]
    assert_reproducers_pass(texts, "16a8w")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_kernels_that_need_their_whole_range_keep_it(precision):
    texts = [
        "x = randn(2, 4, 14); x.cumsum(2).relu()",
        "x = randn(2, 16, 12, 32); x.log_softmax(2).clamp(min=-2.0)",
        *["x = randn(2, 4, 64, 14); (x * 3).cumsum(2).softmax(-1)"] * (precision == "16a8w"),
    ]
    assert_reproducers_pass(texts, precision)


def test_elu_of_small_values():
    assert_right_and_whole([(F.elu, torch.randn(4, 64) * size) for size in (0.003, 0.007, 0.01, 0.02)], "16a8w")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_nearly_equal_scores(precision):
    texts = [
        *(f"x = randn(64, 2) * {size}; x.log_softmax(-1)" for size in (0.01, 0.1)),
        *(f"x = randn(64, {classes}) * 0.0005; x.softmax(-1)" for classes in (10, 100)),
        "x = randn(64, 10); (x * 0.0005).softmax(-1)",
    ]
    assert_reproducers_pass(texts, precision)


def test_second_factor_that_is_nearly_centred_is_not_clipped():
    ramps = [(torch.arange(256.0).view(1, 2, 8, 16) - zero) / 8 for zero in (111, 112, 120, 128, 144, 145)]
    assert_right_and_whole([(lambda x, y: y @ (x * 1.5 + x), ramp, torch.eye(8)) for ramp in ramps], "8a8w", 0.02)


@pytest.mark.parametrize(
    ("use", "scale", "zero_point", "is_kept"),
    [
        (Use(), 0.0003, 127, True),
        (Use(is_second_factor=True), 0.0003, 127, False),
        (Use(is_second_factor=True), 0.0003, 128, True),
        (Use(is_from_softmax=True), 0.0003, 127, False),
        (Use(is_from_softmax=True), 2.0**-12, 127, True),
    ],
)
def test_named_encoding_yields_to_a_kernel_that_would_misread_it(use, scale, zero_point, is_kept):
    observer, partner = group = ActivationRange(), ActivationRange()
    partner.use = use
    for member in group:
        member.tied = group
        member(torch.tensor([-0.001, 0.02]))
    observer.pin(scale, zero_point)
    assert (observer.calculate_qparams() == (torch.tensor([scale]), zero_point)) == is_kept


def test_resize_that_picks_small_values_keeps_them():
    x = torch.randn(2, 2, 5, 170)
    x[..., 0] = -0.04
    lowered = compiled(nn.Upsample((2, 1), mode="bilinear", align_corners=True), x, "SM8450", "8a8w")
    torch.testing.assert_close(lowered(x), torch.full((2, 2, 2, 1), -0.04), atol=0.02, rtol=0)


def test_large_value_over_a_vanishing_divisor_saturates():
    x, y = torch.tensor([0.0, 1, -1, 3]), torch.tensor([0.0, 1, 0.5, 2])
    lowered = compiled(Fn(lambda x, y: x / (y + 1e-6)), (x, y), precision="16a8w")
    assert lowered(x.flip(0), y)[0] == pytest.approx(1.5, abs=1e-3)


def test_large_gain_is_no_mask():
    assert_right_and_whole([(lambda x: (x * 20000).sigmoid(), (2, 16))], "16a8w")


def with_weights(layer, **changes):
    for name, change in changes.items():
        change(getattr(layer, name).data)
    return layer


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_biases_keep_their_values(precision):
    dead = {"weight": lambda weight: weight[0].mul_(1e-6), "bias": lambda bias: bias[0].fill_(2)}
    largest = {"bias": lambda bias: bias.copy_(torch.linspace(-1, 3, len(bias)))}
    forms = [
        (with_weights(nn.Conv2d(8, 8, 1), **dead), (1, 8, 4, 4)),
        (with_weights(nn.Linear(8, 8), **dead), (3, 8)),
        (with_weights(nn.LayerNorm(64), **largest), (1, 5, 64)),
        (with_weights(nn.GroupNorm(2, 8), **largest), (1, 8, 4, 4)),
    ]
    assert_right_and_whole(forms, precision)


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_dead_channels_with_small_biases(precision):
    dead = {
        "weight": lambda weight: weight[1:].zero_(),
        "bias": lambda bias: bias.copy_(torch.logspace(0, -8, len(bias))),
    }
    forms = [
        (with_weights(nn.Linear(64, 32), **dead), (3, 64)),
        (nn.Sequential(with_weights(nn.Conv2d(8, 32, 3), **dead), nn.ReLU()), (1, 8, 6, 6)),
        (with_weights(nn.Conv2d(32, 32, 3, groups=32), **dead), (1, 32, 6, 6)),
    ]
    assert_right_and_whole(forms, precision)


@pytest.mark.parametrize(
    ("precision", "side", "soc"), [("8a8w", 640, "SM8650"), ("8a8w", 60, "SM8635"), ("16a8w", 4000, "SM8650")]
)
def test_scores_survive_beside_boxes(precision, side, soc):
    model, x = Fn(lambda x: torch.cat([x.abs() * side / 4, x.sigmoid()], 1).mT), torch.randn(1, 4, 50)
    lowered = compiled(model, x, soc, precision)
    torch.testing.assert_close(lowered(x)[..., 4:], model(x)[..., 4:], atol=0.01, rtol=0)
    assert lowered.report.fully_delegated
    assert "very different sizes" in str(lowered.report)


def test_16_bits_leave_room_for_unseen_inputs():
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), [torch.randn(4, 8) for _ in range(8)]
    unseen = max(samples, key=lambda sample: sample.abs().max()) * 1.2
    assert compiled(model, samples[0], precision="16a8w", calibration=samples).verify(unseen, tolerance=0.01).ok


@pytest.mark.parametrize(("top", "approximate"), [(2, "none"), (20, "tanh")])
def test_gelu_of_very_negative_values_is_zero(top, approximate):
    x = torch.linspace(-30, top, 512).view(8, 64)
    got = compiled(Fn(lambda x: F.gelu(x, approximate=approximate)), (x,), precision="16a8w").run(x)[0]
    assert got[x < -4.5].abs().max() < 1e-4


def test_calibration_leaves_no_graph_behind():
    def graphs():
        gc.collect()
        return [tracked for tracked in gc.get_objects() if type(tracked) is torch.fx.Graph]

    def has_weights_of_its_own(graph):
        return bool(graph.find_nodes(op="get_attr"))

    before, model = graphs(), nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).eval()
    lowered = compiled(model, torch.randn(2, 8), precision="16a8w")
    assert lowered.buffer
    assert not any(map(has_weights_of_its_own, set(graphs()) - set(before)))


def test_calibration_streams():
    alive, most = weakref.WeakSet(), []

    def samples():
        for size in range(1, 41):
            alive.add(x := torch.linspace(-size, size, 8))
            gc.collect(0)
            most.append(len(alive))
            yield x

    lowered = compiled(nn.ReLU(), torch.zeros(8), precision="16a8w", calibration=samples())
    assert max(most) <= 2
    assert float(lowered.run(torch.full([8], 39.0), target="reference")[0][0]) == pytest.approx(39, abs=0.01)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, 2, 2, 2), (2, 4, 11)),
        (nn.Conv2d(4, 6, (3, 2), (1, 2), (1, 0), groups=2), (4, 5, 6)),
        (nn.Conv3d(2, 3, 2), (1, 2, 3, 3, 3)),
    ],
)
def test_rows_are_what_a_convolution_multiplies(layer, shape):
    x, settings = torch.randn(shape), {name: getattr(layer, name) for name in ("stride", "padding", "dilation")}
    rows = rows_of(x, layer.weight, settings).unflatten(1, (layer.groups, -1))
    results = torch.einsum("rgk,gok->rgo", rows, layer.weight.flatten(1).unflatten(0, (layer.groups, -1)))
    want = layer(x).movedim(-len(layer.stride) - 1, -1) - layer.bias
    torch.testing.assert_close(results.flatten().sort()[0], want.flatten().sort()[0])


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_beats_the_nearest_integers_on_unseen_inputs(bits):
    mixing, weight = torch.randn(16, 200), torch.randn(32, 200)
    seen, unseen = (torch.randn(400, 16) @ mixing + torch.randn(400, 200) + 3 for _ in range(2))
    observer, moments = ChannelWeights(dtype=torch.int8).with_bits(bits), Moments(1, 200)
    observer.readers = []
    moments.add(seen)
    rounded, steps = round_weights(weight, observer, moments), observer.steps(observer.sizes_of(weight))
    ours, nearest = (
        F.linear(unseen, candidate - weight).norm() for candidate in (rounded.weight, (weight / steps).round() * steps)
    )
    assert (rounded.integers.min(), rounded.integers.max()) == {4: (-8, 7), 8: (-127, 127)}[bits]
    assert ours < nearest / 2


@pytest.mark.parametrize(("groups", "width"), [(1, 10), (64, 9), (4, 27)])
def test_no_narrow_filter_is_left_to_luck(groups, width):
    weight = torch.randn(64, width)
    seen, unseen = (torch.randn(4000, groups, 1) + 0.01 * torch.randn(4000, groups, width) for _ in range(2))
    observer, moments = ChannelWeights(dtype=torch.int8).with_bits(8), Moments(groups, width)
    observer.readers = []
    moments.add(seen.flatten(1))
    errors = moments.split(
        (round_weights(weight, observer, moments).weight - weight) / weight.abs().amax(1, True) * 127
    )
    # With one scale, the sum of a filter's errors is anywhere within half a step.
    assert (errors @ unseen.permute(1, 2, 0)).std(2).max() < 0.15


def test_model_is_not_changed_by_rounding():
    layer = nn.Linear(64, 64)
    before = [parameter.clone() for parameter in layer.parameters()]
    compiled(layer, torch.randn(4, 64), precision="16a4w")
    assert all(map(torch.equal, before, layer.parameters()))


@pytest.mark.parametrize("precision", ["8a8w", {"": "fp16", "held0": "8a8w"}, {"": "16a8w", "held0": "8a8w"}])
def test_clamp_between_two_conversions_stays(precision):
    x = torch.linspace(-8, 8, 16).view(2, 8)
    model = Fn(lambda x, clamp: (clamp(x), clamp(x.flip(0) * 0.9), x.T.relu(), (x + 1).clamp(0, 2)), torch.nn.ReLU6())
    assert compiled(model, x, precision=precision).verify(tolerance=0.02, locate_fault=False).ok


def test_product_with_a_tensor_centred_on_zero_has_its_estimate():
    x = torch.randn(2, 16, 8) * 0.7
    lowered = compiled(Fn(lambda x: x @ x.tanh().transpose(1, 2)), x, precision="16a8w")
    assert lowered.verify(tolerance=0.002, locate_fault=False).ok
    assert lowered.estimate().cycles > 0


@pytest.mark.parametrize("precision", ["16a8w", "16a16w"])
def test_greatest_value_of_a_16_bit_factor_is_not_clipped(precision):
    forms = [(torch.matmul, (2, 8, 8), torch.eye(8).repeat(2, 1, 1)), (lambda x: x @ x.sigmoid().pow(0.1), (2, 8, 8))]
    forms += [(Fn(torch.matmul, torch.eye(8).repeat(2, 1, 1)), (2, 8, 8)), (Fn(F.linear, torch.eye(8)), (4, 8))]
    assert_right_and_whole(forms, precision, 0.0005)


@pytest.mark.parametrize("soc", ["SM8350", "SM8450"])
def test_16_bit_layers_before_v73_shift_no_channel(soc):
    model = Together([(nn.Linear(32, 16), (512, 32)), (nn.Conv2d(8, 16, 3), (1, 8, 24, 24))])
    lowered = compiled(model, model.inputs, precision="16a8w", soc=soc)
    for got, want in zip(lowered.run(*model.inputs), lowered.run(*model.inputs, target="reference"), strict=True):
        assert (got - want).abs().max() < 5 * want.unique().diff().min()


def test_8_bit_rms_norm_is_right_on_average():
    model = Together([(nn.RMSNorm(24, 1e-5), (1, 256, 24)), (nn.RMSNorm(128, 1e-5), (1, 8, 16, 128))])
    inputs = [x * (torch.rand(*x.shape[:-1], 1) + 0.3) for x in model.inputs]
    for got, want in zip(compiled(model, tuple(inputs), precision="8a8w").run(*inputs), model(*inputs), strict=True):
        assert (got - want).mean().abs() < 0.25 * (want.max() - want.min()) / 255


def test_16_bit_relu_that_leaves_little_of_a_shared_input():
    def form(activation, top):
        shift = torch.linspace(-5, top - 1, 128)
        return Fn(lambda x, layer: activation(layer(x).clamp(-1, 1) + shift), nn.Linear(128, 128)), (2, 16, 128)

    forms = [form(lambda x: x.relu() + x.cos(), top) for top in (-1, 0.001, 0.04)]
    assert_right_and_whole([*forms, form(lambda x: x + x.clamp(min=0), -1), form(F.softplus, -0.1)], "16a8w")


@pytest.mark.parametrize("precision", ["16a8w", "8a8w"])
def test_neutral_operand_on_a_slice(precision):
    steps = [lambda x: x + 0, lambda x: x / 1.0, lambda x: x - 1e-9, lambda x: x + torch.zeros(1, 8, 16)]
    forms = [(Fn(lambda x, step=step: step((x.exp() - 2)[..., ::2]).view(1, 8, 4, 4).mT), (1, 8, 32)) for step in steps]
    assert_right_and_whole(forms, precision)


def test_long_16_bit_sum_before_a_clamp():
    steps = [((2, 2048), 1, 1.0), ((2, 4096, 3), 1, 0.37), ((2, 4, 64, 8), None, -0.1)]
    forms = [
        (Fn(lambda x, axis=axis, mean=mean: (x * 0.2 + mean).sum(axis).clamp(-0.1, 0.1)), shape)
        for shape, axis, mean in steps
    ]
    assert_right_and_whole(forms, "16a8w")


@pytest.mark.parametrize("precision", ["16a4w", "16a4w_block", "8a4w"])
def test_htp_takes_the_least_of_4_bits(precision):
    torch.manual_seed(0)
    model, samples = torch.nn.Linear(128, 64).eval(), [(torch.randn(32, 128),) for _ in range(4)]
    model.weight.data = torch.randn(64, 128).exp().neg().clamp(min=-6) / 20
    lowered = compiled(model, samples[0], precision=precision, calibration=samples)
    got, want = (lowered.run(*samples[0], target=target)[0] for target in ("simulator", "reference"))
    stored = lowered._evaluator.prepare(lowered.plan).programs["forward"].state_dict.values()
    assert min(int(data.min()) for data in stored if data.dtype == torch.int8) == -8
    assert (got - want).abs().max() <= (0.012 if precision == "8a4w" else 0.001) * want.abs().max()
