"""Mixtures of experts. The HTP has no shapes that depend on data, so every expert computes every row."""

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ..shapes import indices, scalar

# The second exists only once transformers is imported.
_GROUPED_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def _groups_rows(call: Call) -> bool:
    return str(call.op) in _GROUPED_PRODUCTS and (call.x.dim(), call[1].dim()) == (2, 3) and call.get("bias") is None


def dense_cost(experts: int) -> str:
    """Returns the report's note on what it costs to compute every expert."""
    return (
        f"all {experts} experts compute every routed row, which is {experts} times the arithmetic that the model needs"
    )


@builtin(
    when=_groups_rows,
    operands=lambda call: (call.operand(0), call.operand(1), call.operand("offs")),
    cost=lambda call: dense_cost(len(call[1])),
)
def grouped_product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiplies the rows by all experts' weights as one matrix, and picks each row's own result.

    Before: _grouped_mm(x, weights, offsets)
    After:  linear(x, all weights).index_select(the expert of each row)
    """
    experts, _, width = weight.shape
    every = aten.linear(x, weight.transpose(1, 2).flatten(0, 1)).reshape(-1, width)
    row = indices(len(x))
    expert = (row[:, None] >= ends.int()[None]).int().sum(1).int()
    picked = every.index_select(0, row * experts + expert.clamp(max=experts - 1))
    return torch.where((expert < experts)[:, None], picked, scalar(0, picked))
