"""Branches and loops. The HTP runs one straight graph, so both branches are computed and loops are unrolled."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ... import origin
from ...engine import Decline, Editor, graph_rule
from ...engine.fold import fold
from ...internals import aten_op, tree_leaves, tree_map_only
from ...ops import READ_A_NUMBER, aten, is_float, overloads
from ...precision import FLOAT, planned_precision
from ...refusal import Refusal
from ..shapes import scalar

MOST_UNROLLED = 20_000  # operators of one loop
_DIVISIONS = overloads(aten.floor_divide, aten.remainder, aten.fmod, aten.div.Tensor_mode)
_ADVICE = "Keep shapes static, loop a fixed number of times, and keep finished values with torch.where."


@graph_rule
def inline_control_flow(editor: Editor) -> None:
    """`cond` becomes both branches and a select. `scan`, `map` and a `while_loop` of known length are unrolled.

    Before: cond(flag, f, g, [x])
    After:  where(flag, f(where(flag, x, 0)), g(where(flag, 0, x)))
    """
    waiting = [node for node in editor.graph.nodes if _kind(node) and not origin.is_kept_on_cpu(node)]
    if waiting:
        fold(editor, list(editor.graph.nodes), limited=True)  # a counter begins as a constant
    for node in waiting:
        if any(map(editor.has_symbols, node.all_input_nodes)) and not _has_symbolic_predicate(editor, node):
            continue
        inliner = _Inliner(editor, node)
        try:
            results = _KINDS[_kind(node)](inliner, *node.args)
        except Decline as reason:
            editor.erase_unused(inliner.made)
            editor.declined("inline_control_flow", node, str(reason))
            origin.stamp(node, cpu=True, refusal=Refusal(str(reason), _ADVICE))
            continue
        bodies = [str(operand.target) for operand in node.all_input_nodes if inliner.body(operand)]
        editor.fired("inline_control_flow", node)
        editor.replace(node, results)
        editor.erase_unused(inliner.made)
        for name in bodies:
            if not editor.graph.find_nodes(op="get_attr", target=name):
                editor.module.delete_submodule(name)
        waiting += [inner for inner in inliner.made if _kind(inner) and inner.users]
    if waiting:
        editor.forget_ranges()


def _kind(node: Node) -> str:
    name = getattr(node.target, "__name__", "") if node.op == "call_function" and not aten_op(node.target) else ""
    return name if name in _KINDS else ""


def _has_symbolic_predicate(editor: Editor, node: Node) -> bool:
    """As `cond(flag.item(), ...)` has, with all else static."""
    symbolic = [operand for operand in node.all_input_nodes if editor.has_symbols(operand)]
    return _kind(node) == "cond" and symbolic == [node.args[0]] and symbolic[0].target in READ_A_NUMBER


class _Inliner:
    """Builds in front of one control-flow node."""

    def __init__(self, editor: Editor, node: Node) -> None:
        self.editor, self.node, self.made = editor, node, list[Node]()

    def body(self, node: Node) -> Any:
        found = operator.attrgetter(str(node.target))(self.editor.module) if node.op == "get_attr" else None
        return found if isinstance(found, GraphModule) else None

    def add(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """A number that depends on no input is evaluated at once, so that a counter stays known."""
        if op in READ_A_NUMBER and (data := self.editor.constant(args[0])) is not None:
            return data.item()
        if not any(isinstance(leaf, Node) for leaf in tree_leaves((args, kwargs))) and not aten_op(op):
            return op(*args, **kwargs)  # arithmetic on such numbers
        if len(self.made) > MOST_UNROLLED:
            raise Decline(f"unrolled it has more than {MOST_UNROLLED:,} operators")
        self.made.append(node := self.editor.add_call(op, args, kwargs, self.node, self.node))
        value, is_known = self.editor.value(node), all(map(self._is_constant, node.all_input_nodes))
        is_counter = isinstance(value, torch.Tensor) and not self.editor.has_symbols(node) and value.numel() == 1
        if is_known and is_counter and torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            args, kwargs = map_arg((args, kwargs), self.editor.constant)
            return self._attribute(op(*args, **kwargs))
        return node

    def _is_constant(self, node: Node) -> bool:
        return self.editor.constant(node) is not None

    def call(self, function: Node, operands: Sequence[Any]) -> list[Any]:
        body = self.body(function)
        values = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        for inner in body.graph.nodes:
            if inner.op == "get_attr":
                values[inner] = self._attribute(operator.attrgetter(inner.target)(body))
            elif inner.op == "call_function" and (inner.users or not inner.is_impure()):
                args, kwargs = map_arg((inner.args, inner.kwargs), values.__getitem__)
                op = aten.reshape.default if inner.target is aten.view.default else inner.target
                values[inner] = result = self._nested(inner, args) if _kind(inner) else self.add(op, *args, **kwargs)
                if isinstance(result, Node) and "stack_trace" in inner.meta:
                    result.meta["stack_trace"] = inner.meta["stack_trace"]
        return tree_leaves(map_arg(body.graph.output_node().args[0], values.__getitem__))

    def _nested(self, inner: Node, args: Any) -> Node:
        """Copies control flow from inside a body. It is inlined in its turn."""
        with self.editor.graph.inserting_before(self.node):
            self.made.append(node := self.editor.graph.call_function(inner.target, args))  # type: ignore[arg-type]
        node.meta["val"] = tree_map_only(torch.Tensor, self.editor.fake_like, inner.meta["val"])
        origin.inherit(node, self.node)
        return node

    def _attribute(self, value: Any) -> Node:
        if isinstance(value, torch.Tensor):
            self.made.append(self.editor.add_constant(value, self.node))
        else:
            self.editor.module.add_module(name := f"{self.node.name}_body{len(self.made)}", value)
            with self.editor.graph.inserting_before(self.node):
                self.made.append(self.editor.graph.get_attr(name))
        return self.made[-1]

    def known(self, predicate: Any) -> bool | None:
        data = self.editor.constant(predicate) if isinstance(predicate, Node) else predicate
        return None if data is None else bool(data)

    def cond(self, predicate: Any, if_true: Node, if_false: Node, operands: Sequence[Any]) -> list[Any]:
        if (known := self.known(predicate)) is not None:
            return self.call(if_true if known else if_false, operands)
        predicate = predicate.args[0] if predicate.target in READ_A_NUMBER else predicate
        observed = self.editor.observed(predicate)
        flag = self.add(aten.reshape.default, self.add(aten._to_copy.default, predicate, dtype=torch.bool), [])
        branches = [
            self.call(if_true, self._guarded(flag, if_true, operands, observed.size > 0)),
            self.call(
                if_false, self._guarded(self.add(aten.logical_not.default, flag), if_false, operands, not observed.low)
            ),
        ]
        if any(map(self.editor.has_symbols, [self.node, *tree_leaves(branches)])):
            raise Decline("the shapes of its results depend on the data")
        return [self.add(aten.where.self, flag, *pair) for pair in zip(*branches, strict=True)]

    def _guarded(self, is_taken: Node, branch: Node, operands: Sequence[Any], was_taken: bool) -> list[Any]:
        """A branch that is not taken gets zeros, on which it neither overflows nor indexes out of range.

        A quantized one that no sample takes keeps its floats, as they are all that calibration would see of it.
        """
        keeps_floats = not was_taken and (planned_precision(self.node) or FLOAT).is_quantized
        divides = any(node.target in _DIVISIONS for node in self.body(branch).graph.nodes)

        def guard(operand: Any) -> Any:
            if not isinstance(operand, Node) or self.editor.is_static(operand):
                return operand
            value = self.editor.value(operand)
            if value.dtype == torch.bool or value.is_complex() or (keeps_floats and is_float(value)):
                return operand
            idle = self._attribute(scalar(int(divides and not is_float(value)), value))
            return self.add(aten.where.self, is_taken, operand, idle)

        return list(map(guard, operands))

    def while_loop(self, test: Node, step: Node, carried: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        while goes_on := self.known(self.call(test, [*carried, *others])[0]):
            carried = self.call(step, [*carried, *others])
        if goes_on is None or not all(isinstance(result, Node) for result in carried):
            raise Decline("the number of its steps depends on the data")
        return list(carried)

    def scan(self, step: Node, carried: Sequence[Any], sequences: Sequence[Node], others: Sequence[Any]) -> list[Any]:
        rows, count = [], len(carried)
        if not (length := len(self.editor.value(sequences[0]))):
            raise Decline("it has no steps")
        for index in range(length):
            items = [self.add(aten.select.int, sequence, 0, index) for sequence in sequences]
            results = self.call(step, [*carried, *items, *others])
            carried = results[:count]
            rows.append(results[count:])
        return [*carried, *(self.add(aten.stack.default, list(column), 0) for column in zip(*rows, strict=True))]

    def map(self, step: Node, sequences: Sequence[Node], others: Sequence[Any]) -> list[Any]:
        return self.scan(step, [], sequences, others)


_KINDS: dict[str, Callable[..., list[Any]]] = {
    "cond": _Inliner.cond,
    "while_loop": _Inliner.while_loop,
    "scan": _Inliner.scan,
    "map_impl": _Inliner.map,
}
