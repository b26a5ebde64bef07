"""The passes of the stock backend, before and in edge dialect, with the fix-ups that they need around them."""

from collections.abc import Callable
from typing import Any

import torch
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from .._passes.engine import Editor
from .._passes.exported_programs import finish
from .._passes.ops import is_barrier
from .._passes.origin import origin_of
from .._passes.qdq import DEQUANTIZE, encoding_of, is_dequantize
from .._passes.refusal import Refusal, refusal_of
from ..errors import QnnPassesError
from ..internals import get_qnn_pass_manager_cls, index_signature, lazy_module, make_lazy
from ..support.host import deep_recursion, quietly
from .high_rank_io import cast_below_rank_5


def run_export_passes(program: ExportedProgram, backend: Any) -> ExportedProgram:
    """Runs stock's passes for ATen dialect. `program` must be the caller's own copy."""
    _refuse_subgraphs(program)
    with quietly():
        program = _floor_barriers(program)
        return get_qnn_pass_manager_cls(backend)().transform_for_export_pipeline(index_signature(make_lazy(program)))


def _refuse_subgraphs(program: ExportedProgram) -> None:
    """Stock's passes fail on any, so control flow cannot run on the CPU beside a delegate either."""
    for body in program.graph.find_nodes(op="get_attr"):
        if isinstance(getattr(program.graph_module, str(body.target), None), GraphModule) and body.users:
            node = next(iter(body.users))
            reason, advice = refusal_of(node) or Refusal("it was not inlined", "Select with torch.where.")
            raise QnnPassesError(f"{origin_of(node)} cannot be lowered: {reason}. {advice}")


def _floor_barriers(program: ExportedProgram) -> ExportedProgram:
    """In 8 bits the compiler can make garbage of the rules' `maximum(x, x)`. The encoding's least value serves too."""
    barriers = [node for node in program.graph.nodes if is_barrier(node) and is_dequantize(node.args[0])]
    encodings = {node: encoding_of(node.all_input_nodes[0]) for node in barriers}
    if not (
        narrow := {node: encoding for node, encoding in encodings.items() if encoding and encoding[4].itemsize == 1}
    ):
        return program
    editor = Editor(program.graph_module)
    for node, encoding in narrow.items():
        least, old = editor.add_constant(torch.tensor(encoding[2], dtype=encoding[4]), node), node.all_input_nodes
        node.update_arg(1, editor.add_call(DEQUANTIZE, (least, *encoding), {}, node, node))
        editor.erase_unused(old)
    return finish(program)


def run_edge_passes(program: ExportedProgram, backend: Any, **options: Any) -> ExportedProgram:
    """Runs stock's passes for edge dialect, in place. `options` are the partitioner's specs and the nodes that it
    skips.
    """
    for node in program.graph.find_nodes(op="placeholder"):
        # Stock takes an int64 value that remembers its data for a float. The retrace that we spare cleared that.
        if getattr(value := node.meta.get("val"), "dtype", None) == torch.int64:
            value.constant = None
    index_signature(make_lazy(program))
    passes = get_qnn_pass_manager_cls(backend)().get_to_edge_transform_passes(program, **options)
    with deep_recursion():
        program = ExportedProgramPassManager(list(map(_staying_lazy, passes)))(program).exported_program
    cast_below_rank_5(program)
    _unshare_zero_points(program.graph)
    return index_signature(program)


def _unshare_zero_points(graph: Graph) -> None:
    """Stock casts a tied weight's zero points once. Between two delegates that cast is a tensor that QNN never sees."""
    for node in filter(is_dequantize, graph.nodes):
        for cast in node.all_input_nodes[1:]:
            if cast.op == "call_function" and len(cast.users) > 1:
                with graph.inserting_before(node):
                    node.replace_input_with(cast, graph.node_copy(cast))


def _staying_lazy(step: Callable[[GraphModule], PassResult]) -> Callable[[GraphModule], PassResult]:
    """A pass that retraces returns an ordinary module."""

    def run(module: GraphModule) -> PassResult:
        result = step(module)
        return PassResult(lazy_module(result.graph_module), result.modified)

    run.__name__ = type(step).__name__  # for ExecuTorch's errors
    return run
