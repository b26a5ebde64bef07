"""Rough cycles of one operator, to order a search. The compiler's estimate of whole plans decides.

The figures are fitted to that estimate for QCS9100, on chains of convolutions, linear layers and transformer blocks.
"""

import math

from torch import Tensor
from torch.fx import Node

from .._passes.ops import LAYERS, RESHAPES, TRANSPOSED_CONVOLUTIONS, aten, overloads
from .._passes.precision import Precision

_BYTES_A_CYCLE = 28
_PRODUCTS_A_CYCLE = {(8, 8): 6000, (16, 8): 3000, (16, 16): 2100, (None, None): 1650}
_CYCLES_AN_ELEMENT = {8: 0.08, 16: 0.13, None: 0.16}
_BORDER = {(8, 16): (0.07, 6000), (8, None): (0.2, 8000), (16, None): (0.5, 40000)}  # for each element, and once
_FREE = overloads(RESHAPES, aten.relu.default, aten.hardtanh.default)


def operator_cycles(node: Node, weight: Tensor | None, precision: Precision) -> float:
    """`weight` is that of a layer, or the table of an embedding."""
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


def border_cycles(elements: int, first: int | None, second: int | None) -> float:
    each, once = _BORDER.get((first, second)) or _BORDER.get((second, first), (0, 0))  # type: ignore[arg-type]
    return each * elements + once
