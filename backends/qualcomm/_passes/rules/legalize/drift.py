"""Kernels whose error has one sign. It is under a step of fp16, but unlike rounding it adds up over the layers."""

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...ops import RESHAPES, aten
from ...precision import FLOAT
from ..checks import behind

_FIRST_TO_FUSE = 73  # HTP architecture
_HARDSWISH_EXCESS = 2**-13  # relative; it falls from twice this at zero to nothing at 3


def _is_uncorrected(conv: Call) -> bool:
    is_stored = all(conv.operand(name) is None or conv.constant(name) is not None for name in ("weight", "bias"))
    is_new = "hardswish_drift" not in origin.rules_of(conv.node)
    return is_stored and is_new and conv.precision == FLOAT and len(conv.operand("weight").users) == 1


def _only_feeds(conv: Call, activation: Call) -> bool:
    reader = conv.consumers[0] if conv.has_one_consumer else None
    return reader is not None and (reader.node is activation.node or _only_feeds(reader, activation))


@graph_rule
def hardswish_drift(editor: Editor) -> None:
    """Fused into an fp16 convolution, `hardswish` is 0.012 % too large: takes that off the weights, at no cost."""
    if (editor.context.hardware.arch or 0) < _FIRST_TO_FUSE:
        return
    for node in editor.graph.find_nodes(op="call_function", target=aten.hardswish.default):
        activation = Call.of(node, editor)
        conv = behind(activation.producer(), RESHAPES) if activation and activation.precision == FLOAT else None
        if not (activation and conv and conv.op is aten.conv2d.default):
            continue
        if _only_feeds(conv, activation) and _is_uncorrected(conv):
            for position, data in ((1, conv.constant("weight")), (2, conv.constant("bias"))):
                if data is not None:
                    conv.node.update_arg(position, editor.add_constant(data * (1 - _HARDSWISH_EXCESS), conv.node))
            origin.inherit(conv.node, conv.node, "hardswish_drift")
            editor.fired("hardswish_drift", node)
