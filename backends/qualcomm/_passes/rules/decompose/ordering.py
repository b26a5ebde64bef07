"""Sorting and what follows from it. The HTP has TopK along the last axis."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, builtin
from ...ops import aten
from ..shapes import EXPANSION_LIMIT, FP16_EXACT, as_rows, from_rows, indices, part, within_limit


def _ranks(rows: Tensor, descending: bool) -> Tensor:
    """The place of each value in a stable sort of its row, from a table of pairs. The rows become the last axis."""
    mine, other, places = rows.t()[:, None], rows.t()[None], indices(rows.shape[1])
    is_earlier = (places[None] < places[:, None])[..., None]
    return ((other > mine if descending else other < mine) | ((other == mine) & is_earlier)).sum(1)


@builtin(
    aten.sort.default,
    aten.sort.stable,
    aten.argsort.default,
    aten.argsort.stable,
    operands=lambda call: (call.operand(0), call["dim"], call["descending"], call.get("stable")),
)
def sort(x: Tensor, dim: int, descending: bool, stable: bool | None, *, out: Any) -> Any:
    """Stock sorts along the last axis only. TopK orders ties as it likes, so a stable sort ranks every pair, up to a
    limit.

    Before: sort(x, dim)
    After:  topk(x with that axis last, all of them)
    """
    rows = as_rows(x, dim)
    size = rows.shape[1]
    # The simulator's TopK puts the later of two equal values first, and PyTorch the earlier.
    values, order = rows.flip(1).topk(size, -1, descending)
    order = size - 1 - order
    if stable:
        within_limit(rows.numel() * size, "the table of pairs")
        places = indices(size).expand(rows.shape)
        order = torch.zeros(rows.shape, dtype=torch.int32).scatter(1, _ranks(rows, descending).t(), places)
    return (
        from_rows(order, x, dim) if isinstance(out, Tensor) else (from_rows(values, x, dim), from_rows(order, x, dim))
    )


@builtin(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool, *, out: Any) -> list[Tensor]:
    """The HTP has no `kthvalue`: takes the last of the k least values.

    Before: kthvalue(x, k)
    After:  topk(x, k, largest=False)[..., -1]
    """
    return [part(result, 1, k - 1, k).reshape(out[0].shape) for result in as_rows(x, dim).topk(k, -1, largest=False)]


@builtin(aten.median.default, aten.median.dim)
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The HTP has no median: takes the lower of the middle values, as PyTorch does.

    Before: median(x)
    After:  kthvalue(x, (n + 1) // 2)
    """
    if dim is None:
        return x.flatten().kthvalue((x.numel() + 1) // 2)[0]
    return x.kthvalue(((x.shape[dim] if x.dim() else 1) + 1) // 2, dim, keepdim)


@builtin(aten.quantile.default, aten.quantile.scalar)
def quantile(
    x: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str = "linear", *, out: Tensor
) -> Tensor:
    """Sorts, then weights the two neighbours of each position by a matrix product.

    Before: quantile(x, q)
    After:  weights @ sort(x)
    """
    rows = x.reshape(1, -1) if dim is None else as_rows(x, dim)
    size = rows.shape[1]
    if isinstance(q, Tensor) and size > FP16_EXACT:
        raise Decline(f"a tensor of quantiles cannot address more than {FP16_EXACT:,} values in fp16: pass a number")
    position = (q if isinstance(q, Tensor) else torch.full((), q)).reshape(-1, 1) * (size - 1)
    if interpolation == "midpoint":
        position = (position.floor() + position.ceil()) * 0.5
    elif interpolation != "linear":
        position = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}[interpolation](position)
    weights = (1 - (position - torch.arange(float(size))[None]).abs()).relu()
    return (weights.to(x.dtype) @ rows.topk(size, -1, largest=False)[0].t()).reshape(out.shape)


def _has_many_pairs(call: Call) -> bool:
    return call.out.numel() * call.x.shape[-1] > EXPANSION_LIMIT and call.get("sorter") is None


@builtin(aten.searchsorted.Tensor, when=_has_many_pairs)
def binary_search(
    edges: Tensor, values: Tensor, right: bool = False, side: str | None = None, *, out: Tensor
) -> Tensor:
    """Searches by halves where a table of all pairs is too large. The edges are filled up to a power of two.

    Before: searchsorted(edges, values)
    After:  place = where(edges[place + step - 1] < values, place + step, place), for each step
    """
    edges = as_rows(edges, -1)
    rows, size = edges.shape
    width = 1 << size.bit_length()
    table = torch.cat([edges, edges[:, -1:].expand(rows, width - size)], 1).flatten()
    values, starts = values.reshape(rows, -1), indices(rows)[:, None] * width
    place = starts.expand(values.shape)
    for bit in reversed(range(size.bit_length())):
        edge = table[place + (2**bit - 1)]
        place = torch.where(edge <= values if right or side == "right" else edge < values, place + 2**bit, place)
    return (place - starts).clamp(max=size).reshape(out.shape)


@builtin(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(edges: Tensor, values: Any, right: bool = False, side: str | None = None, *, out: Tensor) -> Tensor:
    """Counts the edges below each value, up to a limit. The count does not depend on their order.

    Before: searchsorted(edges, values)
    After:  (edges < values[..., None]).sum(-1)
    """
    within_limit(out.numel() * edges.shape[-1], "the table of comparisons")
    edges = edges.reshape(-1, 1, edges.shape[-1])
    values = values.reshape(len(edges), -1, 1) if isinstance(values, Tensor) else values
    return (edges <= values if right or side == "right" else edges < values).sum(2).reshape(out.shape)


@builtin(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Any, edges: Tensor, right: bool = False) -> Tensor:
    """Spells `bucketize` as `searchsorted`.

    Before: bucketize(values, edges)
    After:  searchsorted(edges, values)
    """
    return torch.searchsorted(edges, values, right=right)


_MANY_ROWS = 2048


def _has_many_short_rows(call: Call) -> bool:
    size = call.x.shape[-1:].numel()
    is_last = call["dim"] in (-1, call.rank - 1)
    return is_last and call.x.numel() > _MANY_ROWS * size and size <= 64 and call.x.numel() * size <= EXPANSION_LIMIT


@builtin(aten.topk.default, when=_has_many_short_rows)
def topk_by_ranks(x: Tensor, k: int, dim: int, largest: bool, ordered: bool, *, out: Any) -> list[Tensor]:
    """The compiler makes a TopK for each row, in a time that grows with their square: ranks every pair.

    Before: topk(x, k)
    After:  gather(x, the places whose count of greater values is under k)
    """
    rows, places = as_rows(x, -1), indices(x.shape[-1])
    hits = _ranks(rows, largest)[None] == indices(k)[:, None, None]
    order = torch.where(hits, places[None, :, None], 0).amax(1).t()
    return [result.reshape(out[0].shape) for result in (rows.gather(1, order.long()), order)]
