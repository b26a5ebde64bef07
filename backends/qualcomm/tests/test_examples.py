"""The examples run as they are. Those that download a pretrained model are left out."""

import runpy
from pathlib import Path

import pytest
from helpers import compiled

EXAMPLES = Path(__file__).parents[3] / "examples/qualcomm"


@pytest.mark.parametrize(
    "precision", ["fp16", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("16a8w", "8a8w"))]
)
def test_hunyuan_video_encoder(precision):
    model, inputs = runpy.run_path(str(EXAMPLES / "hunyuan_video_encoder.py"))["make_model"]()
    lowered = compiled(model, inputs, precision=precision)
    verdict = lowered.verify(locate_fault=False)
    assert lowered.report.fully_delegated, str(lowered.report)
    assert verdict.ok, str(verdict)


def test_reflection_pad3d(capsys):
    runpy.run_path(str(EXAMPLES / "reflection_pad3d.py"), run_name="__main__")
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if "largest error" in line] == [
        "fp16",
        "8a8w",
        "16a8w",
    ]
