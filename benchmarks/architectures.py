"""Lowers architectures of transformers and timm in fp16, with no repair, and runs them on the simulator. It resumes.

python -m benchmarks.architectures [first] [second] [timm]
"""

import functools
import sys

from . import pages, sweep, timm_models, transformers_models
from .census import NEVER, summary
from .outcome import OPERATOR_TOLERANCE, measure
from .routes import ROUTES

SUITES = {
    "first": (transformers_models.make, transformers_models.FIRST),
    "second": (transformers_models.make, transformers_models.SECOND),
    "timm": (timm_models.make, timm_models.NAMES),
}
BESIDE_STOCK, IN_THE_DOCS = ("first",), ("first", "timm")
SECONDS = 300


def run(suite, route):
    make, names = SUITES[suite]
    works = {
        name: functools.partial(
            measure, functools.partial(make, name), ROUTES[route], "fp16", OPERATOR_TOLERANCE["fp16"]
        )
        for name in names
    }
    return sweep.run(works, sweep.journal(f"architectures-{suite}", route), seconds=SECONDS)


def counted(results):
    """What torch.export itself refuses is not counted."""
    return summary(each["outcome"] for each in results.values() if each["outcome"] != "unexportable")


def names_by_outcome(results):
    outcomes = sorted({each["outcome"] for each in results.values()} - {"ok"})
    groups = [[f"`{name}`" for name, each in results.items() if each["outcome"] == outcome] for outcome in outcomes]
    return "; ".join(f"{outcome}: {', '.join(names)}" for outcome, names in zip(outcomes, groups, strict=True))


def main():
    failed = False
    for suite in sys.argv[1:] or IN_THE_DOCS:
        ours = run(suite, "qnn_passes")
        rows = [["qnn_passes", counted(ours), names_by_outcome(ours)]]
        if suite in BESIDE_STOCK:
            rows.insert(0, ["Stock", counted(run(suite, "stock")), ""])
        print(table := pages.table(["Route", "Whole and right", "Ours that are not"], rows))
        if suite in IN_THE_DOCS:
            pages.update("models.md", **{suite: table})
        failed |= any(each["outcome"] in NEVER for each in ours.values())
    return failed


if __name__ == "__main__":
    sys.exit(main())
