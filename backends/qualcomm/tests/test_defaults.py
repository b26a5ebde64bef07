"""What a plain `lower` promises: the file that it returns is the one that was judged, and it is right."""

import inspect
import json
import logging

import pytest
import torch
from helpers import Fn, compiled
from torch import nn

import qnn_passes
from qnn_passes import QnnPassesError, lower, pipeline
from qnn_passes.config import Config

ONES = torch.ones(3)


@qnn_passes.rule(torch.ops.aten.tanh, when=lambda call: call.x.shape[0] == 5)
def wrong_at_five_rows(x):
    return x.sigmoid()


def accumulator():
    return Fn(lambda x, total: total.add_(x) * 2, torch.zeros(3))


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "8a8w"},
        {"precision": "auto"},
        {"precision": {"0": "16a8w"}, "verify": False},
        {"output_format": "uint8"},
    ],
)
def test_integers_need_calibration(options):
    with pytest.raises(QnnPassesError, match="need `calibration`"):
        lower(nn.Sequential(nn.Tanh()), ONES, **options)


def test_each_method_needs_calibration_and_a_shape_borrows_it():
    with pytest.raises(QnnPassesError, match="for the method b"):
        lower({"a": nn.Tanh(), "b": nn.Tanh()}, {"a": ONES, "b": ONES[:2]}, precision="8a8w", calibration=[ONES])
    lowered = lower(nn.ReLU(), ONES, precision="8a8w", shapes=["2"], calibration=[ONES * 9])
    assert lowered(ONES[:2] * 8).tolist() == pytest.approx([8, 8], abs=0.1)


def test_each_architecture_in_the_file_is_judged():
    """Infinity passes through a clamp on HTP v81, and not on v75."""
    model, x = Fn(lambda x: x.clamp(max=7) + 1), torch.tensor([0.0, torch.inf])
    options = {"repair": False, "locate_fault": False, "skip": "infinite_operand"}
    assert lower(model, x, "SM8650", **options).verdict.socs == ["SM8650"]
    with pytest.raises(QnnPassesError, match="WRONG") as raised:
        lower(model, x, ["SM8650", "SM8850"], **options)
    assert (raised.value.nearest.verdict.soc, raised.value.nearest.verdict.socs) == ("SM8850", ["SM8650", "SM8850"])
    assert lower(model, x, ["SM8650", "SM8850"], repair=False).verdict.ok


@pytest.mark.parametrize("function", [lambda x: (x * x).clamp(max=7), lambda x: 1 / (x * x) + 1])
def test_overflow_that_the_simulator_hides_is_wrong(function):
    model, x = Fn(function), torch.tensor([1.0, 300])
    with pytest.raises(QnnPassesError, match=r"(?s)fp16 overflow in aten.mul.Tensor.*reaches 9e.04") as raised:
        lower(model, x, skip="scale_into_range", repair=False, locate_fault=False)
    torch.testing.assert_close(raised.value.nearest(x), model(x), atol=0.01, rtol=0)
    assert lower(model, x, repair=False).verdict.ok


def test_overflow_that_a_select_drops_is_harmless():
    model = Fn(lambda x: torch.where(x < 9, x * x, x))
    assert lower(model, torch.tensor([1.0, 300]), skip="scale_into_range", repair=False).verdict.ok


def test_format_that_clips_the_example_is_named():
    with pytest.raises(QnnPassesError, match="input 0 reaches from -3 to 3, and its format from 0 to 1") as raised:
        lower(nn.Tanh(), torch.linspace(-3, 3, 8), input_format="uint8,scale=1/255")
    assert raised.value.nearest.plan.repairs == ()


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_output_format_covers_state_that_grows(precision):
    lowered = lower(accumulator(), ONES, precision=precision, calibration=[ONES] * 8, output_format="uint8")
    assert len(lowered.verdict.losses) == 9
    for target in ("simulator", "reference"):
        with lowered.session(target) as session:
            assert [float(session.run(ONES)[0][0]) for _ in range(8)] == pytest.approx(range(2, 17, 2), abs=0.1)
            session.reset()
            assert float(session.run(ONES)[0][0]) == pytest.approx(2, abs=0.1)


def test_state_that_goes_wrong_in_the_second_call_is_found():
    with pytest.raises(QnnPassesError, match=r"sample 1 \(counted from 0\)"):
        lower(accumulator(), ONES, output_format="uint8,scale=1/100")


