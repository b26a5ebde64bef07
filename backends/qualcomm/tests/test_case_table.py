"""Runs the case table on a target, and holds the README's op-support table to the simulator's results."""

import functools
import re
from pathlib import Path

import pytest
import torch
from case_table import ROWS
from helpers import Together

import qnn_passes
from benchmarks import routes, sweep
from benchmarks.outcome import OPERATOR_TOLERANCE, error_of, measure
from qnn_passes.runtime import resolve
from qnn_passes.support.files import write_atomically

PRECISIONS = ("fp16", "16a8w", "8a8w")
README = Path(__file__).parents[3] / "README.md"
TABLE = re.compile(r"(?<=<!-- op-support -->\n).*?(?=<!-- /op-support -->)", re.DOTALL)
WORDS = {"ok": "yes", "cpu": "partly CPU", "wrong": "**wrong**"}

pytestmark = pytest.mark.xdist_group("case-table")


def make(row):
    torch.manual_seed(0)
    model = Together(ROWS[row]())
    return model, model.inputs


def run_table(target, cases):
    """The outcome of each (row, precision). All are compiled first, so that a device farm can run them side by side."""
    soc, built, outcomes = target.soc() or "SM8650", {}, {}
    for row, precision in cases:
        model, inputs = make(row)
        try:
            built[row, precision] = model, qnn_passes.lower(model, inputs, soc, precision, locate_fault=False)
        except qnn_passes.QnnPassesError as error:
            outcomes[row, precision] = str(error)
    results = target.run_many([(lowered._file_for(target), model.inputs) for model, lowered in built.values()])
    for (case, (model, lowered)), outputs in zip(built.items(), results, strict=True):
        assert not [each for each in lowered.report.notes if "warns" in each], "nothing here needs its user's care"
        whole = "ok" if lowered.report.fully_delegated else "cpu"
        if isinstance(outputs, Exception):
            outcomes[case] = whole if whole == "cpu" and target.name == "aihub" else str(outputs)
        else:
            with torch.no_grad():
                outcomes[case] = (
                    whole if error_of(outputs, model(*model.inputs)) <= OPERATOR_TOLERANCE[case[1]] else "wrong"
                )
    return outcomes


@pytest.fixture(scope="module")
def outcomes(request):
    """Of the cases that this run selects; the README's test needs them all."""
    mine = [item for item in request.session.items if item.module is request.module]
    cases = [
        (item.callspec.params["row"], item.callspec.params["precision"]) for item in mine if hasattr(item, "callspec")
    ]
    everything = [(row, precision) for row in ROWS for precision in PRECISIONS]
    return run_table(resolve(request.config.getoption("--target")), cases if len(cases) == len(mine) else everything)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("row", ROWS)
def test_case(outcomes, row, precision):
    assert outcomes[row, precision] == "ok"


def stock_outcomes():
    """Stock corrupts memory in some rows, so how it fails differs from run to run."""
    works = {
        row: functools.partial(measure, functools.partial(make, row), routes.stock, "fp16", OPERATOR_TOLERANCE["fp16"])
        for row in ROWS
    }
    return {row: "yes" if each["outcome"] == "ok" else "no" for row, each in sweep.run(works, seconds=120).items()}


def test_readme_table_is_current(outcomes, request):
    """Stock's column does not depend on this package, so only `make table` measures it."""
    if request.config.getoption("--target") != "simulator":
        pytest.skip("the README's table is the simulator's")
    text, updates = README.read_text(encoding="utf-8"), request.config.getoption("--update-table")
    stock = stock_outcomes() if updates else dict(re.findall(r"\| (.+?) \| (yes|no) \|.*", TABLE.search(text)[0]))
    lines = ["| PyTorch | Stock, fp16 | " + " | ".join(PRECISIONS) + " |", "|---" * 5 + "|"]
    for row in ROWS:
        cells = [stock.get(row, ""), *(WORDS.get(outcomes[row, each], "fails") for each in PRECISIONS)]
        lines.append(f"| {row} | " + " | ".join(cells) + " |")
    table = "\n".join(lines) + "\n"
    if updates:
        write_atomically(README, TABLE.sub(lambda _: table, text).encode())
    else:
        assert TABLE.search(text)[0] == table, "run `make table`"
