"""DecomposePad, in both dialects and under symbolic shapes."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from helpers import assert_right_and_whole, assert_same, compiled, export, ops
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qnn_passes
from qnn_passes import DecomposePad, QnnPassesError
from qnn_passes._passes.engine import trace
from qnn_passes._passes.rules.decompose.pad import STRATEGIES

aten = torch.ops.aten
VOLUME, AMOUNTS = (1, 3, 6, 8, 9), [2, 1, 1, 3, 1, 2]
MODES = ("reflect", "replicate", "circular")


def in_edge_dialect(function, keep, **options):
    config = EdgeCompileConfig(preserve_ops=[keep], _check_ir_validity=False)
    return to_edge(export(function, VOLUME, **options), compile_config=config)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: F.pad(x, AMOUNTS, "reflect"),
        nn.ReflectionPad3d(tuple(AMOUNTS)),
        lambda x: aten.reflection_pad3d(x, AMOUNTS),
    ],
)
def test_reflection_pad3d_becomes_index_select_and_cat(spelling):
    program, x = export(spelling, VOLUME), torch.randn(VOLUME)
    result = DecomposePad()(program.graph_module)
    assert result.modified
    assert sorted(op.split(".")[0] for op in ops(program)) == ["arange"] * 6 + ["cat"] * 3 + ["index_select"] * 6
    assert torch.equal(result.graph_module(x)[0], F.pad(x, AMOUNTS, "reflect"))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_edge_node_gets_edge_nodes(strategy):
    edge = in_edge_dialect(lambda x: aten.reflection_pad3d(x, AMOUNTS), aten.reflection_pad3d.default)
    assert ops(edge.exported_program()) == ["aten.reflection_pad3d.default"]
    program, x = edge.transform([DecomposePad(strategy)]).exported_program(), torch.randn(VOLUME)
    assert all(isinstance(node.target, EdgeOpOverload) for node in program.graph.nodes if node.op == "call_function")
    assert "aten.cat.default" in ops(program)
    assert torch.equal(program.module()(x), F.pad(x, AMOUNTS, "reflect"))


@st.composite
def paddings(draw):
    mode, count = draw(st.sampled_from([*MODES, "constant"])), draw(st.integers(1, 3))
    sizes = [draw(st.integers(3, 13)) for _ in range(count)]
    amounts = [
        draw(st.integers(-1, size - 3 if mode == "circular" else size - 1)) for size in sizes[::-1] for _ in range(2)
    ]
    return (*[2] * draw(st.integers(1, 2)), *sizes), amounts, mode


@settings(max_examples=150)
@given(paddings(), st.sampled_from(STRATEGIES), st.booleans())
def test_any_pad_is_exact(padding, strategy, quantized):
    shape, amounts, mode = padding
    program = export(lambda x: F.pad(x, amounts, mode, 7.5 if mode == "constant" else None), shape)
    assert_same(program, qnn_passes.rewrite(program, strategy=strategy, for_quantization=quantized), atol=0, rtol=0)


def test_new_nodes_have_their_own_values_and_the_old_provenance():
    program = export(nn.Sequential(nn.ReflectionPad3d(1), nn.ReflectionPad3d(1)), VOLUME)
    old = [node.meta for node in program.graph.nodes if node.op == "call_function"]
    DecomposePad()(program.graph_module)
    new = [node for node in program.graph.nodes if node.op == "call_function"]
    assert len({id(node.meta["val"]) for node in new}) == len(new)
    assert [node.meta["val"].shape[2:] for node in new if node.target is aten.cat.default][2] == (8, 10, 11)
    for key in ("stack_trace", "nn_module_stack"):
        assert (new[0].meta[key], new[-1].meta[key]) == (old[0][key], old[1][key])


def test_graph_with_no_pad_is_untouched():
    program = export(lambda x: (x.sin(), x.cos())[0], VOLUME)
    before = program.graph_module.code
    assert "cos" in before
    assert not DecomposePad()(program.graph_module).modified
    assert program.graph_module.code == before


def test_one_trace_for_each_signature(monkeypatch):
    program, traces, record = (
        export(lambda x: [F.pad(x + i, [1] * 6, "reflect") for i in range(20)], VOLUME),
        [],
        trace.record,
    )
    monkeypatch.setattr(trace, "record", lambda *args, **kwargs: traces.append(1) or record(*args, **kwargs))
    DecomposePad()(program.graph_module)
    assert (len(traces), ops(program).count("cat.default")) == (1, 60)


@pytest.mark.parametrize("amounts", [[0] * 6, [-1, 0, 0, 0, 0, 0]])
def test_result_is_never_a_view_of_the_input(amounts):
    module = export(lambda x: F.pad(x, amounts, "reflect").add_(1).view(-1), VOLUME).graph_module
    x = torch.zeros(VOLUME)
    assert DecomposePad()(module).graph_module(x)[0].min() == 1
    assert not x.any()


def test_pad_as_wide_as_its_dimension_is_a_clear_error():
    program = export(nn.ReflectionPad3d(1), VOLUME)
    pad = next(node for node in program.graph.nodes if node.op == "call_function")
    pad.update_arg(1, [1, 1, 1, 1, 6, 0])
    with pytest.raises(QnnPassesError, match=r"pad of 6 must be smaller than dimension 2 .* size 6"):
        DecomposePad()(program.graph_module)


@pytest.mark.parametrize(("crop", "rows"), [(1, [1, 2, 1, 2, 1]), (2, [2, 2, 2, 2])])
def test_circular_pad_at_the_end_wraps_what_a_crop_leaves_again(crop, rows):
    x = torch.randn(1, 2, 3, 4)
    module = export(lambda x: F.pad(x, (0, 0, -crop, 3), "circular"), x).graph_module
    (got,) = DecomposePad()(module).graph_module(x)
    assert torch.equal(got, x[:, :, rows])
    assert torch.equal(got, F.pad(x, (0, 0, -crop, 3), "circular"))


@pytest.mark.parametrize(("amounts", "left"), [((3, -1), 2), ((-3, 3), 0)])
def test_circular_pad_of_unwritten_memory_is_a_clear_error(amounts, left):
    program = export(lambda x: F.pad(x, amounts, "circular"), (1, 2, 3))
    with pytest.raises(QnnPassesError, match=rf"pad of 3 must be at most dimension 2 .* size {left} after its crop"):
        DecomposePad()(program.graph_module)


def test_unknown_strategy():
    with pytest.raises(QnnPassesError, match="Did you mean 'slice'"):
        DecomposePad("slices")


@pytest.mark.parametrize("strategy", ["auto", "index_select"])
@pytest.mark.parametrize("mode", MODES)
def test_symbolic_sizes(mode, strategy):
    shapes = (({3: torch.export.Dim("h", min=5, max=40), 4: torch.export.Dim("w", min=5, max=40)},),)
    program = export(lambda x: F.pad(x, AMOUNTS, mode) + F.pad(x.sin(), AMOUNTS, mode), VOLUME, dynamic_shapes=shapes)
    environment = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = len(environment.guards)
    rewritten = qnn_passes.rewrite(program, strategy=strategy)
    assert "pad.default" not in ops(rewritten)
    assert (len(environment.guards), rewritten.range_constraints) == (guards, program.range_constraints)
    queries = [node for node in rewritten.graph.nodes if isinstance(node.meta.get("val"), torch.SymInt)]
    assert all(node.users for node in queries)
    assert len({str(node.meta["val"]) for node in queries}) == len(queries)
    for height, width in [(5, 5), (8, 9), (7, 40), (40, 6)]:
        assert_same(program, rewritten, torch.randn(1, 3, 6, height, width), atol=0, rtol=0)


def test_lower_names_a_symbolic_dimension():
    program = export(nn.ReflectionPad3d(1), VOLUME, dynamic_shapes=({4: torch.export.Dim("w", min=4, max=40)},))
    with pytest.raises(QnnPassesError, match="dimension 4 of input input"):
        compiled(program)


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
@pytest.mark.parametrize("strategy", ["index_select", "slice", "aligned"])
def test_every_strategy_on_the_simulator(strategy, precision):
    forms = [(lambda x, mode=mode: F.pad(x, AMOUNTS, mode), VOLUME) for mode in MODES]
    between = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, padding=(2, 10), padding_mode="reflect"))
    assert_right_and_whole(
        [*forms, (between, (1, 3, 16, 16)), (nn.ReflectionPad1d(3), (1, 4, 32))], precision, strategy=strategy
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layer", [nn.ReflectionPad3d, nn.ReplicationPad3d, nn.CircularPad3d, nn.ZeroPad3d])
@pytest.mark.sweep
def test_sizes_that_derive_from_a_symbol(layer, strategy):
    shapes = ({3: torch.export.Dim("h", min=5, max=40), 4: 2 * torch.export.Dim("w", min=3, max=20) + 1},)
    model = nn.Sequential(
        nn.ReflectionPad3d(1), nn.ReplicationPad3d(1), nn.CircularPad3d(1), layer((2, -1, 1, 3, 0, 1))
    )
    program = export(model, VOLUME, dynamic_shapes=shapes)
    environment = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = len(environment.guards)
    rewritten = qnn_passes.rewrite(program, strategy=strategy)
    assert "pad.default" not in ops(rewritten)
    assert (len(environment.guards), rewritten.range_constraints) == (guards, program.range_constraints)
    queries = [node for node in rewritten.graph.nodes if isinstance(node.meta.get("val"), torch.SymInt)]
    assert all(node.users for node in queries)
    assert len({str(node.meta["val"]) for node in queries}) == len(queries)
    for height, width in [(5, 7), (40, 41)]:
        assert_same(program, rewritten, torch.randn(1, 3, 6, height, width), atol=0, rtol=0)
