"""What no quantized operator of the HTP computes runs in fp16, inside the same delegate."""

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...ops import BARRIER, aten
from .dtypes import casts_between


@graph_rule
def cast_in_fp16(editor: Editor) -> None:
    """A cast between integers and quantized values would convert the stored numbers: goes through fp16."""
    for node in editor.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        call = Call.of(node, editor)
        if call and call.quantized and (casts_between(1, 2)(call) or casts_between(2, 1)(call)):
            origin.stamp(node, precision="fp16")
            editor.fired("cast_in_fp16", node)
            if (before := call.producer(0, [aten._to_copy.default])) and casts_between(2, 1)(before):
                # Stock drops a cast to integers that is cast back.
                fence = editor.add_call(BARRIER, (before.node, before.node), {}, node, node)
                node.replace_input_with(before.node, fence)
