"""A short way to edge dialect, for a graph that the rules have left with the HTP's own operators.

ExecuTorch's `to_edge` traces the graph nine times, which is half of a lowering. A test holds both to the same result.
"""

import functools
import operator
from typing import Any

import torch
from executorch import exir
from executorch.exir.passes import FoldRedundantDequantizeQuantizePass
from executorch.exir.passes.replace_aten_with_edge_pass import should_lower_to_edge
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from .._passes.engine.editor import Editor
from .._passes.engine.inline import in_edge_dialect, inline
from .._passes.exported_programs import copy_program, finish
from .._passes.internals import aten_op, schema
from .._passes.ops import ARITHMETIC, CONVERT, EXTREMES, NATIVE, RESHAPES, aten, has_static_shape, values_at
from .._passes.qdq import is_dequantize, is_quantize
from ..internals import make_lazy
from .edge_dialect import unchecked_verifier

_VIEWS = RESHAPES - {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default}
_PROMOTE = ARITHMETIC | EXTREMES | {aten.cat.default}
_PLAIN = NATIVE | {aten.constant_pad_nd.default, CONVERT}


def to_edge(program: ExportedProgram, config: exir.EdgeCompileConfig) -> exir.EdgeProgramManager:
    """Converts to edge dialect, directly if it can and else through ExecuTorch. `program` must be the caller's own
    copy.
    """
    if not all(_is_plain(node) for node in program.graph.nodes if node.op not in ("placeholder", "output")):
        return exir.to_edge(program, compile_config=config)
    editor, traces = Editor(program.graph_module), dict[Any, Graph]()
    for node in list(editor.graph.nodes):
        if node.target in _VIEWS:
            node.target, node.args, node.kwargs = aten.view.default, (node.args[0], list(node.meta["val"].shape)), {}
        elif node.target in decompositions() and node.target not in config.preserve_ops:
            key = node.target, repr(map_arg((node.args, node.kwargs), functools.partial(_describe, node)))
            traces[key] = traces.get(key) or _decomposed(editor, node)
            editor.replace(node, inline(editor, node, None, traces[key], node.all_input_nodes, {})[1])
    editor.graph.eliminate_dead_code()
    FoldRedundantDequantizeQuantizePass()(editor.module)
    program = finish(program)
    for number, node in enumerate(program.graph.nodes, 1):
        if node.op == "call_function":
            node.meta["debug_handle"] = number
            node.meta["val"] = editor.fake_like(editor.value(node))
            if should_lower_to_edge(node.target):
                node.target, node.kwargs = in_edge_dialect(node.target, dict(node.kwargs))
                if aten_op(node.target).namespace == "dim_order_ops":  # type: ignore[union-attr]
                    node.update_kwarg("dim_order", list(range(node.meta["val"].dim())))
    return exir.EdgeProgramManager(make_lazy(copy_program(program, unchecked_verifier())), None, config)


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Returns the default decompositions of torch.export, as a plain table."""
    return torch.export.default_decompositions().materialize()


def _is_plain(node: Node) -> bool:
    """Whether ExecuTorch would do no more to it than decompose it."""
    if node.target is operator.getitem or is_quantize(node) or is_dequantize(node):
        return node.target is operator.getitem or "val" in node.meta
    has_values = all("val" in source.meta for source in (node, *node.all_input_nodes))
    if node.target not in _PLAIN or not node.all_input_nodes or not has_values:
        return False
    if not all(has_static_shape(value) and value.numel() for value in (values_at(node))):
        return False
    values, slots = values_at(node), zip(schema(node.target).arguments, node.args, strict=False)
    has_number = any(
        isinstance(slot.type, torch.TensorType) and not isinstance(argument, Node) for slot, argument in slots
    )
    is_alike = len({(value.shape, value.dtype) for value in values}) == 1
    changes_nothing = is_alike and node.target in (aten.slice.Tensor, aten._to_copy.default)
    return not (
        has_number or changes_nothing or (node.target in _PROMOTE and len({value.dtype for value in values}) > 1)
    )


def _describe(user: Node, operand: Node) -> tuple[Any, ...]:
    return user.all_input_nodes.index(operand), operand.meta["val"].shape, operand.meta["val"].dtype


def _decomposed(editor: Editor, node: Node) -> Graph:
    def call(*values: Tensor) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: values[node.all_input_nodes.index(operand)])
        return node.target(*args, **kwargs)  # type: ignore[operator]

    values = [editor.fake_like(source.meta["val"]) for source in node.all_input_nodes]
    with editor.fake_mode, torch.no_grad():
        graph = make_fx(call, decompositions())(*values).graph
    graph.eliminate_dead_code()
    return graph
