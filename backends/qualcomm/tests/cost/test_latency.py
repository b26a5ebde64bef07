"""The predicted time and memory."""

import numpy as np
import pytest
import torch
from helpers import compiled
from torch import nn

import qnn_passes
from benchmarks import latency
from qnn_passes.cost.latency import Fit, fits
from qnn_passes.report.contents import contents
from qnn_passes.runtime.pte import Pte


def layers():
    return nn.Sequential(nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 512)).eval()


def test_time_is_for_the_chip_that_is_named():
    lowered = qnn_passes.lower(layers(), torch.randn(8, 512), "SM8750")
    basis, phone = lowered.estimate("qcs9100"), lowered.estimate()
    line = fits()["SM8750"]
    assert (phone.soc, phone.latency_soc, basis.latency_soc) == ("SA8797", "SM8750", "QCS9100")
    assert phone.latency_ms == pytest.approx(line.ms_per_million_cycles * basis.cycles / 1e6 + line.ms_per_call)
    assert phone.latency_low_ms < phone.latency_ms < phone.latency_high_ms
    assert lowered.report.to_dict()["latency_ms"] == phone.latency_ms < basis.latency_ms
    assert all("Predicted time on SM8750" in str(document) for document in (phone, lowered.report))
    unknown = lowered.estimate("SM8450")
    assert (unknown.latency_ms, unknown.latency_high_ms, unknown.cycles) == (None, None, basis.cycles)
    assert "no predicted time" in str(unknown)


def test_each_delegate_takes_a_call_and_uncosted_operators_widen_the_bounds():
    assert Fit(0.5, 0.25, 0.5, 2).predict(2_000_000, 4) == (2, 1, 4)
    assert Fit(0.5, 0.25, 0.5, 2).predict(2_000_000, 4, uncosted=3) == (2, 1, 8)


@pytest.mark.parametrize("soc", ["SM8650", "SM8550,SM8650"])
def test_memory_has_the_weights_once(soc):
    lowered = compiled(layers(), torch.randn(8, 512), soc)
    found = contents(Pte(lowered.buffer))
    assert 2 * 2**20 < lowered.estimate().memory_bytes == found.methods["forward"].memory_bytes < 2.2 * 2**20
    assert "2.2" in str(found).partition("Method forward")[2].partition("MB of memory")[0]


def test_fit_leaves_a_network_out_of_its_own_prediction():
    builds = [{"network": n, "cycles": n * 1e6, "uncosted": 0, "chip": 0.4 * n + 0.3} for n in range(1, 20)]
    builds[5]["chip"] *= 4
    line, (errors, inside) = latency.fit(builds, "chip"), zip(*latency.left_out(builds, "chip"), strict=True)
    np.testing.assert_allclose([line.ms_per_million_cycles, line.ms_per_call], [0.4, 0.3], rtol=0.1)
    assert (errors[5], inside[5]) == (pytest.approx(-0.75, abs=1e-3), False)
