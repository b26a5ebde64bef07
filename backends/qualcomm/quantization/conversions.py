"""Puts a conversion at each boundary between two widths of activations."""

import collections
import operator

from torch.fx import GraphModule, Node

from .._passes import origin
from .._passes.engine.editor import Editor
from .._passes.ops import CONVERT, aten, is_float
from .._passes.precision import planned_precision
from .._passes.qdq import encoding_of, is_dequantize, is_quantize, unquantized


def insert_conversions(module: GraphModule) -> None:
    """Inserts the conversions in place. Each takes the precision of its readers. Inputs and the CPU's results are
    floats.
    """
    editor = Editor(module)
    for node in [node for node in module.graph.nodes if is_float(editor.value(node))]:
        readers = collections.defaultdict(list)
        for user in filter(_is_planned, node.users):
            readers[planned_precision(user).activation_bits].append(user)
        if not (is_computed := _is_planned(node)) and len(readers) < 2:
            continue
        for bits, users in readers.items():
            if (data := editor.constant(node)) is not None:
                editor.reroute(node, users, editor.add_constant(data, min(users)))
            elif bits != (planned_precision(node).activation_bits if is_computed else None):
                editor.reroute(node, users, editor.add_call(CONVERT, (node,), {}, min(users), min(users)))
        if node.op == "get_attr":
            editor.erase_unused([node])
    module.recompile()


def _is_planned(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_planned(node.all_input_nodes[0])
    return node.op == "call_function" and not origin.is_kept_on_cpu(node) and bool(planned_precision(node))


def convert_signs(module: GraphModule) -> None:
    """Adds a conversion wherever stock would not requantize between unsigned and signed integers. It runs
    after PT2E.
    """
    for node in filter(is_quantize, list(module.graph.nodes)):
        source = node.all_input_nodes[0]
        old, new = encoding_of(source) if is_dequantize(source) else None, encoding_of(node)
        if not old or not new or old[4] == new[4]:
            continue
        is_cast = abs(old[0] - new[0]) < 1e-6 and abs(old[1] - new[1]) in (2**7, 2**15)  # it takes the scales for equal
        if is_cast or unquantized(source).target is aten.sigmoid.default:  # which it never requantizes
            with module.graph.inserting_before(node):
                conversion = module.graph.call_function(CONVERT, (source,))
            origin.inherit(conversion, unquantized(source))
            node.replace_input_with(source, conversion)
    module.recompile()
