"""Rotary embeddings as transformers writes them: `x * cos + cat([-x2, x1]) * sin`, on each head."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import RESHAPES, aten
from ...rows import READ_RUN
from ..checks import behind
from ..conv_geometry import TILE_DEPTH
from ..decompose.pad import TILE

_MUL = [aten.mul.Tensor]


def _is_half(piece: Call | None, whole: Call, start: int) -> bool:
    if piece is None or piece.op is not aten.slice.Tensor or piece.operand(0) is not whole.node:
        return False
    is_along_features = piece["dim"] % 4 == 3 and piece["step"] == 1
    return is_along_features and (piece["start"] or 0) == start and 2 * piece.out.shape[3] == whole.out.shape[3]


def _rotation(call: Call) -> tuple[Any, ...] | None:
    """The tensor before its heads are moved to the front, and the cosines and sines."""
    straight, crossed = call.producer(0, _MUL), call.producer(1, _MUL)
    if not straight or not crossed or call.symbolic or call.node.kwargs or call.out.dim() != 4:
        return None
    heads, swapped = straight.producer(0, [aten.permute.default]), crossed.producer(0, [aten.cat.default])
    batch, _, tokens, width = call.out.shape
    if not heads or not swapped or heads[1] != [0, 2, 1, 3] or swapped["dim"] % 4 != 3 or len(swapped[0]) != 2:
        return None
    negated, first = map(call.call_of, swapped.operand(0))
    if not negated or negated.op is not aten.neg.default or batch != 1 or width % (2 * TILE_DEPTH):
        return None
    are_halves = _is_half(negated.producer(), heads, width // 2) and _is_half(first, heads, 0)
    if not are_halves or any(
        getattr(product[1], "shape", ()) != (1, 1, tokens, width) for product in (straight, crossed)
    ):
        return None
    table = behind(straight.producer(1), RESHAPES | {aten.slice.Tensor})
    # Without a cache, `heads_apart` spares the Transposes too.
    usually = call.precision.activation_bits == 16 and table is not None and table.op is READ_RUN
    return (heads.operand(0), straight.operand(1), crossed.operand(1)) if call.pays("rotary_in_rows", usually) else None


@builtin(aten.add.Tensor, when=_rotation, operands=_rotation)
def rotary_in_rows(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates all heads side by side, as the projection has written them, where no tile is part empty.

    Before: rotate(x.transpose(1, 2))
    After:  rotate(x.flatten(2), with the tables repeated for each head).unflatten(2, ...).transpose(1, 2)
    """
    _, tokens, heads, width = x.shape
    shape = (1, TILE, tokens // TILE, -1) if tokens % TILE == 0 else (1, tokens, -1)
    signs = torch.ones(2, width // 2, dtype=x.dtype).index_fill(0, torch.tensor([0]), -1).flatten()
    cos, sin = (torch.cat([table.reshape(shape)] * heads, -1) for table in (cos, sin * signs))
    halves = (flat := x.reshape(shape)).split(width // 2, -1)
    swapped = torch.cat([halves[index ^ 1] for index in range(2 * heads)], -1)
    return (flat * cos + swapped * sin).reshape(x.shape).permute(0, 2, 1, 3)
