"""Records the operators that a function calls on fake tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate

from ..internals import OpOverload, TorchDispatchMode, aten_op, schema
from ..ops import aten

_ALIASES = (aten.lift_fresh.default, aten.lift_fresh_copy.default, aten.detach_.default, aten.detach.default)


def record(function: Callable[..., Any], values: Sequence[Any], *, symbolic: bool, whole_composites: bool) -> Graph:
    """A graph with no mutation and no dead node. Each `get_attr` holds its tensor in `meta["data"]`.

    With `whole_composites`, linear, reshape and the like stay as they are written, as the quantizer expects.
    """
    is_plain = whole_composites and not symbolic
    graph = _Recorder().run(function, values) if is_plain else _with_make_fx(function, values, whole_composites)
    if any((op := aten_op(node.target)) and schema(op).is_mutable for node in graph.nodes):
        graph = _with_make_fx(torch.func.functionalize(function), values, pre_dispatch=False)
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)
    return graph


def _with_make_fx(function: Callable[..., Any], values: Sequence[Any], pre_dispatch: bool) -> Graph:
    module = make_fx(function, pre_dispatch=pre_dispatch)(*values)
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            node.meta["data"] = getattr(module, node.target)
        elif node.target in _ALIASES:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    return module.graph


class _Recorder(TorchDispatchMode):
    """For static shapes. make_fx gives the same graph, but its set-up costs more than most rules do."""

    def __init__(self) -> None:
        super().__init__()
        self._graph = Graph()
        self._nodes: dict[int, Node] = {}  # by the identity of the tensor, which the node's value keeps alive

    def run(self, function: Callable[..., Any], values: Sequence[Any]) -> Graph:
        for index, value in enumerate(values):
            self._bind(value, self._graph.placeholder(f"input{index}"))
        with torch.inference_mode(), self:  # without autograd, composites arrive undecomposed
            result = function(*values)
        self._graph.output(map_aggregate(result, self._operand))
        return self._graph

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in _ALIASES:
            self._nodes[id(result)] = node = self._operand(args[0])
            node.meta.setdefault("aliases", []).append(result)
        elif schema(op).is_mutable or (id(result) not in self._nodes and _holds_tensors(result)):
            self._bind(result, self._graph.call_function(op, *map_aggregate((args, kwargs or {}), self._operand)))
        return result

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            self._nodes[id(value)] = self._graph.create_node("get_attr", "constant")
            self._nodes[id(value)].meta["data"] = value
        return self._nodes[id(value)] if isinstance(value, Tensor) else value

    def _bind(self, value: Any, node: Node) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                self._bind(item, self._graph.call_function(operator.getitem, (node, index)))


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in (value if isinstance(value, list | tuple) else [value]))
