"""The manual's Python examples run as they are written, its links lead somewhere, and its reference is current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import reference_page
import torch
import transformers
from helpers import ROOT, Fn
from torch import nn

import qnn_passes
import qnn_passes.transformers
from qnn_passes.quantization import algorithms

PAGES = {path.stem: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
DOWNLOADING = "tutorial", "pretrained"
SOURCE = "".join(path.read_text("utf-8") for path in ROOT.glob("backends/qualcomm/_passes/rules/*/*.py"))


def blocks(page, languages="python"):
    return re.findall(rf"^```({languages})\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.ModuleDict({"conv": nn.Conv2d(3, 8, 3), "norm": nn.LayerNorm(8)}), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.encoder.norm(self.encoder.conv(x).relu().mean((2, 3))))


def what_the_reader_has(page):
    """The names that a page takes for granted."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    samples = [((torch.rand(1, 3, 8, 8) - mean) / std,) for _ in range(6)]
    names = {"qnn_passes": qnn_passes, "torch": torch}
    names |= {"model": Classifier().eval(), "inputs": samples[0], "samples": samples}
    names |= {"others": samples[:2], "validation_set": samples[:2]}
    if page == "methods":
        one, short, longer, longest = ((torch.randn(1, length, 8),) for length in (1, 2, 4, 8))
        names |= {"model": nn.Linear(8, 8).eval(), "one": one, "many": longer}
        names |= {"short": short, "longer": longer, "longest": longest}
    if page == "generation":
        sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        config, ids = transformers.LlamaConfig(**sizes, num_hidden_layers=1), torch.randint(3, 96, (1, 6))
        names |= {"model": transformers.LlamaForCausalLM(config).eval(), "input_ids": ids, "token_ids": [ids]}
        names["inputs"] = {"input_ids": ids}
    if page == "rules":
        names["model"] = Fn(lambda x: torch.lgamma(x.abs() + 1))
    if page in ("latency", "performance"):
        names["lowered"] = qnn_passes.lower(names["model"], names["inputs"], verify=False)
    return names


def run(page, folder):
    """Runs the blocks in order, each as a file, and returns their names. An excerpt of the source must be current."""
    names = what_the_reader_has(page)
    for number, (_, code) in enumerate(blocks(page)):
        if "@builtin" in code:
            assert code in SOURCE
            continue
        (file := folder / f"example_{number}.py").write_text(code := code.replace('"adb"', "phone"))
        exec(compile(code, file, "exec"), names := names | {"phone": qnn_passes.runtime.Simulator(chip="SM8650")})
    return names


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in (*DOWNLOADING, "development")])
def test_examples(page, tmp_path):
    """The simulator stands in for a phone."""
    names = run(page, tmp_path)
    if page == "executorch":
        assert names["result"].graph_module
    else:
        assert names["generator" if page == "generation" else "lowered"].report.fully_delegated


def test_worked_examples_of_development(tmp_path, monkeypatch):
    names, changes = run("development", tmp_path), []
    assert (tmp_path / "forward.npz").exists()

    def watched(editor, samples):
        changes.append(names["clip_weights"](editor, samples))
        return changes[-1]

    monkeypatch.setitem(algorithms.TRANSFORMS, "rotation", watched)
    samples = [(torch.randn(1, 3, 8, 8),) for _ in range(8)]
    qnn_passes.lower(names["model"], names["inputs"], precision="8a8w", calibration=samples, verify=False)
    assert changes[0]


@pytest.mark.sweep
def test_tutorial_and_models_by_name(tmp_path):
    """They download their models. The tutorial's first block installs the package, which is here already."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = ""
    for language, code in [*blocks("tutorial", "python|sh")[1:], *blocks("pretrained")]:
        command = [sys.executable if language == "python" else "sh", "-c", code]
        printed += subprocess.check_output(command, text=True, env=os.environ | {"PATH": path})
    assert "Verified on simulator" in printed
    assert "Egyptian cat" in printed


def test_links_lead_to_files_and_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in PAGES.values():
        for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)


def test_reference_is_current(request):
    listed = {thing.__name__ for names in reference_page.SECTIONS.values() for thing in names}
    assert listed >= {*qnn_passes.__all__, *qnn_passes.transformers.__all__}
    if request.config.getoption("--update-table"):
        PAGES["reference"].write_text(reference_page.page(), "utf-8")
    assert PAGES["reference"].read_text("utf-8") == reference_page.page(), "Run `make reference`."
