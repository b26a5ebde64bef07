"""Layers in the form that the quantizer annotates."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import aten
from ..checks import only_first_output


@builtin(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Spells grid_sample in the form that the quantizer annotates.

    Before: grid_sampler_2d(x, grid)
    After:  grid_sampler(x, grid)
    """
    return aten.grid_sampler(x, grid, mode, padding, align_corners)


@builtin(aten.native_group_norm.default, when=only_first_output)
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Tensor:
    """Spells a group norm in the form that the quantizer annotates.

    Before: native_group_norm(x, ...)[0]
    After:  group_norm(x, ...)
    """
    return aten.group_norm(x, groups, weight, bias, eps)


@builtin(aten.native_layer_norm.default, when=only_first_output)
def native_layer_norm(*args: Any) -> Tensor:
    """Spells a layer norm in the form that the quantizer annotates.

    Before: native_layer_norm(x, ...)[0]
    After:  layer_norm(x, ...)
    """
    return aten.layer_norm(*args)


@builtin(
    aten.linear.default,
    when=lambda call: not 2 <= call.rank <= 4 or (len(call.node.args) > 2 and call[2] is None),
)
def linear_on_rows(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Tensor) -> Tensor:
    """Gives FullyConnected a matrix of rows.

    Before: linear(x, weight), for x of rank 1 or above 4
    After:  linear(x.reshape(-1, width), weight).reshape(...)
    """
    return aten.linear(x.reshape(-1, x.shape[-1]), weight, *([] if bias is None else [bias])).reshape(out.shape)


def _as_linear(call: Call) -> tuple[Any, ...] | None:
    """A buffer, such as a filter bank, keeps the 16 bits that a product gives it."""
    bias, x, weight = [None, *call.operands.values()][call.op is aten.addmm.default :][:3]
    data = call.data_of(weight) if call.quantized and call.get("alpha", 1) == call.get("beta", 1) == 1 else None
    if not isinstance(data, torch.nn.Parameter) or data.dim() != 2 or call[int(bias is not None)].dim() < 2:
        return None
    return (x, weight, bias) if bias is None or (call.is_static(0) and call[0].shape == data.shape[1:]) else None


@builtin(aten.addmm.default, aten.mm.default, aten.matmul.default, when=_as_linear, operands=_as_linear)
def product_with_weights(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Spells a product with a parameter, as in GPT-2, as a linear layer, whose weights are quantized per channel.

    Before: addmm(bias, x, weight)
    After:  linear(x, weight.T, bias)
    """
    return aten.linear(x, weight.t(), *([] if bias is None else [bias]))


@builtin(aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default)
def softmax(x: Tensor, dim: int, *unused: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Spells a softmax in the form that the quantizer annotates.

    Before: _softmax(x, dim, False)
    After:  softmax(x, dim)
    """
    return (torch.log_softmax if op is aten._log_softmax.default else torch.softmax)(x.to(out.dtype), dim)
