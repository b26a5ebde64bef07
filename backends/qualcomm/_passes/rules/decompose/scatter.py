"""Writing by index. The HTP's scatters overwrite; sums and other reductions go through a one-hot table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import origin
from ...engine import Call, builtin
from ...ops import aten
from ..shapes import (
    along,
    apply_matrix,
    around,
    as_rows,
    at_rank,
    from_rows,
    indicator,
    indices,
    part,
    resized,
    scalar,
    within_limit,
)
from .indexing import flat_index


def _by_mask(call: Call) -> bool:
    return [index.dtype for index in call[1] if index is not None] == [torch.bool]


@builtin(aten.index_put.default, when=_by_mask)
def masked_assignment(x: Tensor, index: Sequence[Tensor | None], value: Tensor, accumulate: bool) -> Tensor:
    """`x[mask] = value` is a select. With a value for each true entry, a running count says which is whose.

    Before: x[mask] = value
    After:  where(mask, value, x)
    """
    axis, mask = next((axis, positions) for axis, positions in enumerate(index) if positions is not None)
    flat, mask = x.flatten(axis, axis + mask.dim() - 1) if mask.dim() else x.unsqueeze(axis), mask.flatten()
    value = at_rank(value.reshape(value.shape[max(value.dim() - flat.dim(), 0) :]), flat.dim())
    if not value.numel():
        return x
    if value.shape[axis] > 1:
        value = value.index_select(axis, (mask.cumsum(0).int() - 1).clamp(0, value.shape[axis] - 1))
    return torch.where(along(mask, axis, flat.dim()), flat + value if accumulate else value, flat).reshape(x.shape)


@builtin(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, out: Tensor) -> Tensor:
    """Spells `masked_scatter` as an assignment by a mask.

    Before: x.masked_scatter(mask, source)
    After:  x[mask] = source.flatten()
    """
    return aten.index_put(x.expand(out.shape), [mask.expand(out.shape)], source.flatten())


@builtin(aten.index_put.default, aten._unsafe_index_put.default, when=lambda call: call["accumulate"])
def accumulating_put(x: Tensor, index: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """Stock ignores `accumulate`. The cost is positions times rows, up to a limit.

    Before: index_put(x, [index], values, accumulate=True)
    After:  x + one_hot(index).T @ values
    """
    return _put(x, index, values, _add_rows)


def is_plain_put(call: Call) -> bool:
    """Whether it has one vector of positions, none of them negative, and values of the full shape.

    That holds for the puts that `index_put` makes, and for a cache's.
    """
    *leading, last = call[1]
    if (
        last is None
        or last.dim() != 1
        or last.dtype == torch.bool
        or any(positions is not None for positions in leading)
        or call.rank > 4
    ):
        return False
    wrapped = "index_put" in origin.rules_of(call.node) or call.is_mutable_buffer(0)
    return wrapped and list(call[2].shape) == resized(call.x.shape, len(leading), last.shape[0])


@builtin(
    aten.index_put.default,
    aten._unsafe_index_put.default,
    when=lambda call: not call["accumulate"] and not is_plain_put(call),
    moves_data=True,
)
def index_put(x: Tensor, index: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """Stock mishandles several index tensors, negative positions and broadcast values.

    Before: x[i, j] = values
    After:  x.flatten(0, 1)[i * x.shape[1] + j] = values.expand(...)
    """
    return _put(
        x, index, values, lambda flat, axis, position, new: aten.index_put(flat, [None] * axis + [position], new)
    )


def _put(x: Tensor, index: Sequence[Tensor | None], values: Tensor, write: Any) -> Tensor:
    """Calls write(tensor, axis, positions, values), with the indexed axes as one."""
    axes, position, first = flat_index(x, index)
    places = list(range(first, first + len(axes)))
    together = x.movedim(axes, places)
    flat = together.flatten(first, places[-1])
    picked = resized(flat.shape, first, *position.shape)
    values = values.reshape(values.shape[max(values.dim() - len(picked), 0) :]).to(x.dtype).expand(picked)
    values = values.reshape(resized(flat.shape, first, -1))
    if flat.dim() > 4:
        flat, values, first = around(flat, first), around(values, first), 1
    return write(flat, first, position.flatten(), values).reshape(together.shape).movedim(places, axes)


def _add_rows(x: Tensor, axis: int, position: Tensor, new: Tensor) -> Tensor:
    rows, new = around(x, axis), around(new, axis)
    within_limit(rows.shape[1] * position.numel(), "the one-hot table")
    if not rows.is_floating_point():
        return rows.scatter_add(1, along(position, 1, 3).expand(new.shape), new)
    return rows + apply_matrix(new, 1, indicator(position[:, None] == indices(rows.shape[1])[None]))


def _on_axis(x: Tensor, dim: int, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    rows = torch.atleast_1d(x)
    return aten.index_put(rows, [None] * (dim % rows.dim()) + [index.reshape(-1)], values, accumulate).reshape(x.shape)


@builtin(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """Spells `index_add` as an accumulating put.

    Before: x.index_add(0, index, source)
    After:  index_put(x, [index], source, accumulate=True)
    """
    return _on_axis(x, dim, index, source if alpha == 1 else source * alpha, True)


@builtin(aten.index_copy.default, moves_data=True)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Spells `index_copy` as a put.

    Before: x.index_copy(0, index, source)
    After:  index_put(x, [index], source)
    """
    return _on_axis(x, dim, index, source, False)


