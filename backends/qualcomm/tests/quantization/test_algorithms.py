"""Each algorithm for 8 bits, on a model that needs it, and judged on samples that it did not see."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, export, rewritten
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qnn_passes
from qnn_passes import pipeline
from qnn_passes._passes.engine import Editor
from qnn_passes.capture.samples import Samples
from qnn_passes.quantization.algorithms import NAMES, TRANSFORMS, Algorithms
from qnn_passes.quantization.calibration import calibrate, convert
from qnn_passes.quantization.clipping import clipped_ranges
from qnn_passes.quantization.statistics import ChannelStatistics, Histogram
from qnn_passes.verification.metrics import expected_changes

IMAGE, TOKENS = (1, 8, 24, 24), (1, 24, 64)


def uneven(layer, decades=2):
    with torch.no_grad():
        gains = torch.logspace(-decades, 0, len(layer.weight))
        layer.weight.mul_(gains.view(-1, *[1] * (layer.weight.dim() - 1)))
        if getattr(layer, "bias", None) is not None:
            layer.bias.normal_(0, 0.1).mul_(gains)
    return layer


def depthwise(size=8):
    """Undoes `uneven`, as a batch norm would."""
    layer = nn.Conv2d(size, size, 3, padding=1, groups=size)
    layer.weight.data /= torch.logspace(-2, 0, size).view(-1, 1, 1, 1)
    return layer


def conv(**options):
    return uneven(nn.Conv2d(8, 8, 1, **options))


IMAGE_STEPS = [
    lambda: nn.Sequential(conv(), nn.ReLU(), depthwise()),
    lambda: nn.Sequential(conv(bias=False), nn.LeakyReLU(), nn.MaxPool2d(3, 1, 1), conv(groups=2)),
    lambda: nn.Sequential(conv(), nn.ConstantPad2d((1, 0, 0, 1), 0.5), nn.Conv2d(8, 8, 2)),
    lambda: nn.Sequential(conv(), nn.ReLU6(), nn.AvgPool2d(3, 1, 1)),
    lambda: Fn(lambda x, a: x + a(x), conv()),
    lambda: Fn(lambda x, a: x * a(x.mean((2, 3), True)).sigmoid(), conv()),
    lambda: Fn(lambda x: x * x.mean((2, 3), True) + 1),
    lambda: Fn(lambda x, table: x - table, torch.randn(8, 1, 24)),
    lambda: Fn(lambda x, table: x + table, torch.randn(24, 24)),
    lambda: Fn(lambda x: torch.cat([x[:, :, 12:], x[:, :, :12]], 2)),
    lambda: Fn(lambda x: torch.cat([x[:, 4:], x[:, :4]], 1)),
    lambda: Fn(lambda x, a: a(a(x).relu()), conv()),
    lambda: Fn(lambda x, a: x * x.amax(1, True) + a(x), conv()),
]


def norm(kind=nn.LayerNorm):
    layer = kind(64)
    for weight in layer.parameters():
        nn.init.normal_(weight)
    return uneven(layer)


TOKEN_STEPS = [
    lambda: Fn(lambda x, n, a, b: x + b(F.gelu(a(n(x)))), norm(), nn.Linear(64, 32), nn.Linear(32, 64)),
    lambda: Fn(lambda x, n, a: x + a(n(x)), norm(), nn.Linear(64, 64, bias=False)),
    lambda: Fn(
        lambda x, n, a, b: x + F.silu(a(y := n(x))) * b(y), norm(nn.RMSNorm), *(nn.Linear(64, 64) for _ in "ab")
    ),
    lambda: Fn(lambda x, n, a: x * 0.5 - a(n(x).mean(1, True)), norm(nn.RMSNorm), nn.Linear(64, 64)),
    lambda: Fn(lambda x, n, a: n(x + a(x)), norm(), nn.Linear(64, 64)),
    lambda: Fn(lambda x, token: torch.cat([token, x[:, 1:]], 1), torch.randn(1, 1, 64)),
    lambda: Fn(lambda x, gain: x * gain, torch.randn(64)),
    lambda: Fn(lambda x, a: x + a(x.mT).mT, nn.Linear(24, 24)),
]


def transformed(model, shape, names):
    """The names of those that changed it, after checking the numbers and the caller's weights."""
    inputs, weights = torch.randn(3, *shape), copy.deepcopy(model.eval().state_dict())
    module = rewritten(export(model, inputs[0]), "8a8w").program.module(check_guards=False)
    samples = Samples.of(("forward", [x]) for x in inputs[:2])
    with torch.no_grad():
        changed = [name for name in names if TRANSFORMS[name](Editor(module), samples)]
        module.recompile()
        want = model(inputs[2])
        torch.testing.assert_close(module(inputs[2]), want, rtol=0, atol=2e-4 * float(want.abs().max()))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    return changed


