"""Which values lie channels last on the HTP, decided once a sweep for the whole graph.

Stock's layout pass holds a convolution channels last, with all that it reaches through the operators that the pass
knows, and puts a Transpose wherever that ends. So each question here is one of what a region of operators touches.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import networkx
from torch import Tensor
from torch.fx import Node

from ..internals import aten_op, tree_leaves
from ..ops import CONVOLUTIONS, ELEMENTWISE, RESHAPES_AND_PERMUTES, TRANSPOSED_CONVOLUTIONS, aten, overloads
from ..qdq import real_users, unquantized

KEEP_LAYOUT = ELEMENTWISE | overloads(
    aten.slice.Tensor, aten.mean.dim, [op.default for op in (aten.cat, aten.pad, aten.flip, aten.prelu)]
)
UNKNOWN_TO_LAYOUT_PASS = overloads(  # of stock, which transposes around them
    [op.default for op in (aten.sin, aten.cos, aten.tanh, aten.rsqrt)], aten.pow.Tensor_Tensor
)
_KNOWN_TO_LAYOUT_PASS = KEEP_LAYOUT - UNKNOWN_TO_LAYOUT_PASS
NEED_CHANNELS_LAST = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {aten.group_norm.default}
LAYOUT_SENSITIVE = NEED_CHANNELS_LAST | {aten.avg_pool2d.default, aten.max_pool2d.default}
_END_A_LAYOUT = RESHAPES_AND_PERMUTES | {aten.linear.default, aten.matmul.default, aten.layer_norm.default}

Edge = Callable[[Node, Node], bool]  # asked of a node and its neighbour


def regions(nodes: Sequence[Node]) -> Iterable[set[Node]]:
    """Splits the nodes into their connected components."""
    graph = networkx.Graph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from((node, user) for node in nodes for user in node.users if user in graph)
    return networkx.connected_components(graph)


def _operands(node: Node) -> list[Node]:
    return list(map(unquantized, node.all_input_nodes))


def _calls(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "call_function" and aten_op(node.target)]


def _is_in(ops: Container[Any]) -> Edge:
    return lambda _, other: aten_op(other.target) in ops


def _may_take_a_layout(_: Node, other: Node) -> bool:
    op = aten_op(other.target)
    return op not in ELEMENTWISE and op not in _END_A_LAYOUT


class _Reach:
    """Whether a goal lies beside a node, or beside the region that it borders. Each region is walked once.

    A node that a rule has made since takes the answer of the regions that it touches.
    """

    def __init__(self, connects: Edge, is_goal: Edge) -> None:
        self._connects, self._is_goal, self._known = connects, is_goal, dict[Node, bool]()

    def __call__(self, node: Node, neighbours: Iterable[Node] | None = None) -> bool:
        beside = _calls([*_operands(node), *real_users(node)] if neighbours is None else neighbours)
        return any(
            self._is_goal(node, neighbour) or (self._connects(node, neighbour) and self._region(neighbour))
            for neighbour in beside
        )

    def _region(self, start: Node) -> bool:
        if start in self._known:
            return self._known[start]
        members, seen, found = [start], {start}, False
        for node in members:
            for other in _calls([*_operands(node), *real_users(node)]):
                found = found or self._is_goal(node, other)
                if other not in seen and self._connects(node, other):
                    seen.add(other)
                    found = found or self._known.get(other, False)
                    members += [] if other in self._known else [other]
        self._known |= dict.fromkeys(members, found)
        return found


class Layouts:
    """Answers which values lie channels last. Each region is walked once."""

    def __init__(self, value: Callable[[Node], Any]) -> None:
        self._value = value
        self._tied = _Reach(self._keeps_layout, self._is_channels_last)
        self._by_stock = _Reach(_is_in(_KNOWN_TO_LAYOUT_PASS), _is_in(LAYOUT_SENSITIVE))
        self._open = _Reach(_is_in(ELEMENTWISE), _may_take_a_layout)

    def is_tied_to_channels_last(self, node: Node) -> bool:
        """Whether operators that run in any layout connect the node to one that needs channels last."""
        return self._tied(node)

    def is_held_last(self, node: Node) -> bool:
        """Whether stock's layout pass would hold the node channels last, on the graph as it is now."""
        op = aten_op(node.target)
        return op in LAYOUT_SENSITIVE or (op in _KNOWN_TO_LAYOUT_PASS and self._by_stock(node))

    def may_be_read_channels_last(self, node: Node) -> bool:
        """Whether stock's layout pass may reach the node from its readers.

        Only elementwise operators that end at reshapes, permutes, products and norms surely keep the pass away.
        """
        return self._open(node, real_users(node))

    def _rank(self, node: Node) -> int:
        values = tree_leaves([self._value(source) for source in (node, *node.all_input_nodes)])
        return max((value.dim() for value in values if isinstance(value, Tensor)), default=0)

    def _keeps_layout(self, node: Node, other: Node) -> bool:
        return aten_op(other.target) in KEEP_LAYOUT and self._rank(node) == self._rank(other)

    def _is_channels_last(self, node: Node, other: Node) -> bool:
        op = aten_op(other.target)
        is_given_so = op is aten.permute.default and other in _operands(node) and to_channels_first(other.args[1])
        return (op in NEED_CHANNELS_LAST or is_given_so) and self._rank(node) == self._rank(other)


def to_channels_first(order: Any) -> bool:
    """Whether a permutation moves the last axis to position 1."""
    return list(order) == [0, len(order) - 1, *range(1, len(order) - 1)]
