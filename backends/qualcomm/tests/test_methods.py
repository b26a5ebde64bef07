"""Several methods and several shapes in one .pte."""

import collections
import copy
import json

import pytest
import torch
from helpers import Fn, compiled
from torch import nn

import qnn_passes
from benchmarks.outcome import error_of
from qnn_passes import QnnPassesError, lower
from qnn_passes._passes.qdq import is_quantize
from qnn_passes.runtime.pte import Pte


class Cached(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)
        self.register_buffer("cache", torch.zeros(16, width))
        self.eval()

    def forward(self, x, positions):
        self.cache.index_copy_(0, positions, self.layer(x))
        return self.cache.sum(0)

    def peek(self, gain):
        return self.cache * gain


def calls(width):
    return [
        ("prefill", (torch.randn(4, width), torch.arange(4))),
        *(("decode", (torch.randn(1, width) * 3, torch.tensor([position]))) for position in (4, 5)),
    ]


def scales(program):
    return {node.args[1:3] for node in program.graph.nodes if is_quantize(node)}


@pytest.mark.parametrize(("precision", "weight_bytes"), [("fp16", 2), ("16a8w", 1)])
def test_methods_share_weights_and_state(precision, weight_bytes, tmp_path):
    model, sequence = Cached(1024), calls(1024)
    lowered = compiled({"prefill": model, "decode": model}, dict(sequence), precision=precision, calibration=sequence)
    assert len(lowered.buffer) < 1.4 * weight_bytes * 1024**2
    assert lowered.methods == list(lowered.report.methods) == ["prefill", "decode"]
    assert lowered.report.fully_delegated
    with lowered.session() as session:
        for method, inputs in sequence:
            assert error_of(session.run(*inputs, method=method), [model(*inputs).detach()]) < 0.01
    verdict = lowered.verify(samples=sequence)
    assert verdict.ok and "unshared" in str(verdict)
    if precision != "fp16":
        prefill, decode = map(scales, lowered._evaluator.prepare(lowered.plan).programs.values())
        assert len(prefill & decode) >= len(prefill) - 1  # the sum follows no layer
    lowered.save(tmp_path / "shared.pte")
    with pytest.raises(QnnPassesError, match=r"share their weights.*share_weights=False"):
        qnn_passes.load(tmp_path / "shared.pte")


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_state_is_shared_by_tensor_and_not_by_name(precision, tmp_path):
    model, other, (_, write), gain = Cached(8), Cached(8), calls(8)[0], torch.ones(8)
    other.cache += 1
    wrapped = Fn(lambda gain, inner: inner.peek(gain), model)
    methods = {"write": model, "peek": model.peek, "wrapped": wrapped, "other": other}
    inputs = {"write": write, "peek": gain, "wrapped": gain, "other": write}
    compiled(methods, inputs, precision=precision, share_weights=False).save(tmp_path / "m.pte")
    with qnn_passes.load(tmp_path / "m.pte") as session, torch.no_grad():
        for name in ("peek", "write", "other", "peek", "wrapped"):
            given = write if name in ("write", "other") else (gain,)
            assert error_of(session.run(*given, method=name), [methods[name](*given)]) < 0.02, name
        with pytest.raises(QnnPassesError, match=r"fit peek and wrapped. Name one"):
            session.run(gain)
        with pytest.raises(QnnPassesError, match="Did you mean 'peek'"):
            session.run(gain, method="peak")


def test_chip_that_cannot_share_says_what_that_costs(tmp_path):
    model, inputs = Cached(8), dict(calls(8))
    lowered = lower({"prefill": model, "decode": model}, inputs, soc="SM8450")
    assert "SM8450 cannot share weights" in str(lowered.report)
    assert not lowered.verify(method="decode").notes
    assert lowered.estimate(method="decode").method == "decode"
    assert json.loads(lowered.report.to_json())["methods"]["decode"]["fully_delegated"]
    again = compiled({"prefill": model, "decode": model}, inputs, plan=lowered.plan.to_json())
    assert again.plan == lowered.plan
    lowered.save_html(tmp_path / "page.html")
    assert "decode" in (tmp_path / "page.html").read_text()


def test_methods_with_unequal_delegates():
    layer = nn.Linear(8, 8)
    methods = {"whole": layer, "split": Fn(lambda x, layer: layer(layer(x).sin()), layer)}
    lowered = compiled(methods, dict.fromkeys(methods, torch.randn(2, 8)), keep_on_cpu="sin")
    assert "as many delegates" in str(lowered.report)
    assert lowered.verify().ok


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_shapes(precision):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU()).eval()
    x, longer, longest = (torch.randn(1, length, 1024) for length in (4, 16, 32))
    options = {"precision": precision, "calibration": [x, longest, longer, longest * 1.1]}
    lowered = compiled(model, x, shapes=[longer, (1, 32, 1024), "1x4x1024"], **options)
    assert lowered.methods == ["forward", "forward_1", "forward_2"]
    assert len(lowered.buffer) < 1.3 * 1024**2 * (2 if precision == "fp16" else 1)
    for sample in (longest, x):
        assert error_of([lowered(sample)], [model(sample).detach()]) < 0.02
    with pytest.raises(QnnPassesError, match=r"(?s)not compiled for float32\[1, 5, 1024\].*forward_2: float32\[1, 32"):
        lowered.run(torch.randn(1, 5, 1024))


def test_symbolic_program_is_compiled_at_the_shapes_named():
    sizes = {"input": {0: torch.export.Dim("rows")}}
    program = torch.export.export(copy.deepcopy(nn.Linear(4, 4)), (torch.randn(3, 4),), dynamic_shapes=sizes)
    with pytest.raises(QnnPassesError, match=r"shapes=\[...\]"):
        compiled(program)
    assert qnn_passes.check(program, shapes=["7x4"]).methods.keys() == {"forward", "forward_1"}


def test_argument_of_the_model_that_is_called_method():
    class Model(nn.Module):
        def forward(self, x, method):
            return x.sin() if method == 2 else x

    lowered = compiled(Model(), {"x": torch.ones(2), "method": 2})
    assert error_of(lowered.run(x=torch.ones(2), method=2), [torch.ones(2).sin()]) < 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": {"a b": nn.ReLU()}}, "A method's name has"),
        ({"model": {"a": nn.ReLU(), "b": nn.ReLU()}}, "maps each of them to its inputs: a, b"),
        ({"shapes": ["2x3"]}, "does not fit the example"),
        ({"shapes": ["wide"]}, "not a shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(QnnPassesError, match=message):
        compiled(**{"model": nn.ReLU(), "inputs": (torch.ones(2),), **arguments})


@pytest.mark.sweep
def test_more_methods_than_one_context_holds():
    lowered = compiled(nn.Linear(8, 8), torch.ones(1, 8), shapes=[(rows, 8) for rows in range(2, 67)])
    pte = Pte(lowered.buffer)
    assert pte.shares_weights
    assert sorted(collections.Counter(pte.of(name).contexts[0] for name in pte.methods).values()) == [2, 64]
