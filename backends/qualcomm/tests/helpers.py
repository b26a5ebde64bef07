"""Small models and checks that the tests share."""

import contextlib
import functools
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import qnn_passes
from benchmarks import faults
from benchmarks.outcome import OPERATOR_TOLERANCE, error_of
from qnn_passes._passes.engine.driver import ENDLESS
from qnn_passes._passes.hardware import Hardware
from qnn_passes._passes.phases import select
from qnn_passes._passes.plan import Plan
from qnn_passes._passes.rewriting import rewrite_program
from qnn_passes.api import FROM_EXAMPLES
from qnn_passes.runtime import Simulator
from qnn_passes.runtime.pte import Pte

ROOT = Path(__file__).parents[3]


class Fn(nn.Module):
    """forward(*inputs) is function(*inputs, *held), where `held` are submodules or buffers."""

    def __init__(self, function, *held):
        super().__init__()
        self.function, self.names = function, [f"held{index}" for index in range(len(held))]
        for name, value in zip(self.names, held, strict=True):
            (self.add_module if isinstance(value, nn.Module) else self.register_buffer)(name, value)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, *(getattr(self, name) for name in self.names))


class Together(nn.Module):
    """Several (function, *inputs) forms side by side, which spares each a lowering of its own."""

    def __init__(self, forms):
        super().__init__()
        self.parts = nn.ModuleList(form if isinstance(form, nn.Module) else Fn(form) for form, *_ in forms)
        self.counts = [len(form) - 1 for form in forms]
        self.inputs = tuple(make_input(value) for _, *inputs in forms for value in inputs)
        self.eval()

    def forward(self, *inputs):
        supply = iter(inputs)
        return tree_leaves(
            [part(*(next(supply) for _ in range(count))) for part, count in zip(self.parts, self.counts, strict=True)]
        )


def compiled(*arguments, **options):
    """What the rules and the compiler make of a model, with no repair. By default the examples calibrate."""
    return qnn_passes.lower(*arguments, **{"calibration": FROM_EXAMPLES, "verify": False} | options)


def make_input(value):
    """A tuple is the shape of a random tensor that fp16 holds exactly."""
    return torch.randn(value).half().float() if isinstance(value, tuple) else value.clone()


def export(function, *inputs, **options):
    module = function.eval() if isinstance(function, nn.Module) else Fn(function)
    return torch.export.export(module, tuple(map(make_input, inputs)), **options)


def rewritten(program, precision="fp16", hardware=None, **choice):
    """The rewrite stage's program and journal. Only here is it a failure if a rule does not converge."""
    result = rewrite_program(program, select(**choice), Plan(precision), hardware or Hardware())
    assert not [rule for (rule, _), reason in result.journal.declined.items() if reason == ENDLESS]
    return result


def rules_for(model, *inputs, precision="fp16"):
    """Those that fire, after checking the numbers."""
    result = rewritten(export(model.eval(), *inputs), precision)
    torch.testing.assert_close(result.program.module()(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    return set(fired(result))


def fired(result):
    return {rule for rule, _ in result.journal.fired}


def ops(program):
    return [getattr(node.target, "__name__", "") for node in program.graph.nodes if node.op == "call_function"]


def assert_same(program, changed, *inputs, atol=1e-4, rtol=1e-4):
    inputs = inputs or program.example_inputs[0]
    got, want = (version.module()(*(x.clone() for x in inputs)) for version in (changed, program))
    torch.testing.assert_close(got, want, atol=atol, rtol=rtol, equal_nan=True, check_stride=False)


def simulator_errors(model, lowered):
    with torch.no_grad():
        expected = model(*model.inputs)
    return [error_of([got], [want]) for got, want in zip(lowered.run(*model.inputs), expected, strict=True)]


def assert_right_and_whole(forms, precision="fp16", tolerance=None, **options):
    model = Together(forms)
    lowered = compiled(model, model.inputs, precision=precision, locate_fault=False, **options)
    assert lowered.report.fully_delegated, str(lowered.report)
    errors = simulator_errors(model, lowered)
    assert max(errors) <= (OPERATOR_TOLERANCE[precision] if tolerance is None else tolerance), errors
    return lowered


def assert_reproducers_pass(texts, precision, **options):
    wrong, report = faults.wrong_ones(texts, precision, **options)
    assert not wrong, wrong
    assert report.fully_delegated, str(report)
    return report


def block():
    return nn.Sequential(nn.Conv3d(4, 4, 3, padding=1, padding_mode="replicate"), nn.GroupNorm(2, 4), nn.Tanh()).eval()


def assert_edge_is_right(edge, program, precision, delegates=("QnnBackend",)):
    pte, inputs = Pte(edge.to_executorch().buffer), program.example_inputs[0]
    assert (tuple(delegate.id for delegate in pte.plan.delegates), pte.cpu_kernels) == (delegates, [])
    expected = [leaf.detach() for leaf in tree_leaves(program.module()(*inputs))]
    assert error_of(Simulator().run(pte, inputs), expected) <= OPERATOR_TOLERANCE[precision]


@contextlib.contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02})
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class Tangle(nn.Module):
    """Inputs used out of order, and outputs of several types, so that a target that mixes them up fails."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)
        self.inputs = torch.randn(1, 3, 4, 5), torch.tensor([1, 0, 1]), torch.randn(1, 3, 4, 5)

    def forward(self, x, index, y):
        late = self.conv(y * 2 - x)
        return late.index_select(1, index), x > 0.123, y.sin(), index + 1


@functools.cache
def lowered_tangle():
    model = Tangle().eval()
    return model, compiled(model, model.inputs)


def dom_of(page):
    """As a real browser builds it."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        *as_root,
        f"--user-data-dir={page.parent / 'profile'}",
        "--dump-dom",
        page.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
