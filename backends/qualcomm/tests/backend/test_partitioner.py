"""The routes through ExecuTorch's own calls, and what happens to operators that the HTP refuses."""

import pytest
import torch
import torch.nn.functional as F
from case_table import ROWS
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from helpers import (
    Fn,
    Together,
    assert_edge_is_right,
    assert_right_and_whole,
    block,
    compiled,
    export,
    simulator_errors,
)
from torch import nn, tensor

import qnn_passes
from benchmarks import routes
from benchmarks.outcome import OPERATOR_TOLERANCE
from qnn_passes import QnnPassesError
from qnn_passes.backend.partitions import partition_graph
from qnn_passes.runtime import Simulator
from qnn_passes.runtime.pte import Pte
from qnn_passes.runtime.session import Session

VOLUME = (1, 4, 4, 8, 8)


@pytest.mark.parametrize("precision", OPERATOR_TOLERANCE)
def test_to_edge_transform_and_lower(precision):
    program = export(block(), VOLUME)
    before = str(program)
    assert_edge_is_right(routes.our_edge(program, program.example_inputs[0], precision), program, precision)
    assert str(program) == before


def test_rounded_norm_and_router_on_the_stock_route():
    def routed(x, norm, router):
        return norm(x).gather(1, router(x).topk(2)[1])

    router = nn.Linear(64, 4)
    router.bias.data = tensor([-3.0, 9, 3, -9])
    program = export(Fn(routed, nn.RMSNorm(64, 1e-5), router), (8, 64))
    assert_edge_is_right(routes.our_edge(program, program.example_inputs[0], "8a8w"), program, "8a8w")


@pytest.mark.parametrize("precision", ["fp16", *(pytest.param(p, marks=pytest.mark.sweep) for p in ("16a8w", "8a8w"))])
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


def test_operator_that_xnnpack_has_decomposed_still_runs():
    program = export(nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3)), (1, 3, 8, 8))
    ours, inputs = qnn_passes.Partitioner(routes.specs("fp16")), program.example_inputs[0]
    edge = to_edge_transform_and_lower(program, ours.edge_passes(), [ours, XnnpackPartitioner()])
    (got,) = Simulator().run(Pte(edge.to_executorch().buffer), inputs)
    torch.testing.assert_close(got, program.module()(*inputs), atol=0.01, rtol=0.01)


def test_partitioner_without_its_passes_says_so():
    with pytest.raises(QnnPassesError, match="edge_passes"):
        to_edge_transform_and_lower(export(torch.sin, (2,)), partitioner=[qnn_passes.Partitioner(routes.specs("fp16"))])


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_operator_kept_whole_and_then_refused_is_decomposed(precision):
    model = Together([(nn.Sequential(nn.Hardswish(), nn.ReLU()), VOLUME)])
    lowered = compiled(model, model.inputs, precision=precision, rules=[])
    assert all("hardswish" not in cpu_op.op for cpu_op in lowered.report.cpu_ops)
    assert max(simulator_errors(model, lowered)) <= OPERATOR_TOLERANCE[precision]


def test_builder_that_raises_refuses_only_its_node():
    model = Together([(lambda x, w: F.conv2d(x.sin(), w), (1, 2, 4, 4), (2, 2, 1, 1))])
    lowered = compiled(model, model.inputs, rules=[])
    assert [(cpu_op.op, cpu_op.reason[:24]) for cpu_op in lowered.report.cpu_ops] == [
        ("aten.convolution.default", "the stock builder raised")
    ]
    assert max(simulator_errors(model, lowered)) < 0.01


def test_missing_cpu_kernel_is_reported():
    lowered = compiled(Fn(lambda x: x.sin().cumprod(1)), torch.randn(2, 3), rules=[])
    assert lowered.report.missing_kernels == ["aten::cumprod.out"]
    with pytest.raises(QnnPassesError, match="lacks: aten::cumprod"):
        lowered.run(torch.randn(2, 3))


def test_inputs_and_outputs_above_rank_5():
    assert_right_and_whole([(lambda x: x.softmax(1).permute(5, 3, 1, 0, 2, 4), (2, 4, 3, 2, 5, 6))])


def test_integer_scalars_and_borders():
    numbers = torch.randint(-3, 9, (2, 3, 2, 2, 2))
    assert_right_and_whole(
        [(lambda x: 10 + x, numbers[0, 0]), (lambda x: x * 3, numbers), (lambda x: x.argmax(1), (2, 4, 3, 2, 2, 2))]
    )


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_indices_with_executorchs_default_checks(precision):
    ids = tensor([[0, 3, 1], [2, 2, 0]])
    model = Together(
        [
            (nn.Embedding(5, 4), ids),
            (Fn(lambda i, table: table(i + tensor([1, 0, 1])), nn.Embedding(5, 4)), ids),
            (lambda x, i: x.gather(1, i), (2, 4), ids),
            (lambda x: x.scatter(1, tensor([[1], [2]]), x[:, :1] * 2), (2, 4)),
            (lambda x: (x.argmax(1), x.gather(1, x.topk(2)[1])), torch.arange(8.0).view(2, 4)),
            (lambda i: (i // 2, i.sum(1), i.cumsum(1)), ids),
        ]
    )
    program = export(model, *model.inputs)
    assert_edge_is_right(routes.our_edge(program, model.inputs, precision), program, precision)


def test_case_table_with_executorchs_default_checks():
    rows = ["indexing and assignment", "scatter_add, index_add", "sort, topk, median, cummax", "masks and logic"]
    model = Together([form for row in rows for form in ROWS[row]()])
    program = export(model, *model.inputs)
    assert_edge_is_right(routes.our_edge(program, model.inputs, "fp16"), program, "fp16")


def test_fewest_delegates_around_what_is_refused():
    def two_branches(x):
        return x.sin().lgamma().cos() + x.tanh().lgamma().relu() + x.abs()

    graph = export(two_branches, (2,)).graph
    partitions = partition_graph(graph, {node for node in graph.nodes if "lgamma" in node.name})
    assert [[node.name for node in partition.nodes] for partition in partitions] == [
        ["sin", "tanh"],
        ["cos", "relu", "add", "abs_1", "add_1"],
    ]


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_state_starts_as_in_the_model_and_an_input_may_be_written_to(precision):
    def step(x, total, last):
        result = total.add_(x.add_(1)) * 0.5 + last
        last.copy_(x)
        return result

    model, x = Fn(step, torch.tensor([5.0, -9, 0]), torch.tensor([3.0, -3, 0])), torch.tensor([-2.0, 1, 0])
    program = routes.quantized(export(model, x), (x.clone(),), precision, qnn_passes.Quantizer)
    partitioner = qnn_passes.Partitioner(routes.specs(precision))
    edge = to_edge_transform_and_lower(program, transform_passes=partitioner.edge_passes(), partitioner=[partitioner])
    with Session.of(Pte(edge.to_executorch().buffer)) as session:
        module = program.module()
        for _ in range(2):
            want = module(written := x.clone())
            torch.testing.assert_close(list(session.run(x)), [written, want], atol=0.02, rtol=0)
