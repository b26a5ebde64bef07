"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import builtin
from ...ops import aten


@builtin(aten.celu)
def celu(x: Tensor, alpha: float) -> Tensor:
    """The HTP has no CELU, but it has ELU.

    Before: celu(x, alpha)
    After:  elu(x, alpha, input_scale=1 / alpha)
    """
    return aten.elu(x, alpha, 1, 1 / alpha)


@builtin(aten.softplus)
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    """PyTorch's decomposition overflows fp16 from 11.

    Before: softplus(x)
    After:  relu(x) + log1p(exp(-abs(x)))
    """
    scaled = x if beta == 1 else x * beta
    result = scaled.relu() + (-scaled.abs()).exp().log1p()
    result = result if beta == 1 else result / beta
    # Past 8 the two branches differ by less than fp16 resolves.
    return result if threshold >= 8 else torch.where(scaled > threshold, x, result)


@builtin(aten.mish.default, when=lambda call: not call.quantized)
def mish(x: Tensor) -> Tensor:
    """Computes Mish with one exponential, in a third of the cycles of `tanh(softplus(x))`.

    Before: mish(x)
    After:  x * n / (n + 2), where n = exp(x) * (exp(x) + 2)
    """
    power = x.clamp(max=4.8).exp()  # from there on the gate is 1 in fp16, and the divisor would pass 2^14
    odds = power * (power + 2)
    return x * (odds / (odds + 2))


@builtin(aten.log_sigmoid.default, aten.log_sigmoid_forward.default)
def log_sigmoid(x: Tensor) -> Tensor:
    """The HTP has no log sigmoid.

    Before: logsigmoid(x)
    After:  -softplus(-x)
    """
    return -F.softplus(-x)
