"""State, aliasing and inputs that the model writes to."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, compiled, export
from torch import nn

import qnn_passes
from benchmarks.outcome import error_of
from qnn_passes import lower
from qnn_passes._passes.plan import Plan
from qnn_passes.capture.program import capture
from qnn_passes.config import Config
from qnn_passes.core.dataset import Dataset
from qnn_passes.pipeline import Evaluator
from qnn_passes.runtime.pte import Pte

VOLUME = (1, 4, 4, 8, 8)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_mutable_buffer_keeps_its_initial_value(precision):
    model = Fn(lambda x, total: total.add_(x) * 2, torch.full((3,), 5.0))
    assert compiled(model, x := torch.randn(3), precision=precision).verify(x, locate_fault=False).ok


def test_in_place_activation_of_an_input():
    model, x = nn.LeakyReLU(0.1, inplace=True), torch.randn(2, 3)
    lowered = compiled(model, x.clone())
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
    model, x = Fn(step, *(torch.full((2, 3), value) for value in STATEFUL[step])), torch.randn(2, 3)
    lowered = compiled(model, x, precision=precision, calibration=[x] * 3)
    assert lowered.verify(locate_fault=False).ok
    assert [float(buffer.mean()) for buffer in model.buffers()] == STATEFUL[step]
    assert error_of(lowered.run(x), [model(x)]) < 0.01


@pytest.mark.parametrize("step", STATEFUL)
def test_rewritten_state_follows_the_model(step):
    model = Fn(lambda x, *state: step(F.selu(x), *state), *(torch.full((3,), value) for value in STATEFUL[step]))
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
    lowered = compiled(ScalesItsInput(), x, precision=precision)
    assert not Pte(lowered.buffer).cpu_kernels
    assert lowered.verify(locate_fault=False).ok
    assert error_of(lowered.run(x), [x / 4, x.relu() / 4]) < 0.01
    assert x.max() == 4


def test_later_changes_of_the_example_do_not_reach_the_lowering():
    x = torch.ones(3)
    lowered = compiled(Fn(torch.sqrt), x)
    x.fill_(-1)
    assert lowered.verify().ok


class Indirect(nn.Module):
    """Reaches its layer and its state by a closure, a bound method, a plain list and a helper."""

    def __init__(self, meanwhile):
        super().__init__()
        self.layer, self.meanwhile = nn.Linear(4, 4), meanwhile
        self.register_buffer("total", torch.ones(4))
        self.routes = [lambda x: self.layer(x), self.layer.forward, self.layer, Helper(self.layer), self.count]

    def count(self, x):
        self.total = self.total + 1
        return x * self.total

    def forward(self, x):
        self.meanwhile()
        return sum(route(x) for route in self.routes)

    def twice(self, y):
        return self(self(y))


class Helper:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


def test_method_that_calls_its_module():
    model, x = Indirect(int), torch.randn(2, 4)
    lowered = lower(model.twice, {"y": x})
    assert model.total.tolist() == [1] * 4
    assert error_of([lowered(x)], [model.twice(x).detach()]) < 0.01


def test_another_thread_calls_the_model_during_the_export():
    def meanwhile():
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(original().layer, x).result())

    seen, x = [], torch.randn(2, 4)
    original = weakref.ref(model := Indirect(meanwhile))
    method = capture(model, x).methods["forward"]
    assert (set(method.exported.state_dict), len(seen)) == ({"layer.weight", "layer.bias", "total"}, 1)
    assert type(seen[0]) is torch.Tensor and torch.equal(seen[0], model.layer(x))


def test_methods_hold_a_folded_weight_once():
    model = nn.Sequential(nn.Conv2d(32, 64, 1), nn.BatchNorm2d(64)).eval()
    program = capture(model, torch.randn(1, 32, 2, 2), ["1x32x3x3"])
    prepared = Evaluator(program, Config(), Dataset(program)).prepare(Plan())
    first, second = (max(program.state_dict.values(), key=torch.numel) for program in prepared.programs.values())
    assert first is second and not torch.equal(first, model[0].weight)
