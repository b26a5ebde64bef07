"""What an app needs from the file: its chips, the HTP's options, its formats and pieces that fit."""

import os
import subprocess
import sys

import pytest
import torch
from executorch.backends.qualcomm.partition.utils import estimate_conv_vtcm_working_set
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchHtpPerformanceMode as Mode
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec
from helpers import ROOT, Fn, compiled, export, rewritten
from torch import nn

import qnn_passes
from benchmarks.outcome import error_of
from qnn_passes import QnnPassesError, lower
from qnn_passes._passes.hardware import Hardware
from qnn_passes._passes.ops import CONVERT
from qnn_passes.core.formats import Format, converted
from qnn_passes.report.contents import contents
from qnn_passes.runtime.pte import Pte

IMAGE = torch.rand(2, 3, 16, 24) * 0.9


def net():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 5, 3)).eval()


def test_several_chips_in_one_file(tmp_path):
    model, x = nn.Linear(512, 512), torch.randn(2, 512)
    apart, pooled = (
        compiled(model, x, ["SM8750", "sm8550", "SM8650"], share_weights=shares) for shares in (None, True)
    )
    assert contents(Pte(apart.buffer)).socs == ["SM8550", "SM8650", "SM8750"]
    assert len(pooled.buffer) < 0.5 * len(apart.buffer)
    assert "unshared" in str(verdict := pooled.verify()) and verdict.ok
    apart.save(tmp_path / "model.pte")
    with qnn_passes.load(tmp_path / "model.pte") as session:
        assert error_of(session.run(x), [model(x).detach()]) < 0.01
    with pytest.raises(QnnPassesError, match="SM8635 has no fp16"):
        compiled(model, x, "SM8450, SM8635")


def test_options_of_the_htp_reach_the_file_and_the_plan():
    htp = generate_htp_compiler_spec(False, use_dlbc=True, htp_performance_mode=Mode.kHtpPowerSaver)
    first = compiled(model := net(), IMAGE, htp_options=htp, vtcm_mb=2, shared_buffer=True)
    again = compiled(model, IMAGE, plan=first.plan.to_json())
    options = flatbuffer_to_option(Pte(again.buffer).plan.delegates[0].compile_specs[0].value)
    htp_options = options.backend_options.htp_options
    assert (htp_options.performance_mode, htp_options.use_dlbc, htp_options.precision.name) == (
        Mode.kHtpPowerSaver,
        True,
        "kHtpFp16",
    )
    assert (options.soc_info.htp_info.vtcm_size_in_mb, options.shared_buffer) == (2, True)
    assert again.verify().ok


@pytest.mark.parametrize(
    ("precision", "dtype"), [("8a8w", "uint8"), ("16a8w", "uint16"), ("16a8w", "uint8"), ("fp16", "uint8")]
)
def test_formats(precision, dtype, tmp_path):
    model, typed = net(), f"NHWC, {dtype}"
    lowered = compiled(model, IMAGE, precision=precision, input_format=typed, output_format={0: typed})
    assert lowered.verify(locate_fault=False).ok
    method = contents(Pte(lowered.buffer)).methods["forward"]
    (given,), (result,) = method.inputs, method.outputs
    assert (given.type, result.type, method.cpu_kernels) == (f"{dtype}[2, 16, 24, 3]", f"{dtype}[2, 14, 22, 5]", [])
    lowered.save(tmp_path / "model.pte")
    with qnn_passes.load(tmp_path / "model.pte") as session:
        pixels = (IMAGE / given.scale + given.zero_point).round().to(getattr(torch, dtype)).permute(0, 2, 3, 1)
        got = (session.run(pixels)[0].float() - result.zero_point) * result.scale
    assert error_of([got.permute(0, 3, 1, 2)], [model(IMAGE).detach()]) < 0.03


def test_bytes_of_a_camera_need_no_conversion_and_save_cycles():
    formats = {"input_format": {"input": "nhwc,uint8,scale=1/255"}, "output_format": "nhwc,uint8"}
    plain, direct = (compiled(net(), IMAGE, precision="8a8w", **options) for options in ({}, formats))
    assert Pte(direct.buffer).formats.inputs[0].scale == pytest.approx(1 / 255)
    assert CONVERT not in [
        node.target for node in direct._evaluator.prepare(direct.plan).job.programs["forward"].graph.nodes
    ]
    assert (estimate := direct.estimate()).transposes == 0
    assert estimate.cycles < 0.8 * plain.estimate().cycles


