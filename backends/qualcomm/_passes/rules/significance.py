"""How large a value may be before its readers no longer tell it from a larger one."""

import math

from torch.fx import Node

from ..engine import Call, Editor
from ..ops import ARITHMETIC, COMPARISONS, EXTREMES, MOVES, aten, overloads

FLAT = 16.0  # beyond this a sigmoid or a tanh is constant, and a SiLU or a GELU is a ReLU
_CHOOSE = overloads(
    [MOVES, EXTREMES, aten.where.self, aten.cat.default, aten.clamp.default, aten.hardtanh.default],
    [op.default for op in (aten.relu, aten.amax, aten.amin, aten.neg, aten.abs)],
)
_DIGITS = 2.0**14  # a quotient this far under the largest one is as good as zero


class Significance:
    """Gives that size for each node, by the samples. It never exceeds the size that the samples gave the value."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._sizes = editor, dict[Node, float]()
        for node in reversed(editor.graph.nodes):
            readers = (Call.of(user, editor) for user in node.users)
            wanted = max((self.to(call, node) if call else math.inf for call in readers), default=math.inf)
            self._sizes[node] = min(wanted, editor.observed(node).size)

    def __call__(self, node: Node) -> float:
        return self._sizes.get(node, self._editor.observed(node).size)

    def to(self, call: Call, operand: Node) -> float:
        """Returns the size beyond which one reader no longer tells values of its operand apart."""
        onward, others = self(call.node), [other for other in call.node.args[:2] if other is not operand]
        if call.op in (aten.sigmoid.default, aten.tanh.default):
            return FLAT
        if call.op is aten.exp.default:
            return max(2 * FLAT, call.observed(0).high)
        if call.op in _CHOOSE:
            return onward
        if len(others) != 1 or not (call.op in COMPARISONS or call.op in ARITHMETIC):
            return math.inf
        other = self._editor.observed(others[0])
        if call.op in COMPARISONS:
            return math.inf if other.has_infinity else 2 * other.size + 1
        if call.op is aten.div.Tensor and call.operand(1) is operand:
            return other.size * _DIGITS / onward if onward else math.inf
        if call.op is aten.mul.Tensor and other.is_whole and other.size == 1:
            return onward
        if onward == call.observed().size and not call.observed().has_infinity:
            return math.inf
        if call.op in (aten.add.Tensor, aten.sub.Tensor):
            return onward + other.size
        factor = abs(call.number(others[0]) or 0)
        return math.inf if not factor else onward / factor if call.op is aten.mul.Tensor else onward * factor
