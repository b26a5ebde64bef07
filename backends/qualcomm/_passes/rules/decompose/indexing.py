"""Reading by index. The HTP has Gather along one axis by a vector, and GatherElements."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, builtin, fault
from ...ops import aten
from ..shapes import around, at_rank, indices, part, resized


def wrap(index: Tensor, size: int) -> Tensor:
    """Converts positions to int32, and counts negative ones from the end."""
    index = index.int()
    return torch.where(index < 0, index + size, index)


def flat_index(x: Tensor, index: Sequence[Tensor | None]) -> tuple[list[int], Tensor, int]:
    """Returns the indexed axes, one position into them laid end to end, and the axis where PyTorch puts the result."""
    given = {axis: positions for axis, positions in enumerate(index) if positions is not None}
    if any(positions.dtype in (torch.bool, torch.uint8) for positions in given.values()):
        raise Decline("a boolean mask picks a number of elements that depends on the data: use torch.where")
    axes, position = list(given), None
    for axis, positions in given.items():
        wrapped = wrap(positions, x.shape[axis])
        position = wrapped if position is None else position * x.shape[axis] + wrapped
    assert position is not None
    return axes, position, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


@fault(
    "Of two index tensors the first is ignored",
    "x = ramp(4, 4); i = tensor([[3], [2], [1], [0]]); j = tensor([1, 3]); x[i, j]",
)
@builtin(aten.index.Tensor, aten._unsafe_index.Tensor, moves_data=True)
def advanced_index(x: Tensor, index: Sequence[Tensor | None], *, out: Tensor) -> Tensor:
    """Stock reads only the last index tensor, and raises on a None entry.

    Before: x[i, j]
    After:  x.flatten(0, 1).index_select(0, i * x.shape[1] + j)
    """
    axes, position, first = flat_index(x, index)
    together = x.movedim(axes, list(range(first, first + len(axes))))
    return together.flatten(first, first + len(axes) - 1).index_select(first, position.flatten()).reshape(out.shape)


@builtin(aten.take, moves_data=True)
def take(x: Tensor, index: Tensor) -> Tensor:
    """The HTP has no `take`.

    Before: take(x, index)
    After:  x.flatten()[index]
    """
    return x.flatten()[index]


@builtin(aten.take_along_dim, moves_data=True)
def take_along_dim(x: Tensor, index: Tensor, dim: int | None, *, out: Tensor) -> Tensor:
    """PyTorch's decomposition takes an integer remainder.

    Before: take_along_dim(x, index, dim)
    After:  gather(x, dim, index)
    """
    if dim is None:
        return x.flatten()[index.flatten()]
    return x.expand(resized(out.shape, dim, x.shape[dim])).gather(dim, wrap(index, x.shape[dim]).expand(out.shape))


def _gathers_unevenly(call: Call) -> bool:
    return (
        call.rank > 4
        or call.x.dim() == 0
        or call[2].dim() == 0
        or resized(call.x.shape, call[1]) != resized(call[2].shape, call[1])
    )


@builtin(aten.gather.default, when=_gathers_unevenly, moves_data=True)
def gather(x: Tensor, dim: int, index: Tensor, *, out: Tensor) -> Tensor:
    """GatherElements needs an index as large as the input on every other axis, and stops at rank 4.

    Before: gather(x, dim, index)
    After:  gather(x cropped to the index, 1, index), at rank 3
    """
    x, index = torch.atleast_1d(x), torch.atleast_1d(index)
    for axis, size in enumerate(index.shape):
        x = x if axis == dim % x.dim() else part(x, axis, 0, size)
    return around(x, dim).gather(1, around(index, dim)).reshape(out.shape)


@builtin(
    aten.embedding,
    when=lambda call: not call.is_static(0) or not 1 <= call[1].dim() <= 3 or not call.x.is_floating_point(),
    moves_data=True,
)
def embedding(table: Tensor, index: Tensor, *unused: Any, out: Tensor) -> Tensor:
    """Stock's builder needs a stored table and an index of rank 1 to 3.

    Before: embedding(table, index)
    After:  table.index_select(0, index.flatten()).reshape(...)
    """
    return table.index_select(0, index.reshape(-1)).reshape(out.shape)


@builtin(aten.one_hot, when=lambda call: call[1] > 0)
def one_hot(index: Tensor, classes: int) -> Tensor:
    """PyTorch's decomposition checks the range with operators that stay on the CPU.

    Before: one_hot(index, n)
    After:  (index[..., None] == arange(n)).int()
    """
    return (index.int().unsqueeze(-1) == at_rank(indices(classes), index.dim() + 1)).int()
