"""Faults of group norm."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...ops import ARITHMETIC, CONSTANT_PADS, ELEMENTWISE, MOVED_ACROSS, aten
from ...precision import INT8, INT16
from ..checks import as_given, behind, follows_a_broadcast
from ..conv_geometry import TILE_DEPTH
from ..decompose.norm import affine
from ..decompose.pad import TILE
from ..shapes import along, barrier, channels_first, channels_last

_MOST_IMAGES = 2000
_KEEP_IMAGES = ELEMENTWISE | {aten.slice.Tensor, aten.permute.default, aten.flip.default}


def _affine_by_channel(x: Tensor, weight: Any, bias: Any) -> Tensor:
    return affine(x, *(vector if vector is None else along(vector, 1, x.dim()) for vector in (weight, bias)))


@fault(
    "Group norm of a batch of 2,048 or more, as of points, gives zeros",
    "x = randn(2048, 16); nn.GroupNorm(2, 16)(x)",
    INT16 + INT8,
)
@builtin(aten.group_norm.default, when=lambda call: len(call.x) > _MOST_IMAGES)
def group_norm_of_many(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *unused: Any) -> Tensor:
    """Computes the group norm as a layer norm, with each group as a row.

    Before: group_norm(x, groups)
    After:  layer_norm(x.reshape(batch * groups, -1)).reshape(x.shape) * weight + bias
    """
    rows = x.reshape(len(x) * groups, -1)
    result = aten.layer_norm(rows, rows.shape[1:], None, None, eps).reshape(x.shape)
    return _affine_by_channel(result, weight, bias)


def _has_deep_groups(call: Call) -> bool:
    return call.rank == 4 and call.x.shape[1] // call["num_groups"] > TILE_DEPTH


@fault(
    "Group norm with more than 32 channels in a group can take garbage into its mean",
    "x = randn(1, 96, 8, 8); nn.GroupNorm(2, 96)(x * randn(96, 1, 1) + x)",
    INT8 + INT16,
)
@builtin(aten.group_norm.default, when=_has_deep_groups)
def deep_group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *unused: Any) -> Tensor:
    """Folds the channels of a group into its pixels, down to the depth of one tile.

    Before: group_norm(x, groups), with 96 channels in each
    After:  group_norm(x as 32 channels in each and 3 times the rows, groups) * weight + bias
    """
    (batch, channels, height, width), per_group = x.shape, x.shape[1] // groups
    depth = max(size for size in range(1, TILE_DEPTH + 1) if per_group % size == 0)
    if groups == 1:  # channels-last, this needs no Transpose
        result = aten.group_norm(channels_first(channels_last(x).reshape(batch, height, -1, depth)), 1, None, None, eps)
        result = channels_first(channels_last(result).reshape(batch, height, width, channels))
    else:
        result = aten.group_norm(x.reshape(batch, groups * depth, -1, width), groups, None, None, eps).reshape(x.shape)
    return _affine_by_channel(result, weight, bias)


def _has_groups_across_tiles(call: Call) -> bool:
    channels = call.x.shape[1]
    size = channels // call["num_groups"]
    return (
        call.rank == 4 and size < TILE_DEPTH and TILE_DEPTH % size > 0 and channels > TILE_DEPTH and channels % 64 > 0
    )


@fault(
    "Group norm of 96, 224, 288 and more such channels is wrong if the size of its groups does not divide 32",
    "x = randn(1, 96, 8, 8); nn.GroupNorm(32, 96)(F.avg_pool2d(x, 2) * x[..., ::2, ::2])",
    INT8 + INT16,
    when=lambda call: call.x.shape[1] >= 3 * TILE_DEPTH,
)
@fault(
    "The same from 33 channels on, in an image of 8 rows or fewer",
    "x = randn(1, 40, 13, 13); nn.GroupNorm(4, 40)(nn.Conv2d(40, 40, 5, 2, groups=40)(x))",
    INT8 + INT16,
    when=lambda call: call.rank == 4 and call.x.shape[2] <= TILE,
)
@builtin(aten.group_norm.default, when=_has_groups_across_tiles)
def uneven_group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *unused: Any) -> Tensor:
    """Takes up to two tiles of channels at a time, or one of fewer than three.

    Before: group_norm(x)
    After:  cat([group_norm(x[:, piece]) for each piece of whole groups], 1)
    """
    size, tiles = x.shape[1] // groups, 2 if x.shape[1] >= 3 * TILE_DEPTH else 1
    step, pieces = tiles * TILE_DEPTH // size * size, []
    for start in range(0, x.shape[1], step):
        vectors = (vector if vector is None else vector[start : start + step] for vector in (weight, bias))
        piece = x[:, start : start + step]
        pieces.append(aten.group_norm(piece, piece.shape[1] // size, *vectors, eps))
    return torch.cat(pieces, 1)


def _has_few_rows_after_broadcast(call: Call) -> bool:
    return call.x.shape[-2] < TILE and follows_a_broadcast(call.producer(), lambda row: row.shape[-1:].numel() > 1)


def _follows_a_cat_inside_tiles(call: Call) -> bool:
    before = behind(call.producer(), MOVED_ACROSS | ARITHMETIC)  # some of which only change an encoding
    if before is None or before.op is not aten.cat.default or before.out.shape[before["dim"]] != call.x.shape[1]:
        return False
    return any(piece.shape[before["dim"]] % TILE_DEPTH for piece in before[0])


@fault(
    "Group norm of under 8 rows is wrong, or crashes, after a row was added or multiplied",
    "x = randn(1, 16, 4, 8); nn.GroupNorm(2, 16)(x + randn(8))",
    INT16,
    when=_has_few_rows_after_broadcast,
)
@fault(
    "Group norm is garbage after a `cat` of channels that are no multiple of 32, as in a narrow U-Net",
    "x = randn(1, 16, 8, 8); y = randn(1, 16, 8, 8); nn.GroupNorm(4, 32)(torch.cat([x.cos(), y.sin()], 1))",
    INT16 + INT8,
    when=_follows_a_cat_inside_tiles,
)
@builtin(aten.group_norm.default, operands=as_given)
def group_norm_of_partial_tiles(x: Tensor, *args: Any) -> Tensor:
    """The norm reads the rest of the tile, which those kernels do not write: puts a barrier between them.

    Before: group_norm(cat([x, y], 1))
    After:  group_norm(barrier(cat([x, y], 1)))
    """
    return aten.group_norm(barrier(x), *args)


def _has_constant_image(call: Call) -> bool:
    before = behind(call.producer(), _KEEP_IMAGES) if call.rank == 4 and len(call.x) > 1 else None
    if before and before.op is aten.cat.default:
        return before["dim"] % 4 == 0 and any(before.data_of(piece) is not None for piece in before.operand(0))
    return before is not None and before.op in CONSTANT_PADS and len(before.out) > len(before.x)


@fault(
    "The compiler fails on group norm of a batch that was padded with constant images",
    "x = randn(2, 4, 8, 8); nn.GroupNorm(2, 4)(F.pad(x, (0, 0, 0, 0, 0, 0, 0, 1)))",
    INT16 + INT8,
)
@builtin(aten.group_norm.default, when=_has_constant_image)
def group_norm_of_padded_batch(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *unused: Any) -> Tensor:
    """The compiler takes each image by itself, and has no norm for a constant: takes the batch as more groups of one
    image.

    Before: group_norm(x, groups)
    After:  group_norm(x.reshape(1, -1, h, w), groups * batch).reshape(x.shape)
    """
    vectors = (vector if vector is None else vector.repeat(len(x)) for vector in (weight, bias))
    return aten.group_norm(x.reshape(1, -1, *x.shape[2:]), groups * len(x), *vectors, eps).reshape(x.shape)
