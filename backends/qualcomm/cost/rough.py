"""Cycles by rule of thumb, fitted to the compiler's estimate for QCS9100 on chains of layers and transformer blocks."""

import math
from collections.abc import Iterable

from torch import Tensor
from torch.fx import Node

from .._passes.ops import LAYERS, PRODUCTS, RESHAPES, TRANSPOSED_CONVOLUTIONS, aten, overloads
from .._passes.precision import FLOAT, Precision, planned_precision

_BYTES_A_CYCLE = 28
_PRODUCTS_A_CYCLE = {(8, 8): 6000, (16, 8): 3000, (16, 16): 2100, (None, None): 1650}
_BEST_MACS_A_CYCLE = {8: 8000, 16: 5000, None: 2200}  # a tenth above the best seen, on wide convolutions
_CYCLES_AN_ELEMENT = {8: 0.08, 16: 0.13, None: 0.16}
_CONVERSION = {(8, 16): (0.07, 6000), (8, None): (0.2, 8000), (16, None): (0.5, 40000)}  # for each element, and once
_FREE = overloads(RESHAPES, aten.relu.default, aten.hardtanh.default)


def operator_cycles(node: Node, weight: Tensor | None, precision: Precision) -> float:
    """Returns an operator's rough cycles, to order a search. `weight` is that of a layer, or an embedding's table."""
    bits, stored, out = precision.activation_bits, precision.weight_bits, node.meta.get("val")
    if node.target in _FREE or not isinstance(out, Tensor):
        return 0.0
    if weight is not None and node.target in LAYERS:
        outputs = weight.shape[1 if node.target in TRANSPOSED_CONVOLUTIONS else 0]
        products = out.numel() * weight.numel() / outputs / _PRODUCTS_A_CYCLE[bits, stored and max(stored, 8)]
        # Weights in fp16 stream half as fast, and loading overlaps computing.
        return math.hypot(products, weight.numel() * (stored or 32) / 8 / _BYTES_A_CYCLE)
    table = 0 if weight is None or bits == 8 else 2 * weight.numel() / _BYTES_A_CYCLE
    return table + out.numel() * _CYCLES_AN_ELEMENT[bits]


def conversion_cycles(elements: int, first: int | None, second: int | None) -> float:
    """Returns the rough cycles to convert a tensor between two widths. None stands for fp16."""
    per_element, once = _CONVERSION.get((first, second)) or _CONVERSION.get((second, first), (0, 0))  # type: ignore[arg-type]
    return per_element * elements + once


def floor_cycles(nodes: Iterable[Node], io_bytes: int = 0) -> int:
    """Returns the fewest cycles that the nodes could take: their multiply-accumulates at the best rate, or
    their bytes.
    """
    computing, moved = 0.0, float(io_bytes)
    for node in nodes:
        if node.target in LAYERS or node.target in PRODUCTS:
            precision = planned_precision(node) or FLOAT
            x, other = (argument.meta["val"] for argument in node.args[:2])  # type: ignore[union-attr]
            computing += _macs(node, x, other) / _BEST_MACS_A_CYCLE[precision.activation_bits]
            moved += other.numel() * (precision.weight_bits or 16) / 8 * (node.target in LAYERS)
    return round(max(computing, moved / _BYTES_A_CYCLE))


def _macs(node: Node, x: Tensor, other: Tensor) -> int:
    if node.target in PRODUCTS:
        return node.meta["val"].numel() * x.shape[-1]
    return (x if node.target in TRANSPOSED_CONVOLUTIONS else node.meta["val"]).numel() * other.shape[1:].numel()
