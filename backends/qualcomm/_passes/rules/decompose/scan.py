"""Running totals. The HTP has the cumulative sum; the others double their reach in log n steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...engine import builtin
from ...internals import OpOverload
from ...ops import aten
from ..shapes import along, around, barrier, indices, part


def _scan(state: list[Tensor], combine: Callable[[list[Tensor], list[Tensor]], list[Tensor]]) -> list[Tensor]:
    size, reach = state[0].shape[1], 1
    while reach < size:
        merged = combine(
            [part(tensor, 1, 0, size - reach) for tensor in state], [part(tensor, 1, reach, size) for tensor in state]
        )
        state = [torch.cat([part(old, 1, 0, reach), new], 1) for old, new in zip(state, merged, strict=True)]
        reach *= 2
    # The compiler moves what follows into the pieces of the last cat, and fails on some selects.
    return [
        barrier(tensor.flatten()).reshape(tensor.shape) if tensor.dtype != torch.bool else tensor for tensor in state
    ]


@builtin(aten.cumprod.default, aten.logcumsumexp.default)
def cumulative_product(x: Tensor, dim: int, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP has no running product and no running logsumexp.

    Before: cumprod(x)
    After:  x[n:] = x[n:] * x[:-n], for n = 1, 2, 4 ...
    """
    step = torch.mul if op is aten.cumprod.default else torch.logaddexp
    return _scan([around(x.to(out.dtype), dim)], lambda earlier, later: [step(earlier[0], later[0])])[0].reshape(
        x.shape
    )


@builtin(aten.cummax.default, aten.cummin.default)
def cumulative_extreme(x: Tensor, dim: int, *, op: OpOverload) -> list[Tensor]:
    """The HTP has no running maximum. Of equal values the later one gives the index, as in PyTorch.

    Before: cummax(x)
    After:  x[n:] = maximum(x[n:], x[:-n]), for n = 1, 2, 4 ...
    """
    wins, best = (torch.ge, torch.maximum) if op is aten.cummax.default else (torch.le, torch.minimum)

    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        return [best(earlier[0], later[0]), torch.where(wins(later[0], earlier[0]), later[1], earlier[1])]

    rows = around(x, dim)
    return [
        result.reshape(x.shape)
        for result in _scan([rows, along(indices(rows.shape[1]), 1, 3).expand(rows.shape)], combine)
    ]
