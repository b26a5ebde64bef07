"""Faults of compiler rewrites that look only at the first operand of a product or a sum."""

from torch import Tensor

from ...engine import Call, builtin, fault
from ...ops import MOVED_ACROSS, aten
from ...precision import INT8, INT16
from ..checks import behind, is_to_channels_first


def _scales_transposed_channels(call: Call) -> bool:
    before = behind(call.producer(), MOVED_ACROSS - {aten.permute.default})
    is_scaled = call.is_static(1) and call.number(call.operand(1)) is None
    return is_scaled and call.rank == 4 and is_to_channels_first(before)


def _gates_a_shifted_value(call: Call) -> bool:
    shift = call.producer(0, [aten.add.Tensor])
    is_shifted = shift is not None and any(shift.number(shift.operand(key)) for key in (0, 1))
    return is_shifted and call.producer(1, [aten.mul.Tensor]) is not None


@fault(
    "A shift after a transpose to channels first and a scale, as in a batch norm, is clipped to the range before it",
    "x = randn(2, 8, 8, 3); x.permute(0, 3, 1, 2) * randn(3, 1, 1) + randn(3, 1, 1) * 50",
    INT16,
    when=_scales_transposed_channels,
)
@fault(
    "`(up + 1) * gate` loses the 1 before a linear layer, as in the SwiGLU of gpt-oss",
    "x = randn(32, 128); y = randn(32, 128); nn.Linear(128, 64)((x + 1) * (y * (y * 1.702).sigmoid()))",
    INT8,
    when=_gates_a_shifted_value,
)
@builtin(aten.mul.Tensor, when=lambda call: call.out.is_floating_point())
def swap_factors(first: Tensor, second: Tensor) -> Tensor:
    """Swaps the factors, which hides them from the faulty rewrite at no cost.

    Before: first * second
    After:  second * first
    """
    return second * first


def _shifts_scaled_channels(call: Call) -> bool:
    product = call.producer(0, [aten.mul.Tensor])
    if product is None or not (call.is_static(1) and product.is_static(1) and call.out.is_floating_point()):
        return False
    return call.number(call.operand(1)) is None and product.number(product.operand(1)) is None


@fault(
    "A scale and a shift, as in a batch norm, overflow if the shift is the far greater part",
    "x = randn(4, 2); x * tensor([0.03, 0.01]) + tensor([-0.4, 2.2])",
    INT8,
    (68, 69),
)
@builtin(aten.add.Tensor, when=_shifts_scaled_channels)
def swap_terms(product: Tensor, shift: Tensor) -> Tensor:
    """Swaps the terms, which keeps the product and the sum from being fused.

    Before: x * scale + shift
    After:  shift + x * scale
    """
    return shift + product
