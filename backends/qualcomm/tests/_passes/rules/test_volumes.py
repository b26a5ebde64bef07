"""Small volumes as images."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, assert_right_and_whole, export, ops, rules_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qnn_passes

SIDES = 16, 17
modes = st.sampled_from(["constant", "reflect", "replicate", "circular"])
layers = st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2))


def with_random_vectors(layer):
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            tensor.data = torch.rand_like(tensor) + 0.5
    return layer


BETWEEN = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm3d(4, eps=0.1, affine=True),
    "bare instance": lambda: nn.InstanceNorm3d(4),
    "batch": lambda: nn.BatchNorm3d(4),
    "prelu": lambda: nn.PReLU(4),
    "one slope": nn.PReLU,
    "by channel": lambda: Fn(lambda x, gain: x * gain + 1, torch.randn(4, 1, 1, 1)),
    "by column": lambda: Fn(lambda x, shift: F.gelu(shift - x, approximate="tanh"), torch.randn(SIDES[1])),
    "cat": lambda: Fn(lambda x, conv: conv(torch.cat([x, x.sin()], -4)), nn.Conv3d(8, 4, 1)),
}


def network(between, amounts=(1, 1, 1, 1, 1, 1), mode="replicate", layer=(3, 1, 0, 1)):
    pad = Fn(lambda x: F.pad(x, amounts, mode))
    middle = with_random_vectors(BETWEEN[between]())
    return nn.Sequential(nn.Conv3d(3, 4, 3, padding=1), middle, nn.SiLU(), pad, nn.Conv3d(4, 5, *layer)).eval()


def is_an_image(model, shape=(1, 3, 7, *SIDES), precision="8a8w"):
    return "volume_as_image" in rules_for(model, torch.randn(shape), precision=precision)


@given(st.tuples(*[st.integers(-1, 2)] * 6), modes, layers, st.integers(1, 2))
def test_pads_and_strides_of_the_depth_eagerly(amounts, mode, layer, batch):
    assert is_an_image(network("group", amounts, mode, layer), (batch, 3, 7, *SIDES))


@pytest.mark.parametrize("between", BETWEEN)
def test_what_lies_between_the_layers_eagerly(between):
    assert is_an_image(network(between))


def test_other_readers_get_the_volume():
    def call(x, first, last):
        y = first(x).relu()
        return last(y) + x, y, y.mean((2, 3, 4))

    assert is_an_image(Fn(call, nn.Conv3d(3, 4, 3, padding=1), nn.Conv3d(4, 3, 3, padding=1)))


@pytest.mark.parametrize(
    "middle",
    [
        nn.MaxPool3d(2),
        nn.ConstantPad3d(1, 2.0),
        nn.Conv3d(4, 4, 1, groups=2),
        Fn(lambda x: F.pad(x, (0, 0, 0, 0, 1, 1)).cos()),
        Fn(lambda x: x * x.mean((2, 3, 4), keepdim=True)),
    ],
    ids=["pool", "fill", "groups", "pad with no layer", "gate"],
)
def test_what_has_no_form_on_the_image_keeps_the_volume(middle):
    first, last = ([nn.Conv3d(size, 4, 1), nn.Conv3d(4, 4, 1)] for size in (3, 4))
    assert not is_an_image(nn.Sequential(*first, middle, *last))


def test_integers_of_unknown_width():
    assert is_an_image(network("group"), precision="quantized")


def test_a_named_strategy_builds_the_pad_of_the_depth_too():
    program = export(network("group"), torch.randn(1, 3, 7, *SIDES))
    assert "conv3d.default" not in ops(qnn_passes.rewrite(program))
    assert "conv3d.default" in ops(qnn_passes.rewrite(program, strategy="index_select"))


def test_many_frames_stay_a_volume():
    assert not is_an_image(network("instance"), (1, 3, 65, *SIDES))


@pytest.mark.parametrize("precision", ["fp16", "16a8w", "8a8w"])
def test_on_the_simulator(precision):
    forms = [(network("group"), (1, 3, 8, *SIDES)), (network("instance", mode="reflect"), (1, 3, 5, *SIDES))]
    assert all(is_an_image(*form, precision) for form in forms)
    assert_right_and_whole(forms, precision)
