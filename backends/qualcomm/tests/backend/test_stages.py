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
from qnn_passes import pipeline as stages
from qnn_passes._passes import pipeline
from qnn_passes._passes.phases import select
from qnn_passes._passes.plan import Plan
from qnn_passes.backend import compiler, partitioner
from qnn_passes.capture.program import capture
from qnn_passes.core.chips import Chips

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

    count(pipeline, "apply_rules")
    count(compiler, "run_export_passes")
    count(partitioner, "run_export_passes")
    return lambda: collections.Counter(log.read_text().split())


def test_lower_runs_each_stage_once(counts):
    model = nn.Sequential(nn.Linear(4, 4), nn.SELU(), nn.Linear(4, 4))
    qnn_passes.lower(model, torch.randn(2, 4), precision="16a8w", keep_on_cpu="2")
    assert counts() == {"apply_rules": 1, "run_export_passes": 1}


def test_partitioner_does_not_repeat_the_quantizers_rules(counts):
    program = export(block(), VOLUME)
    routes.our_edge(program, program.example_inputs[0], "8a8w")
    assert counts() == {"apply_rules": 1, "run_export_passes": 1}


def test_one_capture_serves_several_plans():
    captured = capture(Fn(lambda x, total: total.add_(x.cumsum(1)).sin(), torch.ones(2, 8)), torch.randn(2, 8))
    before, options = (
        (str(captured.program), str(captured.program.state_dict)),
        stages.Options(Chips(("SM8650",)), select()),
    )
    plans = Plan("8a8w"), Plan(keep_on_cpu=("sin",)), Plan("8a8w")
    first, second, third = (stages.build(captured, each, options, dry_run=True) for each in plans)
    assert first.compiled.placements == third.compiled.placements != second.compiled.placements
    assert (str(captured.program), str(captured.program.state_dict)) == before


def test_imports_point_one_way():
    package, imports = ROOT / "backends/qualcomm", {}
    for file in [each for each in package.rglob("*.py") if "tests" not in each.relative_to(package).parts]:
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
                    imports[file].add(next(each for each in paths if each.exists()))
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
