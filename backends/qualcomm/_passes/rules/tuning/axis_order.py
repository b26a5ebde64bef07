"""The order of axes in which operators run, decided once for the whole graph.

Those that stock's layout pass does not hold channels last form regions, each of which takes its cheapest order.
"""

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...engine.layout_analysis import regions
from ...ops import ELEMENTWISE, REDUCTIONS, RESHAPES, aten, is_barrier, is_float
from ...qdq import is_encoding
from ..conv_geometry import TILE_DEPTH
from ..decompose.pad import TILE
from ..shapes import at_rank

Order = tuple[int, ...]
_ALONG_AXES = REDUCTIONS | {aten.cat.default, aten.slice.Tensor, aten.flip.default}  # which their second argument names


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
            return {_after(order, wanted) for user in reader.users for wanted in self.wanted(user, rank)}
        return {self._own(reader, rank)}

    def crossings(self, region: set[Node], rank: int) -> set[tuple[Node, Order]]:
        """Each value that enters or leaves, with the order that it has outside."""
        found = set[tuple[Node, Order]]()
        for node in region:
            for operand in set(node.all_input_nodes) - region:
                if not self._editor.is_static(operand):
                    has_rank = self._editor.value(operand).dim() == rank
                    found.add((operand, self.given(operand, rank) if has_rank else tuple(range(rank))))
            found |= {(node, order) for reader in set(node.users) - region for order in self.wanted(reader, rank)}
        return found

    def _ends_a_chain(self, region: set[Node]) -> bool:
        """Whether it reads a permute of a reshape, which `merge_moves` may yet make one Transpose with others."""
        before = (
            producer for node in region for producer in self.calls[node].producers if self._permute(producer.node)
        )
        return any(neighbour.producer(0, RESHAPES) for neighbour in before)

    def cheapest(self, region: set[Node], rank: int) -> Order:
        """The order that transposes the fewest values. In a tie, the one written.

        A slice, a `cat` or a reduction is slow on the innermost axis. With those an order must keep their axes off
        that one, spare every Transpose, and take no more than twice the tiles.
        """
        crossings = [
            (at_rank(self._editor.value(node), rank).shape, order) for node, order in self.crossings(region, rank)
        ]
        written, orders = tuple(range(rank)), sorted({order for _, order in crossings})

        def transposed(inside: Order) -> int:
            return sum(
                shape.numel()
                for shape, outside in crossings
                if [axis for axis in inside if shape[axis] > 1] != [axis for axis in outside if shape[axis] > 1]
            )

        def tiles(inside: Order) -> int:
            return sum(_tiles([self.calls[node].out.shape[axis] for axis in inside]) for node in region)

        if axes := {axis % rank for node in region if node.target in _ALONG_AXES for axis in _axes(self.calls[node])}:
            if self._ends_a_chain(region):
                return written
            most = 2 * tiles(written)
            orders = [
                order for order in orders if order[-1] not in axes and not transposed(order) and tiles(order) <= most
            ]
        return min([written, *orders], key=transposed)


def _axes(call: Call) -> list[int]:
    return call[1] if isinstance(call[1], list) else [call[1]]


def _tiles(shape: Sequence[int]) -> int:
    return math.prod(
        math.ceil(size / side) for size, side in zip(shape[::-1], (TILE_DEPTH, TILE, TILE, 1), strict=False)
    )


def _takes_any_order(call: Call) -> bool:
    has_one_rank = {tensor.dim() for tensor in call.tensors} == {call.rank}
    return call.op in ELEMENTWISE or (has_one_rank and call[1] not in (None, []))


def _is_free(call: Call) -> bool:
    """Not a barrier, nor a node of a graph that is rewritten already: work-arounds have chosen their neighbours."""
    record = origin.record(call.node)
    if call.symbolic or record.cpu or record.searched or is_barrier(call.node):
        return False
    is_encoded = any(map(is_encoding, [*call.node.all_input_nodes, *call.node.users]))
    is_plain = _takes_any_order(call) and not is_encoded and all(map(is_float, call.tensors))
    return is_plain and not call.layouts.is_held_last(call.node)


def _permuted(editor: Editor, operand: Node, order: Order, reader: Node) -> Node:
    value: Tensor = editor.value(operand)
    if not value.dim():
        return operand
    if (data := editor.constant(operand)) is not None:
        return editor.add_constant(at_rank(data, len(order)).permute(order), reader)
    raised = [(aten.reshape.default, list(at_rank(value, len(order)).shape))] * (value.dim() < len(order))
    return editor.chain(operand, [*raised, (aten.permute.default, list(order))], reader, reader)


def _arguments(editor: Editor, node: Node, reordered: dict[Node, Node], order: Order) -> tuple[Any, dict[str, Any]]:
    call = Call.of(node, editor)
    if call is None or call.op not in _ALONG_AXES:
        return map_arg(node.args, reordered.__getitem__), dict(node.kwargs)
    data, axes, *others = map_arg(list(call.operands.values()), reordered.__getitem__)
    moved = [_inverse(order)[axis] for axis in axes] if isinstance(axes, list) else _inverse(order)[axes]
    return (data, moved, *(others[:1] if call.op in REDUCTIONS else others)), {}


def _reorder(editor: Editor, region: Iterable[Node], order: Order) -> None:
    reordered: dict[Node, Node] = {}
    for node in sorted(region):
        for operand in node.all_input_nodes:
            if operand not in reordered:
                reordered[operand] = _permuted(editor, operand, order, node)
        new = editor.add_call(node.target, *_arguments(editor, node, reordered, order), node, node)
        back = editor.add_call(aten.permute.default, (new, list(_inverse(order))), {}, node, node)
        reordered[back] = new
        editor.fired("reorder_region", node)
        editor.replace(node, back)


def _reorder_regions(editor: Editor, ops: Container[Any]) -> None:
    layout = _Layout(editor)
    free = {node: call for node, call in layout.calls.items() if node.target in ops and _is_free(call)}
    decided = []
    for rank in (3, 4):
        for region in regions([node for node, call in free.items() if call.rank == rank]):
            if (order := layout.cheapest(region, rank)) != tuple(range(rank)):
                decided.append((region, order))
    for region, order in decided:
        _reorder(editor, region, order)
    if decided:
        editor.forget_ranges()
        editor.forget_layouts()


@graph_rule
def reorder_region(editor: Editor) -> None:
    """Operators run in the order of axes that their neighbours hold, if that spares Transposes.

    Before: f(x.permute(order)).permute(inverse)
    After:  f(x)
    """
    _reorder_regions(editor, ELEMENTWISE | _ALONG_AXES)
    _reorder_regions(editor, ELEMENTWISE)
