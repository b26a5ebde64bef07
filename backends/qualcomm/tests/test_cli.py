"""The qnn-passes command. It runs in this process, which spares each test the imports."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers import export
from PIL import Image

from qnn_passes_cli.loading import TensorReader
from qnn_passes_cli.main import main

MODELS = """import torch
print("loading")
class Odd(torch.nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1)
def odd(): return Odd(), (torch.randn(2, 4),)
def selu(): return torch.nn.SELU(), (torch.randn(2, 4),)
class Gap(torch.nn.Module):
    def forward(self, left, right):
        return left - right
def gap(): return Gap(), {"left": torch.ones(2), "right": torch.ones(2)}
def two(): return {"up": torch.nn.Tanh(), "down": torch.nn.SELU()}, {"up": torch.ones(2), "down": torch.ones(3)}
def lonely(): return torch.nn.SELU()
"""
OWN_RULE = """import torch, qnn_passes
@qnn_passes.rule(torch.ops.aten.lgamma)
def stirling(x):
    y = x + 1
    return (y - 0.5) * y.log() - y + 0.9189385 + 1 / (12 * y) - x.log()
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my models.py").write_text(MODELS, encoding="utf-8-sig", newline="\r\n")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qnn-passes", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_import_torch(flag):
    code = (
        f"import sys; sys.modules['torch'] = None; sys.argv = ['qnn-passes', '{flag}']; from "
        "qnn_passes_cli.main import main; main()"
    )
    assert (
        "qnn-passes" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_doctor(command, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)  # the real adb would start a server
    status, out, _ = command("doctor", "--json")
    rows = {row["check"]: row["status"] for row in json.loads(out)["checks"]}
    assert (status, rows["QNN"], rows["compile and run"], rows["adb"], rows["AI Hub"]) == (
        0,
        "ok",
        "ok",
        "absent",
        "absent",
    )


def test_check_leads_to_the_line_and_an_own_rule_fixes_it(command, tmp_path):
    status, out, _ = command("check", "my models.py:odd", "--require-full", "--html", "report.html")
    assert status == 1
    assert "my models.py:5" in out
    assert "extra_rules" in out
    assert "torch.lgamma" in (tmp_path / "report.html").read_text()
    (tmp_path / "rules.py").write_text(OWN_RULE)
    status, out, _ = command(
        "lower", "my models.py:odd", "-o", "odd.pte", "--require-full", "--extra-rules", "rules.py", "--json"
    )
    assert (status, json.loads(out)["report"]["rewrites"]) == (0, {"stirling": 1})


def test_lower_then_run(command, tmp_path):
    x = torch.randn(2, 4)
    torch.export.save(export(torch.nn.SELU(), x), tmp_path / "model.pt2")
    (tmp_path / "samples").mkdir()
    np.savez(tmp_path / "samples" / "first.npz", x=x.numpy() * 2)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.numpy()))
    status, out, _err = command(
        "lower", "model.pt2", "-o", "model.pte", "--soc", "sm8750", "--precision", "16a8w", "--calibration", "samples"
    )
    assert (status, "Verified on simulator" in out, "Compiling" in out) == (0, True, False)
    assert command("run", "model.pte", "x.npy", "-o", "y.npy")[:2] == (0, "output 0: float32[2, 4]\n")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), torch.selu(x), atol=0.01)
    np.save(tmp_path / "x.npy", np.zeros((2, 5)))
    assert command("run", "model.pte", "x.npy")[::2] == (
        2,
        "error: Input 0 must be float32[2, 4], not float32[2, 5].\n",
    )


def test_wrong_result_never_replaces_a_good_file(command, tmp_path):
    (tmp_path / "model.pte").write_bytes(b"good")
    status, out, _ = command("lower", "my models.py:selu", "-o", "model.pte", "--rules", "", "--no-repair")
    assert (status, "WRONG" in out, (tmp_path / "model.pte").read_bytes()) == (1, True, b"good")


def test_lower_repairs_and_its_plan_is_replayed(command, tmp_path):
    model, files = ("my models.py:selu", "--skip", "scaled_elu"), ("--save-plan", "plan.json", "--reproducer", "bug.py")
    status, out, _ = command("lower", *model, "-o", "model.pte", *files)
    assert (status, "Repaired: aten.selu" in out) == (0, True)
    assert "aten.selu.default(x0)" in (tmp_path / "bug.py").read_text()
    assert command("verify", model[0], "--plan", "plan.json")[0] == 0
    assert "made for another model" in command("verify", "my models.py:gap", "--plan", "plan.json")[2]


