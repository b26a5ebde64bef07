"""A plain interpreter, with and without QNN, and the package as a wheel installs it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from qnn_passes import sdk

ROOT = Path(__file__).parents[3]
PAD = "import torch; program = torch.export.export(torch.nn.ReflectionPad3d(1), (torch.randn(1, 2, 3, 4, 5),))\n"


def python(code, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("QNN_SDK_ROOT", "LD_LIBRARY_PATH")}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=folder,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_wheel_works_outside_the_checkout_with_no_set_up(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    python("from setuptools.build_meta import build_wheel; build_wheel('dist')", source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    code = (
        f"import qnn_passes\n{PAD}l = qnn_passes.lower(program); l.save_html('r.html'); "
        "qnn_passes.check(program, precision='8a8w'); import logging; "
        "print(qnn_passes.__file__, l.verify().ok, logging.root.handlers, logging.root.level)"
    )
    done = python(code, tmp_path, PYTHONPATH=str(site), XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert (done.stdout, done.stderr) == (f"{site}/qnn_passes/__init__.py True [] 30\n", "")


def test_without_qnn_the_passes_work_and_lowering_says_what_is_missing(tmp_path):
    hide = "import sys; sys.modules['onnxruntime_qnn'] = sys.modules['executorch.backends.qualcomm'] = None\n"
    use = (
        "print(len(qnn_passes.rewrite(program).graph.nodes) > 9)\ntry: qnn_passes.lower(program)\nexcept "
        "qnn_passes.QnnPassesError as e: print(e)"
    )
    assert python(f"{hide}import qnn_passes\n{PAD}{use}", tmp_path).stdout.startswith(
        "True\nLowering needs Qualcomm's QNN libraries"
    )


@pytest.mark.parametrize("complete", [True, False])
def test_the_users_own_sdk_wins(tmp_path, monkeypatch, complete):
    root = tmp_path / "my sdk"
    (root / "lib").mkdir(parents=True)
    if complete:
        (root / sdk.HOST_LIBRARIES).symlink_to(sdk.require().libraries)
    monkeypatch.setenv("QNN_SDK_ROOT", str(root))
    found = sdk.activate.__wrapped__()
    assert os.environ["QNN_SDK_ROOT"] == str(root)
    assert found.root == root if complete else f"QNN_SDK_ROOT is {root}, which has no" in found
