"""What is decided for each operator before any rule runs: its precision, its repairs and its place."""

import collections
import difflib
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..errors import unknown_name
from ..support.documents import Document
from . import origin
from .ops import values_at
from .precision import A16W8, A16W16, FLOAT, Precision, by_width, encoded_precision, read_precision
from .qdq import has_encodings
from .refusal import REPAIRED
from .rows import WRITE_ROWS

ON_CPU = "cpu"
WIDER = (A16W8, A16W16, FLOAT)  # the actions of repair that change a precision


@dataclass(frozen=True)
class Repair:
    """One repair: `action` is applied to `nodes`. `region` has the nodes that together showed `problem`."""

    action: str
    nodes: tuple[str, ...] = ()
    region: tuple[str, ...] = ()
    problem: str = ""


@dataclass(frozen=True)
class Plan(Document):
    """Every decision of a lowering, as plain data.

    A node takes its precision from `precisions`, or else from the innermost of `modules` around it, or else from
    `precision`. A name in `keep_on_cpu` is a module path, an operator (`aten.sin`, `sin`) or one node (`node:sin_1`).

    `options` has the fields of Config that shape the file, and `model` the fingerprint of the graph. `held_out` has the
    positions of the samples that a search judged by, which calibration leaves out. `tuned` says, for a node and a
    tuning rule, whether to apply the rule, where the estimate overruled the default.

    With several methods this is the plan of the first, and `methods` has those of the others.
    """

    precision: Precision = FLOAT
    precisions: Mapping[str, Precision] = field(default_factory=dict)
    keep_on_cpu: tuple[str, ...] = ()
    repairs: tuple[Repair, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    model: str = ""
    modules: Mapping[str, Precision] = field(default_factory=dict)
    held_out: tuple[int, ...] = ()
    methods: Mapping[str, "Plan"] = field(default_factory=dict)
    tuned: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)

    def of(self, method: str) -> "Plan":
        """Returns the decisions for that method alone."""
        return replace(self.methods.get(method, self), methods={}, options={}, held_out=())

    def with_method(self, method: str, plan: "Plan") -> "Plan":
        """Returns a copy with `plan` as that method's decisions."""
        if method in self.methods:
            return replace(self, methods={**self.methods, method: plan})
        return replace(plan, methods=self.methods, options=self.options, held_out=self.held_out)

    def everywhere(self, **changes: Any) -> "Plan":
        """Returns a copy with those fields changed in all methods."""
        return replace(self, **changes, methods={name: replace(plan, **changes) for name, plan in self.methods.items()})

    def with_repair(self, repair: Repair) -> "Plan":
        """Returns a copy with one more repair."""
        return replace(self, repairs=(*self.repairs, repair))

    @property
    def used(self) -> set[Precision]:
        """The precisions that any method uses."""
        widened = (Precision(repair.action) for repair in self.repairs if repair.action in WIDER)
        named = {self.precision, *self.modules.values(), *self.precisions.values(), *widened}
        return set(map(Precision, named)).union(*(method.used for method in self.methods.values()))

    @property
    def name(self) -> str:
        """The one precision that it uses, or "mixed"."""
        return self.precision if len(self.used) == 1 else "mixed"

    @property
    def narrowest(self) -> Precision:
        """The precision with the fewest bits that it uses."""
        return min(self.used, key=by_width)

    @property
    def widest(self) -> Precision:
        """The precision with the most bits that it uses."""
        return max(self.used, key=by_width)

    def precision_of(self, node: Node) -> Precision:
        """Returns the precision that is planned for the node, before repairs."""
        innermost = next((path for path in reversed(modules_around(node)) if path in self.modules), "")
        return self.precisions.get(origin.record(node).node) or self.modules.get(innermost, self.precision)

    def apply(self, module: GraphModule) -> None:
        """Writes the decisions on the nodes, which hand them on to their replacements. Q and DQ nodes overrule the
        precision.
        """
        encoded = has_encodings(module.graph)
        actions = collections.defaultdict(list)
        for repair in self.repairs:
            for name in repair.nodes:
                actions[name].append(repair.action)
        graphs = [module.graph for module in module.modules() if isinstance(module, GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
            planned = [self.precision_of(node), *filter(WIDER.__contains__, actions[origin.record(node).node])]
            origin.stamp(node, precision=encoded_precision(node) if encoded else planned[-1])
            if tuned := self.tuned.get(origin.record(node).node):
                origin.stamp(node, tuned=dict(tuned))
            if self.keep_on_cpu and node.graph is module.graph and not _spellings(node).isdisjoint(self.keep_on_cpu):
                origin.stamp(node, cpu=True)
            elif node.graph is module.graph and (repairs := actions.get(origin.record(node).node)):
                origin.stamp(node, repairs=repairs, **{"cpu": True, "refusal": REPAIRED} if ON_CPU in repairs else {})


def fingerprint(graph: Graph) -> str:
    """Returns a hash of the operators, their arguments and their shapes. It does not depend on the weights."""
    calls = {node: index for index, node in enumerate(node for node in graph.nodes if node.op == "call_function")}
    rows = []
    for node in calls:
        shapes = (getattr(value, "shape", ()) for value in values_at(node))
        sizes = [[size if isinstance(size, int) else None for size in shape] for shape in shapes]
        args = node.args[:-1] if node.target is WRITE_ROWS else node.args  # its range comes from calibration
        rows += [(origin.record(node).node, origin.op_name(node), map_arg((args, node.kwargs), calls.get), sizes)]
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def make_plan(
    graph: Graph, precision: Precision, modules: Mapping[str, Precision], on_cpu: Iterable[str], others: Iterable[Node]
) -> Plan:
    """Makes a plan from what the user typed. A graph that is already quantized keeps its own precision.

    A name may also be that of one of `others`, the nodes of other methods.
    """
    calls = [node for node in (*graph.nodes, *others) if node.op == "call_function"]
    paths = {path for node in calls for path in modules_around(node)}
    if strangers := [path for path in modules if path not in paths]:
        nearest = ", ".join(map(repr, difflib.get_close_matches(strangers[0], sorted(paths), 5, 0)))
        hint = f"The nearest of those that run: {nearest}." if paths else "This model has no modules inside it."
        raise unknown_name("module in `precision`", strangers[0], paths, hint)
    names = [str(typed).strip().removeprefix("torch.ops.").replace("::", ".") for typed in on_cpu]
    known = {name for node in calls if names for name in _spellings(node)}
    if unknown := [name for name in names if name not in known]:
        hint = "keep_on_cpu takes a module path, an operator or a node of this model."
        raise unknown_name("module or operator", unknown[0], known, hint)
    precision, modules = (read_precision(graph.nodes), {}) if has_encodings(graph) else (precision, dict(modules))
    return Plan(precision, keep_on_cpu=tuple(dict.fromkeys(names)), model=fingerprint(graph), modules=modules)


def _spellings(node: Node) -> set[str]:
    record = origin.record(node)
    parts = record.op.split(".")
    return {f"node:{record.node}", record.op, ".".join(parts[:2]), *parts[1:2], *modules_around(node)}


def modules_around(node: Node) -> list[str]:
    """Returns the paths of the modules around the node, outermost first, including containers such as a ModuleList."""
    paths = [path.split(".") for path in origin.module_paths(node) if path]
    return list(dict.fromkeys(".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)))
