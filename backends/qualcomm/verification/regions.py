"""Cuts a few operators out of a program, with the values that really reach them."""

import collections
import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.export import ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._passes import origin, qdq
from .._passes.exported_programs import assemble, lifted_constants
from .._passes.internals import row_major_fake, tree_flatten, tree_leaves
from .._passes.ops import for_any_strides, has_static_shape
from .._passes.rows import READS, WRITE_ROWS
from .._passes.rules.shapes import FP16_MAX
from ..backend.placement import is_operator
from ..capture.evaluate import watch
from ..capture.inputs import describe, own_copy
from ..capture.method import Method

Region = Sequence[Node]
_LARGE = 64.0  # rules treat masks, ids and angles by where they come from, so such values keep their producers
_CHEAP = 8  # producers that one input of a region may draw in


class Regions:
    """Cuts regions out of one call. `steps` has the operators that depend on an input, and at which a region
    may end.
    """

    def __init__(self, method: Method) -> None:
        self._program, self._method = method.exported, method
        nodes = list(self._program.graph.nodes)
        self._stored = {name: data for name, data in lifted_constants(self._program).items() if data is not None}
        self._variable = {node for node in nodes if node.op == "placeholder" and node.name not in self._stored}
        for node in nodes:
            if node.op == "call_function" and not self._variable.isdisjoint(node.all_input_nodes):
                self._variable.add(node)
        self.steps = [node for node in nodes if node in self._variable and is_operator(node) and _can_end(node)]
        self.steps = [node for node in self.steps if node.target not in (*READS, WRITE_ROWS)]  # they only copy
        self._is_step, self._sizes = set(self.steps), dict[Node, float]()
        self._values(set())

    def named(self, names: Iterable[str]) -> Region:
        """Returns the steps with these names."""
        wanted = set(names)
        return [node for node in self.steps if name_of(node) in wanted]

    def step_of(self, result: Node) -> Node:
        """Returns the operator behind a getitem, a Q or a DQ."""
        return result if result in self._is_step else self.step_of(result.all_input_nodes[0])

    def ancestors(self, region: Region, depth: float) -> list[Node]:
        """Returns the steps of the region and those up to `depth` before it, the nearest first."""
        found, queue = dict.fromkeys(region, 0), collections.deque(region)
        while queue:
            node = queue.popleft()
            for source in node.all_input_nodes:
                if (
                    source in self._variable
                    and source not in found
                    and found[node] + (source in self._is_step) <= depth
                ):
                    found[source] = found[node] + (source in self._is_step)
                    queue.append(source)
        return [node for node in found if node in self._is_step]

    def nodes_of(self, region: Region) -> tuple[list[Node], list[Node]]:
        """Returns all the nodes that go with these steps, and the nodes whose values enter as inputs."""
        inside, entries = set(region), set[Node]()
        for node in (trailing := list(region)):
            trailing += [user for user in node.users if user.target is operator.getitem or qdq.is_encoding(user)]
        inside.update(trailing)
        stack = [(source, _CHEAP) for node in inside for source in node.all_input_nodes]
        while stack:
            node, spare = stack.pop()
            if node in inside:
                continue
            is_large = self._sizes.get(node, 0) > _LARGE and spare > 0 and not self._takes_weights(node)
            can_enter = node in self._variable and _is_plain(node) and not qdq.is_encoding(node)
            if can_enter and (node.op == "placeholder" or not is_large):
                entries.add(node)
            else:
                inside.add(node)
                stack += [(source, spare - 1) for source in node.all_input_nodes]
        return sorted(inside), sorted(entries - inside)

    def overflowing(self, region: Region) -> tuple[Node, float] | None:
        """Returns the first step that fp16 cannot hold, and its largest value. A mask's fill does not count."""
        steps = (node for node in self.nodes_of(region)[0] if node in self._is_step)
        return next(((node, size) for node in steps if FP16_MAX < (size := self._sizes.get(node, 0)) < 1e30), None)

    def _takes_weights(self, node: Node) -> bool:
        return any(
            source.name in self._stored and self._stored[source.name].dim() > 1 for source in node.all_input_nodes
        )

    def cut(self, region: Region) -> tuple[Method, list[Node]]:
        """Returns the region as a program of its own, and the nodes of the model that are its outputs."""
        nodes, entries = self.nodes_of(region)
        inside, members = set(nodes), set(region)
        for node in nodes:
            if not is_operator(node) and not members.isdisjoint(node.all_input_nodes):
                members.add(node)
        results = [node for node in nodes if node in members and _is_plain(node) and not inside.issuperset(node.users)]
        results = [node for node in results if not qdq.is_quantize(node)]
        graph, copies = Graph(), dict[Node, Node]()
        for node in [node for node in nodes if node.op == "placeholder"] + entries:
            copies[node] = graph.placeholder(f"{'b_stored' if node.name in self._stored else 'value'}{len(copies)}")
            copies[node].meta["val"] = row_major_fake(value) if isinstance(value := node.meta["val"], Tensor) else value
        weights = {copy: self._stored[node.name] for node, copy in copies.items() if node.name in self._stored}
        for node in (node for node in nodes if node.op != "placeholder"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = for_any_strides(node.target)
        graph.output(tuple(copies[node] for node in results))
        outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(copies[node].name), None) for node in results]
        given, returned = tree_flatten((tuple(entries), {}))[1], tree_flatten(tuple(results))[1]
        stored = {copy: (copy.name, data.detach()) for copy, data in weights.items()}
        call = ModuleCallEntry("", ModuleCallSignature([], [], given, returned))
        program = assemble(self._program, graph, stored, outputs, call)
        values = self._values(set(entries))
        return Method(program, [values[node] for node in entries]), results

    def _values(self, wanted: set[Node]) -> dict[Node, Any]:
        """Runs the model anew for each cut, as all its values together may not fit in memory."""
        found = {}

        def see(node: Node, value: Any) -> Any:
            if node in wanted:
                found[node] = own_copy(value)
                if len(found) == len(wanted):
                    raise StopIteration
            elif not wanted and node in self._variable and _is_plain(node) and value.is_floating_point():
                self._sizes[node] = float(value.abs().max())
            return value

        with contextlib.suppress(StopIteration):
            watch(self._program, self._method.inputs, self._method.state, see)
        return found

    def repeats(self, region: Region) -> list[dict[Node, Node]]:
        """Returns the other places with the same operators, shapes and wiring, each as a map from the
        region's nodes.
        """
        inside = set(self.nodes_of(region)[0]) & self._variable
        found = (self._match(region[-1], other, inside, {}) for other in self.steps if other is not region[-1])
        return [candidate for candidate in found if candidate and all(node in candidate for node in region)]

    def _match(self, node: Node, other: Node, inside: set[Node], pairs: dict[Node, Node]) -> dict[Node, Node] | None:
        if node in pairs:
            return pairs if pairs[node] is other else None
        if _types(node) != _types(other) or (node in self._variable) != (other in self._variable):
            return None
        pairs[node] = other
        if node not in inside:
            return pairs
        ours, theirs = list[Node](), list[Node]()  # gathered while the other arguments are compared
        settings = repr(map_arg((node.args, node.kwargs), ours.append))
        is_alike = settings == repr(map_arg((other.args, other.kwargs), theirs.append)) or qdq.is_encoding(node)
        if node.target != other.target or not is_alike:
            return None
        operands = zip(ours, theirs, strict=True)
        return pairs if all(self._match(*operand, inside, pairs) for operand in operands) else None


def name_of(node: Node) -> str:
    """Returns the name that the node had in the exported model."""
    return origin.record(node).node


def _types(node: Node) -> list[str]:
    return list(map(describe, tree_leaves(node.meta.get("val"))))


def _is_plain(node: Node) -> bool:
    """Whether the value can go in or out of a program."""
    return has_static_shape(value := node.meta.get("val")) and not value.is_complex() and value.numel() > 0


def _can_end(node: Node) -> bool:
    items = [user for user in node.users if user.target is operator.getitem and user.users]
    return any(map(_is_plain, items)) or (_is_plain(node) and bool(node.users))