@given(st.lists(st.sampled_from(IMAGE_STEPS), max_size=4))
def test_equalization_keeps_the_function(steps):
    model = nn.Sequential(IMAGE_STEPS[0](), conv(), *(step() for step in steps), conv())
    assert transformed(model, IMAGE, ["equalization"])


@given(st.lists(st.sampled_from(TOKEN_STEPS), max_size=4))
def test_both_keep_a_transformer(steps):
    model = nn.Sequential(nn.Linear(64, 64), *(step() for step in steps), norm(), nn.Linear(64, 8))
    changed = transformed(model, TOKENS, TRANSFORMS)
    assert "rotation" in changed or not set(steps) <= {TOKEN_STEPS[index] for index in (0, 1, 3, 5)}


@pytest.mark.parametrize("pool", [lambda x: x, lambda x: x[:, 0], lambda x: (x * torch.arange(24.0)[:, None]).sum(1)])
def test_a_stream_is_rotated_up_to_a_returned_norm(pool):
    blocks = (TOKEN_STEPS[index]() for index in (0, 1, 1, 0))
    assert transformed(nn.Sequential(nn.Linear(64, 64), *blocks, norm(), Fn(pool)), TOKENS, ["rotation"])


def test_even_channels_and_returned_ones_stay():
    even = nn.Conv2d(8, 8, 3, bias=False)
    even.weight.data = even.weight.data[:1] * torch.linspace(0.97, 1, 8).view(8, 1, 1, 1)
    assert not transformed(nn.Sequential(even, nn.Conv2d(8, 8, 3)), IMAGE, TRANSFORMS)
    assert not transformed(Fn(lambda x, a, b: b(y := a(x)) + y.tanh(), conv(), depthwise()), IMAGE, TRANSFORMS)


def with_outlier_channel():
    first = nn.Linear(64, 64)
    first.bias.data[3] = 60
    return nn.Sequential(first, *(TOKEN_STEPS[0]() for _ in range(2)), nn.LayerNorm(64), without_input(3))


def with_outlier_in_an_encoder():
    first, last = nn.Linear(64, 64), nn.LayerNorm(64)
    first.bias.data[3], last.weight.data[3] = 60, 0
    return nn.Sequential(first, *(TOKEN_STEPS[0]() for _ in range(4)), last)


def without_input(index):
    layer = nn.Linear(64, 64, bias=False)
    layer.weight.data[:, index] = 0
    return layer


def with_loud_norm():
    loud, last = nn.LayerNorm(64), nn.Linear(64, 64)
    loud.weight.data[:2], last.weight.data[:, :2] = 30, last.weight.data[:, :2] / 30
    return nn.Sequential(loud, last)


def with_rare_peaks():
    return Fn(lambda x, a, b: b((a(x) * 2).exp().atan()), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1))


def with_plateau():
    """Most values lie near -0.375, and all round the same way."""
    first = nn.Conv2d(8, 16, 1)
    first.weight.data[1:] *= 0.05
    first.weight.data[0] *= 40
    first.bias.data.fill_(-1.5)
    last = nn.Conv2d(16, 8, 1)
    last.weight.data[:, 0] = 0
    return nn.Sequential(first, nn.Hardswish(), last, nn.Tanh())


