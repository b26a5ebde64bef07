"""What is decided for each operator before any rule runs: its precision, its repairs and its place."""

import collections
import difflib
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..errors import unknown_name
from . import origin
from .internals import tree_leaves
from .precision import encoded_precision, fineness, read_precision
from .qdq import has_encodings

FORMAT_VERSION = 1
ON_CPU = "cpu"
WIDER = ("16a8w", "16a16w", "fp16")  # the actions of repair that change a precision
REPAIRED = "repair moved it to the CPU, as no form of it was right on the HTP"


@dataclass(frozen=True)
class Repair:
    """One finding: `action` is done to `nodes`. `region` has the nodes that showed `problem` together."""

    action: str
    nodes: tuple[str, ...]
    region: tuple[str, ...] = ()
    problem: str = ""


@dataclass(frozen=True)
class Plan:
    """Plain data. A node takes its precision from `precisions`, the innermost of `modules` around it, or `precision`.

    A name in `keep_on_cpu` is a module path, an operator (`aten.sin`, `sin`) or one node (`node:sin_1`).
    `options` has the other arguments of `lower` that shaped the build, and `model` the fingerprint of the graph.
    `held_out` has the positions of the samples that a search judged by, which calibration leaves out. With several
    methods this is the first one's plan, and `methods` has those of the others. `tuned` says, for a node and a tuning
    rule, whether to apply it, where the estimate overruled the default.
    """

    precision: str = "fp16"
    precisions: Mapping[str, str] = field(default_factory=dict)
    keep_on_cpu: tuple[str, ...] = ()
    repairs: tuple[Repair, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    model: str = ""
    modules: Mapping[str, str] = field(default_factory=dict)
    held_out: tuple[int, ...] = ()
    methods: Mapping[str, "Plan"] = field(default_factory=dict)
    tuned: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)

    @property
    def used(self) -> set[str]:
        raised = (each.action for each in self.repairs if each.action in WIDER)
        return {self.precision, *self.modules.values(), *self.precisions.values(), *raised}

    @property
    def name(self) -> str:
        """The precision of the whole."""
        return self.precision if len(self.used) == 1 else "mixed"

    @property
    def coarsest(self) -> str:
        return min(self.used, key=fineness)

    @property
    def widest(self) -> str:
        return max(self.used, key=fineness)

    def precision_of(self, node: Node) -> str:
        innermost = next((path for path in reversed(modules_around(node)) if path in self.modules), "")
        return self.precisions.get(origin.record(node)["node"]) or self.modules.get(innermost, self.precision)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1)

    def apply(self, module: GraphModule) -> None:
        """Writes itself on the nodes, which hand it on to those that replace them. Q and DQ nodes overrule it."""
        encoded = has_encodings(module.graph)
        actions = collections.defaultdict(list)
        for repair in self.repairs:
            for name in repair.nodes:
                actions[name].append(repair.action)
        graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
            planned = [
                self.precision_of(node),
                *(each for each in actions[origin.record(node)["node"]] if each in WIDER),
            ]
            origin.stamp(node, precision=encoded_precision(node) if encoded else planned[-1])
            if tuned := self.tuned.get(origin.record(node)["node"]):
                origin.stamp(node, tuned=dict(tuned))
            if self.keep_on_cpu and node.graph is module.graph and not _spellings(node).isdisjoint(self.keep_on_cpu):
                origin.stamp(node, cpu=True)
            elif node.graph is module.graph and (own := actions.get(origin.record(node)["node"])):
                origin.stamp(node, repairs=own, **{"cpu": True, "refusal": REPAIRED} if ON_CPU in own else {})


def fingerprint(graph: Graph) -> str:
    """Of the operators, their arguments and their shapes. Other weights leave it the same."""
    calls = {node: index for index, node in enumerate(node for node in graph.nodes if node.op == "call_function")}
    rows = [
        (origin.record(node)["node"], origin.op_name(node), map_arg((node.args, node.kwargs), calls.get), _shapes(node))
        for node in calls
    ]
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def _shapes(node: Node) -> list[Any]:
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [[size if isinstance(size, int) else None for size in getattr(each, "shape", ())] for each in values]


def make_plan(
    graph: Graph, precision: str, modules: Mapping[str, str], keep_on_cpu: Iterable[str], others: Iterable[Node] = ()
) -> Plan:
    """From what the user typed. A graph that is already quantized has its own precision.

    A name may also be that of one of `others`, the nodes of other methods.
    """
    calls = [node for node in (*graph.nodes, *others) if node.op == "call_function"]
    paths = {path for node in calls for path in modules_around(node)}
    if strangers := [path for path in modules if path not in paths]:
        nearest = ", ".join(map(repr, difflib.get_close_matches(strangers[0], sorted(paths), 5, 0)))
        hint = f"The nearest of those that run: {nearest}." if paths else "This model has no modules inside it."
        raise unknown_name("module in `precision`", strangers[0], paths, hint)
    names = []
    for typed in keep_on_cpu:
        names.append(str(typed).strip().removeprefix("torch.ops.").replace("::", "."))
    known = {name for node in calls if names for name in _spellings(node)}
    if unknown := [name for name in names if name not in known]:
        hint = "keep_on_cpu takes a module path, an operator or a node of this model."
        raise unknown_name("module or operator", unknown[0], known, hint)
    precision, modules = (read_precision(graph.nodes), {}) if has_encodings(graph) else (precision, dict(modules))
    return Plan(precision, keep_on_cpu=tuple(dict.fromkeys(names)), model=fingerprint(graph), modules=modules)


def _spellings(node: Node) -> set[str]:
    record = origin.record(node)
    parts = record["op"].split(".")
    return {f"node:{record['node']}", record["op"], ".".join(parts[:2]), *parts[1:2], *modules_around(node)}


def modules_around(node: Node) -> list[str]:
    """From the outermost, with containers that are never called, such as a ModuleList."""
    paths = [path.split(".") for path in origin.module_paths(node) if path]
    return list(dict.fromkeys(".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)))
