"""The fewest cycles that a graph could take: its multiply-accumulates at the HTP's best rate, or the bytes it moves.

The rates are a tenth above the best that the compiler's estimate for QCS9100 gave, on a chain of wide convolutions.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.fx import Node

from .._passes.ops import LAYERS, TRANSPOSED_CONVOLUTIONS, aten
from .._passes.precision import FLOAT, planned_precision

_MACS_A_CYCLE = {8: 8000, 16: 5000, None: 2200}
_BYTES_A_CYCLE = 28
_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default)


def floor_cycles(nodes: Iterable[Node], border_bytes: int = 0) -> int:
    """Loading overlaps computing, so the greater of the two counts."""
    computing, moved = 0.0, float(border_bytes)
    for node in nodes:
        if node.target in LAYERS or node.target in _PRODUCTS:
            precision, (x, other) = planned_precision(node) or FLOAT, (each.meta["val"] for each in node.args[:2])  # type: ignore[union-attr]
            computing += _macs(node, x, other) / _MACS_A_CYCLE[precision.activation_bits]
            moved += other.numel() * (precision.weight_bits or 16) / 8 * (node.target in LAYERS)
    return round(max(computing, moved / _BYTES_A_CYCLE))


def _macs(node: Node, x: Tensor, other: Tensor) -> int:
    if node.target in _PRODUCTS:
        return node.meta["val"].numel() * x.shape[-1]
    return (x if node.target in TRANSPOSED_CONVOLUTIONS else node.meta["val"]).numel() * other.shape[1:].numel()
