"""The three routes, the arguments of `lower`, and what happens to operators that the HTP refuses."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from helpers import Fn, Together, assert_right_and_whole, export, simulator_errors
from torch import nn

import qnn_passes
from benchmarks import routes
from benchmarks.outcome import OPERATOR_TOLERANCE, error_of
from qnn_passes import QnnPassesError, lower
from qnn_passes._passes.qdq import encoding_of, is_quantize
from qnn_passes.lowering.options import SOCS, soc_name
from qnn_passes.targets import Simulator
from qnn_passes.targets.pte import Pte

VOLUME = (1, 4, 4, 8, 8)


def block():
    return nn.Sequential(nn.Conv3d(4, 4, 3, padding=1, padding_mode="replicate"), nn.GroupNorm(2, 4), nn.Tanh()).eval()


def assert_edge_is_right(edge, program, precision, delegates=("QnnBackend",)):
    pte, inputs = Pte(edge.to_executorch().buffer), program.example_inputs[0]
    assert (tuple(each.id for each in pte.plan.delegates), pte.cpu_kernels) == (delegates, [])
    assert error_of(Simulator().run(pte, inputs), [program.module()(*inputs).detach()]) <= OPERATOR_TOLERANCE[precision]


@pytest.mark.parametrize("precision", OPERATOR_TOLERANCE)
def test_to_edge_transform_and_lower(precision):
    program = export(block(), VOLUME)
    before = str(program)
    assert_edge_is_right(routes.our_edge(program, program.example_inputs[0], precision), program, precision)
    assert str(program) == before


@pytest.mark.parametrize("precision", OPERATOR_TOLERANCE)
def test_rewrite_then_stock(precision):
    program = export(block(), VOLUME)
    rewritten = qnn_passes.rewrite(program, for_quantization=precision != "fp16")
    assert_edge_is_right(routes.stock_edge(rewritten, program.example_inputs[0], precision), program, precision)


def test_rewrite_then_the_bare_stock_partitioner():
    program = export(nn.ReflectionPad3d(1), VOLUME)
    edge = to_edge_transform_and_lower(qnn_passes.rewrite(program), partitioner=[QnnPartitioner(routes.specs("fp16"))])
    assert_edge_is_right(edge, program, "fp16")


def test_beside_xnnpack():
    program = export(Fn(lambda x, net: net(x).sigmoid(), block()), VOLUME)
    ours = qnn_passes.Partitioner(routes.specs("fp16"), skip_node_op_set={"aten.sigmoid.default"})
    edge = to_edge_transform_and_lower(
        program, transform_passes=ours.edge_passes(), partitioner=[ours, XnnpackPartitioner()]
    )
    assert_edge_is_right(edge, program, "fp16", ("QnnBackend", "XnnpackBackend"))


def test_partitioner_without_its_passes_says_so():
    with pytest.raises(QnnPassesError, match="edge_passes"):
        to_edge_transform_and_lower(export(torch.sin, (2,)), partitioner=[qnn_passes.Partitioner(routes.specs("fp16"))])


def test_model_that_stock_quantized():
    program = export(nn.Sequential(nn.Conv3d(4, 4, 1), nn.ReplicationPad3d(1), nn.Conv3d(4, 4, 3)), VOLUME)
    lowered = lower(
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


def test_lower_changes_neither_the_model_nor_the_folder(tmp_path, monkeypatch, capfd):
    def stateful(x, norm, mask, calls):
        calls.add_(1)
        return (norm(x) + mask).softmax(0) * calls

    monkeypatch.chdir(tmp_path)
    model = Fn(
        stateful, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.tensor([[0], [-1e9], [0]]), torch.ones(1)
    )
    before = copy.deepcopy(model.state_dict())
    lower(model, torch.randn(3, 4), precision="16a8w").verify(locate_fault=False)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_calibration_sets_the_ranges():
    x = torch.linspace(-1, 1, 16)[None]
    narrow, wide = (
        lower(nn.ReLU(), x, precision="8a8w", calibration=each) for each in (None, ((x * k,) for k in (1, 4)))
    )
    assert [round(float(each.run(x * 4)[0].max())) for each in (narrow, wide)] == [1, 4]


def test_inputs_as_users_pass_them_and_save(tmp_path, capfd):
    conv, x = nn.Conv2d(3, 2, 1).eval(), torch.randn(1, 3, 4, 5)
    lowered = lower(conv, [x.to(memory_format=torch.channels_last)], soc=" sm8750", precision="FP16", verbose=True)
    assert "Qnn" in capfd.readouterr().err
    assert error_of(lowered.run(np.asfortranarray(x.numpy())), [conv(x).detach()]) < 0.01
    lowered.save(tmp_path / "a model.pte")
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("a model.pte", lowered.buffer)]
    with pytest.raises(QnnPassesError, match=r"must be float32\[1, 3, 4, 5\], not float64\[1, 3, 4, 5\]"):
        lowered.run(x.double())
    with pytest.raises(QnnPassesError, match="Cannot write"):
        lowered.save(tmp_path / "absent" / "model.pte")


def test_every_soc_in_any_case():
    assert [soc_name(each.lower()) for each in SOCS] == SOCS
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
            r"(?s)\Atorch.export cannot trace the model at .*test_lowering.py:\d+ .*torch.where[^\n]*\Z",
        ),
    ],
)
def test_bad_input_gets_one_clear_error(model, options, message):
    with pytest.raises(QnnPassesError, match=message):
        lower(model, (torch.randn(2, 4),), **options)


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_operator_kept_whole_and_then_refused_is_decomposed(precision):
    model = Together([(nn.Sequential(nn.Hardswish(), nn.ReLU()), VOLUME)])
    lowered = lower(model, model.inputs, precision=precision, rules=[])
    assert all("hardswish" not in each.op for each in lowered.report.cpu_ops)
    assert max(simulator_errors(model, lowered)) <= OPERATOR_TOLERANCE[precision]


def test_builder_that_raises_refuses_only_its_node():
    model = Together([(lambda x, w: F.conv2d(x.sin(), w), (1, 2, 4, 4), (2, 2, 1, 1))])
    lowered = lower(model, model.inputs, rules=[])
    assert [(each.op, each.reason[:24]) for each in lowered.report.cpu_ops] == [
        ("aten.convolution.default", "the stock builder raised")
    ]
    assert max(simulator_errors(model, lowered)) < 0.01


def test_missing_cpu_kernel_is_reported():
    lowered = lower(Fn(lambda x: x.sin().cumprod(1)), torch.randn(2, 3), rules=[])
    assert lowered.report.missing_kernels == ["aten::cumprod.out"]
    with pytest.raises(QnnPassesError, match="lacks: aten::cumprod"):
        lowered.run(torch.randn(2, 3))


def test_inputs_and_outputs_above_rank_5():
    assert_right_and_whole([(lambda x: x.softmax(1).permute(5, 3, 1, 0, 2, 4), (2, 4, 3, 2, 5, 6))])


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_mutable_buffer_keeps_its_initial_value(precision):
    model = Fn(lambda x, total: total.add_(x) * 2, torch.full((3,), 5.0))
    assert lower(model, torch.randn(3), precision=precision).verify(locate_fault=False).ok


def test_integer_scalars_and_borders():
    numbers = torch.randint(-3, 9, (2, 3, 2, 2, 2))
    assert_right_and_whole(
        [(lambda x: 10 + x, numbers[0, 0]), (lambda x: x * 3, numbers), (lambda x: x.argmax(1), (2, 4, 3, 2, 2, 2))]
    )


@pytest.mark.parametrize(("filled_before", "whole"), [(None, True), (3, True), (7, False)])
def test_cache_stays_on_the_htp_unless_it_holds_other_entries(filled_before, whole):
    def decode(row, position, cache):
        cache[:, position] = row
        return cache.index_select(1, position if whole else position + 4)

    model, row = Fn(decode, torch.zeros(2, 512, 64)), torch.randn(2, 1, 64)
    if filled_before:
        model(row, torch.tensor([filled_before]))
    lowered = lower(model, (row, torch.tensor([3])))
    assert lowered.verify(locate_fault=False).ok
    assert bool(Pte(lowered.buffer).plan.operators) != whole


def test_in_place_activation_of_an_input():
    model, x = nn.LeakyReLU(0.1, inplace=True), torch.randn(2, 3)
    lowered = lower(model, x.clone())
    assert lowered.report.fully_delegated
    assert error_of(lowered.run(x), [F.leaky_relu(x, 0.1)]) < 0.01