def with_twin_channels():
    """The last layer reads one of many copies, whose mean has far less rounding noise."""
    first, last = nn.Conv2d(8, 64, 1), nn.Conv2d(64, 8, 1, bias=False)
    first.weight.data[:] = first.weight.data[:2].repeat(32, 1, 1, 1) * torch.linspace(1, 2, 64).view(-1, 1, 1, 1)
    first.bias.data.zero_()
    first.bias.data[-1], last.weight.data[:, 2:] = 20, 0
    return nn.Sequential(first, last)


def with_sensitive_stem():
    wide = [nn.Conv2d(8, 256, 1), nn.Conv2d(256, 256, 3), nn.Conv2d(256, 256, 3), nn.Conv2d(256, 8, 1)]
    return nn.Sequential(uneven(nn.Conv2d(8, 8, 1)), nn.BatchNorm2d(8), nn.Tanh(), depthwise(), *wide)


def build(model, shape, names, monkeypatch, **options):
    monkeypatch.setattr(pipeline, "NAMES", names)
    samples = [(x,) for x in torch.randn(12, *shape, generator=torch.Generator().manual_seed(1))]
    options = {"precision": "8a8w", "verify": False} | options
    return qnn_passes.lower(model, samples[0], calibration=samples, cache="", **options)


@torch.no_grad()
def noise(lowered, model, shape, target="reference", count=8):
    inputs = torch.randn(count, *shape, generator=torch.Generator().manual_seed(2))
    return sum(float((lowered.run(x, target=target)[0] - model(x)).square().mean()) for x in inputs)


NEEDS = [
    ("rotation", with_outlier_channel, TOKENS),
    ("rotation", with_outlier_in_an_encoder, TOKENS),
    ("equalization", IMAGE_STEPS[0], IMAGE),
    ("equalization", with_loud_norm, TOKENS),
    ("clipping", with_rare_peaks, IMAGE),
    ("widening", with_sensitive_stem, IMAGE),
    ("refitting", with_twin_channels, IMAGE),
    ("bias correction", with_plateau, IMAGE),
]


@pytest.mark.parametrize(("name", "make", "shape"), NEEDS)
def test_gain(name, make, shape, monkeypatch):
    torch.manual_seed(0)
    model = make().eval()
    plain, alone, whole = (build(model, shape, names, monkeypatch) for names in ((), (name,), NAMES))
    assert max(noise(alone, model, shape), noise(whole, model, shape)) < 0.6 * noise(plain, model, shape)
    assert noise(whole, model, shape, "simulator", 2) < 0.6 * noise(plain, model, shape, "simulator", 2)


def test_widening_is_reported_and_bounded_and_planned(monkeypatch):
    torch.manual_seed(0)
    model = with_sensitive_stem().eval()
    plain, wide = (build(model, IMAGE, names, monkeypatch) for names in ((), NAMES))
    assert {"conv2d", "batch_norm", "tanh"} <= wide.plan.precisions.keys()
    assert "much of the loss of 8 bits" in str(wide.report) and wide.report.precisions["8a8w"] >= 3
    assert wide.estimate().cycles <= 1.15 * plain.estimate().cycles
    assert noise(build(model, IMAGE, NAMES, monkeypatch, plan=wide.plan), model, IMAGE) == noise(wide, model, IMAGE)


def with_sensitive_weights():
    """The first layer's largest weights read a dead channel, and leave the others few steps."""
    first, wide = nn.Conv2d(8, 8, 1), [nn.Conv2d(8, 256, 1), nn.Conv2d(256, 256, 3), nn.Conv2d(256, 8, 1)]
    first.weight.data[:, 0] = 60
    return nn.Sequential(Fn(lambda x, alive: (x * alive).tanh(), torch.arange(8).sign().view(8, 1, 1)), first, *wide)


