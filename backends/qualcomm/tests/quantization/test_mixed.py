"""Several precisions in one delegate."""

import collections

import pytest
import torch
from helpers import Fn, compiled
from torch import nn

from qnn_passes import QnnPassesError, check
from qnn_passes._passes.hardware import WITHOUT_FP16
from qnn_passes._passes.precision import FLOAT
from qnn_passes.backend.compiler import compile_job
from qnn_passes.backend.job import Job
from qnn_passes.core.chips import SOCS, Chips
from qnn_passes.errors import NativeError


def network():
    stages = {
        name: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Hardswish()) for name in ("stem", "body", "head")
    }
    return nn.Sequential(collections.OrderedDict(stages)).eval(), torch.randn(1, 8, 6, 6)


def test_every_border_in_one_delegate_with_no_transposes_for_it():
    model, x = network()
    precision = {"": "8a8w", "stem.2": "FP16 ", "body": "16a8w", "body.2": "fp16", "head.0": "16a16w"}
    lowered = compiled(model, x, precision=precision)
    found = {op.origin.module: op.precision for op in lowered.report.operators}
    assert list(found.values()) == ["8a8w", "8a8w", "fp16", "16a8w", "16a8w", "fp16", "16a16w", "16a16w", "8a8w"]
    assert (lowered.report.fully_delegated, lowered.report.precision, lowered.estimate().transposes) == (
        True,
        "mixed",
        2,
    )
    assert lowered.verify(tolerance=0.04).ok
    again = compiled(model, x, plan=lowered.plan.to_json())
    assert torch.equal(again(x), lowered(x))


@pytest.mark.parametrize("soc", ["SM8450", "SM8650"])
def test_border_before_a_relu_that_cuts_off_most(soc):
    model = nn.Sequential(Fn(lambda x: x + x.flip(1) * 0.01), nn.ReLU(), nn.Conv2d(8, 8, 1)).eval()
    x = torch.linspace(-5, 1, 8192).reshape(1, 8, 32, 32)
    calibration = [(x,), (x.clamp(max=0.1),)]
    lowered = compiled(model, x, precision={"": "8a8w", "0": "16a8w"}, calibration=calibration, soc=soc)
    assert lowered.verify(tolerance=0.05).ok


def test_float_module_keeps_what_8_bits_lose():
    class Gate(nn.Module):
        def forward(self, x, small):
            return (x.abs() * 0 + small + 50) - 50

    model = Fn(lambda x, small, layer, gate: (layer(x), gate(x, small)), nn.Linear(8, 8), Gate())
    inputs = torch.randn(4, 8), torch.randn(4, 8) * 0.5
    errors = [
        (compiled(model, inputs, precision=precision)(*inputs)[1] - inputs[1]).abs().max()
        for precision in ("8a8w", {"": "8a8w", "held1": "fp16"})
    ]
    assert errors[1] < 0.04 < errors[0]


@pytest.mark.parametrize(
    ("precision", "soc", "message"),
    [
        ({"": "8a8w", "haed": "fp16"}, "SM8650", "Did you mean 'head'.*'head.2'"),
        ({"": "8a8w", "head": "fp16"}, "SM8635", "SM8635 has no fp16"),
        ({"head": "8a8w"}, "SM8635", "SM8635 has no fp16"),
        ({"head": "auto"}, "SM8650", "for the whole model"),
        ("atuo", "SM8650", "Did you mean 'auto'"),
    ],
)
def test_bad_precision(precision, soc, message):
    with pytest.raises(QnnPassesError, match=message):
        compiled(*network(), soc, precision)


@pytest.mark.sweep
def test_chips_without_fp16_are_the_compilers():
    program = torch.export.export(nn.GELU(), (torch.randn(4, 64),))

    def has_fp16(soc):
        job = Job({"forward": program}, Chips((soc,)), FLOAT, timeout=60)
        try:
            return not compile_job(job).placements["forward"][0].refusal
        except NativeError:
            return False

    assert [soc for soc in SOCS if not has_fp16(soc)] == list(WITHOUT_FP16)
    assert check(nn.ReLU(), torch.randn(2), "SM8635", "8a8w").fully_delegated


def test_blocks_are_small():
    model, x = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))), torch.randn(1, 1024)
    lowered = compiled(model, x, precision="16a4w_block")
    assert len(lowered.buffer) < 0.7 * 3 * 1024**2
    assert lowered.verify(htp_tolerance=0.005, tolerance=0.2).ok


@pytest.mark.parametrize(
    ("shape", "outputs", "bias"),
    [((2, 3, 128), 1024, False), ((1, 96), 1500, True), ((4, 80), 64, True), ((2, 7, 576), 200, False)],
)
def test_blocks_at_other_widths(shape, outputs, bias):
    lowered = compiled(nn.Linear(shape[-1], outputs, bias), torch.randn(shape), precision="16a4w_block")
    assert lowered.report.fully_delegated
    assert lowered.verify(htp_tolerance=0.005, tolerance=0.2).ok


@pytest.mark.parametrize(("shape", "bytes_each"), [((1, 33), 1), ((2, 7), 2)])
def test_embedding_beside_blocks(shape, bytes_each):
    model, ids = nn.Embedding(4000, 96), torch.randint(0, 4000, shape)
    lowered = compiled(model, ids, precision="16a4w_block")
    assert len(lowered.buffer) < (bytes_each + 0.3) * 4000 * 96
    assert lowered.verify(tolerance=0.02).ok


def test_embedding_of_8_bits_tied_to_its_head():
    model, ids = nn.Sequential(nn.Embedding(256, 64, 2), nn.Linear(64, 256, False)), torch.randint(0, 256, (1, 8))
    model[1].weight = model[0].weight
    assert compiled(model, ids, precision={"": "16a8w", "0": "16a4w_block"}).verify(tolerance=0.03).ok


class Step(nn.Embedding):
    def __init__(self):
        super().__init__(1 << 15, 1 << 8, padding_idx=2)
        self.register_buffer("total", torch.zeros(1, 1, 1 << 8))

    def forward(self, ids):
        return nn.functional.linear(self.total.add_(super().forward(ids)), self.weight)


def test_vocabulary_of_a_step_has_8_bits():
    samples = list(torch.randint(0, 1 << 15, (4, 1, 1)))
    lowered = compiled(Step(), samples[0], precision="16a8w", calibration=samples, contexts=2)
    assert len(lowered.buffer) < 2.2 * (1 << 23)  # the table and the head
    assert lowered.verify(samples=samples, tolerance=0.02).ok


@pytest.mark.parametrize(("precision", "cut"), [("16a8w", {"contexts": 2}), ("8a8w", {"keep_on_cpu": "1"})])
def test_tied_weights_in_two_delegates(precision, cut):
    layer = nn.Linear(64, 64)
    lowered = compiled(nn.Sequential(layer, nn.Tanh(), layer), torch.randn(4, 64), precision=precision, **cut)
    assert lowered.report.delegates == 2
    assert lowered.verify(locate_fault=False).ok


def test_blocks_in_convolutions():
    model = nn.Sequential(nn.Conv2d(64, 32, 1), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.PReLU(32))
    model[0].weight.data[:, :32] *= 0.1
    lowered = compiled(model, torch.randn(1, 64, 8, 8), precision="16a4w_block")
    assert lowered.report.fully_delegated
    assert lowered.verify(htp_tolerance=0.005, tolerance=0.2).ok
