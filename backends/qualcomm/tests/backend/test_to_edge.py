"""The short way to edge dialect gives the graph that ExecuTorch's own does."""

import collections
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from executorch import exir
from executorch.backends.qualcomm.partition.utils import get_skip_decomp_table
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
from helpers import Fn, Together, block, export, rewritten
from torch import nn
from torch.fx.node import map_arg

from qnn_passes._passes.exported_programs import copy_program
from qnn_passes._passes.internals import aten_op, schema
from qnn_passes.backend import to_edge
from qnn_passes.backend.stock_passes import run_export_passes
from qnn_passes.capture.samples import Samples
from qnn_passes.quantization.algorithms import Algorithms
from qnn_passes.quantization.calibration import calibrate, convert

FORMS = [
    (block(), (1, 4, 3, 6, 6)),
    (nn.Sequential(nn.Conv1d(4, 4, 3), nn.SiLU(), nn.MaxPool1d(2), nn.ConvTranspose1d(4, 2, 2)), (2, 4, 9)),
    (nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True), (2, 3, 8)),
    (Fn(lambda ids, table: table(ids).topk(2)[1] + 1, nn.Embedding(5, 4)), torch.tensor([[1, 3]])),
    (lambda x: F.pad(F.interpolate(x, scale_factor=2.0), (1, 1), value=2.0).amax(1).squeeze(), (1, 2, 3, 3)),
]


def calls(edge):
    """Reshapes aside, as ExecuTorch copies before some and merges others."""
    found = collections.Counter()
    for node in edge.exported_program().graph.nodes:
        if (op := aten_op(node.target)) and not op.__name__.startswith(("view", "_clone")):
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"].shape)
            given = dict(zip([argument.name for argument in schema(op).arguments], args, strict=False)) | kwargs
            given = {name: value for name, value in given.items() if name != "dim_order"}
            found[str(node.target.__name__), repr(given)] += 1
    return found


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_same_calls_as_executorch(precision, monkeypatch):
    model = Together(FORMS)
    program = rewritten(export(model, *model.inputs), precision).program
    if precision != "fp16":
        samples = Samples.of([("forward", list(model.inputs))])
        program = convert(
            calibrate({"forward": program}, plain := Algorithms(samples, names=()), "SM8650"), plain, {}, id
        )["forward"]
    program = run_export_passes(program, QnnExecuTorchBackendType.kHtpBackend)
    config = replace(qnn_edge_config(), preserve_ops=get_skip_decomp_table())
    expected = calls(exir.to_edge(copy_program(program), compile_config=config))
    monkeypatch.delattr(to_edge.exir, "to_edge")
    assert calls(to_edge.to_edge(program, config)) == expected
