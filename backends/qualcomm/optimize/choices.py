"""Between a precision for each operator and a plan that a person can read and edit."""

import collections
from collections.abc import Hashable, Mapping
from dataclasses import replace

from torch.fx import Graph, Node

from .._passes.origin import origin_of
from .._passes.plan import Plan, modules_around
from .._passes.precision import FLOAT, Precision
from ..backend.placement import is_operator
from ..capture.program import Program
from ..verification.regions import name_of


def with_choice(plan: Plan, graph: Graph, choice: Mapping[str, Precision]) -> Plan:
    """Returns the plan with that precision for each operator, written by module where it can be.

    Each module gets the precision of most of its operators. An operator that a rule folds away follows its reader.
    """
    precisions: dict[Node, Precision] = {}
    for node in reversed([node for node in graph.nodes if node.op == "call_function"]):
        if found := choice.get(name_of(node)) or next(filter(None, map(precisions.get, node.users)), None):
            precisions[node] = found
    votes = collections.defaultdict[str, collections.Counter[Precision]](collections.Counter)
    for node, precision in reversed(precisions.items()):
        for path in ("", *modules_around(node)):
            votes[path][precision] += name_of(node) in choice
    wishes = {path: plan.modules.get(path) or counts.most_common(1)[0][0] for path, counts in votes.items()}
    made = replace(plan, precision=wishes.pop("", FLOAT), modules=dict(plan.modules), precisions={})
    around = {"": made.precision, **wishes}
    modules = {path: precision for path, precision in wishes.items() if precision != around[path.rpartition(".")[0]]}
    made = replace(made, modules={**modules, **plan.modules})
    exceptions = {
        name_of(node): precision
        for node, precision in reversed(precisions.items())
        if made.precision_of(node) != precision
    }
    return replace(made, precisions=exceptions)


def shares(plan: Plan, program: Program) -> dict[str, int]:
    """Counts the operators in each precision."""
    counts = collections.Counter[str]()
    for name, exported in program.exported.items():
        counts.update(map(plan.of(name).precision_of, filter(is_operator, exported.graph.nodes)))
    return dict(counts.most_common())


def roles(graph: Graph, fixed: Mapping[str, Precision]) -> dict[str, Hashable]:
    """Returns a key for each node, which the same layer has in every method. Methods share weights only in one
    precision.
    """
    counts, found = collections.Counter[Hashable](), dict[str, Hashable]()
    for place in dict.fromkeys(map(origin_of, graph.nodes)):
        counts[kind := (place.module, place.op, fixed.get(place.node))] += 1
        found[place.node] = kind, counts[kind]
    return found
