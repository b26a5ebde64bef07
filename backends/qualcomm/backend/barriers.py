"""In 8 bits the compiler can make garbage of `maximum(x, x)`, which is the rules' barrier."""

import torch
from torch.export import ExportedProgram

from .._passes.engine.editor import Context, Editor
from .._passes.ops import is_barrier
from .._passes.program import finish
from .._passes.qdq import DEQUANTIZE, encoding_of, is_dequantize


def floor_barriers(program: ExportedProgram) -> ExportedProgram:
    """Each takes the least value of its encoding as its second operand, which changes no value either.

    `program` must be the caller's own copy.
    """
    barriers = [node for node in program.graph.nodes if is_barrier(node) and is_dequantize(node.args[0])]
    encodings = {node: encoding_of(node.all_input_nodes[0]) for node in barriers}
    narrow = {node: encoding for node, encoding in encodings.items() if encoding and encoding[4].itemsize == 1}
    if not narrow:
        return program
    editor = Editor(program.graph_module, {}, Context())
    for node, encoding in narrow.items():
        least, old = editor.add_constant(torch.tensor(encoding[2], dtype=encoding[4]), node), node.all_input_nodes
        node.update_arg(1, editor.add_call(DEQUANTIZE, (least, *encoding), {}, node, node))
        editor.erase_unused(old)
    return finish(program)
