"""Evaluates the part of a graph that depends on no input."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .. import origin
from ..internals import aten_op, schema, tree_leaves
from ..ops import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, aten, for_any_strides, has_static_shape, overloads
from .call import Call
from .editor import Editor, is_alive

GROWTH_LIMIT = 4 << 20  # bytes that a folded value may have beyond twice those of the constants it comes from
BROADCAST_LIMIT = 64 << 10  # the same where the last step only repeats values
WORK_LIMIT = 1 << 30  # bytes of one intermediate value

_BROADCASTS = overloads(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to, aten.repeat, aten.tile)
_UNINITIALIZED = overloads(aten.empty, aten.empty_strided, aten.empty_permuted, aten.empty_like, aten.new_empty)
_TAKE_WEIGHTS = overloads(aten.convolution, [op.overloadpacket for op in CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS])


def fold(editor: Editor, nodes: Iterable[Node], limited: bool) -> list[Node]:
    """Replaces constant results among `nodes` with their data, and returns the new constants."""
    sources: dict[Node, int] = {}  # for each constant call, the bytes of the largest stored tensor behind it
    for node in nodes:
        if is_alive(node) and _is_pure(editor, node):
            sizes = [
                sources.get(source, getattr(editor.constant(source), "nbytes", None)) for source in node.all_input_nodes
            ]
            if None not in sizes:
                sources[node] = (sum if node.target is aten.cat.default else max)([0, *filter(None, sizes)])
    chosen, needed, stays = [], dict[Node, None](), set[Node]()
    for node in reversed(list(sources)):
        if any(user not in sources or user in stays for user in node.users):
            is_tensor = isinstance(editor.value(node), Tensor)
            if is_tensor and (not limited or _is_worth_storing(editor, node, sources[node])):
                chosen.append(node)
                needed[node] = None
            else:
                stays.add(node)
        if any(user in needed for user in node.users):
            needed[node] = None
    values: dict[Node, Any] = {}
    constants, stored = [], set(chosen)
    for node in reversed(needed):
        values[node] = _evaluate(editor, node, values)
        for source in node.all_input_nodes:
            is_read_later = any(user not in values and user in needed for user in source.users)
            if source in values and source not in stored and not is_read_later:
                values[source] = None  # no later step reads it
    for node in chosen:
        constants.append(editor.add_constant(values.pop(node), node))
        editor.replace(node, constants[-1])
    return constants


def _is_pure(editor: Editor, node: Node) -> bool:
    if node.op != "call_function" or origin.is_kept_on_cpu(node):
        return False
    if node.target is not operator.getitem:
        op = aten_op(node.target)
        is_ours = op is node.target and op is not None and op.namespace in ("aten", "prims", "qnn_passes")
        if op is None or not is_ours or schema(op).is_mutable:
            return False
        if torch.Tag.nondeterministic_seeded in op.tags and not _is_switched_off(editor, node):
            return False
    values = tree_leaves(editor.value(node))
    return all(map(has_static_shape, values)) and sum(value.nbytes for value in values) <= WORK_LIMIT


def _is_switched_off(editor: Editor, node: Node) -> bool:
    call = Call.of(node, editor)
    return call is not None and (call.get("train") is False or call.get("dropout_p") == 0)


def _is_worth_storing(editor: Editor, node: Node, source_bytes: int) -> bool:
    if any(user.target in _TAKE_WEIGHTS and user.args[0] is not node for user in node.users):
        return True
    limit = BROADCAST_LIMIT if node.target in _BROADCASTS else GROWTH_LIMIT
    return editor.value(node).nbytes <= 2 * source_bytes + limit


def _evaluate(editor: Editor, node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: values.get(operand, editor.constant(operand)))
    with torch.no_grad():
        result = for_any_strides(node.target)(*args, **kwargs)
    if isinstance(result, Tensor):
        return result.zero_() if node.target in _UNINITIALIZED else result.resolve_conj()
    return result
