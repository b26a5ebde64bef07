"""Lowers real architectures and checks them on the simulator, beside stock. It resumes.

python -m benchmarks.zoo
"""

import functools
import sys

from . import pages, sweep
from .census import NEVER, summary
from .outcome import MODEL_TOLERANCE, measure
from .routes import ROUTES
from .zoo_models import CASES

COLUMNS = [("stock", "fp16"), ("qnn_passes", "fp16"), ("qnn_passes", "16a8w")]


def run(route, precision):
    works = {
        name: functools.partial(measure, make, ROUTES[route], precision, MODEL_TOLERANCE[precision])
        for name, make in CASES.items()
    }
    return sweep.run(works, sweep.journal(f"zoo-{precision}", route))


def describe(result):
    return result["outcome"] + (f", {result['error']:.3f}" if result["outcome"] in ("ok", "wrong") else "")


def main():
    results = [run(*column) for column in COLUMNS]
    rows = [["**All**", *(summary(result["outcome"] for result in column.values()) for column in results)]]
    rows += [[f"`{name}`", *(describe(column[name]) for column in results)] for name in CASES]
    header = ["Model", *(f"{route}, {precision}" for route, precision in COLUMNS)]
    pages.update("models.md", models=pages.table(header, rows))
    print(pages.table(header, rows[:1]))
    return any(result["outcome"] in NEVER for result in results[1].values())


if __name__ == "__main__":
    sys.exit(main())
