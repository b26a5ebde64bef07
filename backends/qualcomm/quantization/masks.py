"""A mask's fill only has to be deep enough. Its true size would take the whole quantized range."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from .._passes.engine.editor import Context, Editor
from .._passes.ops import CONVERT, MOVES, aten, is_barrier, is_float, overloads
from .._passes.rules.legalize.attention import MASKED
from .observers import FADED, Use

_FILL = 60000.0  # stock overwrites what is larger
_UNOBSERVED = 1000.0  # taken for the spread of scores in fp16
_SUMS = overloads(aten.add.Tensor, aten.sub.Tensor)
_CHOICES = overloads(MOVES, CONVERT, aten.where.self, aten.cat.default, aten.maximum.default, aten.minimum.default)
_ABSORB = overloads(
    aten.softmax.int, aten.sigmoid.default, aten.tanh.default, aten.exp.default, aten.relu.default,
    aten.amax.default, aten.amin.default, aten.argmax.default, aten.argmin.default,
)  # fmt: skip


class Masks:
    """`fills` has each tensor that a huge constant reaches on its way to an operator that absorbs it, and its size."""

    def __init__(self, module: GraphModule) -> None:
        self.fills: dict[Node, float] = {}
        self._editor = editor = Editor(module, {}, Context())
        for node in module.graph.find_nodes(op="get_attr"):
            data = editor.constant(node)
            if data is None or not is_float(data) or not data.numel() or data.abs().max() < -MASKED:
                continue
            huge = data[data.abs() >= -MASKED].clamp(-_FILL, _FILL)
            if (huge.sign() == huge[0].sign()).all() and (
                reached := self._follow(node, float(huge[huge.abs().argmin()]))
            ):
                capped = editor.add_constant(data.clamp(-_FILL, _FILL), node)
                node.replace_all_uses_with(capped)
                self.fills |= {capped if each is node else each: fill for each, fill in reached.items()}
                editor.erase_unused([node])

    def _follow(self, constant: Node, fill: float) -> dict[Node, float]:
        """Empty if the constant's size matters to anything."""
        reached, waiting = {constant: fill}, [constant]
        while waiting:
            node = waiting.pop()
            for user in node.users:
                if _absorbs(user, reached[node]):
                    continue
                if not (sign := self._sign_through(user, node)):
                    return {}
                if user not in reached:
                    reached[user] = reached[node] * sign
                    waiting.append(user)
        return reached

    def _sign_through(self, user: Node, source: Node) -> int:
        """Zero if `user` does not hand the fill on as it is."""
        if user.target in _SUMS and not user.kwargs:
            return -1 if user.target is aten.sub.Tensor and user.args[1] is source else 1
        if user.target is aten.mul.Tensor:
            flags = [self._editor.bounds(each) for each in user.all_input_nodes if each is not source]
            return int(len(flags) == 1 and (flags[0].within(0, 1) or not self._is_computed_from_floats(user, source)))
        return -1 if user.target is aten.neg.default else int(user.target in _CHOICES or is_barrier(user))

    def _is_computed_from_floats(self, user: Node, source: Node) -> bool:
        """`(1 - mask) * lowest` has no bounds if the mask is an input. A large gain has a layer before it."""
        waiting = [each for each in user.all_input_nodes if each is not source]
        while waiting:
            node = waiting.pop()
            if node.op == "call_function" and is_float(self._editor.value(node)):
                if node.target not in _SUMS | _CHOICES | {aten._to_copy.default, aten.mul.Tensor, aten.neg.default}:
                    return True
                waiting += node.all_input_nodes
        return False

    def describe(self, use: Use, tensors: Iterable[Node], observers: Mapping[Any, Any]) -> None:
        """For an observer that `tensors` share."""
        if masked := [each for each in tensors if each in self.fills]:
            use.sentinel = min((self.fills[each] for each in masked), key=abs)
            use.depth = functools.partial(self._depth, masked, observers)

    def _depth(self, tensors: Iterable[Node], observers: Mapping[Any, Any]) -> float:
        """What is added on the way must not lift a hidden value among the others."""
        depths = [FADED]
        for node, user in ((node, user) for node in tensors for user in node.users if user in self.fills):
            others = [each for each in user.all_input_nodes if each is not node and is_float(each.meta.get("val"))]
            spreads = [getattr(observers.get((each, user)), "spread", _UNOBSERVED) for each in others]
            depths.append(self._depth([user], observers) + (user.target is not aten.mul.Tensor) * math.fsum(spreads))
        return max(depths)


def _absorbs(user: Node, fill: float) -> bool:
    from_below = (aten.softmax.int, aten.exp.default, aten.relu.default, aten.amax.default, aten.argmax.default)
    from_above = (aten.amin.default, aten.argmin.default)
    return user.target in _ABSORB and user.target not in (from_above if fill < 0 else from_below)
