"""Writes the tables of docs/faults.md, and checks that each fault still shows with its rule off.

python -m benchmarks.faults            # for SM8650; it resumes
python -m benchmarks.faults --chips    # for one chip of each HTP architecture
"""

import functools
import sys

import torch

from qnn_passes._passes.hardware import ARCHITECTURES
from qnn_passes._passes.phases import REGISTRY
from qnn_passes._passes.precision import EVERY_PRECISION
from qnn_passes.errors import NativeError, TimedOut
from qnn_passes.verification.snippets import Reproducers

from . import pages, routes, sweep
from .outcome import OPERATOR_TOLERANCE, error_of

CHIPS = {68: "SM8350", 69: "SM8450", 73: "SM8550", 75: "SM8650", 79: "SM8750", 81: "SM8850"}
SECONDS = 60
_FOUND_ON = 75  # where every fault that lists it must show
TOLERANCE = OPERATOR_TOLERANCE | {"fp16a8w": OPERATOR_TOLERANCE["fp16"], "16a4w": OPERATOR_TOLERANCE["16a8w"]}
FAULTS = {
    f"{rule.name}#{index}": (rule, fault) for rule in REGISTRY.values() for index, fault in enumerate(rule.faults)
}


def wrong_ones(texts, precision, **options):
    """The reproducers that differ from PyTorch on the simulator, and the report."""
    model = Reproducers(texts)
    lowered = routes.compiled(model, model.inputs, precision, locate_fault=False, **options)
    with torch.no_grad():
        rows = zip(model.owners, lowered.run(*model.inputs), model(*model.inputs), strict=True)
    return [texts[owner] for owner, got, want in rows if error_of([got], [want]) > TOLERANCE[precision]], lowered.report


def shows(name, soc="SM8650", precision=None):
    """Whether a fault is there with its rule off. A time-out says nothing, as a busy machine gives one too."""
    rule, fault = FAULTS[name]
    try:
        # The barriers before windows also hide some faults of other families.
        options = {"skip": [rule.name, *["windows"] * (rule.family != "windows")], "soc": soc, "timeout": SECONDS}
        return bool(wrong_ones([fault.reproducer], precision or fault.precisions[0], **options)[0])
    except TimedOut:
        return None
    except NativeError:
        return True


def reproducers_in(precision):
    return [fault.reproducer for _, fault in FAULTS.values() if precision in fault.precisions]


def tables():
    def row(rule, fault):
        chips = (
            "all"
            if fault.architectures == ARCHITECTURES
            else ", ".join(f"v{architecture}" for architecture in fault.architectures)
        )
        precisions = "all" if set(fault.precisions) == set(EVERY_PRECISION) else ", ".join(fault.precisions)
        code = f"`{fault.reproducer}`"
        return [fault.description, code, precisions, chips, ", ".join(fault.qnn_versions), f"`{rule.name}`"]

    header = ["Fault", "Reproducer", "Precisions", "Chips", "QNN", "Rule"]
    return {
        name: pages.table(
            header, [row(*entry) for entry in FAULTS.values() if (entry[0].kind == "workarounds") == is_workaround]
        )
        for name, is_workaround in (("workarounds", True), ("other-rules", False))
    }


def _wrong_with_rules(precision, soc):
    return wrong_ones(reproducers_in(precision), precision, soc=soc)[0]


def chip_row(arch):
    soc, precisions = CHIPS[arch], ["16a8w", "16a4w", "8a8w", *["fp16", "fp16a8w"] * (arch > 68)]
    works = {precision: functools.partial(_wrong_with_rules, precision, soc) for precision in precisions}
    for name, (_, fault) in FAULTS.items():
        usable = [precision for precision in fault.precisions if precision in precisions]
        if usable and arch in fault.architectures:
            works[name] = functools.partial(shows, name, soc, usable[0])
    results = sweep.run(works, sweep.journal(f"faults-v{arch}", "qnn_passes"))
    wrong = [precision for precision in precisions if results.pop(precision)]
    late = [name for name, seen in results.items() if seen is None]
    unseen = [name for name, seen in results.items() if seen not in (True, None)]
    shown = f"{len(results) - len(unseen) - len(late)} of {len(results)}"
    return [f"v{arch}, {soc}", shown, *(", ".join(f"`{name}`" for name in names) for names in (late, unseen, wrong))]


def main():
    pages.update("faults.md", **tables())
    rows = {arch: chip_row(arch) for arch in (CHIPS if "--chips" in sys.argv else [_FOUND_ON])}
    header = ["Chip", "Show with their rule off", "Timed out", "Not seen", "Wrong with the rules on"]
    print(table := pages.table(header, rows.values()))
    if len(rows) > 1:
        pages.update("faults.md", chips=table)
    return bool(rows[_FOUND_ON][3]) or any(wrong for *_, wrong in rows.values())


if __name__ == "__main__":
    sys.exit(main())
