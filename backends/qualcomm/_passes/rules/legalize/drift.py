"""Kernels whose error has one sign. It is under a step of fp16, but unlike rounding it adds up over the layers."""

from torch import Tensor

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...ops import RESHAPES, aten
from ...precision import FLOAT
from ..checks import behind, calls_in_fp16

_HARDSWISH_EXCESS = 2**-13  # relative; it falls from twice this at zero to nothing at 3
_SILU_EXCESS = 4.3e-5  # by least squares, for arguments of unit variance


def _is_uncorrected(conv: Call, rule: str) -> bool:
    is_stored = all(conv.operand(name) is None or conv.constant(name) is not None for name in ("weight", "bias"))
    is_new = rule not in origin.rules_of(conv.node)
    return is_stored and is_new and conv.precision == FLOAT and len(conv.operand("weight").users) == 1


def _only_feeds(conv: Call, activation: Call) -> bool:
    reader = conv.consumers[0] if conv.has_one_consumer else None
    return reader is not None and (reader.node is activation.node or _only_feeds(reader, activation))


def _take_off(editor: Editor, rule: str, activation: Call, before: Call | None, excess: float) -> None:
    """Scales the convolution that ends in `before`, if the activation alone reads it."""
    conv = behind(before, RESHAPES)
    if conv and conv.op is aten.conv2d.default and _only_feeds(conv, activation) and _is_uncorrected(conv, rule):
        for position, data in ((1, conv.constant("weight")), (2, conv.constant("bias"))):
            if data is not None:
                conv.node.update_arg(position, editor.add_constant(data * (1 - excess), conv.node))
        origin.inherit(conv.node, conv.node, rule)
        editor.fired(rule, activation.node)


def _is_one_row(x: Tensor) -> bool:
    """The compiler may spread it over its tiles, and then fuses nothing."""
    return x.shape[2:-1].numel() == 1 < x.shape[2:].numel()


@graph_rule
def hardswish_drift(editor: Editor) -> None:
    """Fused into an fp16 convolution, `hardswish` is 0.012 % too large: takes that off the weights, at no cost.

    Before: hardswish(conv2d(x, weight))
    After:  hardswish(conv2d(x, weight * 0.99988))
    """
    if editor.context.hardware.fuses_activations:
        for call in calls_in_fp16(editor, aten.hardswish.default):
            if not _is_one_row(call.x):
                _take_off(editor, "hardswish_drift", call, call.producer(), _HARDSWISH_EXCESS)


@graph_rule
def silu_drift(editor: Editor) -> None:
    """The fp16 kernel of SiLU is 0.004 % too large: takes that off the weights of the convolution before it.

    Before: silu(conv2d(x, weight))
    After:  silu(conv2d(x, weight * 0.99996))
    """
    for call in calls_in_fp16(editor, aten.silu.default):
        clamp = call.producer()
        if clamp and "activation_after_layer" in origin.rules_of(clamp.node):  # without it, another kernel is fused
            _take_off(editor, "silu_drift", call, clamp.producer(), _SILU_EXCESS)