@pytest.mark.parametrize(("precision", "typed"), [("fp16", "nhwc"), ("8a8w", "nhwc,uint8")])
def test_mean_and_deviation_are_inside_the_file(precision, typed, tmp_path):
    mean, std = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1), torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)
    model, pixels = net(), torch.randint(256, (1, 3, 32, 48), generator=torch.Generator().manual_seed(0))
    image, typed = (pixels / 255 - mean) / std, f"{typed},mean=0.5,0.4,0.3,std=[0.2, 0.25, 0.3]"
    lowered, want = lower(model, image, precision=precision, calibration=[image], input_format=typed), model(image)
    assert "normalization" in " ".join(lowered.report.rewrites)
    assert error_of([lowered(image)], [want.detach()]) < 0.03
    lowered.save(path := tmp_path / "model.pte")
    with qnn_passes.load(path) as session:
        given = (pixels.byte() if "uint8" in typed else pixels / 255).permute(0, 2, 3, 1)
        assert error_of(session.run(given), [want.detach()]) < 0.03
    assert qnn_passes.verify(path, model, image).ok
    assert "mean 0.5 0.4 0.3 and std 0.2 0.25 0.3" in str(contents(Pte(lowered.buffer)))


@pytest.mark.parametrize(
    ("typed", "scale", "mean", "std"),
    [
        ("uint8, MEAN = (0.5, 0.25, 1), std=1/4", 1 / 255, (0.5, 0.25, 1), (0.25,)),
        ("mean=0.5/0.25/1,std=0.5:0.5:1,uint8", 1 / 255, (0.5, 0.25, 1), (0.5, 0.5, 1)),
        ("uint8 mean=127.5 std=127.5", 1, (127.5,), (127.5,)),
        ("std=255,uint8,scale=2", 2, (0,), (255,)),
    ],
)
def test_mean_and_deviation_as_typed(typed, scale, mean, std):
    assert Format.parse(typed) == Format(False, "uint8", scale, 0, mean, std)


@pytest.mark.parametrize(("precision", "typed"), [("fp16", {1: "uint8"}), ("8a8w", "nhwc,uint8")])
def test_masks_as_bytes(precision, typed, tmp_path):
    model, mask = Fn(lambda x0, x1: (torch.where(x1, x0, 0), ~x1)), IMAGE > 0.5
    formats = {"input_format": typed, "output_format": {1: "uint8"}}
    samples = {"calibration": [(IMAGE, mask)]} if precision != "fp16" else {}
    lowered = lower(model, (IMAGE, mask), precision=precision, **formats, **samples)
    pte = Pte(lowered.buffer)
    assert (pte.inputs[1].dtype, pte.outputs[1].dtype, pte.cpu_kernels) == (torch.uint8, torch.uint8, [])
    assert lowered(IMAGE, mask)[1].equal(~mask)
    lowered.save(tmp_path / "model.pte")
    with qnn_passes.load(tmp_path / "model.pte") as session:
        image, given = converted([IMAGE, mask], pte.formats.inputs, Format.encode)
        assert session.run(image, given * 255)[1].equal((~mask).byte())


def test_shared_buffer_leaves_inputs_and_outputs_to_the_caller():
    def is_planned(**options):
        lowered = lower(net(), IMAGE, **options)
        plan = Pte(lowered.buffer).plan
        assert lowered.buffer.index(Pte(lowered.buffer).contexts[0]) % 256 == 0
        return {bool(plan.values[index].val.allocation_info) for index in (*plan.inputs, *plan.outputs)}

    assert (is_planned(), is_planned(shared_buffer=True)) == ({True}, {False})


