"""Layout: the same numbers with fewer Transposes."""

import math

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm._passes.layout_transform import LayoutTransform
from helpers import Fn, Together, compiled, export, ops, rewritten, rules_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qnn_passes._passes.engine.layout_analysis import UNKNOWN_TO_LAYOUT_PASS
from qnn_passes._passes.internals import aten_op


def test_stock_still_transposes_around_those_functions():
    assert UNKNOWN_TO_LAYOUT_PASS.isdisjoint(map(aten_op, LayoutTransform.layout_agnostic_ops))


@st.composite
def shapes_of(draw, primes):
    sizes = [1] * draw(st.integers(1, 5))
    for prime in primes:
        sizes[draw(st.integers(0, len(sizes) - 1))] *= prime
    return sizes


@st.composite
def moves(draw):
    shapes = draw(st.lists(shapes_of([2, 2, 2, 2, 3, 3]), min_size=1, max_size=3))
    return [(shape, draw(st.permutations(range(len(shape))))) for shape in shapes]


@given(moves(), st.booleans(), st.booleans(), st.booleans())
def test_any_chain_of_moves_keeps_its_values(chain, after_layer, before_layer, is_shared):
    def move(x, first, second):
        values = [first(x) if after_layer else x]
        for shape, order in chain:
            values.append(values[-1].reshape(shape).permute(order))
        image = values[-1].reshape(2, 6, 3, 4)
        return second(image) if before_layer else image, *(value.sin() for value in values[1:2] if is_shared)

    rules_for(Fn(move, nn.Conv2d(6, 6, 1), nn.Conv2d(6, 6, 1)), torch.randn(2, 6, 3, 4))


@given(st.integers(1, 2), st.lists(st.integers(2, 4), min_size=2, max_size=3), st.sampled_from(["fp16", "8a8w"]))
def test_shuffled_channels(batch, groups, precision):
    def shuffle(x, first, second):
        split = first(x).unflatten(1, groups)
        return second(split.movedim(1, len(groups)).reshape(batch, -1, 4, 5))

    model = Fn(shuffle, nn.Conv2d(3, math.prod(groups), 1), nn.Conv2d(math.prod(groups), 3, 1))
    assert "shuffle_as_convolution" in rules_for(model, torch.randn(batch, 3, 4, 5), precision=precision)


@given(st.sampled_from([(), (5,), (4, 1), (6, 1, 1), (2, 6, 4, 5)]), st.booleans())
def test_a_region_takes_operands_of_any_shape(shape, is_stored):
    def waves(x, given, stored, first, second):
        return second((first(x).sin() * (stored if is_stored else given)).cos())

    model = Fn(waves, torch.randn(shape), nn.Conv2d(3, 6, 1), nn.Conv2d(6, 3, 1))
    assert "reorder_region" in rules_for(model, torch.randn(2, 3, 4, 5), torch.randn(shape))


ALONG = {
    "shift": lambda y, axis: torch.cat([y.narrow(axis, 0, 1), y.narrow(axis, 0, y.shape[axis] - 1)], axis) + y,
    "centre": lambda y, axis: y - y.mean(axis, keepdim=True),
    "flip": lambda y, axis: y.flip(axis) * y,
    "peak": lambda y, axis: y / (y.abs().amax(axis, keepdim=True) + 1),
}


def between_transposes(name, axis):
    layers = nn.Linear(32, 32), nn.Linear(32, 32)
    return Fn(lambda x, first, second: second(ALONG[name](first(x).mT, axis).mT), *layers), (2, 24, 32)


@given(st.sampled_from(list(ALONG)), st.integers(-2, 2))
def test_a_permute_goes_through_operators_with_an_axis(name, axis):
    model = Together([between_transposes(name, axis)])
    rules_for(model, *model.inputs)
    assert ("permute.default" in ops(rewritten(export(model, *model.inputs)).program)) == (axis % 3 == 1)


def test_a_long_region_has_one_layout():
    def far(x, conv):
        x = conv(x)
        for _ in range(80):
            x = x.sin()
        return x.repeat_interleave(2, 3)

    assert "repeat_pixels" in rules_for(Fn(far, nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 6, 6))


@pytest.mark.parametrize(
    "function",
    [lambda x, conv: conv(x).tanh(), lambda x, conv: conv(x.sin()), lambda x, conv: x.mT.sin() + x.cos()],
    ids=["at the end", "at the start", "both orders"],
)
def test_a_region_that_gains_nothing_stays(function):
    assert "reorder_region" not in rules_for(Fn(function, nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 6, 6))


def snake(x, gain):
    return x + (x * gain).sin() ** 2 / gain


def by_token(x, layer):
    return layer(x.flatten(2).mT).mT.reshape(x.shape)


def forms():
    def convs(kind, *middle):
        return nn.Sequential(kind(32, 32, 3, padding=1), *middle, kind(32, 32, 3, padding=1))

    image = (1, 32, 16, 24)
    return {
        "reorder_region": (
            convs(nn.Conv2d, nn.Tanh(), nn.Conv2d(32, 32, 1), Fn(snake, torch.rand(1, 32, 1, 1) + 0.5)),
            image,
        ),
        "signal_in_image": (convs(nn.Conv1d, nn.LeakyReLU(), nn.Conv1d(32, 32, 1), nn.Sigmoid()), (1, 32, 40)),
        "merge_moves": (convs(nn.Conv2d, Fn(by_token, nn.Linear(32, 32))), image),
        "shuffle_as_convolution": (convs(nn.Conv2d, nn.ChannelShuffle(2)), image),
    }


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.002), ("16a8w", 0.02), ("8a8w", 0.1)])
def test_on_the_simulator(precision, tolerance):
    model = Together([*forms().values(), *(between_transposes(name, 2) for name in ALONG)])
    lowered = compiled(model, model.inputs, precision=precision)
    verdict = lowered.verify(tolerance=tolerance, locate_fault=False)
    assert lowered.report.fully_delegated and verdict.ok, str(verdict)


@pytest.mark.rule_off
@pytest.mark.parametrize("rule", forms())
def test_it_spares_transposes_and_costs_no_cycles(rule):
    model, shape = forms()[rule]
    tuned, plain = (compiled(model, torch.randn(shape), skip=skipped).estimate() for skipped in (None, rule))
    assert tuned.transposes <= 2 and tuned.transposes < plain.transposes
    assert tuned.cycles <= plain.cycles


def test_gelu_of_a_short_signal_stays_exact():
    model = nn.Sequential(nn.Conv1d(64, 64, 2, 2, bias=False), nn.GELU(), nn.Conv1d(64, 64, 1, bias=False))
    assert compiled(model, torch.randn(1, 64, 49)).verify(tolerance=0.002, locate_fault=False).ok  # 0.005 if fused


def test_one_head_is_right_with_no_barrier_at_8_bit_weights():
    def attend(x, query, key, value, last):
        heads = (tensor.unsqueeze(2).transpose(1, 2) for tensor in (query(x), key(x[:, :64]), value(x[:, :64])))
        return last(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    model, x = Fn(attend, *(nn.Linear(64, 64) for _ in range(4))), torch.randn(1, 512, 64)
    assert "linear_before_one_head" not in rules_for(model, x, precision="16a8w")
    assert compiled(model, x, precision="16a8w").verify(tolerance=0.02, locate_fault=False).ok
