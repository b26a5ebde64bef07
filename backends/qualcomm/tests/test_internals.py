"""The private names of torch and ExecuTorch that the package leans on, and the table of ranks against the compiler."""

import re
from pathlib import Path

import pytest
import torch
from executorch.backends.qualcomm.quantizer.quant_recipe import QuantGranularity, QuantRecipe
from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
from executorch.exir.dialects._ops import ops as exir_ops
from helpers import Together, assert_right_and_whole, compiled
from torchao.quantization.pt2e import MinMaxObserver

import qnn_passes
from qnn_passes import internals as stock
from qnn_passes._passes import internals
from qnn_passes._passes.ops import DIVIDE_INTEGERS, ELEMENTWISE, STOP_AT_RANK_4

aten = torch.ops.aten
RANK_5 = (2, 3, 4, 5, 6)


def test_operators_and_decompositions():
    assert internals.aten_op(exir_ops.edge.aten.sin.default) is aten.sin.default
    assert internals.is_cpp_composite(aten.selu.default)
    assert not internals.is_composite(aten.sin.default)
    assert [function.__module__ for function in internals.python_decompositions(aten.reflection_pad3d.default)] == [
        "torch._decomp.decompositions"
    ]
    assert internals.call_composite(aten.selu.default, torch.ones(1)).item() == pytest.approx(1.0507, abs=1e-4)
    assert "linspace" in internals.aten_names()


def test_stock_registries():
    assert stock.BUILDERS["aten.constant_pad_nd.default"].__name__ == "Pad"
    assert {chip.name: int(info.htp_info.htp_arch) for chip, info in stock.SOC_INFO.items()}["SM8650"] == 75


def test_builders_get_an_indexed_signature():
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    plain = dict(program.graph_signature.inputs_to_parameters)
    signature = stock.index_signature(program).graph_signature
    assert signature.inputs_to_parameters is signature.inputs_to_parameters
    assert signature.inputs_to_parameters == plain
    del signature.input_specs[0]
    assert list(signature.inputs_to_parameters) == ["p_bias"]


@pytest.mark.parametrize("is_qat", [False, True])
def test_recipe_says_whether_it_is_for_training(is_qat):
    recipe = QuantRecipe(QuantDtype.use_8a8w, is_qat, MinMaxObserver, QuantGranularity.PER_TENSOR)
    recipe.initialize_default_strategy_ops([aten.sin.default])
    assert stock.recipe_is_for_training(recipe) == is_qat


def test_lazy_module_runs_its_latest_graph():
    module = stock.lazy_module(torch.fx.symbolic_trace(lambda x: torch.sin(x)))
    module.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
    module.recompile()
    assert module(torch.zeros(1)).item() == 1


def test_private_modules_are_imported_in_two_files_only():
    package = Path(qnn_passes.__file__).parent
    private = re.compile(r"^\s*(from|import) (torch|executorch)[\w.]*\._", re.MULTILINE)
    files = [
        file
        for file in package.rglob("*.py")
        if "tests" not in file.relative_to(package).parts and private.search(file.read_text())
    ]
    assert {file.name for file in files} == {"internals.py"}


def at_rank_5(op):
    """A form that calls the operator on fitting operands."""
    x, flags = torch.randint(1, 9, RANK_5) / 4 + 0.125, torch.rand(RANK_5) > 0.5
    name, arguments = op.__name__.split(".")[0], internals.schema(op).arguments
    fixed = {
        **dict.fromkeys(["argmax", "argmin", "cumsum", "log_softmax"], (-1,)),
        **dict.fromkeys(["layer_norm", "rms_norm"], ([6],)),
        "group_norm": (3,),
        "clamp": (0.5, 1.0),
    }
    if name.startswith(("bitwise", "logical")):
        return op, *[flags] * len(arguments)
    if name == "_to_copy":
        return lambda mask: op(mask, dtype=torch.float32) * 2, flags
    if name == "where":
        return op, flags, x, -x
    if name in fixed or len(arguments) == 1 or arguments[1].has_default_value():
        return lambda y: op(y, *fixed.get(name, ())), x
    return (op, x, x.flip(0)) if "Tensor" in str(arguments[1].type) else (lambda y: op(y, 1.5), x)


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
@pytest.mark.rule_off
def test_operators_outside_the_table_take_rank_5(precision):
    rewritten = set() if precision == "fp16" else {aten.pow.Tensor_Tensor}  # into log and exp, at any rank
    ops = sorted(ELEMENTWISE - STOP_AT_RANK_4 - rewritten - {DIVIDE_INTEGERS}, key=str)
    assert_right_and_whole(list(map(at_rank_5, ops)), precision, skip="rank,vanishing_power")


@pytest.mark.rule_off
def test_operators_in_the_table_stop_at_rank_4():
    only_in_the_compiler = {aten.sign.default, aten._to_copy.default}  # the partitioner takes them
    listed = sorted(STOP_AT_RANK_4 - only_in_the_compiler, key=str)
    models = {
        "fp16": Together(list(map(at_rank_5, listed))),
        "8a8w": Together([at_rank_5(op) for op in listed if op in ELEMENTWISE]),
    }
    reports = [
        qnn_passes.check(model, model.inputs, precision=precision, rules=[]) for precision, model in models.items()
    ]
    refused = {cpu_op.origin.op for report in reports for cpu_op in report.cpu_ops}
    decomposed_instead = {
        str(op) for op in (aten.hardsigmoid.default, aten.hardswish.default, aten.rms_norm.default, aten.elu.default)
    }
    assert set(map(str, listed)) - refused <= decomposed_instead
    for op in only_in_the_compiler:
        model = Together([at_rank_5(op)])
        with pytest.raises(qnn_passes.QnnPassesError, match="The compiler failed"):
            compiled(model, model.inputs, rules=[], locate_fault=False)
