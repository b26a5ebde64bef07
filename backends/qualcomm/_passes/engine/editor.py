"""A graph being rewritten: its values, its constants and the record of what the rules did."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch.backends.transforms.utils import reserve_node_names
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .. import origin
from ..hardware import Hardware
from ..internals import FakeTensorMode, detect_fake_mode, empty_fake, tree_leaves, tree_map_only
from ..qdq import is_encoding, unquantized
from .bounds import BoundsCache
from .layout_analysis import Layouts
from .observe import Observations

Lifted = Mapping[str, Tensor | None]


@dataclass
class Journal:
    """For each operator of the user's model, the rules that fired and those that declined, with their reasons.

    `costs` has what a rule that fired wants the user to know. `choices` has the forms that are cheaper only at some
    shapes, and whether each was taken.
    """

    fired: dict[tuple[str, origin.Origin], None] = field(default_factory=dict)
    declined: dict[tuple[str, origin.Origin], str] = field(default_factory=dict)
    costs: dict[origin.Origin, str] = field(default_factory=dict)
    choices: dict[tuple[str, origin.Origin], bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    """What holds for a whole graph. In `training`, parameters are not constants.

    With `masks_saturate`, the quantizer that follows keeps a mask's fill out of every range. `samples` gives the values
    of all placeholders, for each call that the model is known to get.
    """

    hardware: Hardware = field(default_factory=Hardware)
    training: bool = False
    masks_saturate: bool = False
    journal: Journal = field(default_factory=Journal)
    samples: Callable[[], Iterable[list[Any]]] = tuple


class Editor:
    """Edits a graph, and keeps its fake values and analyses up to date.

    `lifted` holds the data of stored placeholders by name, and None for those that the program writes to.
    """

    def __init__(self, module: GraphModule, lifted: Lifted | None = None, context: Context | None = None) -> None:
        self.module, self.graph, self.context = module, module.graph, context or Context()
        self.fake_mode, self.modified, self._lifted = _fake_mode(module), False, lifted or {}
        writes = self.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self._written = {node.args[0].target for node in writes}
        self._numbers, self._added = itertools.count(), set[str]()
        self.bounds = BoundsCache(self.value, self.constant)
        self.observed = Observations(module, self.context.samples)
        self.layouts = Layouts(self.value)
        reserve_node_names(module)

    def value(self, node: Node) -> Any:
        """Returns the node's fake value. It computes those that `convert_pt2e` leaves out."""
        if "val" in node.meta:
            return node.meta["val"]
        if node.op == "get_attr":
            return self.fake_like(self._stored(node))
        if node.op == "call_function":
            self.refresh(node)
        return node.meta.get("val")

    def refresh(self, node: Node) -> None:
        """Recomputes a call's fake value from its arguments."""
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: self.fake_like(self.value(operand)))
        node.meta.pop("unbacked_bindings", None)
        with self.fake_mode:
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]

    def fake_like(self, value: Any) -> Any:
        """Returns the value with a new, contiguous fake in place of each tensor."""
        if isinstance(value, list | tuple):
            return tree_map_only(Tensor, self.fake_like, value)
        return empty_fake(self.fake_mode, value) if isinstance(value, Tensor) else value

    def has_symbols(self, node: Node) -> bool:
        """Whether the node's value is symbolic, or has a symbolic size."""
        values = tree_leaves(self.value(node))
        numbers = [size for value in values for size in (value.shape if isinstance(value, Tensor) else [value])]
        return any(isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) for number in numbers)

    def constant(self, node: Node) -> Tensor | None:
        """Returns the data of a stored tensor that never changes, and else None."""
        data = None if self.is_mutable(node) else self._stored(node)
        return None if self.context.training and isinstance(data, torch.nn.Parameter) else data

    def dequantized_constant(self, node: Node) -> Tensor | None:
        """Returns the data of a constant that may lie behind Q and DQ nodes, and else None."""
        if not is_encoding(node):
            return self.constant(node)
        if self.constant(unquantized(node)) is None:
            return None
        args, kwargs = map_arg((node.args, node.kwargs), self.dequantized_constant)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _stored(self, node: Node) -> Tensor | None:
        if node.op == "placeholder":
            return self._lifted.get(node.name)
        data = operator.attrgetter(str(node.target))(self.module) if node.op == "get_attr" else None
        return data if isinstance(data, Tensor) else None

    def is_static(self, node: Node, reach: int = 8) -> bool:
        """Whether the value will be stored: it is now, or is up to `reach` calls away from parameters in training."""
        node = unquantized(node)
        if node.op != "call_function":
            return not self.is_mutable(node) and self._stored(node) is not None
        near = self.context.training and reach > 0
        return near and all(self.is_static(source, reach - 1) for source in node.all_input_nodes)

    def is_mutable(self, node: Node) -> bool:
        """Whether the node is a buffer that the program writes to."""
        node = unquantized(node)
        return node.target in self._written or (node.name in self._lifted and self._lifted[node.name] is None)

    def add_constant(self, data: Tensor, before: Node) -> Node:
        """Stores a tensor, and returns a new node for it in front of `before`."""
        name = next(name for number in self._numbers if not hasattr(self.module, name := f"_qnn_constant{number}"))
        self.module.register_buffer(name, data.detach().contiguous())
        self._added.add(name)
        with self.graph.inserting_before(before):
            node = self.graph.get_attr(name)
        node.meta["val"] = self.fake_like(data)
        origin.inherit(node, before)
        return node

    def add_call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], before: Node, like: Node) -> Node:
        """Returns a new call in front of `before`, with the origin of `like`."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        origin.inherit(node, like)
        self.refresh(node)
        return node

    def chain(self, node: Node, steps: Iterable[tuple[Any, ...]], before: Node, like: Node) -> Node:
        """Adds calls that each read the one before, and returns the last. A step is an operator and its other
        arguments.
        """
        for op, *arguments in steps:
            node = self.add_call(op, (node, *arguments), {}, before, like)
        return node

    def replace(self, node: Node, results: Any) -> None:
        """Points the users of `node` at `results` (a list, for several outputs), and erases what that leaves unused."""
        if isinstance(results, list | tuple):
            for user in list(node.users):
                if user.users:
                    self.observed.hand_on(user, results[user.args[1]])  # type: ignore[index]
                    user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
                self.graph.erase_node(user)
        elif results is not None:
            self.observed.hand_on(node, results)
            node.replace_all_uses_with(results)
        self.erase_unused([node])
        self.modified = True

    def reroute(self, node: Node, users: Iterable[Node], new: Node) -> Node:
        """Makes those users read `new` in place of `node`, and returns `new`."""
        for user in users:
            user.replace_input_with(node, new)
        return new

    def erase_unused(self, nodes: Iterable[Node]) -> None:
        """Erases those of the nodes that have no users, and then whatever only they read."""
        stack, gone = list(nodes), set()
        while stack:
            node = stack.pop()
            if node in gone or node.users or node.op in ("placeholder", "output") or not is_alive(node):
                continue
            stack.extend(source for source in node.all_input_nodes if not source.is_impure())
            gone.add(node)
            self.graph.erase_node(node)
            if node.op == "get_attr" and node.target in self._added:
                delattr(self.module, str(node.target))

    def forget_ranges(self) -> None:
        """Drops all bounds and observations, after an edit that changes what a node holds."""
        self.bounds = BoundsCache(self.value, self.constant)
        self.observed.forget()

    def forget_layouts(self) -> None:
        """Drops what is known of layouts, so that it is decided anew."""
        self.layouts = Layouts(self.value)

    def fired(self, rule: str, node: Node) -> None:
        """Records that a rule changed the node."""
        self.modified = True
        self.context.journal.fired[rule, origin.origin_of(node)] = None

    def declined(self, rule: str, node: Node, reason: str) -> None:
        """Records why a rule could not change the node."""
        self.context.journal.declined[rule, origin.origin_of(node)] = reason


def is_alive(node: Node) -> bool:
    """Whether the node is still in its graph."""
    return node.prev.next is node


def _fake_mode(module: GraphModule) -> FakeTensorMode:
    """The mode of the inputs, which owns the graph's symbols."""
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    modes = (detect_fake_mode([value]) for value in reversed(tree_leaves(values)))
    return next(filter(None, modes), None) or FakeTensorMode()
