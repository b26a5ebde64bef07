"""The Quantizer in a PT2E flow of the user's own."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.quantizer.quantizer import (
    ModuleQConfig,
    QnnQuantizer,
    QuantDtype,
    get_submodule_name_predicate,
)
from helpers import assert_edge_is_right, compiled, export
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import qnn_passes
from benchmarks import routes
from qnn_passes._passes import origin
from qnn_passes._passes.qdq import encoding_of, is_quantize

VOLUME = (1, 4, 4, 8, 8)


def test_model_that_stock_quantized():
    program = export(nn.Sequential(nn.Conv3d(4, 4, 1), nn.ReplicationPad3d(1), nn.Conv3d(4, 4, 3)), VOLUME)
    lowered = compiled(
        routes.quantized(program, program.example_inputs[0], "8a8w", QnnQuantizer).module(), program.example_inputs[0]
    )
    assert (lowered.report.precision, lowered.report.fully_delegated) == ("8a8w", True)
    assert lowered.verify(tolerance=0.03).ok


def test_quantizer_takes_a_module_that_writes_to_views():
    def overwrite(x):
        y = x * 2
        y[:, 1] = x[:, 0] * 9
        return y

    program = export(overwrite, (3, 4))
    assert_edge_is_right(routes.our_edge(program, program.example_inputs[0], "8a8w"), program, "8a8w")


def test_data_movement_adds_no_encoding():
    program = export(lambda x: F.pad(x.sigmoid(), [1, 2] * 3, "reflect").roll(2, 3).transpose(1, 4)[:, 1:], VOLUME)
    quantized = routes.quantized(program, program.example_inputs[0], "8a8w", qnn_passes.Quantizer)
    assert (
        len({encoding_of(node) for node in quantized.graph.nodes if is_quantize(node)}) == 2
    )  # the input's and the sigmoid's


def test_rules_see_the_precision_of_each_module():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.SiLU()), nn.Sequential(nn.Linear(4, 4), nn.SiLU()))
    quantizer = qnn_passes.Quantizer()
    quantizer.set_submodule_qconfig_list([(get_submodule_name_predicate("1.1"), ModuleQConfig(QuantDtype.use_16a8w))])
    graph = prepare_pt2e(export(model, (2, 4)).module(), quantizer).graph
    assert {origin.origin_of(node).module for node in graph.nodes if "silu_in_16_bits" in origin.rules_of(node)} == {
        "1.1"
    }


def for_training(model, x):
    quantizer = qnn_passes.Quantizer()
    quantizer.set_default_quant_config(QuantDtype.use_8a8w, is_qat=True)
    return prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer)


def twice(layer):
    return nn.Sequential(layer, nn.Tanh(), layer)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 2, 1)), (2, 4, 16)),
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.PReLU(4)).eval(), (2, 4, 5, 5)),
        (lambda: nn.Sequential(weight_norm(nn.Conv1d(4, 4, 3)), nn.Dropout(), twice(nn.Linear(14, 14))), (2, 4, 16)),
        (lambda: nn.Sequential(nn.Conv3d(4, 4, 2, groups=2), nn.GroupNorm(2, 4), nn.LayerNorm((7, 7))), VOLUME),
    ],
)
def test_training_reaches_every_parameter(make, shape):
    model, x = make(), torch.randn(shape)
    prepared = for_training(model, x)
    (prepared(x) * torch.randn(model(x).shape)).sum().backward()
    trained = {name for name, parameter in prepared.named_parameters() if parameter.grad is not None}
    assert len(trained) == len(list(model.parameters()))
    assert not [name for name, _ in prepared.named_buffers() if "_qnn_constant" in name]


@pytest.mark.sweep
def test_trained_model_lowers_whole():
    layers = nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 2, 1)
    prepared = for_training(nn.Sequential(*layers), x := torch.randn(2, 4, 16))
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    for _ in range(3):
        prepared(x).square().mean().backward()
        optimizer.step()
    lowered = compiled(move_exported_model_to_eval(convert_pt2e(prepared)), x)
    assert lowered.report.fully_delegated, str(lowered.report)
    assert lowered.verify(tolerance=0.05, locate_fault=False).ok