def test_formats_beside_state_other_tensors_and_repair():
    model = Fn(lambda x, ids, total: (total.add_(x.mean(0)) * x, ids + 1, x.mean(3)), torch.ones(3, 16, 24))
    lowered = lower(
        model,
        (IMAGE, torch.arange(3)),
        input_format="nhwc",
        output_format="nhwc,uint16",
        calibration=[(IMAGE, torch.arange(3))] * 2,
    )
    assert list(map(str, Pte(lowered.buffer).outputs)) == ["uint16[2, 16, 24, 3]", "int64[3]", "uint16[2, 3, 16]"]
    assert lowered.verify().ok


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
def test_split_into_contexts(precision):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.Tanh())))
    lowered = compiled(model, torch.randn(4, 256), precision=precision, shapes=["1x256"], contexts=3)
    assert (lowered.report.delegates, lowered.report.cpu_ops, Pte(lowered.buffer).shares_weights) == (3, [], True)
    assert lowered.verify(locate_fault=False).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"htp_options": {"performance": 1}}, "Did you mean 'performance_mode'"),
        ({"htp_options": {"performance_mode": "fast"}}, "power_saver"),
        ({"vtcm_mb": 9}, "from 1 to 8"),
        ({"contexts": 0}, "contexts: .* greater than or equal to 1"),
        ({"input_format": "nwhc"}, "Did you mean 'nhwc'"),
        ({"input_format": "nhwc"}, "No input can take"),
        ({"input_format": "scale=2"}, "needs a type"),
        ({"input_format": "mean=1,1"}, "No input can take"),
        ({"input_format": "mean=,std=1"}, "take one number"),
        ({"input_format": "std=0"}, "above 0"),
        ({"output_format": "std=2"}, "are for `input_format`"),
        ({"input_format": {"inptu": "uint8"}}, "Did you mean 'input'"),
        ({"output_format": {0: "nhwc"}}, "NHWC needs rank 4"),
        ({"output_format": "uint8", "keep_on_cpu": "tanh"}, "passes through the CPU"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(QnnPassesError, match=message):
        compiled(nn.Sequential(nn.ReLU(), nn.Tanh()), torch.randn(2, 3), **arguments)


def test_format_as_typed():
    assert Format.parse(" NHWC uint8, scale = 1 / 4, zero-point=3\r\n") == Format(True, "uint8", 0.25, 3)


@pytest.mark.parametrize(
    ("channels", "dilation", "megabytes"), [(960, 36, 8), (2048, 24, 8), (100, 50, 1), (960, 6, 8)]
)
def test_dilated_convolution_is_cut_into_pieces_that_fit(channels, dilation, megabytes):
    conv = nn.Conv2d(channels, 256 if megabytes > 1 else 8, 3, padding=dilation, dilation=dilation)
    program = rewritten(export(conv, (1, channels, 65, 65)), hardware=Hardware(vtcm_mb=megabytes)).program
    weights = [node.args[1].meta["val"] for node in program.graph.nodes if node.target is torch.ops.aten.conv2d.default]
    geometry = [65, 65], [dilation] * 2, [3, 3], [dilation] * 2
    assert (
        max(estimate_conv_vtcm_working_set(weight.shape[1], *geometry, weight.numel()) for weight in weights)
        <= megabytes << 20
    )
    assert (sum(weight.shape[1] for weight in weights), len(weights) > 1) == (channels, dilation > 6)


def test_pieces_are_right_and_stocks_warning_is_in_the_report():
    conv, x = nn.Conv2d(160, 4, 3, padding=30, dilation=30), torch.randn(2, 160, 32, 32)
    lowered = compiled(conv, x, vtcm_mb=1)
    assert (lowered.report.fully_delegated, lowered.report.notes) == (True, [])
    assert "dilated_conv_in_pieces" in lowered.report.rewrites
    assert lowered.verify().ok
    conv = nn.Conv2d(960, 256, 3, padding=36, dilation=36)
    (note,) = qnn_passes.check(conv, torch.randn(1, 960, 65, 65), skip="dilated_conv_in_pieces").notes
    assert "stops the DSP" in note


@pytest.mark.sweep
def test_older_qnn_from_pip_builds_for_an_older_runtime(tmp_path):
    if not (older := ROOT / ".venv/older-qnn").is_dir():
        pytest.skip("`make test` installs it")
    code = (
        "import qnn_passes, torch; lowered = qnn_passes.lower(torch.nn.SELU(), torch.randn(2, 3)); "
        "assert lowered.verify().ok; lowered.save('old.pte'); print(lowered.report)"
    )
    environment = os.environ | {"PYTHONPATH": str(older), "QNN_SDK_ROOT": ""}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Loads with QNN runtime 2.50 or later" in done.stdout, done.stderr
    assert contents(Pte((tmp_path / "old.pte").read_bytes())).runtime == "2.50"
    with qnn_passes.load(tmp_path / "old.pte") as session:
        assert error_of(session.run(-torch.ones(2, 3)), [torch.selu(-torch.ones(2, 3))]) < 0.01
