"""Lowers architectures of transformers and timm with no repair, and runs them on the simulator. It resumes.

python -m benchmarks.architectures [first] [second] [odd] [timm] [timm-batch] [16a8w] [8a8w]

With a precision they are judged against the Q/DQ model, and the table is only printed.
"""

import functools
import itertools
import sys

from . import pages, sweep, timm_models, transformers_models
from .census import NEVER, summary
from .outcome import OPERATOR_TOLERANCE, measure, measure_quantized, resample
from .routes import ROUTES

SUITES = {
    "first": (transformers_models.make, transformers_models.FIRST),
    "second": (transformers_models.make, transformers_models.SECOND),
    "odd": (functools.partial(transformers_models.make, is_odd=True), transformers_models.NAMES),
    "timm": (timm_models.make, timm_models.NAMES),
    "timm-batch": (functools.partial(timm_models.make, batch=2, side=64), timm_models.NAMES),
}
BESIDE_STOCK = ("first",)
SECONDS = 300


def run(suite, route, precision="fp16"):
    make, names = SUITES[suite]
    if precision == "fp16":
        judge = functools.partial(measure, route=ROUTES[route], precision="fp16", tolerance=OPERATOR_TOLERANCE["fp16"])
    else:
        judge = functools.partial(measure_quantized, precision=precision)
    works = {name: functools.partial(judge, functools.partial(make, name)) for name in names}
    return sweep.run(works, sweep.journal(f"architectures-{suite}-{precision}", route), seconds=SECONDS)


def run_ours(suite, precision):
    """A wrong case is run again on many inputs."""
    make, results = SUITES[suite][0], run(suite, "qnn_passes", precision)
    wrong = [name for name, result in results.items() if result["outcome"] == "wrong"]
    works = {name: functools.partial(resample, functools.partial(make, name), precision) for name in wrong}
    again = sweep.run(works, sweep.journal(f"resampled-{suite}-{precision}", "qnn_passes"), seconds=3 * SECONDS)
    return {name: result | again.get(name, {}) for name, result in results.items()}


def counted(results):
    """What torch.export itself refuses is not counted."""
    return summary(result["outcome"] for result in results.values() if result["outcome"] != "unexportable")


def described(name, result):
    if "means" not in result:
        return f"`{name}`"
    example, means = (f"{ours:.2g} against {peer:.2g}" for ours, peer in (result["example"], result["means"]))
    return f"`{name}` ({example}; means {means}, ± {result['noise']:.1g})"


def names_by_outcome(results):
    outcomes = sorted({result["outcome"] for result in results.values()} - {"ok"})
    groups = [[described(*pair) for pair in results.items() if pair[1]["outcome"] == outcome] for outcome in outcomes]
    return "; ".join(f"{outcome}: {', '.join(names)}" for outcome, names in zip(outcomes, groups, strict=True))


def main():
    failed, precisions = False, [word for word in sys.argv[1:] if word not in SUITES]
    suites = [word for word in sys.argv[1:] if word in SUITES] or SUITES
    for suite, precision in itertools.product(suites, precisions):
        results = run_ours(suite, precision)
        print(f"{suite}, {precision}: {counted(results)}. {names_by_outcome(results)}")
        failed |= any(result["outcome"] in NEVER for result in results.values())
    for suite in () if precisions else suites:
        ours = run_ours(suite, "fp16")
        rows = [["qnn_passes", counted(ours), names_by_outcome(ours)]]
        if suite in BESIDE_STOCK:
            rows.insert(0, ["Stock", counted(run(suite, "stock")), ""])
        print(table := pages.table(["Route", "Whole and right", "Ours that are not"], rows))
        pages.update("models.md", **{suite: table})
        failed |= any(result["outcome"] in NEVER for result in ours.values())
    return failed


if __name__ == "__main__":
    sys.exit(main())
