"""One operator call in a graph, as a rule's check sees it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .. import origin
from ..hardware import Hardware
from ..internals import OpOverload, aten_op, schema, tree_leaves
from ..precision import Precision, encoded_precision, planned_precision
from ..qdq import real_users, unquantized
from .bounds import Bounds
from .editor import Editor
from .layout_analysis import Layouts
from .observe import Observation


class Call:
    """One operator in a graph, with its arguments and its neighbours.

    `call["dim"]` or `call[1]` is an argument, with defaults filled in. Tensors have a shape and a dtype but no data.
    """

    def __init__(self, node: Node, op: OpOverload, editor: Editor, skips_encodings: bool = False) -> None:
        self.node, self.op, self._editor, self._skips_encodings = node, op, editor, skips_encodings

    @classmethod
    def of(cls, node: object, editor: Editor, skips_encodings: bool = False) -> Call | None:
        """Returns the call that a node is, or None if it is no operator."""
        op = aten_op(node.target) if isinstance(node, Node) and node.op == "call_function" else None
        return cls(node, op, editor, skips_encodings) if isinstance(node, Node) and op else None

    @functools.cached_property
    def without_encodings(self) -> Call:
        """The same call, whose producers, consumers and constants are those behind any Q and DQ nodes."""
        return Call(self.node, self.op, self._editor, skips_encodings=True)

    @functools.cached_property
    def operands(self) -> dict[str, Any]:
        """The arguments by name, in the schema's order, with graph nodes in place of tensors."""
        given = self.node.args
        return {
            name: given[position] if position < len(given) else self.node.kwargs.get(name, default)
            for position, (name, default) in enumerate(_parameters(self.op))
        }

    def operand(self, key: int | str) -> Any:
        """Returns an argument by its position or name, with a graph node in place of a tensor."""
        return self.operands[key] if isinstance(key, str) else list(self.operands.values())[key]

    def source(self, key: int | str) -> Any:
        """Returns an operand in a form that tells whether two calls read the same value."""
        return self._behind(self.operand(key))

    def _behind(self, operand: Any) -> Any:
        return unquantized(operand) if self._skips_encodings and isinstance(operand, Node) else operand

    def call_of(self, operand: object) -> Call | None:
        """Returns the call that computes any node of the graph, or None if it is no operator."""
        return Call.of(self._behind(operand), self._editor, self._skips_encodings)

    def __getitem__(self, key: int | str) -> Any:
        return map_arg(self.operand(key), self._editor.value)

    def get(self, name: str, default: Any = None) -> Any:
        """Returns an argument, or `default` if the operator has none of that name."""
        return self[name] if name in self.operands else default

    @property
    def x(self) -> Tensor:
        """The first argument."""
        return self[0]

    @property
    def out(self) -> Any:
        """The fake result."""
        return self._editor.value(self.node)

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        """The fake values of the tensors that it reads."""
        return [value for value in map(self._editor.value, self.node.all_input_nodes) if isinstance(value, Tensor)]

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """The fake values of the tensors that it reads and returns."""
        return self.inputs + [value for value in tree_leaves(self.out) if isinstance(value, Tensor)]

    @property
    def rank(self) -> int:
        """The greatest rank among its inputs and outputs."""
        return max((tensor.dim() for tensor in self.tensors), default=0)

    @property
    def precision(self) -> Precision:
        """The node's precision, as planned or as its Q and DQ nodes say."""
        return planned_precision(self.node) or encoded_precision(self.node)

    @property
    def quantized(self) -> bool:
        """Whether this node's activations are integers, or about to be."""
        return self.precision.is_quantized

    @property
    def masks_take_the_range(self) -> bool:
        """Whether a mask's fill would take up this node's whole quantized range."""
        return self.quantized and not self._editor.context.masks_saturate

    def pays(self, rule: str, usually: object = True) -> bool:
        """Whether to take a form that is cheaper only at some shapes: as `tune` has decided, or else as
        `usually` says.
        """
        taken = origin.record(self.node).tuned.get(rule, bool(usually))
        self._editor.context.journal.choices[rule, origin.origin_of(self.node)] = taken
        return taken

    @property
    def hardware(self) -> Hardware:
        """What the graph is rewritten for."""
        return self._editor.context.hardware

    @property
    def soc(self) -> str | None:
        """The chip that the graph is rewritten for, if one is named."""
        return self.hardware.soc

    @functools.cached_property
    def symbolic(self) -> bool:
        """Whether any of its inputs or outputs has a symbolic size."""
        return any(map(self._editor.has_symbols, [self.node, *self.node.all_input_nodes]))

    def constant(self, key: int | str) -> Tensor | None:
        """The data of a tensor argument that does not depend on an input."""
        return self.data_of(self.operand(key))

    def data_of(self, operand: object) -> Tensor | None:
        """Returns the data of any node that does not depend on an input, and else None."""
        read = self._editor.dequantized_constant if self._skips_encodings else self._editor.constant
        return read(operand) if isinstance(operand, Node) else None

    def number(self, operand: object) -> float | None:
        """The value of a real number, or of a constant with one element."""
        data = self.data_of(operand)
        value = data.item() if data is not None and data.numel() == 1 else operand
        return float(value) if isinstance(value, int | float) else None

    def bounds(self, key: int | str | Node | None = None) -> Bounds:
        """Returns what any input can put in an argument, in a node, or by default in the result."""
        return self._editor.bounds(self._subject(key))

    def observed(self, key: int | str | Node | None = None) -> Observation:
        """Returns what the samples put in an argument, in a node, or by default in the result."""
        return self._editor.observed(self._subject(key))

    def _subject(self, key: int | str | Node | None) -> Any:
        return self.node if key is None else key if isinstance(key, Node) else self.operand(key)

    @property
    def layouts(self) -> Layouts:
        """Tells which values of the graph lie channels last."""
        return self._editor.layouts

    def value_of(self, node: Node) -> Any:
        """Returns the fake value of any node of the graph."""
        return self._editor.value(node)

    def is_static(self, key: int | str) -> bool:
        """Whether an argument is absent, a constant or a quantized constant."""
        operand = self.operand(key)
        return not isinstance(operand, Node) or self._editor.is_static(operand)

    def is_mutable_buffer(self, key: int | str) -> bool:
        """Whether an argument is a buffer that the model writes to."""
        return self._editor.is_mutable(self.operand(key))

    def producer(self, key: int | str = 0, ops: Iterable[OpOverload] | None = None) -> Call | None:
        """The call that computes an argument, if it is one of `ops`."""
        found = self.call_of(self.operand(key))
        return found if found and (ops is None or found.op in ops) else None

    @property
    def producers(self) -> list[Call]:
        """The calls that compute its inputs."""
        return [found for node in self.node.all_input_nodes if (found := self.call_of(node))]

    @property
    def consumers(self) -> list[Call | None]:
        """The calls that read its result. None stands for the graph's output, or anything else that is no operator."""
        return [self.call_of(user) for user in (real_users(self.node) if self._skips_encodings else self.node.users)]

    @property
    def neighbours(self) -> list[Call]:
        """The producer of the first argument and the consumers, looking through Q and DQ nodes."""
        nodes = [*map(unquantized, self.node.all_input_nodes[:1]), *real_users(self.node)]
        return [found for node in nodes if (found := self.call_of(node))]

    @property
    def has_one_consumer(self) -> bool:
        """Whether exactly one node reads its result."""
        return len(self.consumers) == 1

    def uses_output(self, index: int) -> bool:
        """Whether anything reads that one of its several results."""
        users = self.node.users
        return any(user.target is not operator.getitem or (user.args[1] == index and user.users) for user in users)


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in schema(op).arguments]
