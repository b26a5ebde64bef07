"""Gets a graph past ExecuTorch's check of edge dialect, which wants int64 indices where the HTP wants int32."""

import torch
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
from executorch.exir.error import InternalError
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram

from .._passes import origin
from .._passes.engine import Call, Editor
from .._passes.engine.inline import in_edge_dialect
from .._passes.internals import aten_op
from .._passes.ops import aten
from ..internals import SpecViolationError

_TAKE_INT64 = {aten.embedding.default: "indices", aten.gather.default: "index", aten.scatter.src: "index"}


def widen_indices(program: ExportedProgram) -> None:
    """Casts int32 indices to int64, until `narrow_indices` undoes it."""
    editor = Editor(program.graph_module)
    for node in [node for node in program.graph.nodes if node.target in _TAKE_INT64]:
        if (call := Call.of(node, editor)) and call[name := _TAKE_INT64[call.op]].dtype == torch.int32:
            index = call.operand(name)
            cast = editor.add_call(aten._to_copy.default, (index,), {"dtype": torch.int64}, before=node, like=node)
            origin.stamp(cast, widens_index=True)
            node.replace_input_with(index, cast)


def narrow_indices(program: ExportedProgram) -> None:
    """Removes the casts of `widen_indices`, except before operators on the CPU."""
    for cast in [node for node in program.graph.nodes if origin.record(node).widens_index]:
        if not any(map(origin.is_kept_on_cpu, cast.users)):
            cast.replace_all_uses_with(cast.all_input_nodes[0])
            program.graph.erase_node(cast)


def with_dim_order_casts(program: ExportedProgram) -> ExportedProgram:
    """Spells casts as edge dialect wants them, in place. The check refuses those of stock's passes on the CPU."""
    for cast in program.graph.nodes:
        if aten_op(cast.target) is aten._to_copy.default:
            cast.target, cast.kwargs = in_edge_dialect(aten._to_copy.default, dict(cast.kwargs))
    program.graph_module.recompile()
    return program


def unchecked_verifier() -> type:
    """Returns the verifier of stock's own flow, whose passes leave edge dialect."""
    return EXIREdgeDialectVerifier(qnn_edge_config(), class_only=True)


def passes_check(program: ExportedProgram, verifier: type) -> bool:
    """Whether that verifier accepts the program."""
    try:
        verifier()(program.graph_module)
    except (SpecViolationError, InternalError):
        return False
    return True
