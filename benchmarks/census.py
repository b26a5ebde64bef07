"""Up to five OpInfo samples of each operator, and the stock backend's own test modules, beside stock. It resumes.

python -m benchmarks.census
"""

import collections
import functools
import sys

from . import opinfo_cases, pages, stock_test_cases, sweep
from .outcome import OPERATOR_TOLERANCE, measure
from .routes import ROUTES

NEVER = ("wrong", "crash", "timeout", "error")


def run(name, cases):
    results = {}
    for route, lower in ROUTES.items():
        works = {
            case: functools.partial(measure, make, lower, "fp16", OPERATOR_TOLERANCE["fp16"])
            for case, make in cases.items()
        }
        results[route] = {
            case: result["outcome"] for case, result in sweep.run(works, sweep.journal(name, route)).items()
        }
    return {
        route: {case: outcome for case, outcome in found.items() if outcome != "unexportable"}
        for route, found in results.items()
    }


def summary(outcomes):
    counts = collections.Counter(outcomes)
    others = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common() if outcome != "ok")
    return f"{counts['ok']} of {counts.total()}" + (f" ({others})" if others else "")


def by_operator(results):
    groups = collections.defaultdict(list)
    for case, outcome in results.items():
        groups[case.split("#")[0]].append(outcome)
    return groups


def main():
    samples, modules = run("census-fp16", opinfo_cases.cases(5)), run("stock-tests-fp16", stock_test_cases.cases())
    operators = {route: by_operator(found) for route, found in samples.items()}
    cleared = {
        route: f"{sum(set(outcomes) == {'ok'} for outcomes in groups.values())} of {len(groups)}"
        for route, groups in operators.items()
    }
    totals = [
        ["OpInfo samples", *(summary(samples[route].values()) for route in ROUTES)],
        ["Operators with every sample ok", *cleared.values()],
        ["Modules of the stock backend's tests", *(summary(modules[route].values()) for route in ROUTES)],
    ]
    rows = [
        [f"`{name}`", *(summary(operators[route][name]) for route in ROUTES)] for name in sorted(operators["stock"])
    ]
    left = [
        [f"`{case}`", modules["stock"][case], outcome]
        for case, outcome in modules["qnn_passes"].items()
        if outcome != "ok"
    ]
    header = ["Stock", "qnn_passes"]
    pages.update(
        "operators.md",
        totals=pages.table(["", *header], totals),
        operators=pages.table(["Operator", *header], rows),
        modules=pages.table(["Test", *header], left),
    )
    print(pages.table(["", *header], totals))
    regressed = any(stock == "ok" for _, stock, _ in left)
    return regressed or any(outcome in NEVER for outcome in samples["qnn_passes"].values())


if __name__ == "__main__":
    sys.exit(main())