def test_npz_binds_by_name(command, tmp_path):
    np.savez(tmp_path / "in.npz", right=np.float32([1, 2]), left=np.float32([10, 30]))
    np.savez(tmp_path / "in order.npz", left=np.float32([10, 30]), right=np.float32([1, 2]))
    np.savez(tmp_path / "typo.npz", lfet=np.float32([10, 30]), right=np.float32([1, 2]))
    options = "--precision", "16a8w", "--calibration", "in order.npz", "-i", "in.npz"
    assert command("lower", "my models.py:gap", "-o", "gap.pte", *options)[0] == 0
    assert command("run", "gap.pte", "in order.npz", "-o", "y.npy")[0] == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [9, 28], atol=0.01)
    assert "Did you mean 'left'" in command("run", "gap.pte", "typo.npz")[2]


def test_verify_and_estimate(command):
    assert json.loads(command("verify", "my models.py:selu", "--json")[1])["ok"]
    assert json.loads(command("estimate", "my models.py:selu", "--json")[1])["cycles"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "absent.pt2"], "There is no file absent.pt2"),
        (["check", "cut.pt2"], "truncated"),
        (["check", "weights.pt"], "holds no exported graph"),
        (["check", "x.npz"], "cannot load"),
        (["check", "my models.py"], "Name the function"),
        (["check", "my models.py:seluu"], "Did you mean 'selu'"),
        (["check", "my models.py:lonely"], "must return a module and its inputs"),
        (["check", "whole.pt2", "-i", "x.npz"], "must be float32[2], not float32[3]"),
        (["check", "whole.pt2", "-i", "cut.pt2"], "not a whole .npy"),
        (["check", "whole.pt2", "--soc", "sm865"], "Unknown SoC"),
        (["check", "whole.pt2", "--skip", "pad,nrom"], "Did you mean 'norm'"),
        (["lower", "whole.pt2", "-o", "absent/model.pte"], "its folder does not exist"),
        (["verify", "whole.pt2", "--target", "phone"], "Unknown target"),
        (["run", "whole.pt2"], "not a whole .pte"),
        (["inspect", "cut.pt2"], "not a whole .pte"),
        (["generate", ".", "Hello"], "as a model from text to text"),
        (["selftest", "--only", "nrom"], "Did you mean 'norm'"),
        (["explain", "aten.refection_pad3d"], "Did you mean 'aten.reflection_pad3d'"),
    ],
)
def test_bad_input_gets_one_line(command, tmp_path, arguments, message):
    torch.export.save(export(torch.sin, (2,)), tmp_path / "whole.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "whole.pt2").read_bytes()[:300])
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    np.savez(tmp_path / "x.npz", np.zeros(3))
    status, out, err = command(*arguments)
    (line,) = [line for line in err.splitlines() if not line.startswith(("loading", "Exporting"))]
    assert (status, out) == (2, "")
    assert message in line


def test_rules(command):
    assert "border_pad" in [
        row["name"] for row in json.loads(command("rules", "aten::Reflection_pad3d", "--json")[1])["rules"]
    ]
    assert "nearest_resize" in command("rules")[1]
    assert command("rules", "nothing like it")[0] == 1


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("aten.linspace.Tensor_Tensor", ["decompose/arithmetic.py:", "torch/_refs/__init__.py:", "turns into"]),
        ("aten::reflection_pad3d", ["border_pad", "_decomp/decompositions.py:", "index.Tensor"]),
        ("F.pad", ["border_pad", "decompose_pad.py:", "C++ composite", "native_functions.yaml:"]),
        ("nn.MaxPool3d", ["aten.max_pool3d.default", "decompose/pooling.py:", "DecomposeMaxPool3d"]),
        ("torch.sin", ["op_sin.py:"]),
        ("F.interpolate", ["nearest_resize", "linear_resize"]),
        ("torch.nn.Conv3d", ["conv3d_by_planes"]),
    ],
)
def test_explain(command, spelling, expected):
    status, out, _ = command("explain", spelling)
    assert (status, [text for text in expected if text not in out]) == (0, [])