def test_samples_that_reach_one_shape_leave_no_other_unjudged():
    x, options = torch.randn(2, 4), {"shapes": ["5x4"], "extra_rules": [wrong_at_five_rows], "locate_fault": False}
    with pytest.raises(QnnPassesError, match="method forward_1") as raised:
        lower(nn.Tanh(), x, samples=[x, -x], repair=False, **options)
    assert not raised.value.nearest.verify(samples=[x], locate_fault=False).ok
    assert raised.value.nearest.verify(x).methods == ["forward"]


def test_repair_reaches_each_method_and_nothing_is_compiled_after_its_verdict(monkeypatch):
    events, compile_job, verdict = [], pipeline.compile_job, pipeline.Judge.verdict
    monkeypatch.setattr(pipeline, "compile_job", lambda job: events.append(compile_job(job)) or events[-1])
    monkeypatch.setattr(pipeline.Judge, "verdict", lambda *given: events.append(given[1].pte) or verdict(*given))
    methods, x = {"right": nn.Tanh(), "wrong": nn.SELU()}, torch.rand(2, 8) * 4
    lowered = lower(methods, dict.fromkeys(methods, x), skip="scaled_elu", input_format="uint16,scale=1/8000")
    assert [len(report.repairs) for report in lowered.report.methods.values()] == [0, 1]
    assert events[-2].buffer == events[-1].buffer == lowered.buffer


def test_search_and_tuning_combine_with_shapes_chips_contexts_and_formats():
    model, samples = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8)), list(torch.randn(8, 2, 16))
    options = {"shapes": ["5x16"], "contexts": 2, "output_format": "uint16", "share_weights": False, "tune": True}
    lowered = lower(model, samples[0], "SM8650,SM8750", "auto", calibration=samples, metric="cosine", **options)
    verdict, (chosen,) = lowered.verdict, (plan for plan in lowered.report.tried if plan.chosen)
    assert (verdict.ok, verdict.methods, verdict.socs) == (True, ["forward", "forward_1"], ["SM8650", "SM8750"])
    assert (lowered.report.fully_delegated, lowered.report.delegates) == (True, 2)
    assert chosen.cycles == sum(lowered.estimate(method=name).cycles for name in lowered.methods)


def test_plan_holds_what_calibration_widened(monkeypatch):
    model, x = Fn(lambda x: torch.cat([x.abs() * 160, x.sigmoid()], 1)), torch.randn(1, 4, 50)
    first, runs, calibrate = compiled(model, x, precision="8a8w"), [], pipeline.calibrate
    assert first.plan.precisions["cat"].activation_bits != 8
    monkeypatch.setattr(pipeline, "calibrate", lambda *given, **more: runs.append(1) or calibrate(*given, **more))
    again = compiled(model, x, plan=first.plan.to_json())
    assert (again.plan, runs) == (first.plan, [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared_buffer": "false"}, "shared_buffer: .* valid boolean, not 'false'"),
        ({"contexts": 1.5}, "contexts: .* valid integer"),
        ({"skip": 3}, "skip: .* valid list"),
        ({"vtcm_mb": True}, "vtcm_mb: .* valid integer"),
    ],
)
def test_field_of_the_wrong_type_is_refused_as_an_argument_and_in_a_plan(options, message):
    with pytest.raises(QnnPassesError, match=message):
        lower(nn.Tanh(), ONES, **options)
    with pytest.raises(QnnPassesError, match=f"not a whole plan .{message}"):
        lower(nn.Tanh(), ONES, plan="\ufeff" + json.dumps({"version": 1, "options": options}))


def test_options_are_frozen_and_are_keywords_of_lower():
    assert Config.model_fields.keys() < inspect.signature(lower).parameters.keys()
    with pytest.raises(ValueError, match="frozen"):
        Config().verify = False
    with pytest.raises(QnnPassesError, match="Did you mean 'calibration'"):
        lower(nn.Tanh(), ONES, calibraton=[ONES])


def test_progress_has_counts(monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger("qnn_passes"), "debug", lambda _, line: lines.append(line))
    monkeypatch.setattr("qnn_passes.support.progress._PAUSE", -1)
    lower(nn.Tanh(), ONES, precision="16a8w", calibration=[ONES * size for size in range(1, 17)])
    assert lines[0] == "Exporting: method 1 of 1"
    assert {"Calibrating: sample 3 of 16", "Plan 1 > Verifying on simulator for SM8650: sample 2 of 3"} <= set(lines)


def test_error_of_the_quantizer_names_its_cause():
    model = Fn(lambda ids, table: table(ids), nn.Embedding(4, 2))
    with pytest.raises(QnnPassesError, match=r"Calibrating failed \(IndexError") as raised:
        lower(model, torch.tensor([1]), precision="8a8w", calibration=[torch.tensor([9])])
    assert "NaN" not in str(raised.value)
