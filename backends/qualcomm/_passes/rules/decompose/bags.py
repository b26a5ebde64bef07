"""Bags of embeddings, whose sizes are data."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, Decline, builtin
from ...ops import aten
from ..checks import only_first_output
from ..shapes import indicator, indices, part, scalar, within_limit

_SUM, _MEAN, _MAX = range(3)


def _bags(call: Call) -> tuple[Any, ...]:
    if not only_first_output(call):
        raise Decline("a result is read that only its gradient needs")
    starts, count, bags = call.constant("offsets"), call["indices"].numel(), len(call.out[0])
    is_even = (
        starts is not None
        and count % bags == 0
        and starts.tolist() == [*range(0, count + 1, count // bags or 1)][: len(starts)]
    )
    padding = call.get("padding_idx")
    if padding is not None and padding < 0:  # the inner operators say -1 for none
        padding = padding % len(call.x) if call.op is aten.embedding_bag.padding_idx else None
    names = ("weight", "indices", "offsets", "mode", "per_sample_weights")
    return *map(call.operand, names), padding, is_even


@builtin(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only, operands=_bags)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    starts: Tensor,
    mode: int,
    weights: Tensor | None,
    padding: int | None,
    is_even: bool,
    *,
    out: Any,
) -> Tensor:
    """The HTP has no such operator: looks up every id, and reduces by a table of which id is in which bag.

    Before: embedding_bag(table, ids, offsets)
    After:  members @ embedding(table, ids)
    """
    (bags, width), ids = out[0].shape, ids.flatten().int()
    if not len(ids):
        return torch.zeros(bags, width, dtype=table.dtype)
    rows = aten.embedding(table, ids)
    rows = rows if weights is None else rows * weights.reshape(-1, 1)
    if is_even and padding is None:
        return (torch.sum, torch.mean, torch.amax)[mode](rows.reshape(bags, -1, width), 1)
    if is_even:
        rows, member = rows.reshape(bags, -1, width), ids.ne(padding or 0).reshape(bags, -1)
    else:
        within_limit(bags * len(ids) * (width if mode == _MAX else 1), "the table of members")
        edges, place = torch.cat([starts.int(), indices(len(ids), len(ids) + 1)])[:, None], indices(len(ids))[None]
        member = (place >= part(edges, 0, 0, bags)) & (place < part(edges, 0, 1, bags + 1))
        member = member if padding is None else member & (ids != padding)[None]
    shares = indicator(member, rows.dtype)
    if mode == _MAX:
        rows = rows if is_even else rows[None]
        best = torch.where(member[..., None], rows, rows.amin(1, keepdim=True)).amax(1)
        return torch.where(shares.amax(1, keepdim=True) > 0.5, best, scalar(0, best))
    total = (rows * shares[..., None]).sum(1) if is_even else shares @ rows
    return total if mode == _SUM else total / shares.sum(1, keepdim=True).clamp(min=1.0)