def test_sensitive_weights_get_16_bits(monkeypatch):
    torch.manual_seed(0)
    model = with_sensitive_weights().eval()
    plain, wide = (build(model, IMAGE, names, monkeypatch, precision="16a8w") for names in ((), NAMES))
    assert wide.plan.precisions["conv2d"] == "16a16w" and "conv2d_2" not in wide.plan.precisions
    assert (plain.verify(locate_fault=False).ok, wide.verify().ok) == (False, True)
    assert wide.estimate().cycles <= 1.15 * plain.estimate().cycles


@pytest.mark.parametrize(("make", "soc"), [(with_rare_peaks, "SM8650"), (with_sensitive_weights, "SM8450")])
def test_weights_keep_8_bits_if_those_do_or_the_chip_has_no_more(make, soc, monkeypatch):
    torch.manual_seed(0)
    assert build(make().eval(), IMAGE, NAMES, monkeypatch, precision="16a8w", soc=soc).plan.name == "16a8w"


def test_repair_widens_what_calibration_could_not_afford(monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_CYCLES", 0)
    torch.manual_seed(0)
    steps = [Fn(lambda x: x + 24), nn.AvgPool2d(3, 1), Fn(lambda x: (x - 24).tanh())]
    model = nn.Sequential(*steps, nn.Conv2d(8, 256, 1), nn.Conv2d(256, 256, 3), nn.Conv2d(256, 8, 1)).eval()
    lowered = build(model, IMAGE, ("widening",), monkeypatch, verify=True, metric="cosine", tolerance=5e-4)
    (repair,) = lowered.report.repairs
    assert lowered.verdict.ok and (repair.action, lowered.report.repaired_faults) == ("16a8w", [])
    assert lowered.report.precisions["8a8w"] >= 2
    again = build(model, IMAGE, ("widening",), monkeypatch, plan=lowered.plan.to_json())
    assert noise(again, model, IMAGE) == noise(lowered, model, IMAGE)


def test_a_stem_that_normalizes_is_widened_whole(monkeypatch):
    torch.manual_seed(0)
    stem = uneven(nn.Conv2d(3, 8, 3, 2, 1))
    model = Fn(lambda x, stem, rest: rest(stem((x.permute(0, 3, 1, 2) - 0.4) / 0.25)), stem, with_sensitive_stem()[1:])
    lowered = build(model.eval(), (1, 48, 48, 3), NAMES, monkeypatch)
    assert "normalization_into_stem" in lowered.report.rewrites
    assert {"permute", "conv2d", "batch_norm"} <= lowered.plan.precisions.keys()


@pytest.mark.parametrize("is_output", [False, True])
def test_a_clamp_is_clipped_with_its_input_or_not_at_all(is_output):
    torch.manual_seed(0)
    model = Fn(lambda x, rest: (rest(y := (x**3).relu()), *[y] * is_output), with_rare_peaks()).eval()
    samples = Samples.of(("forward", [x]) for x in torch.randn(12, *IMAGE))
    program = rewritten(export(model, torch.randn(IMAGE)), "8a8w").program
    observed = calibrate({"forward": program}, Algorithms(samples, names=()), "SM8650")["forward"]
    (relu,) = observed.module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    before, after = map(clipped_ranges(observed, samples, None).get, map(observed.observer, (*relu.args, *relu.users)))
    assert before == after and (before is None) == is_output


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_models_in_other_floats(dtype):
    torch.manual_seed(0)
    model, samples = with_twin_channels().to(dtype).eval(), [(x,) for x in torch.randn(12, *IMAGE, dtype=dtype)]
    lowered = qnn_passes.lower(model, samples[0], precision="8a8w", calibration=samples, verify=False, cache="")
    assert lowered.verify(target="reference").ok


def test_peaks_that_reach_an_output_are_kept(monkeypatch):
    torch.manual_seed(0)
    model = Fn(lambda x, a, b: b(a(x) ** 3).amax((2, 3)), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)).eval()
    plain, clipped = (noise(build(model, IMAGE, names, monkeypatch), model, IMAGE) for names in ((), ("clipping",)))
    assert clipped <= 1.1 * plain


