"""Groups the nodes that the HTP takes into the fewest delegates, in linear time."""

import collections
import operator
from collections.abc import Container

from torch.fx import Graph, Node
from torch.fx.passes.infra.partitioner import Partition


def partition_graph(graph: Graph, refused: Container[Node]) -> list[Partition]:
    """Each node goes into the last delegate that can have it, which keeps a weight's DQ beside its reader."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    later: dict[Node, int] = {}  # the delegates that must run after the node, apart from its own
    for node in reversed(calls):
        leaves_cpu = node in refused
        later[node] = max(
            (later[user] + (leaves_cpu and user not in refused) for user in node.users if user in later), default=0
        )
    groups = collections.defaultdict(list)
    for node in calls:
        if node not in refused:
            owner = node.all_input_nodes[0] if node.target is operator.getitem else node
            groups[later.get(owner, later[node])].append(node)
    return [Partition(id=index, nodes=groups[key]) for index, key in enumerate(sorted(groups, reverse=True))]
