"""`tune=True`: asks the compiler which form is cheaper, wherever that depends on the shapes."""

import collections
import math
from collections.abc import Iterable
from dataclasses import replace

from torch.fx import Node

from .._passes.plan import Plan
from ..capture.inputs import describe
from ..capture.program import Captured
from ..cost.estimate import estimate
from ..errors import NativeError
from ..pipeline import Options, draft, rewritten
from ..support import progress
from ..verification.regions import Regions, name_of

_AROUND = 2  # operators before and after, as a form's cost depends on its neighbours'
_WORTH = 0.98  # of the default's cycles


def tune(captured: Captured, plan: Plan, options: Options) -> Plan:
    """Each kind of place is tried once, on its region. What is found stays only if the whole is cheaper too."""
    regions, options = Regions(captured, captured.inputs), options.for_parts
    kinds = collections.defaultdict(list)
    for (rule, place), taken in rewritten(captured, plan, options).journal.choices.items():
        for node in regions.named([place.node]):
            shapes = [describe(each.meta.get("val")) for each in (node, *node.all_input_nodes)]
            kinds[rule, not taken, node.target, repr(shapes), plan.precision_of(node)].append(node)
    best = plan
    with progress.stage("Tuning", len(kinds)) as advance:
        for (rule, other, *_), nodes in kinds.items():
            part, candidate = regions.cut(_around(regions, nodes[0]))[0], _with_choice(best, nodes, rule, other)
            if _cycles(part, candidate, options) < _WORTH * _cycles(part, best, options):
                best = candidate
            advance()
    return best if best is plan or _cycles(captured, best, options) < _cycles(captured, plan, options) else plan


def _around(regions: Regions, node: Node) -> list[Node]:
    after = [node]
    for _ in range(_AROUND):
        after += [user for each in after for user in each.users]
    return sorted({*regions.ancestors([node], _AROUND), *set(after).intersection(regions.steps)})


def _with_choice(plan: Plan, nodes: Iterable[Node], rule: str, taken: bool) -> Plan:
    changed = {name: {**plan.tuned.get(name, {}), rule: taken} for name in map(name_of, nodes)}
    return replace(plan, tuned={**plan.tuned, **changed})


def _cycles(captured: Captured, plan: Plan, options: Options) -> float:
    try:
        found = estimate(draft(captured, plan, options), None)
    except NativeError:
        return math.inf
    return math.inf if found.not_counted else found.cycles
