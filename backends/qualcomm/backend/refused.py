"""Decomposes, in edge dialect, the operators that stock keeps whole and then refuses."""

import torch
from executorch.exir.passes.scalar_to_tensor_pass import ScalarToTensorPass
from torch.export import ExportedProgram
from torch.fx import Node

from .._passes import origin, qdq
from .._passes.engine import Call, Decline, Editor
from .._passes.engine.inline import inline
from .._passes.engine.trace import Tracer
from .._passes.exported_programs import copy_program, finish, placeholders
from .._passes.refusal import Refusal, refusal_of
from .._passes.rules.decompose.decompose import has_decomposition, pytorch_decomposition


def decompose_refused(program: ExportedProgram, reasons: dict[str, Refusal]) -> ExportedProgram:
    """Returns a copy with the refused nodes decomposed. The pieces carry the refusal from `reasons`, for the report."""
    program = copy_program(program)
    editor = Editor(program.graph_module)
    tracer = Tracer(editor)

    def expand(node: Node) -> None:
        if not (call := Call.of(node, editor)) or not has_decomposition(call.op):
            return
        try:
            traced, inputs = tracer.trace(pytorch_decomposition, call)
        except Decline:
            return
        new, result = inline(editor, node, None, traced, inputs, {})
        editor.replace(node, result)
        for piece in new:
            if (inner := Call.of(piece, editor)) and {torch.Tag.core, torch.Tag.view_copy}.isdisjoint(inner.op.tags):
                expand(piece)

    for node in [node for node in program.graph.nodes if node.name in reasons]:
        # Nothing calibrated the pieces of a quantized operator, so they run in float on the CPU.
        on_cpu = origin.is_kept_on_cpu(node) or bool(qdq.input_encodings(node))
        origin.stamp(node, refusal=refusal_of(node) or reasons[node.name], cpu=on_cpu)
        expand(node)
    program = finish(program)
    with_tensors = ScalarToTensorPass()(program.graph_module).graph_module
    for new, old in zip(with_tensors.graph.find_nodes(op="placeholder"), placeholders(program).values(), strict=True):
        old.arg.name = new.name
    return finish(program, with_tensors)
