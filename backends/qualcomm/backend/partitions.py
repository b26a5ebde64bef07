"""Groups the nodes that the HTP takes into the fewest delegates, in linear time."""

import collections
import operator
from collections.abc import Container

from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.passes.infra.partitioner import Partition

from .._passes.exported_programs import lifted_constants
from .._passes.internals import aten_op
from .._passes.ops import aten
from .._passes.qdq import unquantized

_LAYERS = (aten.linear.default, aten.convolution.default, aten.embedding.default)


def partition_graph(graph: Graph, refused: Container[Node]) -> list[Partition]:
    """Returns the delegates in their order. A node goes into the last one that can have it, so a weight's DQ stays by
    its reader.
    """
    calls = [node for node in graph.nodes if node.op == "call_function"]
    later: dict[Node, int] = {}  # the delegates that must run after the node, apart from its own
    for node in reversed(calls):
        counts = (later[user] + (node in refused and user not in refused) for user in node.users if user in later)
        later[node] = max(counts, default=0)
    groups = collections.defaultdict(list)
    for node in calls:
        if node not in refused:
            owner = node.all_input_nodes[0] if node.target is operator.getitem else node
            groups[later.get(owner, later[node])].append(node)
    return [Partition(id=index, nodes=groups[key]) for index, key in enumerate(sorted(groups, reverse=True))]


def split_by_weights(partitions: list[Partition], count: int, program: ExportedProgram) -> list[Partition]:
    """Cuts the partitions before a layer, wherever the weights so far pass another `count`th of all."""
    if count == 1:
        return partitions
    stored = {name: data.numel() for name, data in lifted_constants(program).items() if data is not None}

    def weights(node: Node) -> int:
        sizes = (stored.get(unquantized(source).name, 0) for source in node.all_input_nodes)
        return sum(sizes) if aten_op(node.target) in _LAYERS else 0

    total, seen = sum(weights(node) for partition in partitions for node in partition.nodes), 0
    groups: dict[tuple[int, int], list[Node]] = collections.defaultdict(list)
    for index, partition in enumerate(partitions):
        share, places, constant = 0, dict[Node, int](), set[Node]()
        for node in sorted(partition.nodes):
            if size := weights(node):
                share, seen = (2 * seen + size) * count // (2 * total), seen + size
            places[node] = share
            if all(operand in constant or operand.name in stored for operand in node.all_input_nodes):
                constant.add(node)
        for node in sorted(places, reverse=True):  # such as a weight's DQ, which goes with its layer
            if node in constant:
                places[node] = min((places[user] for user in node.users if user in places), default=places[node])
        first = min((place for node, place in places.items() if weights(node)), default=0)
        for node in sorted(places):
            groups[index, max(places[node], first)].append(node)
    return [Partition(id=index, nodes=groups[key]) for index, key in enumerate(sorted(groups))]
