"""Our binaries in ONNX Runtime's QNN provider, which runs them on the simulator here."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import Fn, compiled
from torch import nn

from qnn_passes import QnnPassesError
from qnn_passes.runtime import run_onnx
from qnn_passes.selftest import export_selftest
from qnn_passes.support.isolation import isolated


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.Tanh())))

    def forward(self, unused, image, ids, mask):
        features = self.layers(image)
        return features.sum(), ids + 1, ~mask, features.flatten(), torch.where(mask, image, features)


INPUTS = torch.ones(1), torch.rand(1, 4, 3, 5), torch.arange(3), torch.arange(5) > 1


@pytest.mark.parametrize(
    "options",
    [{}, {"contexts": 3}, {"precision": "8a8w", "input_format": {"image": "nhwc,uint8"}, "soc": "SM8550,SM8650"}],
    ids=["fp16", "contexts", "bytes"],
)
def test_same_bits_as_executorch(options):
    lowered = compiled(Mixed().eval(), INPUTS, **options)
    torch.testing.assert_close([*lowered.run(*INPUTS, target="ONNXRuntime")], [*lowered.run(*INPUTS)], atol=0, rtol=0)


def test_saved_file_has_the_models_names(tmp_path):
    model, path = nn.Linear(64, 32).eval(), str(tmp_path / "model.onnx")
    lowered = compiled(model, torch.ones(1, 64), shapes=["3x64"])
    with pytest.raises(QnnPassesError, match="Name it with method=: forward, forward_1"):
        lowered.save_onnx(path)
    lowered.save_onnx(path, method="forward_1")
    onnx.checker.check_model(path)
    x = torch.randn(3, 64)
    (got,), _ = isolated(lambda: run_onnx.open_session(path).run(["output_0"], {"input": x.numpy()}), "It", 60)
    np.testing.assert_allclose(got, model(x).detach(), atol=0.01)
    assert lowered.verify(target="onnxruntime").ok


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Fn(lambda x: (x + 1)[x > 0]), "leaves aten::index.Tensor_out on the CPU"),
        (Fn(lambda x, total: total.add_(x) * 2, torch.ones(3)), "cannot run mutable buffers"),
    ],
)
def test_what_only_executorch_runs(model, message, tmp_path):
    with pytest.raises(QnnPassesError, match=message):
        compiled(model, torch.ones(3)).save_onnx(tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


def test_exported_selftest_needs_no_torch(tmp_path):
    export_selftest(folder := tmp_path / "my cases", "SC8380XP", ["cast_to_bool", "linear"])
    with pytest.raises(QnnPassesError, match="is there already"):
        export_selftest(folder, "SC8380XP", ["linear"])
    for name in ("torch", "executorch", "onnx", "qnn_passes"):
        (folder / f"{name}.py").write_text("raise ImportError")

    def table():
        ended = subprocess.run([sys.executable, folder / "run_onnx.py"], capture_output=True, text=True)
        return ended.returncode, [line.split() for line in ended.stdout.splitlines()]

    code, rows = table()
    assert (code, rows[1], rows[4][::3]) == (0, ["cast_to_bool", "fp16", "wrong", "right"], ["linear", "right"])
    assert "simulator." in rows[-1]
    case = json.loads((folder / "cases.json").read_text())["faults"][0]
    (folder / case["without_rule"]["file"]).replace(folder / case["with_rule"]["file"])
    code, rows = table()
    assert (code, rows[1][2:]) == (1, ["crashes", "wrong"])
