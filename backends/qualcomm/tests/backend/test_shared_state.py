"""Kotlin's Module gives each method memory of its own, as ExecuTorch's C++ Module does by default."""

import pytest
import torch
from executorch.runtime import Runtime

import qnn_passes
from qnn_passes.errors import NativeError
from qnn_passes.runtime.pte import Pte
from qnn_passes.support.isolation import isolated

X = torch.arange(8.0)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.ones(8))

    def store(self, x):
        self.kept.copy_(x * 2)
        return x + 1

    def decode(self, x):
        return x + self.kept

    def plain(self, x):
        return x * 3


@pytest.fixture(scope="module")
def lowered():
    model = Memory().eval()
    methods = {"decode": model.decode, "store": model.store, "plain": model.plain}
    return qnn_passes.lower(methods | {"get_version": 3, "get_ids": [4, 5]}, dict.fromkeys(methods, (X,)))


def near(values):
    return pytest.approx(values.tolist(), rel=1e-3)


def alone(buffer, method, *inputs):
    def run():
        return [
            torch.as_tensor(output).tolist()
            for output in Runtime.get().load_program(buffer).load_method(method).execute(inputs)
        ]

    return isolated(run, "The runtime", 60)[0]


@pytest.mark.xdist_group("shared state")
def test_method_that_would_not_share_its_state_fails(lowered):
    assert alone(lowered.buffer, "decode", X) == [near(X + 1)]
    assert alone(lowered.buffer, "plain", X) == [near(X * 3)]
    with pytest.raises(NativeError, match="division by zero"):
        alone(lowered.buffer, "store", X)


@pytest.mark.xdist_group("shared state")
def test_runs_with_shared_state_and_in_a_runner_of_one_method(lowered):
    assert alone(Pte(lowered.buffer).buffer_for_one_method, "store", X) == [near(X + 1)]
    assert lowered.run(X, method="store")[0].tolist() == near(X + 1)
    with lowered.session() as session:
        session.run(X, method="store")
        assert session.run(X, method="decode")[0].tolist() == near(X * 3)


@pytest.mark.xdist_group("shared state")
def test_constant_methods(lowered):
    assert (alone(lowered.buffer, "get_version"), alone(lowered.buffer, "get_ids")) == ([3], [4, 5])
    assert sorted(Pte(lowered.buffer).methods) == ["decode", "plain", "store"]
