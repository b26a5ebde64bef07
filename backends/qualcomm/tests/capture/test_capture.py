"""State, aliasing and inputs that the model writes to."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, export
from torch import nn

import qnn_passes
from benchmarks.outcome import error_of
from qnn_passes import lower
from qnn_passes.runtime.pte import Pte

VOLUME = (1, 4, 4, 8, 8)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_mutable_buffer_keeps_its_initial_value(precision):
    model = Fn(lambda x, total: total.add_(x) * 2, torch.full((3,), 5.0))
    assert lower(model, torch.randn(3), precision=precision).verify(locate_fault=False).ok


def test_in_place_activation_of_an_input():
    model, x = nn.LeakyReLU(0.1, inplace=True), torch.randn(2, 3)
    lowered = lower(model, x.clone())
    assert lowered.report.fully_delegated
    assert error_of(lowered.run(x), [F.leaky_relu(x, 0.1)]) < 0.01


def remember(x, last):
    result = x + last
    last.copy_(x)
    return result


def hand_back(x, last):
    before = last.clone()
    last.copy_(x.sin())
    return before


def delay(x, last, before_last):
    result = x + before_last * 2 + last
    before_last.copy_(last)
    last.copy_(x)
    return result


STATEFUL = {remember: [1.0], hand_back: [1.0], delay: [1.0, 3.0]}


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
@pytest.mark.parametrize("step", STATEFUL)
def test_first_result_reads_the_old_state(step, precision):
    model, x = Fn(step, *(torch.full((2, 3), each) for each in STATEFUL[step])), torch.randn(2, 3)
    lowered = lower(model, x, precision=precision)
    assert lowered.verify(locate_fault=False).ok
    assert [float(each.mean()) for each in model.buffers()] == STATEFUL[step]
    assert error_of(lowered.run(x), [model(x)]) < 0.01


@pytest.mark.parametrize("step", STATEFUL)
def test_rewritten_state_follows_the_model(step):
    model = Fn(lambda x, *state: step(F.selu(x), *state), *(torch.full((3,), each) for each in STATEFUL[step]))
    module = qnn_passes.rewrite(export(copy.deepcopy(model), (3,))).module()
    for x in torch.randn(3, 3):
        torch.testing.assert_close(module(x), model(x))


class ScalesItsInput(nn.Module):
    def forward(self, input):
        input /= 4
        return input, input.relu()


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_model_that_writes_to_its_input_and_returns_it(precision):
    x = torch.linspace(-4, 4, 6).view(2, 3)
    lowered = lower(ScalesItsInput(), x, precision=precision)
    assert not Pte(lowered.buffer).cpu_kernels
    assert lowered.verify(locate_fault=False).ok
    assert error_of(lowered.run(x), [x / 4, x.relu() / 4]) < 0.01
    assert x.max() == 4


def test_later_changes_of_the_example_do_not_reach_the_lowering():
    x = torch.ones(3)
    lowered = lower(Fn(torch.sqrt), x)
    x.fill_(-1)
    assert lowered.verify().ok
