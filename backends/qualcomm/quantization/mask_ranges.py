"""A mask's fill only has to be deep enough. Its true size would take the whole quantized range.

The graph shows which tensors may hold one: a fill must pass through sums, choices and scalings to an operator that
absorbs it, such as a softmax. Calibration shows which do. Their ranges leave it out, so that it saturates.
"""

from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule, Node

from .._passes.engine.editor import Editor
from .._passes.ops import CONVERT, EXTREMES, MOVES, aten, is_float, overloads
from .observers import Onward, Use

_FILL = 60000.0  # stock overwrites what is larger
# The power of the other operand by which a depth grows.
_SCALINGS: dict[Any, int] = {aten.mul.Tensor: -1, aten.div.Tensor: 1}
_PASS = overloads(
    [MOVES, EXTREMES, CONVERT, _SCALINGS, aten.add.Tensor, aten.sub.Tensor, aten.neg.default],
    [aten.where.self, aten.cat.default, aten.log_softmax.int],
)
_SOURCES = aten.log.default, aten._to_copy.default  # the logarithm of 0, and a mask that was computed in integers
_BELOW, _ABOVE = frozenset([-1]), frozenset([1])
_ABSORB: dict[Any, frozenset[int]] = {
    **dict.fromkeys([aten.softmax.int, aten.exp.default, aten.relu.default, aten.amax.default], _BELOW),
    **dict.fromkeys([aten.sigmoid.default, aten.tanh.default], _BELOW | _ABOVE),
    aten.argmax.default: _BELOW,
    aten.argmin.default: _ABOVE,
    aten.amin.default: _ABOVE,
}


class Masks:
    """Finds the tensors of a graph that may hold a mask's fill, and caps the huge constants among them."""

    def __init__(self, module: GraphModule) -> None:
        editor, nodes = Editor(module), list(module.graph.nodes)
        self._infinite, reached = set[Node](), set[Node]()  # from a constant beyond fp16, and from any source
        for node in nodes:
            sources = node.all_input_nodes if node.target in _PASS else []
            data = editor.constant(node)
            size = (
                max(abs(float(extreme)) for extreme in data.detach().aminmax())
                if is_float(data) and data.numel()
                else 0
            )
            if size > _FILL or not self._infinite.isdisjoint(sources):
                self._infinite.add(node)
            is_origin = size >= Use.HUGE or node.op == "placeholder" or node.target in _SOURCES
            if is_origin or not reached.isdisjoint(sources):
                reached.add(node)
        self._may_hold = set[Node]()
        for node in reversed([node for node in nodes if node in reached and is_float(editor.value(node))]):
            if all(self._sides(user, node) for user in node.users):
                self._may_hold.add(node)
        for node in [node for node in nodes if node.op == "get_attr" and node in self._infinite & self._may_hold]:
            capped = editor.add_constant(editor.constant(node).clamp(-_FILL, _FILL), node)  # type: ignore[union-attr]
            node.replace_all_uses_with(capped)
            editor.erase_unused([node])
            self._may_hold.add(capped)
            self._infinite.add(capped)

    def _sides(self, user: Node, source: Node) -> frozenset[int]:
        """On which `user` can take a fill that is less deep than it was."""
        if user.op == "output":  # it comes out as the least value, where its size would leave nothing of the others
            return _BELOW if source in self._infinite else frozenset()
        if user.target is aten.topk.default:
            return _BELOW if (*user.args, None, None)[3] is not False and user.kwargs.get("largest", True) else _ABOVE
        is_divisor = user.target is aten.div.Tensor and user.args[1] is source
        if user.target in _PASS and user in self._may_hold and not user.kwargs and not is_divisor:
            return _BELOW | _ABOVE
        return _ABSORB.get(user.target, frozenset())

    def describe(self, use: Use, tensors: set[Node], observers: Mapping[Any, Any]) -> None:
        """Notes in `use` which fills the readers absorb, for an observer that `tensors` share."""
        if not (held := tensors & self._may_hold):
            return
        edges = [(node, user) for node in held for user in node.users]
        use.sides = frozenset.intersection(_BELOW | _ABOVE, *(self._sides(user, node) for node, user in edges))
        passing = [(node, user) for node, user in edges if user.target in _PASS and user not in tensors]
        use.onward = [_onward(*edge, observers) for edge in passing]


def _onward(node: Node, user: Node, observers: Mapping[Any, Any]) -> Onward:
    others = [source for source in user.all_input_nodes if source is not node and is_float(source.meta.get("val"))]
    return Onward(
        observers.get(user), [observers.get((other, user)) for other in others], _SCALINGS.get(user.target, 0)
    )