def test_precisions_by_module_and_a_metric_over_samples(command, tmp_path):
    (tmp_path / "gap.py").write_text("def gap(got, want): return (got - want).abs().max()")
    (tmp_path / "two.py").write_text(
        "from torch import nn, randn\ndef make(): return nn.Sequential(nn.Tanh(), nn.Tanh()), (randn(2, 4),)"
    )
    (folder := tmp_path / "my samples").mkdir()
    for index, size in enumerate((0.1, 1, 0.2)):
        np.save(folder / f"{index}.npy", np.linspace(-size, size, 8, dtype=np.float32).reshape(2, 4))
    given = (
        "--precision",
        "8a8w",
        "--precision",
        "1=FP16",
        "--calibration",
        "my samples/0.npy",
        "--samples",
        "my samples",
    )
    status, out, _ = command("verify", "two.py:make", *given, "--metric", "gap.py:gap", "--tolerance", "0.01", "--json")
    verdict = json.loads(out)
    assert (status, verdict["precision"], verdict["metric"], verdict["worst_sample"]) == (1, "mixed", "gap", 1)


def test_methods_and_shapes(command, tmp_path):
    np.save(tmp_path / "x.npy", -np.ones(3, np.float32))
    status, out, _ = command("lower", "my models.py:two", "-o", "two.pte", "--no-repair")
    assert (status, "Method down:" in out, "qnn-runtime:2.51.0" in out) == (0, True, True)
    assert command("run", "two.pte", "x.npy", "-o", "y.npy")[0] == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), torch.selu(-torch.ones(3)), atol=0.01)
    assert "must be float32[2]" in command("run", "two.pte", "x.npy", "--method", "up")[2]
    assert (
        json.loads(command("estimate", "my models.py:two", "--method", "down", "--no-profile", "--json")[1])["method"]
        == "down"
    )
    assert "Method forward_1" in command("check", "my models.py:selu", "--shape", "5X4")[1]


def test_inspect_shows_what_was_asked_for(command):
    options = "--soc sm8550,SM8650 --input-format left:uint8,scale=1/4 --htp-option performance_mode=Power-Saver"
    assert command("lower", "my models.py:gap", "-o", "gap.pte", "--no-verify", *options.split())[0] == 0
    found = json.loads(command("inspect", "gap.pte", "--json")[1])
    assert (found["version"], found["socs"], found["runtime"]) == (1, ["SM8550", "SM8650"], "2.51")
    assert "left: uint8[2], scale 0.25, zero point 0" in command("inspect", "gap.pte")[1]


def test_selftest(command, tmp_path):
    status, out, _ = command("selftest", "--only", "outer_square", "-o", "result.json")
    assert (status, "1 of 1 faults seen" in out, json.loads((tmp_path / "result.json").read_text())["ok"]) == (
        0,
        True,
        True,
    )


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_generate(command, tmp_path, kind):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({letter: n for n, letter in enumerate("abcdefgh")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
        model, start, saved = transformers.GPT2LMHeadModel(config).eval(), 2, "tokenizer.json"
    else:
        sizes = {"vocab_size": 8, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, decoder_start_token_id=3, eos_token_id=None)
        model, start, saved = transformers.T5ForConditionalGeneration(config).eval(), 1, "text.pte.tokenizer.json"
        (tmp_path / "tokenizer.json").write_text("mine")
    for component in (tokenizer, model):
        component.save_pretrained(tmp_path / "my model")
    expected = tokenizer.decode(model.generate(torch.tensor([[1, 2]]), max_new_tokens=3)[0, start:])
    options = "--max-new-tokens", "3", "--max-length", "8", "--prefill-length", "1", "-o", "text.pte"
    status, out, _ = command("generate", "my model", "b c", *options)
    assert (status, out.strip(), (tmp_path / "text.pte").exists()) == (0, expected, True)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / saved)).encode("b c").ids == [1, 2]
    assert kind == "gpt2" or (tmp_path / "tokenizer.json").read_text() == "mine"


@pytest.mark.parametrize(
    "arguments",
    [
        "lower k.pt2 -o k.pt2",
        "lower k.pt2 -o link.pt2",
        "lower k.pt2 -o z.pte --save-plan ./z.pte",
        "lower k.pt2 -o z.pte --html x.npy --calibration .",
        "lower k.py:make -o z.pte --reproducer k.py",
        "check k.pt2 --html k.py --extra-rules k.py",
        "run k.pt2 x.npy -o x.npy",
        "generate . Hello -o k.pt2",
    ],
)
def test_no_output_is_an_input_or_another_output(command, tmp_path, arguments):
    for name in ("k.pt2", "k.py", "x.npy"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "link.pt2").symlink_to("k.pt2")
    status, _, err = command(*arguments.split())
    assert (status, "would overwrite" in err, (tmp_path / "z.pte").exists()) == (2, True, False)
    assert {(tmp_path / name).read_text() for name in ("k.pt2", "k.py", "x.npy")} == {"mine"}


