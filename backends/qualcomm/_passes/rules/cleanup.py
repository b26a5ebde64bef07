"""Removes what other rules leave behind, and fits the whole graph to stock's passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import origin
from ..call import Call
from ..editor import Editor
from ..ops import CONVOLUTIONS, ELEMENTWISE, NATIVE, RESHAPES, TRANSPOSED_CONVOLUTIONS, aten
from ..rule import builtin, graph_rule
from .arithmetic import broadcasts_both

_PERMUTE = [aten.permute.default]
_BIASED = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {aten.linear.default}


def _source(call: Call) -> Any:
    before = call.producer()
    assert before is not None
    return before.operand(0)


@builtin(
    RESHAPES,
    when=lambda call: call.producer(0, RESHAPES),
    operands=lambda call: (_source(call), list(call.out.shape)),
    moves_data=True,
    tidy=True,
)
def merge_reshapes(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Two reshapes are one."""
    return x if list(x.shape) == shape else x.reshape(shape)


def _combined_order(call: Call) -> tuple[Any, ...]:
    before = call.producer()
    assert before is not None
    return before.operand(0), [before[1][axis] % call.rank for axis in call[1]]


@builtin(_PERMUTE, when=lambda call: call.producer(0, _PERMUTE), operands=_combined_order, moves_data=True, tidy=True)
def merge_permutes(x: Tensor, order: list[int]) -> Tensor:
    """Two permutes are one."""
    return x if order == sorted(order) else x.permute(order)


def _only_spreads(call: Call) -> list[Any] | None:
    """The call's arguments without the expands that broadcasting makes needless, if there are any."""
    found = [call.producer(index, [aten.expand.default]) for index in range(len(call.node.args))]
    if not any(found) or len(call.inputs) < 2:
        return None
    shapes = [each.x.shape if each else getattr(call[index], "shape", ()) for index, each in enumerate(found)]
    if torch.broadcast_shapes(*shapes) != call.out.shape or broadcasts_both(call, shapes):
        return None
    return [each.operand(0) if each else argument for each, argument in zip(found, call.node.args, strict=True)]


@builtin(ELEMENTWISE, when=lambda call: not call.node.kwargs and _only_spreads(call), operands=_only_spreads, tidy=True)
def drop_expands(*args: Any, op: Any) -> Tensor:
    """An elementwise operator broadcasts by itself."""
    return op(*args)


@graph_rule
def share_repeats(editor: Editor) -> None:
    """Computes a repeated slice, reshape or other call once."""
    seen: dict[Any, Node] = {}
    for node in list(editor.graph.nodes):
        call = editor.call(node)
        if (
            not call
            or call.op not in NATIVE
            or not isinstance(call.out, Tensor)
            or not call.inputs
            or None in call.consumers
        ):
            continue
        if torch.Tag.nondeterministic_seeded not in call.op.tags and not origin.is_kept_on_cpu(node):
            first = seen.setdefault((call.op, repr((node.args, node.kwargs))), node)
            if first is not node:
                editor.replace(node, first)


@graph_rule
def unshare_constants(editor: Editor) -> None:
    """Stock lays a constant out for its first user, which is wrong for a second one in another layout."""
    for node in list(editor.graph.nodes):
        data = editor.constant(node)
        if data is None or data.dim() < 4 or sum(size > 1 for size in data.shape) == 0:
            continue
        for user in [user for user in node.users if user.target in ELEMENTWISE or user.target is aten.cat.default]:
            if len(node.users) > 1:
                user.replace_input_with(node, editor.add_constant(data.clone(), user))
                editor.fired("unshare_constants", user)


@graph_rule
def unshare_biases(editor: Editor) -> None:
    """A bias is quantized by its input's scale, so a per-channel layer is wrong the second time that it runs."""
    seen: set[Node] = set()
    for node in [each for each in editor.graph.nodes if editor.quantized and each.target in _BIASED]:
        bias = node.args[2] if len(node.args) > 2 else None
        if isinstance(bias, Node) and (data := editor.constant(bias)) is not None:
            if bias in seen:
                node.update_arg(2, editor.add_constant(data.detach().clone(), node))
                editor.fired("unshare_biases", node)
            seen.add(bias)
