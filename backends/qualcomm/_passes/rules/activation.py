"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call import Call
from ..checks import LAYOUT_SENSITIVE
from ..internals import OpOverload
from ..ops import aten
from ..rule import builtin
from ..shapes import along


@builtin(aten.elu, when=lambda call: call["scale"] != 1 or call["input_scale"] != 1)
def scaled_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """Stock drops both scales of elu, and with them those of SELU."""
    if input_scale == 1:
        return F.elu(x, alpha) * scale
    negative = x.clamp(max=0.0) * input_scale
    return (x.relu() + (F.elu(negative, alpha) if input_scale > 0 else negative.expm1() * alpha)) * scale


@builtin(aten.celu)
def celu(x: Tensor, alpha: float) -> Tensor:
    """As elu, which the HTP has."""
    return aten.elu(x, alpha, 1, 1 / alpha)


def _slopes_miss_their_axis(call: Call) -> bool:
    if not call.is_static(1) or call.rank > 5:
        return True
    if call[1].numel() == 1 or call.rank == 2:
        return False
    return call.rank < 4 or not any(each.op in LAYOUT_SENSITIVE for each in call.neighbours)


@builtin(aten.prelu, when=_slopes_miss_their_axis)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """The HTP lays the slopes along the last axis, which holds the channels only right beside a convolution."""
    return x.relu() + x.clamp(max=0.0) * (along(slope, 1, x.dim()) if slope.numel() > 1 else slope.reshape(()))


@builtin(aten.softplus)
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    """PyTorch's decomposition overflows fp16 from 11."""
    scaled = x if beta == 1 else x * beta
    result = scaled.relu() + (-scaled.abs()).exp().log1p()
    result = result if beta == 1 else result / beta
    # Past 8 the two branches differ by less than fp16 resolves.
    return result if threshold >= 8 else torch.where(scaled > threshold, x, result)


@builtin(aten.log_sigmoid.default, aten.log_sigmoid_forward.default)
def log_sigmoid(x: Tensor) -> Tensor:
    """As softplus."""
    return -F.softplus(-x)


def _gates_its_input(call: Call) -> bool:
    source = call.operand(0)
    gates = any(each and each.op is aten.mul.Tensor and source in each.node.args for each in call.consumers)
    return call.quantized and call.rank <= 4 and (gates or call.op is aten.silu.default)


@builtin(aten.silu.default, aten.sigmoid.default, when=_gates_its_input)
def silu_in_16_bits(x: Tensor, *, op: OpOverload) -> Tensor:
    """In 16 bits the compiler's fused SiLU is wrong after a convolution or a linear layer: puts a `* 1` inside it."""
    gate = x.sigmoid() * 1.0
    return x * gate if op is aten.silu.default else gate