@pytest.mark.parametrize("rare", [torch.ones, torch.rand])
def test_what_one_sample_alone_shows_is_not_clipped(rare, monkeypatch):
    torch.manual_seed(0)
    model = Fn(lambda x, y, rest: rest(x) + (y * 0.5 + y) * 2, with_rare_peaks()).eval()
    usual = torch.rand(IMAGE) * 0.05 * (rare is torch.rand)
    samples = [(torch.randn(IMAGE), rare(IMAGE) * 4 if index == 4 else usual) for index in range(12)]
    # As in a long calibration, that sample is neither learnt from nor among those that judge.
    monkeypatch.setattr(
        Algorithms, "_split", lambda self, _: (self.samples.at(range(4)), self.samples.at(range(5, 12)))
    )
    lowered = qnn_passes.lower(model, samples[0], precision="8a8w", calibration=samples, verify=False, cache="")
    assert float((lowered.run(*samples[4], target="reference")[0] - model(*samples[4])).abs().mean()) < 0.3


def test_rounded_weights_are_remembered_for_one_calibration():
    program, memo = rewritten(export(nn.Linear(64, 64), torch.randn(TOKENS)), "8a8w").program, {}
    x = torch.randn(2, *TOKENS)
    for inputs, count in ((x, 1), (x, 1), (x.flip(-1), 2)):
        plain = Algorithms(Samples.of(("forward", [value]) for value in inputs), names=())
        convert(calibrate({"forward": program}, plain, "SM8650"), plain, memo, id)
        assert len(memo) == count


def test_statistics_are_those_of_all_samples():
    x, channels, histogram = torch.randn(5, 2, 3, 50), ChannelStatistics(), Histogram(-1, 1)
    for sample in x:
        channels.add(sample, -2)
        histogram.add(sample, sample.square())
    torch.testing.assert_close(channels.size, x.abs().amax((0, 1, 3)))
    torch.testing.assert_close(channels.energy, x.square().mean((0, 1, 3)))
    assert histogram.counts.sum() == x.numel() and histogram.counts[-1] >= (x >= 1).sum()
    assert float(histogram.weights.sum()) == pytest.approx(float(x.square().sum()), rel=1e-4)


@pytest.mark.parametrize("deviation", [0.02, 0.1])
def test_expected_changes_foresee_the_share(deviation):
    want = torch.randn(20000, 10, generator=(random := torch.Generator().manual_seed(0)))
    got = want + deviation * torch.randn(want.shape, generator=random)
    share = float((got.argmax(1) != want.argmax(1)).float().mean())
    assert expected_changes([(got, want)]) == pytest.approx(share, rel=0.2) and expected_changes([(want, want)]) == 0


def test_expected_changes_need_no_near_tie_among_the_rows():
    want = torch.randn(20000, 10, generator=(random := torch.Generator().manual_seed(0)))
    got = want + 0.03 * torch.randn(want.shape, generator=random)
    share = float((got.argmax(1) != want.argmax(1)).float().mean())
    guesses = [expected_changes([pair]) for pair in zip(got.split(64)[:40], want.split(64)[:40], strict=True)]
    assert share / 2.5 < min(guesses) and max(guesses) < share * 2.5


def test_expected_changes_take_leads_from_further_scores():
    want = torch.randn(20000, 10, generator=(random := torch.Generator().manual_seed(0)))
    got = want + 0.03 * torch.randn(want.shape, generator=random)
    share = float((got.argmax(1) != want.argmax(1)).float().mean())
    clear = (-want.topk(2)[0].diff().flatten() > 1).nonzero().flatten()[:100]
    assert expected_changes([(got[clear], want[clear])], [want]) == pytest.approx(share, rel=0.25)
