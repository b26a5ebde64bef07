"""The rule engine: choosing rules, leaving the caller's program alone, control flow, constants and Q/DQ."""

import io

import helpers
import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from helpers import Fn, assert_same, export, ops
from torch import nn

import qnn_passes
from benchmarks import routes
from qnn_passes import QnnPassesError, rewrite
from qnn_passes._passes.engine.driver import ENDLESS, Phase, Schedule
from qnn_passes._passes.engine.rule import Kind, Rule
from qnn_passes._passes.hardware import Hardware
from qnn_passes._passes.phases import select
from qnn_passes._passes.plan import Plan
from qnn_passes._passes.qdq import encoding_of, is_quantize
from qnn_passes._passes.rewriting import rewrite_program

aten = torch.ops.aten
VOLUME = (1, 4, 4, 8, 8)


def network():
    return nn.Sequential(
        nn.ReflectionPad3d(1), nn.Conv3d(4, 4, 3), nn.BatchNorm3d(4), nn.ReLU(True), nn.InstanceNorm3d(4)
    )


def test_rewrite_leaves_its_argument_alone_and_shares_weights():
    program = export(nn.Sequential(nn.ReflectionPad3d(1), nn.Conv3d(4, 4, 3), nn.ReLU(True)), VOLUME)
    before = str(program), [dict(node.meta) for node in program.graph.nodes]
    rewritten = rewrite(program)
    assert (str(program), [dict(node.meta) for node in program.graph.nodes]) == before
    assert rewritten.state_dict["1.weight"] is program.state_dict["1.weight"]
    assert_same(program, rewritten)


def test_rewriting_twice_changes_nothing():
    once = rewrite(export(network(), VOLUME))
    assert rewrite(once).graph_module.code == once.graph_module.code


def test_program_that_stock_handles_comes_back_as_it_was():
    program = export(
        Fn(lambda x, conv: (conv(x).relu_().transpose(1, 2).flatten(1), x.cos())[0], nn.Conv2d(4, 4, 3)), (1, 4, 8, 8)
    )
    assert rewrite(program).graph_module.code == program.graph_module.code


def test_rewritten_program_can_be_saved():
    rewritten, file = rewrite(export(network(), VOLUME)), io.BytesIO()
    torch.export.save(rewritten, file)
    assert_same(rewritten, torch.export.load(io.BytesIO(file.getvalue())))


def test_branches_that_stay_are_rewritten_too():
    def branches(x):
        return torch.cond(
            x.sum() > 0, lambda x: F.pad(x, [1] * 6, "reflect"), lambda x: F.pad(x, [1] * 6, "replicate"), (x,)
        )

    program = export(branches, VOLUME)
    rewritten = rewrite(program, skip="control_flow")
    assert "pad.default" in ops(program.graph_module.true_graph_0)
    assert ["pad.default" in ops(body) for body in rewritten.graph_module.children()] == [False, False]
    for sign in (1, -1):
        assert_same(program, rewritten, sign * torch.rand(VOLUME))


def test_writes_through_views_survive():
    def overwrite(x):
        y = x * 2
        y[:, 1] = 5
        y.transpose(0, 1)[2].add_(1)
        return F.selu(y)

    program = export(overwrite, (3, 4))
    assert_same(program, rewrite(program))


def test_constants_fold_up_to_a_limit():
    def spread(x, row):
        large = (row.exp() * 2).expand(2048, 2048).flip(1)
        return x + large, x + large.amax(0)

    program = export(Fn(spread, torch.rand(2048)), (1, 2048))
    rewritten = rewrite(program)
    assert not {"exp.default", "amax.default"} & set(ops(rewritten))
    assert [tensor.numel() for tensor in rewritten.state_dict.values()] == [2048, 2048]
    assert_same(program, rewritten)


def test_mutable_buffers_are_not_folded():
    def count(x, total):
        result = F.selu(x) + total.exp()
        total.add_(1)
        return result

    module, x = rewrite(export(Fn(count, torch.zeros(2)), (2,))).module(), torch.zeros(2)
    torch.testing.assert_close(module(x) * torch.e, module(x))


def test_random_numbers_are_not_folded():
    assert "randn.default" in ops(rewrite(export(lambda x: F.selu(x) + torch.randn(3), (3,))))


def quantized_by_stock(function, shape):
    program = export(function, shape)
    return routes.quantized(program, program.example_inputs[0], "8a8w", QnnQuantizer)


def test_data_movement_on_a_quantized_graph_keeps_the_encoding():
    program = quantized_by_stock(nn.ReplicationPad3d(1), VOLUME)
    rewritten = rewrite(program)
    moves = [node for node in rewritten.graph.nodes if node.target in (aten.slice.Tensor, aten.cat.default)]
    assert moves
    assert all(is_quantize(user) for node in moves for user in node.users)
    assert len({encoding_of(node) for node in rewritten.graph.nodes if is_quantize(node)}) == 1
    assert_same(program, rewritten, atol=0, rtol=0)


