"""`qnn_passes.verify` of a saved file."""

import pytest
import torch
from helpers import Fn, compiled, export
from torch import nn

import qnn_passes
from benchmarks import routes
from qnn_passes import QnnPassesError, verify


@pytest.mark.parametrize(
    ("model", "precision", "is_right"),
    [(nn.Tanh(), "fp16", True), (nn.Tanh(), "8a8w", True), (nn.SELU(), "fp16", False)],
)
def test_file_that_stock_made(model, precision, is_right, tmp_path):
    x = torch.linspace(-4, 4, 16).view(2, 8)
    with qnn_passes.capture_logs():
        (file := tmp_path / "stock.pte").write_bytes(routes.stock(export(model, x), (x,), precision))
    assert verify(file, model, x).ok == is_right
    assert not verify(file, nn.Sigmoid(), samples=iter([x, -x]), metric="max_error").ok


def test_shapes_formats_and_mixed_precision(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh()), torch.randn(1, 3, 4, 6)
    options = {"precision": {"0": "8a8w"}, "input_format": "nhwc", "shapes": ["1x3x2x6"], "share_weights": False}
    compiled(model, x, **options).save(file := tmp_path / "model.pte")
    verdict = verify(file, model, x[:, :, :2])
    assert (verdict.ok, verdict.precision, set(verdict.methods)) == (True, "8a8w", {"forward", "forward_1"})
    with pytest.raises(QnnPassesError, match="has 2 outputs, and the file 1"):
        verify(file, Fn(lambda x: (x, -x)), x, method="forward")
    with pytest.raises(QnnPassesError, match="does not hold the model in PyTorch"):
        verify(file, model, x, target="reference")
