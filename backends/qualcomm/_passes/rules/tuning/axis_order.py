"""The order of axes in which elementwise operators run, decided once for the whole graph.

Stock's layout pass holds a convolution and all that it reaches through the operators it knows channels last, and puts a
Transpose wherever that ends. The other elementwise operators form regions, each of which takes its cheapest order.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...engine.layout import regions
from ...ops import ELEMENTWISE, aten, is_barrier, is_float
from ...qdq import is_encoding
from ..shapes import at_rank

Order = tuple[int, ...]


def _inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=lambda axis: order[axis] % len(order)))


def _after(first: Sequence[int], second: Sequence[int]) -> Order:
    """One permute that does both."""
    return tuple(first[axis] % len(first) for axis in second)


class _Layout:
    """An order `p` says that memory holds `value.permute(p)`."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.calls = {node: call for node in editor.graph.nodes if (call := Call.of(node, editor))}

    def _own(self, node: Node, rank: int) -> Order:
        return (0, *range(2, rank), 1) if rank > 2 and self._editor.layouts.is_held_last(node) else tuple(range(rank))

    def _permute(self, node: Node) -> Sequence[int] | None:
        return self.calls[node][1] if node.target is aten.permute.default else None

    def given(self, node: Node, rank: int) -> Order:
        """In which the value is there without a Transpose."""
        if order := self._permute(node):
            return _after(_inverse(order), self.given(node.all_input_nodes[0], rank))
        return self._own(node, rank)

    def wanted(self, reader: Node, rank: int) -> set[Order]:
        """In which the reader takes it without one."""
        if order := self._permute(reader):
            return {_after(order, each) for user in reader.users for each in self.wanted(user, rank)}
        return {self._own(reader, rank)}

    def borders(self, region: set[Node], rank: int) -> set[tuple[Node, Order]]:
        """Each value that enters or leaves, with the order that it has outside."""
        found = set[tuple[Node, Order]]()
        for node in region:
            for operand in set(node.all_input_nodes) - region:
                if not self._editor.is_static(operand):
                    has_rank = self._editor.value(operand).dim() == rank
                    found.add((operand, self.given(operand, rank) if has_rank else tuple(range(rank))))
            found |= {(node, order) for reader in set(node.users) - region for order in self.wanted(reader, rank)}
        return found

    def cheapest(self, region: set[Node], rank: int) -> Order:
        """The order that transposes the fewest values. In a tie, the one written."""
        borders = [(at_rank(self._editor.value(node), rank).shape, order) for node, order in self.borders(region, rank)]

        def transposed(inside: Order) -> int:
            return sum(
                shape.numel()
                for shape, outside in borders
                if [axis for axis in inside if shape[axis] > 1] != [axis for axis in outside if shape[axis] > 1]
            )

        return min([tuple(range(rank)), *sorted({order for _, order in borders})], key=transposed)


def _is_free(call: Call) -> bool:
    """Not a barrier, nor a node of a graph that is rewritten already: work-arounds have chosen their neighbours."""
    record = origin.record(call.node)
    if call.node.target not in ELEMENTWISE or call.symbolic or record.cpu or record.searched or is_barrier(call.node):
        return False
    is_encoded = any(map(is_encoding, [*call.node.all_input_nodes, *call.node.users]))
    return not is_encoded and all(map(is_float, call.tensors)) and not call.layouts.is_held_last(call.node)


def _permuted(editor: Editor, operand: Node, order: Order, reader: Node) -> Node:
    value: Tensor = editor.value(operand)
    if not value.dim():
        return operand
    if (data := editor.constant(operand)) is not None:
        return editor.add_constant(at_rank(data, len(order)).permute(order), reader)
    raised = [(aten.reshape.default, list(at_rank(value, len(order)).shape))] * (value.dim() < len(order))
    return editor.chain(operand, [*raised, (aten.permute.default, list(order))], reader, reader)


def _reorder(editor: Editor, region: Iterable[Node], order: Order) -> None:
    reordered: dict[Node, Node] = {}
    for node in sorted(region):
        for operand in node.all_input_nodes:
            if operand not in reordered:
                reordered[operand] = _permuted(editor, operand, order, node)
        args: Any = tuple(reordered[each] if isinstance(each, Node) else each for each in node.args)
        new = editor.add_call(node.target, args, dict(node.kwargs), node, node)
        back = editor.add_call(aten.permute.default, (new, list(_inverse(order))), {}, node, node)
        reordered[back] = new
        editor.fired("reorder_region", node)
        editor.replace(node, back)


@graph_rule
def reorder_region(editor: Editor) -> None:
    """Elementwise operators run in the order of axes that their neighbours hold, if that spares Transposes."""
    layout = _Layout(editor)
    free = {node: call for node, call in layout.calls.items() if _is_free(call)}
    decided = []
    for rank in (3, 4):
        for region in regions([node for node, call in free.items() if call.rank == rank]):
            if (order := layout.cheapest(region, rank)) != tuple(range(rank)):
                decided.append((region, order))
    for region, order in decided:
        _reorder(editor, region, order)
    if decided:
        editor.forget_ranges()
