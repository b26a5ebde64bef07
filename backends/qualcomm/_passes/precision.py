"""Precisions by name: "fp16", or the bits of activations and weights, as in "16a8w" and "fp16a8w"."""

import math
import operator
from collections.abc import Iterable

from torch.fx import Node

from . import origin
from .qdq import is_dequantize, is_quantize

ANY_QUANTIZED = "quantized"  # integer activations of a width that is not known yet

# The HTP picks its kernels by the activations, so each of these names stands for every width of integer weights.
FP16 = ("fp16", "fp16a8w")
INT16 = ("16a8w",)
INT8 = ("8a8w",)
QUANTIZED = INT16 + INT8
EVERY_PRECISION = FP16 + QUANTIZED
_BLOCK = 32  # the HTP is wrong with 16, and with 64 its simulator crashes on layers of 448 to 576 inputs


def is_quantized(precision: str) -> bool:
    """Whether activations are integers."""
    return not precision.startswith("fp16")


def block_of(inputs: int) -> int | None:
    """How many of a layer's inputs share a scale in a precision with blocks."""
    return _BLOCK if inputs % _BLOCK == 0 and inputs > _BLOCK else None


def is_among(precision: str, group: tuple[str, ...]) -> bool:
    names = QUANTIZED if precision == ANY_QUANTIZED else [precision.partition("a")[0] + "a8w" * ("a" in precision)]
    return any(name in group for name in names)


def read_precision(nodes: Iterable[Node]) -> str:
    """From the ranges of the Q and DQ nodes among `nodes`."""
    activations: list[int] = []
    weights: list[int] = []
    for node in nodes:
        if is_quantize(node) or is_dequantize(node):
            bounds = [each for each in node.args[1:] if isinstance(each, int)][-2:]
            if len(bounds) == 2 and (width := (bounds[1] - bounds[0]).bit_length()) <= 16:
                stored = is_dequantize(node) and node.all_input_nodes[0].op != "call_function"
                (weights if stored else activations).append(width)
    if not activations and not weights:
        return "fp16"
    width_name = (16 if max(activations) > 8 else 8) if activations else "fp16"
    return f"{width_name}a{min(weights, default=8)}w"


def encoded_precision(node: Node) -> str:
    """Of one operator in a graph that is already quantized."""
    return read_precision([*filter(is_dequantize, node.all_input_nodes), *filter(is_quantize, node.users)])


def planned_precision(node: Node) -> str:
    """Empty where no plan has been applied."""
    return origin.record(node.all_input_nodes[0] if node.target is operator.getitem else node).get("precision", "")


def activation_bits(precision: str) -> int | None:
    """None for fp16, and 0 for integers of unknown width."""
    return (
        None if not is_quantized(precision) else 0 if precision == ANY_QUANTIZED else int(precision.partition("a")[0])
    )


def weight_bits(precision: str) -> int | None:
    """None for fp16."""
    return None if precision == "fp16" else int(precision.partition("a")[2].partition("w")[0])


def fineness(precision: str) -> tuple[float, float]:
    """For sorting."""
    return activation_bits(precision) or math.inf, weight_bits(precision) or math.inf
