"""What no quantized operator of the HTP computes runs in fp16, inside the same delegate."""

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...ops import BARRIER, RESHAPES, aten, is_float, overloads
from ...precision import FLOAT
from ..decompose.non_finite import TESTS
from .dtypes import casts_between

_EQUALITIES = overloads(aten.eq, aten.ne)
_FOR_NAN = TESTS | {aten.nan_to_num.default}


@graph_rule
def cast_in_fp16(editor: Editor) -> None:
    """A cast between integers and quantized values would convert the stored numbers: goes through fp16.

    Before: x.int(), quantized
    After:  dequantize(x).int()
    """
    for node in editor.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        call = Call.of(node, editor)
        if call and call.quantized and (casts_between(1, 2)(call) or casts_between(2, 1)(call)):
            origin.stamp(node, precision="fp16")
            editor.fired("cast_in_fp16", node)
            if (before := call.producer(0, [aten._to_copy.default])) and casts_between(2, 1)(before):
                # Stock drops a cast to integers that is cast back.
                fence = editor.add_call(BARRIER, (before.node, before.node), {}, node, node)
                node.replace_input_with(before.node, fence)


@graph_rule
def input_test_in_fp16(editor: Editor) -> None:
    """Quantizing an input loses its NaN and its exact values: tests for them before that, where the chip has fp16.

    Before: isnan(quantize(input))
    After:  isnan(input)
    """
    for node in editor.graph.nodes if editor.context.hardware.has_fp16 else ():
        call = Call.of(node, editor)
        if not call or not call.quantized or not (call.op in _FOR_NAN or _finds_a_value(call)):
            continue
        path = [call]
        while (before := path[-1].producer(0, RESHAPES)) and before.has_one_consumer:
            path.append(before)
        source = path[-1].operand(0)
        if source.op == "placeholder" and is_float(editor.value(source)) and not editor.is_static(source):
            for step in path:
                origin.stamp(step.node, precision=FLOAT)
            editor.fired("input_test_in_fp16", node)


def _finds_a_value(call: Call) -> bool:
    if call.op not in _EQUALITIES:
        return False
    return call.operand(0) is call.operand(1) or bool(call.number(call.operand(1)) and not call.observed(0).is_whole)
