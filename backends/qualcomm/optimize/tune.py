"""`tune=True`: asks the compiler which form is cheaper, wherever that depends on the shapes."""

import collections
import math
from dataclasses import replace

from torch.fx import Node

from .._passes.plan import Plan
from ..capture.inputs import describe
from ..capture.method import FORWARD
from ..errors import NativeError
from ..pipeline import Evaluator
from ..support import progress
from ..verification.regions import Regions, name_of

_AROUND = 2  # operators before and after, as a form's cost depends on its neighbours'
_WORTH = 0.98  # of the default's cycles


def tune(evaluator: Evaluator, plan: Plan) -> Plan:
    """Returns the plan with the forms that the estimate finds cheaper. They stay only if the whole method is cheaper
    too.
    """
    plan = evaluator.prepare(plan).plan
    for name in evaluator.program.methods:
        tuned = plan.with_method(name, _tuned(evaluator, plan, name))
        if tuned != plan and _cycles(evaluator, tuned, name) < _cycles(evaluator, plan, name):
            plan = evaluator.prepare(tuned).plan
    return plan


def _tuned(evaluator: Evaluator, plan: Plan, method: str) -> Plan:
    """Each kind of place is tried once, on its region."""
    regions, best, kinds = Regions(evaluator.program.methods[method]), plan.of(method), collections.defaultdict(list)
    for (rule, place), taken in evaluator.prepare(plan).journals[method].choices.items():
        for node in regions.named([place.node]):
            shapes = [describe(value.meta.get("val")) for value in (node, *node.all_input_nodes)]
            kinds[rule, not taken, node.target, repr(shapes), best.precision_of(node)].append(node)
    with progress.stage("Tuning", len(kinds), "place") as advance:
        for (rule, other, *_), nodes in kinds.items():
            part = evaluator.for_part(regions.cut(_around(regions, nodes[0]))[0])
            changed = {name: {**best.tuned.get(name, {}), rule: other} for name in map(name_of, nodes)}
            candidate = replace(best, tuned={**best.tuned, **changed})
            if _cycles(part, candidate, FORWARD) < _WORTH * _cycles(part, best, FORWARD):
                best = candidate
            advance()
    return best


def _around(regions: Regions, node: Node) -> list[Node]:
    after = [node]
    for _ in range(_AROUND):
        after += [user for member in after for user in member.users]
    return sorted({*regions.ancestors([node], _AROUND), *set(after).intersection(regions.steps)})


def _cycles(evaluator: Evaluator, plan: Plan, method: str) -> float:
    try:
        found = evaluator.cost(plan, method, None)
    except NativeError:
        return math.inf
    return math.inf if found.not_counted else found.cycles
