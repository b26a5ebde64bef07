"""Values that share their memory with something that the model writes to."""

import torch
from torch.fx import Node

from ...engine import Editor, graph_rule
from ...internals import aten_op
from ...ops import BARRIER, aten


@graph_rule
def copy_old_state(editor: Editor) -> None:
    """A result that is a view of a buffer would show the buffer's new value, and stock drops a clone.

    Before: return buffer, before it is written
    After:  return barrier(buffer)
    """
    writes = editor.graph.find_nodes(op="call_function", target=aten.copy_.default)
    output = editor.graph.output_node()
    for user in [*writes, output]:
        for result in user.all_input_nodes[user is not output :]:
            if editor.is_mutable(_storage(result)) and not editor.has_symbols(result):
                op = aten.bitwise_or.Tensor if editor.value(result).dtype == torch.bool else BARRIER
                copy = editor.add_call(op, (result, result), {}, before=writes[0] if writes else output, like=result)
                user.replace_input_with(result, copy)
                editor.fired("copy_old_state", copy)


def _storage(node: Node) -> Node:
    while (op := aten_op(node.target)) and op.is_view:
        node = node.all_input_nodes[0]
    return node
