"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import builtin
from ...ops import aten


@builtin(aten.celu)
def celu(x: Tensor, alpha: float) -> Tensor:
    """As elu, which the HTP has."""
    return aten.elu(x, alpha, 1, 1 / alpha)


@builtin(aten.softplus)
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    """PyTorch's decomposition overflows fp16 from 11."""
    scaled = x if beta == 1 else x * beta
    result = scaled.relu() + (-scaled.abs()).exp().log1p()
    result = result if beta == 1 else result / beta
    # Past 8 the two branches differ by less than fp16 resolves.
    return result if threshold >= 8 else torch.where(scaled > threshold, x, result)


@builtin(aten.mish.default, when=lambda call: not call.quantized)
def mish(x: Tensor) -> Tensor:
    """By one exponential, in a third of the cycles of `tanh(softplus(x))`."""
    power = x.clamp(max=4.8).exp()  # from there on the gate is 1 in fp16, and the divisor would pass 2^14
    odds = power * (power + 2)
    return x * (odds / (odds + 2))


@builtin(aten.log_sigmoid.default, aten.log_sigmoid_forward.default)
def log_sigmoid(x: Tensor) -> Tensor:
    """As softplus."""
    return -F.softplus(-x)
