"""Runs the case table on a target, and holds the README's op-support table to the simulator's results."""

import functools
import re
from pathlib import Path

import pytest
import torch
from case_table import ROWS
from helpers import Together, compiled
from torch.utils._pytree import tree_leaves

import qnn_passes
from benchmarks import routes, sweep
from benchmarks.outcome import OPERATOR_TOLERANCE, error_of, measure
from qnn_passes._passes.hardware import Hardware
from qnn_passes.runtime import resolve
from qnn_passes.support.files import write_atomically

PRECISIONS = ("fp16", "16a8w", "8a8w")
README = Path(__file__).parents[3] / "README.md"
TABLE = re.compile(r"(?<=<!-- op-support -->\n).*?(?=<!-- /op-support -->)", re.DOTALL)
WORDS = {"ok": "yes", "cpu": "partly CPU", "wrong": "**wrong**"}
BATCH = 10  # rows in one lowering

pytestmark = pytest.mark.xdist_group("case-table")


def make(row):
    torch.manual_seed(0)
    model = Together(ROWS[row]())
    return model, model.inputs


def run_rows(target, soc, rows, precision):
    """The outcome of each row. They are lowered side by side, and one by one only if that fails as a whole."""
    parts = [make(row) for row in rows]
    model = Together([(part, *inputs) for part, inputs in parts])
    try:
        lowered = compiled(model, model.inputs, soc, precision, locate_fault=False)
        assert not [note for note in lowered.report.notes if "warns" in note], "nothing here needs its user's care"
        outputs = iter(lowered.run(*model.inputs, target=target)) if lowered.report.fully_delegated else None
        failure = "cpu"
    except qnn_passes.QnnPassesError as error:
        outputs, failure = None, str(error)
    if outputs is None:
        return [failure] if len(rows) == 1 else [run_rows(target, soc, [row], precision)[0] for row in rows]
    with torch.no_grad():
        expected = [tree_leaves(part(*inputs)) for part, inputs in parts]
    errors = [error_of([next(outputs) for _ in wanted], wanted) for wanted in expected]
    return ["ok" if error <= OPERATOR_TOLERANCE[precision] else "wrong" for error in errors]


def run_table(target, cases, soc="SM8650"):
    outcomes, soc = {}, target.soc() or soc
    for precision in (precision for precision in PRECISIONS if precision != "fp16" or Hardware(soc).has_fp16):
        rows = [row for row, tested_in in cases if tested_in == precision]
        for batch in (rows[start : start + BATCH] for start in range(0, len(rows), BATCH)):
            outcomes |= zip(((row, precision) for row in batch), run_rows(target, soc, batch, precision), strict=True)
    return outcomes


@pytest.fixture(scope="module")
def outcomes(request):
    """Of the cases that this run selects; the README's test needs them all."""
    mine = [item for item in request.session.items if item.module is request.module]
    cases = [
        (item.callspec.params["row"], item.callspec.params["precision"]) for item in mine if hasattr(item, "callspec")
    ]
    everything = [(row, precision) for row in ROWS for precision in PRECISIONS]
    target = resolve(request.config.getoption("--target"))
    return run_table(target, cases if len(cases) == len(mine) else everything, request.config.getoption("--soc"))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("row", ROWS)
def test_case(outcomes, row, precision):
    if precision == "fp16" and (row, precision) not in outcomes:
        pytest.skip("this chip has no fp16")
    assert outcomes[row, precision] == "ok"


def stock_outcomes():
    """Stock corrupts memory in some rows, so how it fails differs from run to run."""
    works = {
        row: functools.partial(measure, functools.partial(make, row), routes.stock, "fp16", OPERATOR_TOLERANCE["fp16"])
        for row in ROWS
    }
    return {row: "yes" if result["outcome"] == "ok" else "no" for row, result in sweep.run(works, seconds=120).items()}


def test_readme_table_is_current(outcomes, request):
    """Stock's column does not depend on this package, so only `make table` measures it."""
    if (request.config.getoption("--target"), request.config.getoption("--soc")) != ("simulator", "SM8650"):
        pytest.skip("the README's table is the simulator's, for SM8650")
    text, updates = README.read_text(encoding="utf-8"), request.config.getoption("--update-table")
    stock = stock_outcomes() if updates else dict(re.findall(r"\| (.+?) \| (yes|no) \|.*", TABLE.search(text)[0]))
    lines = ["| PyTorch | Stock, fp16 | " + " | ".join(PRECISIONS) + " |", "|---" * 5 + "|"]
    for row in ROWS:
        cells = [stock.get(row, ""), *(WORDS.get(outcomes[row, precision], "fails") for precision in PRECISIONS)]
        lines.append(f"| {row} | " + " | ".join(cells) + " |")
    table = "\n".join(lines) + "\n"
    if updates:
        write_atomically(README, TABLE.sub(lambda _: table, text).encode())
    else:
        assert TABLE.search(text)[0] == table, "run `make table`"
