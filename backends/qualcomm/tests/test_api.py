"""The arguments of `lower`."""

import copy

import numpy as np
import pytest
import torch
from helpers import Fn, compiled
from torch import nn

from benchmarks.outcome import error_of
from qnn_passes import QnnPassesError
from qnn_passes.core.chips import SOCS, soc_name

VOLUME = (1, 4, 4, 8, 8)


def test_lower_changes_neither_the_model_nor_the_folder(tmp_path, monkeypatch, capfd):
    def stateful(x, norm, mask, calls):
        calls.add_(1)
        return (norm(x) + mask).softmax(0) * calls

    monkeypatch.chdir(tmp_path)
    model = Fn(
        stateful, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.tensor([[0], [-1e9], [0]]), torch.ones(1)
    )
    before = copy.deepcopy(model.state_dict())
    compiled(model, torch.randn(3, 4), precision="16a8w").verify(locate_fault=False)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_calibration_sets_the_ranges():
    x = torch.linspace(-1, 1, 16)[None]
    narrow, wide = (
        compiled(nn.ReLU(), x, precision="8a8w", calibration=samples) for samples in ([x], ((x * k,) for k in (1, 4)))
    )
    assert [round(float(lowered.run(x * 4)[0].max())) for lowered in (narrow, wide)] == [1, 4]


def test_inputs_as_users_pass_them_and_save(tmp_path, capfd):
    conv, x = nn.Conv2d(3, 2, 1).eval(), torch.randn(1, 3, 4, 5)
    lowered = compiled(conv, [x.to(memory_format=torch.channels_last)], soc=" sm8750", precision="FP16", verbose=True)
    assert "Qnn" in capfd.readouterr().err
    assert error_of(lowered.run(np.asfortranarray(x.numpy())), [conv(x).detach()]) < 0.01
    lowered.save(tmp_path / "a model.pte")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a model.pte", lowered.buffer)]
    with pytest.raises(QnnPassesError, match=r"must be float32\[1, 3, 4, 5\], not float64\[1, 3, 4, 5\]"):
        lowered.run(x.double())
    with pytest.raises(QnnPassesError, match="Cannot write"):
        lowered.save(tmp_path / "absent" / "model.pte")


def test_every_soc_in_any_case():
    assert [soc_name(soc.lower()) for soc in SOCS] == SOCS
    assert {"SM8650", "QCM6490", "SA8797"} < set(SOCS)


def branching(x):
    return x + 1 if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {"soc": "SM8660"}, "Unknown SoC 'SM8660'. Did you mean"),
        (nn.ReLU(), {"soc": "sm7675"}, "SM7675 has no fp16"),
        (nn.ReLU(), {"precision": "int8"}, "Unknown precision 'int8'"),
        (nn.ReLU(), {"precision": "8a8w", "calibration": []}, "calibration is empty"),
        (nn.ReLU(), {"precision": "8a8w", "calibration": [(torch.ones(3),)]}, r"must be float32\[2, 4\]"),
        (nn.ReLU(), {"keep_on_cpu": ["aten.rellu"]}, "Did you mean 'aten.relu'"),
        (nn.BatchNorm1d(4), {}, r"model.eval\(\)"),
        (torch.relu, {}, "must be an nn.Module"),
        (
            Fn(branching),
            {},
            r"(?s)\Atorch.export cannot trace the model at .*test_api.py:\d+ .*torch.where[^\n]*\Z",
        ),
    ],
)
def test_bad_input_gets_one_clear_error(model, options, message):
    with pytest.raises(QnnPassesError, match=message):
        compiled(model, (torch.randn(2, 4),), **options)
