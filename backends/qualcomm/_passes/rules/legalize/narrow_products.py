"""Before HTP v73 the second operand of a 16-bit matrix product has 8 bits, such as the keys and values of attention."""

from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...ops import PRODUCTS
from ...origin import rules_of
from ...precision import INT16
from ...qdq import is_dequantize

_LEVELS = 127  # of a signed byte, on either side of zero
_CACHED = 4  # values of the second operand for each of the first, or of the result


def _reads_a_cache(call: Call) -> bool:
    """It stays in 8 bits, as passes over all of it would cost more than the product."""
    is_padded_step = "product_of_few_rows" in rules_of(call.node)
    return is_padded_step or call[1].numel() > _CACHED * max(call.x.numel(), call.out.numel())


def _with_levels(call: Call) -> tuple[Any, ...] | None:
    if not call.precision.is_among(INT16) or call.hardware.arch is None or call.hardware.has_16_bit_weights:
        return None
    if call.is_static(1) or is_dequantize(call.operand(1)) or not call.out.is_floating_point():
        return None
    size = 0 if _reads_a_cache(call) else call.observed(1).size
    return (call.operand(0), call.operand(1), _LEVELS / size) if size else None


@builtin(PRODUCTS, when=_with_levels, operands=_with_levels, once=True)
def product_by_bytes(left: Tensor, right: Tensor, levels_per_unit: float, *, out: Tensor) -> Tensor:
    """Keeps the 16 bits of the second operand: adds a product with its high byte to one with its low byte.

    Before: left @ right
    After:  (left @ high byte + left @ low byte) * step
    """
    levels = right * levels_per_unit
    high = levels.clamp(-_LEVELS, _LEVELS).round()
    low = levels - high
    if left.numel() < out.numel():
        left = left * (1 / levels_per_unit)
        return left @ high + left @ low
    return (left @ high + left @ low) * (1 / levels_per_unit)
