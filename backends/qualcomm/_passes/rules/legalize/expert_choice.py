"""Routers that add a bias to their scores and choose groups of experts first, as DeepSeek's does."""

import math
import operator

import torch
from torch import Tensor

from ...engine import Call, Editor, builtin, graph_rule
from ...ops import RESHAPES, aten, overloads

_READ_THE_SHAPE = overloads(aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros)


def _marks_every_place(call: Call) -> bool:
    index = call.operand("index")
    choice = call.call_of(index.args[0]) if index.target is operator.getitem and index.args[1] == 1 else None
    if choice is None or choice.op is not aten.topk.default or not call.x.dim():
        return False
    return choice.x.shape == call["index"].shape == call.x.shape and (choice["dim"] - call["dim"]) % call.x.dim() == 0


@builtin(aten.scatter.value, when=_marks_every_place, operands=lambda call: (call["value"],))
def every_group(value: float, *, out: Tensor) -> Tensor:
    """A router that keeps all its groups masks none.

    Before: zeros.scatter(1, topk(scores, all of them).indices, 1)
    After:  ones
    """
    return torch.full(out.shape, value, dtype=out.dtype)


def _is_only_ranked(call: Call, is_summed: bool = False) -> list[Call] | None:
    """If a term that all scores share changes no result: the fills that are ranked with them."""
    fills: list[Call] = []
    for user in call.consumers:
        if user and user.op in _READ_THE_SHAPE:
            continue
        if user is None or user.operand(0) is not call.node:
            return None
        if user.op is aten.topk.default:
            sums = [user.call_of(reader) for item in user.node.users if item.args[1] == 0 for reader in item.users]
            is_summed_only = all(total and total.op is aten.sum.dim_IntList for total in sums)
            found = [_is_only_ranked(total, True) for total in sums if total] if is_summed_only else [None]
        elif user.op is aten.masked_fill.Scalar and not is_summed:
            found = [[user], _is_only_ranked(user)]
        else:
            found = [_is_only_ranked(user, is_summed) if user.op in RESHAPES else None]
        if any(fills is None for fills in found):
            return None
        fills += [fill for fills in found for fill in fills or ()]
    return fills


@graph_rule
def centre_expert_bias(editor: Editor) -> None:
    """Beside a large bias the scores round alike: takes off the part that all experts share.

    Before: topk(sigmoid(logits) + bias)
    After:  topk(sigmoid(logits) + (bias - median(bias)))
    """
    for node in editor.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        call = Call.of(node, editor)
        if not call or not call.producer(0, [aten.sigmoid.default, aten.softmax.int]) or call["alpha"] != 1:
            continue
        bias = call.constant(1)
        shared = float(bias.detach().median()) if bias is not None and bias.numel() else 0.0
        if bias is None or not 0.25 < abs(shared) < math.inf or (fills := _is_only_ranked(call)) is None:
            continue
        node.update_arg(1, editor.add_constant(bias - shared, node))
        for fill in fills:
            fill.node.update_arg(2, fill["value"] - shared)
        editor.forget_ranges()
        editor.fired("centre_expert_bias", node)
