"""What is decided for each operator before any rule runs: its precision, and whether it stays on the CPU."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch.fx import Graph, GraphModule, Node

from ..errors import unknown_name
from . import origin
from .precision import encoded_precision, read_precision
from .qdq import has_encodings


@dataclass(frozen=True)
class Plan:
    """Plain data. `precisions` holds the exceptions to `precision`, by the name of the node.

    A name in `keep_on_cpu` is a module path, an operator (`aten.sin`, `sin`) or one node (`node:sin_1`).
    """

    precision: str = "fp16"
    precisions: Mapping[str, str] = field(default_factory=dict)
    keep_on_cpu: tuple[str, ...] = ()

    def apply(self, module: GraphModule) -> None:
        """Writes itself on the nodes, which hand it on to those that replace them. Q and DQ nodes overrule it."""
        encoded = has_encodings(module.graph)
        graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
            planned = self.precisions.get(origin.record(node)["node"], self.precision)
            origin.stamp(node, precision=encoded_precision(node) if encoded else planned)
            if self.keep_on_cpu and node.graph is module.graph and not _spellings(node).isdisjoint(self.keep_on_cpu):
                origin.stamp(node, cpu=True)


def make_plan(graph: Graph, precision: str, keep_on_cpu: str | Iterable[str]) -> Plan:
    """From what the user typed. A graph that is already quantized has its own precision."""
    names = []
    for typed in [keep_on_cpu] if isinstance(keep_on_cpu, str) else keep_on_cpu:
        names.append(str(typed).strip().removeprefix("torch.ops.").replace("::", "."))
    known = {name for node in graph.nodes if names and node.op == "call_function" for name in _spellings(node)}
    if unknown := [name for name in names if name not in known]:
        hint = "keep_on_cpu takes a module path, an operator or a node of this model."
        raise unknown_name("module or operator", unknown[0], known, hint)
    return Plan(read_precision(graph.nodes) if has_encodings(graph) else precision, keep_on_cpu=tuple(names))


def _spellings(node: Node) -> set[str]:
    record = origin.record(node)
    parts = record["op"].split(".")
    paths = [path.split(".") for path in origin.module_paths(node) if path]
    modules = {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}
    return {f"node:{record['node']}", record["op"], ".".join(parts[:2]), *parts[1:2], *modules}