def test_folder_of_samples_as_users_save_it(tmp_path):
    names = ["a.npy", "B.NPY", "frame2.npz", "Frame10.npy"]
    for value, (name, dtype) in enumerate(zip(names, ["float64", "float16", "float32", ">f8"], strict=True)):
        with (tmp_path / name).open("wb") as file:
            (np.savez if name.endswith("z") else np.save)(file, np.full(2, value, dtype))
    for name in ("._a.npy", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    samples = list(TensorReader.for_model(torch.nn.Tanh(), torch.ones(2)).samples([tmp_path]))
    assert [(x.dtype, int(x[0])) for (x,) in samples] == [(torch.float32, value) for value in range(4)]


def test_names_are_in_the_file_and_suffixes_have_any_case(command, tmp_path):
    (tmp_path / "M.PY").write_text(
        MODELS.replace('{"left": torch.ones(2), "right": torch.ones(2)}', "[torch.ones(2), torch.ones(2)]")
    )
    with (tmp_path / "IN.NPZ").open("wb") as file:
        np.savez(file, right=[1.0, 2, 3], left=[10.0, 30, 50])
    assert command("lower", "M.PY:gap", "-o", "gap.pte", "--shape", "IN.NPZ")[0] == 0
    assert command("run", "gap.pte", "IN.NPZ", "-o", "y.npy")[0] == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [9, 28, 47], atol=0.05)
    assert "Verified" in command("verify", "M.PY:gap", "--pte", "gap.pte")[1]


def test_contexts_are_whole_and_input_takes_its_method(command, tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    torch.export.save(export(layers, (2, 4)), tmp_path / "k.pt2")
    assert command("check", "k.pt2", "--require-full", "--contexts", "2")[0] == 0
    np.save(tmp_path / "x.npy", np.ones(7))
    assert command("check", "my models.py:two", "-i", "x.npy", "--method", "down")[0] == 0
    assert "--timeout" in command("lower", "k.pt2", "-o", "k.pte", "--timeout", "0.01", "--no-verify")[2]
    assert command("estimate", "k.pt2", "--precision", "8a8w", "--no-profile")[0] == 0
    assert "--calibration" in command("lower", "k.pt2", "-o", "k.pte", "--precision", "8a8w")[2]


def test_model_file_that_exits(command, tmp_path):
    (tmp_path / "quits.py").write_text("import sys\nsys.exit(0)")
    status, _, err = command("lower", "quits.py:make", "-o", "k.pte")
    assert (status, "called sys.exit(0)" in err) == (2, True)


def test_model_by_its_folder_in_every_command(command, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "my net")
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path / "my net")
    (tmp_path / "photos").mkdir()
    for name in ("red", "teal", "white"):
        Image.new("RGB", (40, 30), name).save(tmp_path / "photos" / f"{name}.PNG")
    (tmp_path / "photos" / "notes.txt").write_text("three colours")
    np.save(tmp_path / "x.npy", np.zeros((1, 3, 32, 32)))
    as_bytes = "--calibration", "photos", "--input-format", "nhwc,uint8"
    code, out, err = command("lower", "my net", *as_bytes, "-o", "model.pte")
    assert (code, "Predicted time on SM8650" in out, "top-1" in out, "notes.txt" in err) == (0, True, True, True)
    assert "pixel_values: uint8[1, 32, 32, 3]" in command("inspect", "model.pte")[1]
    assert command("verify", "my net", "--pte", "model.pte", "--samples", "photos/red.PNG")[0] == 0
    assert command("check", "my net", "--shape", "2x3x16x16")[0] == 0
    assert command("lower", "my net", "-i", "x.npy", "--samples", "x.npy", "-o", "Model.ONNX")[0] == 0
    assert b"EPContext" in (tmp_path / "Model.ONNX").read_bytes()
    figures = json.loads(command("estimate", "my net", "--soc", "sm8550", "--no-profile", "--json")[1])
    assert (figures["latency_soc"], figures["memory_bytes"] > 0) == ("SM8550", True)
    assert "given by its name" in command("lower", "my models.py:selu", "--calibration", "photos", "-o", "a.pte")[2]
    assert "would overwrite" in command("lower", "my net", *as_bytes, "-o", "photos/red.PNG")[2]
