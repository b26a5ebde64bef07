"""Faults of casts."""

import torch
from torch import Tensor

from ... import origin
from ...engine import Call, Editor, builtin, fault, graph_rule
from ...ops import ARG_REDUCTIONS, BARRIER, ROUNDINGS, aten
from ..legalize.dtypes import casts_between, number_kind
from ..shapes import barrier


@fault("A cast from float to integer rounds, or vanishes", "x = tensor([0.25, 1.75, -1.75, 2.25]); x.long().float()")
@builtin(aten._to_copy, when=lambda call: casts_between(2, 1)(call) and not _is_rounded(call))
def truncating_cast(x: Tensor, *, out: Tensor, quantized: bool) -> Tensor:
    """The HTP rounds a float where PyTorch truncates it, and stock drops a cast to integer that is cast back.

    Before: x.int()
    After:  trunc(x).int()
    """
    # A quantized whole number may lie just under its value, so it moves away from the edge.
    return (x.trunc() + x.sign() * 0.25 if quantized else x.trunc().round()).to(out.dtype)


def _is_rounded(call: Call) -> bool:
    found = call.producer()
    while found and (
        found.op.namespace != "aten" or found.op in (aten.reshape.default, aten.view.default, aten.permute.default)
    ):
        found = found.producer()
    return "truncating_cast" in origin.rules_of(call.node) or (found is not None and found.op in ROUNDINGS)


@fault("A cast from float to bool makes small values false", "x = tensor([0.25, 1.75, -1.75, -0.25]); x.bool()")
@builtin(aten._to_copy, when=lambda call: number_kind(call.out) == 0 and number_kind(call.x) != 0)
def cast_to_bool(x: Tensor) -> Tensor:
    """The HTP's cast to bool rounds, so that small values become false.

    Before: x.bool()
    After:  x != 0
    """
    return (x if x.is_floating_point() or x.is_complex() or x.itemsize > 2 else x.int()) != 0


@fault("Bytes that are cast to float are read as booleans", "x = tensor([0, 7, 255]).byte(); x.float()")
@builtin(aten._to_copy, when=lambda call: call.x.dtype == torch.uint8, once=True)
def bytes_as_numbers(x: Tensor) -> Tensor:
    """The HTP's cast from bytes is right only to int32: goes by way of that, with a barrier to keep the two apart.

    Before: bytes.float()
    After:  barrier(bytes.int()).float()
    """
    return barrier(aten._to_copy(x, dtype=torch.int32))


@fault("An int64 input that is also an output comes back as int32", "x = torch.arange(8); (x, x + 1)")
@graph_rule
def returned_input(editor: Editor) -> None:
    """Stock narrows such an input for all its users, the output among them: returns a copy.

    Before: return ids, ids + 1
    After:  return barrier(ids), ids + 1
    """
    output = editor.graph.output_node()
    for node in output.all_input_nodes:
        value = editor.value(node)
        is_input = node.op == "placeholder" and editor.constant(node) is None and not editor.is_mutable(node)
        if (
            is_input
            and getattr(value, "dtype", None) == torch.int64
            and not editor.has_symbols(node)
            and value.dim() <= 4
        ):
            copy = editor.add_call(BARRIER, (node, node), {}, before=output, like=node)
            output.replace_input_with(node, copy)
            editor.fired("returned_input", copy)


@fault(
    "Stock fails on an `argmax` that several operators take as an index",
    "x = randn(8, 4); (lambda i: (x.gather(1, i), x.scatter(1, i, 2.0), i + tensor([1, 2])))(x.argmax(1, True))",
)
@graph_rule
def shared_index(editor: Editor) -> None:
    """Stock adds casts around ours, and cannot merge a chain of them that forks: puts a barrier in it.

    Before: i = argmax(x).int(); f(i), g(i)
    After:  i = barrier(argmax(x).int()); f(i), g(i)
    """
    for cast in editor.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        users = list(cast.users)
        if (
            cast.all_input_nodes[0].target in ARG_REDUCTIONS
            and len(users) > 1
            and editor.value(cast).dtype == torch.int32
        ):
            copy = editor.add_call(BARRIER, (cast, cast), {}, before=cast.next, like=cast)
            for user in users:
                user.replace_input_with(cast, copy)
            editor.fired("shared_index", cast)