def test_arithmetic_on_a_quantized_graph_declines_with_a_reason():
    result = helpers.rewritten(quantized_by_stock(nn.InstanceNorm3d(4), VOLUME))
    assert "instance_norm.default" in ops(result.program)
    assert [reason[:30] for reason in result.journal.declined.values()] == ["the graph is already quantized"]


@torch.library.custom_op("tests::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x / 2, x + torch.tensor([1.0, 2.0])


halves.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


def test_own_rule_with_two_outputs_and_a_tensor_constant():
    @qnn_passes.rule(torch.ops.tests.halves)
    def plain_halves(x):
        return x / 2, x + torch.tensor([1.0, 2.0])

    program = export(lambda x: torch.mul(*halves(x)), (3, 2))
    rewritten = rewrite(program, extra_rules=[plain_halves])
    assert ops(rewritten) == ["div.Tensor", "add.Tensor", "mul.Tensor"]
    assert_same(program, rewritten)
    assert "halves.default" in ops(rewrite(program)), "the rule was for one call"


def test_own_rule_of_the_wrong_shape_is_a_clear_error():
    with pytest.raises(QnnPassesError, match=r"returns shape \(2,\), not \(3, 2\)"):
        rewrite(export(torch.sin, (3, 2)), extra_rules=[qnn_passes.rule(aten.sin)(lambda x: x[0])])


def test_rules_that_undo_each_other_end_and_are_named():
    sine = qnn_passes.rule(aten.sin)(lambda x: (x - torch.pi / 2).cos())
    cosine = qnn_passes.rule(aten.cos)(lambda x: (x + torch.pi / 2).sin())
    program = export(torch.sin, (3, 2))
    result = rewrite_program(program, select(extra=[sine, cosine]), Plan(), Hardware())
    assert ENDLESS in result.journal.declined.values()
    assert_same(program, result.program)


def test_rule_past_its_size_limit_declines_at_once():
    result = helpers.rewritten(export(lambda x: torch.fft.rfft(x).abs(), (1, 100_000)))
    assert any("the limit is 16,777,216" in reason for reason in result.journal.declined.values())


@pytest.mark.parametrize(("precision", "quantized"), [("fp16", False), ("fp16a8w", False), ("16a4w", True)])
def test_own_rule_sees_the_precision_and_the_chip(precision, quantized):
    seen = set()

    @qnn_passes.rule(aten.sin, when=lambda call: not seen.add((call.precision, call.soc)))
    def cosine(x, *, quantized):
        seen.add(quantized)
        return (x - torch.pi / 2).cos()

    qnn_passes.check(Fn(torch.sin), torch.randn(2, 3), "sm8550", precision, extra_rules=[cosine])
    assert seen == {(precision, "SM8550"), quantized}


def test_each_node_has_its_own_precision():
    program = export(lambda x: (x.cumsum(1), x.sin().cumsum(1)), (2, 8))
    result = rewrite_program(program, select(), Plan("16a8w", {"cumsum_1": "8a8w"}), Hardware())
    assert [(rule, origin.node) for rule, origin in result.journal.fired] == [("quantized_cumulative_sum", "cumsum_1")]


@pytest.mark.usefixtures("no_qat_folding")
def test_optional_rule_that_declines_loses_nothing():
    """Folding a batch norm needs new ranges. Stock is right with the default eps, so it gets the node."""
    program = quantized_by_stock(Fn(lambda x, norm: norm(x.sin()), nn.BatchNorm2d(4)), (1, 4, 8, 8))
    assert qnn_passes.check(program).fully_delegated


@pytest.mark.parametrize("kind", [Kind.CANONICAL, Kind.TUNING])
def test_optional_rule_that_raises_is_reported(kind):
    broken = Rule("broken", "", kind, lambda x: x.no_such_method(), frozenset([torch.ops.aten.sin.default]))
    result = rewrite_program(export(torch.sin, (2,)), Schedule([Phase("", [broken])]), Plan(), Hardware())
    assert ["AttributeError" in reason for reason in result.journal.declined.values()] == [True]


@pytest.mark.parametrize(("precisions", "count"), [({}, 1), ({"sin_1": "8a8w"}, 2)])
def test_repeats_are_shared_only_in_one_precision(precisions, count):
    program, plan = export(lambda x: x.sin() * 2 + x.sin(), (2,)), Plan(precisions=precisions)
    assert ops(rewrite_program(program, select(), plan, Hardware()).program).count("sin.default") == count
