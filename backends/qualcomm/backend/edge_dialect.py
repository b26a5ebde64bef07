"""Gets a graph past ExecuTorch's check of edge dialect, which wants int64 indices where the HTP wants int32."""

import torch
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
from executorch.exir.error import InternalError
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram
from torch.fx import Node

from .._passes import origin
from .._passes.engine import Call, Editor
from .._passes.ops import aten
from ..internals import SpecViolationError

_TAKE_INT64 = {aten.embedding.default: "indices", aten.gather.default: "index", aten.scatter.src: "index"}


def widen_indices(program: ExportedProgram) -> None:
    """Casts them to int64, until `narrow_indices`."""
    editor = Editor(program.graph_module)
    for node in [node for node in program.graph.nodes if node.target in _TAKE_INT64]:
        call = Call.of(node, editor)
        if call and call[name := _TAKE_INT64[call.op]].dtype == torch.int32:
            index = call.operand(name)
            cast = editor.add_call(aten._to_copy.default, (index,), {"dtype": torch.int64}, before=node, like=node)
            origin.stamp(cast, widens_index=True)
            node.replace_input_with(index, cast)


def narrow_indices(program: ExportedProgram) -> None:
    for cast in list(filter(_widens_index, program.graph.nodes)):
        cast.replace_all_uses_with(cast.all_input_nodes[0])
        program.graph.erase_node(cast)


def _widens_index(node: Node) -> bool:
    return origin.record(node).widens_index and not any(map(origin.is_kept_on_cpu, node.users))


def unchecked_verifier() -> type:
    """The verifier of stock's own flow, whose passes leave edge dialect."""
    return EXIREdgeDialectVerifier(qnn_edge_config(), class_only=True)


def passes_check(program: ExportedProgram, verifier: type) -> bool:
    try:
        verifier()(program.graph_module)
    except (SpecViolationError, InternalError):
        return False
    return True
