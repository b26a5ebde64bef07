"""Faults of activations."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import aten
from ...precision import FP16, INT16
from ..checks import LAYOUT_SENSITIVE
from ..shapes import along, barrier

HIGH_FREQUENCY = 16.0


@fault("The scales of SELU and ELU are dropped", "x = randn(2, 8); F.selu(x * 4)")
@builtin(aten.elu, when=lambda call: call["scale"] != 1 or call["input_scale"] != 1)
def scaled_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """Stock drops both scales of elu, and with them those of SELU."""
    if input_scale == 1:
        return F.elu(x, alpha) * scale
    negative = x.clamp(max=0.0) * input_scale
    return (x.relu() + (F.elu(negative, alpha) if input_scale > 0 else negative.expm1() * alpha)) * scale


def _slopes_miss_their_axis(call: Call) -> bool:
    if not call.is_static(1) or call.rank > 5:
        return True
    if call[1].numel() == 1 or call.rank == 2:
        return False
    return call.rank < 4 or not any(each.op in LAYOUT_SENSITIVE for each in call.neighbours)


@fault(
    "PReLU away from a convolution lays its slopes on the last axis",
    "x = -torch.ones(1, 4, 6); F.prelu(x, tensor([0.1, 0.5, 1, 2]))",
)
@builtin(aten.prelu, when=_slopes_miss_their_axis)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """The HTP lays the slopes along the last axis, which holds the channels only right beside a convolution."""
    return x.relu() + x.clamp(max=0.0) * (along(slope, 1, x.dim()) if slope.numel() > 1 else slope.reshape(()))


def _gates_its_input(call: Call) -> bool:
    products = [each for each in call.consumers if each and each.op is aten.mul.Tensor]
    gates = any(call.source(0) in (each.source(0), each.source(1)) for each in products)
    return call.rank <= 4 and (gates or call.op is aten.silu.default)


@fault(
    "SiLU after a 2-D convolution or a linear layer is wrong",
    "x = randn(1, 32, 16, 8); F.silu(nn.Conv2d(32, 32, 3)(x))",
    INT16,
)
@builtin(aten.silu.default, aten.sigmoid.default, when=_gates_its_input)
def silu_in_16_bits(x: Tensor, *, op: OpOverload) -> Tensor:
    """In 16 bits the compiler's fused SiLU is wrong after a convolution or a linear layer: puts a barrier inside it."""
    gate = barrier(x.sigmoid())
    return x * gate if op is aten.silu.default else gate


def _with_high_frequency(call: Call) -> tuple[Any, ...] | None:
    """The two factors of the angle, if one is a constant that makes it large."""
    product = call.producer(0, [aten.mul.Tensor])
    if product is None or not all(each.is_floating_point() for each in product.tensors):
        return None
    for index in (0, 1):
        factor = product.constant(index) if isinstance(product[index], Tensor) else torch.tensor(product[index])
        if factor is not None and factor.abs().max() >= HIGH_FREQUENCY:
            return product.operand(1 - index), product.operand(index)
    return None


@fault(
    "`sin` or `cos` of a value times a constant of 16 or more loses its phase",
    "x = randn(2, 64); (x * (128 * torch.pi)).sin()",
    FP16,
)
@builtin(
    aten.sin.default,
    aten.cos.default,
    when=_with_high_frequency,
    operands=_with_high_frequency,
    family="transcendental",
)
def fourier_feature(x: Tensor, frequency: Any, *, op: OpOverload) -> Tensor:
    """A large angle loses its phase in fp16, and more in the HTP's sine: counts in turns, and drops whole ones."""
    turns = x * (frequency / math.tau)
    return op((turns - turns.round()) * math.tau)
