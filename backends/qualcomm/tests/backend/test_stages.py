"""Each stage runs once, and can run again from the middle."""

import ast
import collections
import graphlib

import pytest
import torch
from helpers import ROOT, Fn, block, export
from torch import nn

import qnn_passes
from benchmarks import routes
from qnn_passes._passes import rewriting
from qnn_passes._passes.plan import Plan
from qnn_passes._passes.precision import A8W8
from qnn_passes.backend import compiler, partitioner
from qnn_passes.capture.program import capture
from qnn_passes.config import Config
from qnn_passes.core.dataset import Dataset
from qnn_passes.pipeline import Evaluator

VOLUME = (1, 4, 4, 8, 8)


@pytest.fixture
def counts(monkeypatch, tmp_path):
    """In a file, as the compiler runs in a child."""
    log = tmp_path / "calls"

    def count(module, name):
        def counted(*args, original=getattr(module, name), **kwargs):  # noqa: B008
            with log.open("a") as lines:
                print(name, file=lines)
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    count(rewriting, "apply_rules")
    count(compiler, "run_export_passes")
    count(partitioner, "run_export_passes")
    return lambda: collections.Counter(log.read_text().split())


def test_lower_runs_each_stage_once(counts):
    model = nn.Sequential(nn.Linear(4, 4), nn.SELU(), nn.Linear(4, 4))
    x = torch.randn(2, 4)
    lowered = qnn_passes.lower(model, x, precision="16a8w", calibration=[x], keep_on_cpu="2", input_format="uint16")
    assert lowered.verify() is lowered.verdict
    assert lowered.verify(x).ok
    assert lowered.estimate().latency_ms == lowered.report.latency_ms
    assert counts() == {"apply_rules": 1, "run_export_passes": 2}  # for the file, and for the predicted time


def test_partitioner_does_not_repeat_the_quantizers_rules(counts):
    program = export(block(), VOLUME)
    routes.our_edge(program, program.example_inputs[0], "8a8w")
    assert counts() == {"apply_rules": 1, "run_export_passes": 1}


def test_one_program_serves_several_plans():
    program = capture(Fn(lambda x, total: total.add_(x.cumsum(1)).sin(), torch.ones(2, 8)), torch.randn(2, 8))
    (exported,), evaluator = program.exported.values(), Evaluator(program, Config(), Dataset(program))
    before = str(exported), str(exported.state_dict)
    first, second, third = map(evaluator.compile, (Plan(A8W8), Plan(keep_on_cpu=("sin",)), Plan(A8W8)))
    assert first is third
    assert first.placements != second.placements
    assert (str(exported), str(exported.state_dict)) == before


def test_imports_point_one_way():
    package, imports = ROOT / "backends/qualcomm", {}
    for file in [file for file in package.rglob("*.py") if "tests" not in file.relative_to(package).parts]:
        imports[file] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for name in node.names:
                    paths = (
                        base / f"{name.name}.py",
                        base / name.name / "__init__.py",
                        base.with_suffix(".py"),
                        base / "__init__.py",
                    )
                    imports[file].add(next(path for path in paths if path.exists()))
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