@builtin(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Spells `index_fill` as a put.

    Before: x.index_fill(0, index, value)
    After:  index_put(x, [index], tensor(value))
    """
    return _on_axis(x, dim, index, value if isinstance(value, Tensor) else scalar(value, x), False)


def _in_region(x: Tensor, dim: int, index: Tensor, source: Any, write: Any) -> Tensor:
    """Calls write(rows, index, source) at rank 2, on the corner of `x` that `index` covers."""
    whole, index = torch.atleast_1d(x), torch.atleast_1d(index)
    source = torch.atleast_1d(source) if isinstance(source, Tensor) else torch.full(index.shape, source, dtype=x.dtype)
    dim, corners = dim % whole.dim(), [whole]
    for axis, size in enumerate(index.shape):
        source = part(source, axis, 0, size)
        corners.append(corners[-1] if axis == dim else part(corners[-1], axis, 0, size))
    result = from_rows(
        write(as_rows(corners[-1], dim), as_rows(index, dim).int(), as_rows(source, dim)), corners[-1], dim
    )
    for axis in reversed(range(index.dim())):
        result = result if axis == dim else corners[axis].slice_scatter(result, axis, 0, index.shape[axis])
    return result.reshape(x.shape)


def _scatters_unevenly(call: Call) -> bool:
    x, dim, index, source = (call[position] for position in range(4))
    if not isinstance(source, Tensor) or not 1 <= x.dim() == index.dim() <= 3:
        return True
    return source.shape != index.shape or resized(x.shape, dim) != resized(index.shape, dim)


@builtin(aten.scatter.src, aten.scatter.value, when=_scatters_unevenly, moves_data=True)
def uneven_scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """ScatterElements needs operands of matching shapes and low rank.

    Before: scatter(x, dim, index, source)
    After:  the same at rank 2, on the corner of x that the index covers
    """
    return _in_region(x, dim, index, source, lambda rows, position, new: rows.scatter(1, position, new))


@builtin(aten.scatter_add.default, aten.scatter_reduce.two, aten.scatter.reduce, aten.scatter.value_reduce)
def reducing_scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "sum", include_self: bool = True
) -> Tensor:
    """The HTP's ScatterElements does not reduce. The cost is the index's size times the axis, up to a limit.

    Before: x.scatter_add(dim, index, source)
    After:  x + where(index == positions, source, 0).sum()
    """
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)

    def write(rows: Tensor, position: Tensor, new: Tensor) -> Tensor:
        within_limit(position.numel() * rows.shape[1], "the one-hot table")
        hits = position[:, None] == along(indices(rows.shape[1]), 1, 3)
        if reduce in ("amax", "amin"):  # a value that cannot win, and stays within the quantized range
            neutral = (new.amin if reduce == "amax" else new.amax)(1, keepdim=True)[:, None]
        else:
            neutral = scalar(reduce == "prod", rows)
        total = getattr(torch, "sum" if reduce == "mean" else reduce)(torch.where(hits, new[:, None], neutral), 2)
        if include_self:
            total = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}.get(reduce, torch.add)(
                total, rows
            )
        if reduce == "mean":
            count = (indicator(hits, rows.dtype).sum(2) + include_self).clamp(min=1)
            total = total / count if rows.is_floating_point() else total // count
        return total if include_self and reduce in ("sum", "prod") else torch.where(hits.any(2), total, rows)

    return _in_region(x, dim, index, source, write)
