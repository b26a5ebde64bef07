"""Between tokens and images. Stock holds an image channels last, and cancels only Transposes that touch."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import ARITHMETIC, FLOAT_FUNCTIONS, RESHAPES, aten, overloads
from ...origin import rules_of
from ..checks import behind, only_reshapes
from ..shapes import at_rank
from .signal_rows import exact_rows

_PERMUTE = [aten.permute.default]


def _moves_one_head(call: Call) -> bool:
    return call[1] == [0, 2, 1, 3] and 1 in call.x.shape[1:3] and max(call.x.shape[1:3]) >= _FEWEST


@builtin(_PERMUTE, when=_moves_one_head, moves_data=True)
def single_head(x: Tensor, order: list[int], *, out: Tensor) -> Tensor:
    """Spells the transpose of a single head as a reshape, which merges with its neighbour. A column of tokens wastes
    the tiles.

    Before: x.transpose(1, 2), for a shape of (b, n, 1, d)
    After:  x.reshape(b, 1, n, d)
    """
    return x.reshape(out.shape)


_BY_TOKEN = overloads(
    [ARITHMETIC, FLOAT_FUNCTIONS, aten.relu.default, aten.softmax.int, aten.matmul.default, aten.slice.Tensor],
    [op.default for op in (aten.neg, aten.linear, aten.layer_norm, aten.rms_norm)],
)
_TILE = 8
_FEWEST = 128  # tokens, under which one row costs no more
_FEWEST_IN_16_BITS = 32
_FEWEST_WEIGHTS = 64 * 64  # of a layer that is worth two reshapes
_KEEP_AN_IMAGE = {"tokens_in_image", "cat_in_image", "tokens_in_rows"}


def _image_behind(tokens: Tensor, before: Call | None) -> Node | None:
    """The channels-last image whose pixels they are, given the call that made them."""
    while before is not None and only_reshapes(before):
        if before.x.dim() == 4 and before.x.shape[3] == tokens.shape[-1] and _gives_an_image(before.producer()):
            return before.operand(0)
        before = before.producer()
    return None


def _gives_an_image(call: Call | None) -> bool:
    """Channels last. Heads of attention have that rank too."""
    if call is None:
        return False
    if not _KEEP_AN_IMAGE.isdisjoint(rules_of(call.node)):
        return True
    is_from_image = call.op is aten.permute.default and call[1] == [0, 2, 3, 1]
    return (is_from_image or call.op is aten.linear.default) and min(call.out.shape[1:3]) >= _TILE


def _is_short_batch(call: Call) -> bool:
    """The HTP gives each item one row of a tile. In 8 bits other forms are no cheaper."""
    return call.out.dim() == 3 and 1 < len(call.out) < _TILE and call.precision.activation_bits != 8


def _is_long_in_16_bits(call: Call) -> bool:
    """In fp16 and in 8 bits, folding one sequence loses as often as it gains."""
    return call.precision.activation_bits == 16 and call.out.shape[-2] >= _FEWEST_IN_16_BITS


def _stays_in_image(call: Call) -> bool:
    usually = call.out.shape[-2] >= _FEWEST or _is_long_in_16_bits(call) or _is_short_batch(call)
    return call.pays("tokens_in_image", usually)


def _treats_tokens_alike(call: Call) -> bool:
    if call.op is aten.matmul.default:
        return 2 <= call[1].dim() <= 4 and call[1].shape[:-2].numel() == 1
    return len(call.get("normalized_shape", [1])) == 1 and call.get("dim", -1) in (-1, call.out.dim() - 1)


def _has_each_token(operand: Any, out: Tensor) -> bool:
    """A table of positions may lack the axis of the batch."""
    has_axes = isinstance(operand, Tensor) and 0 < operand.dim() <= out.dim()
    return has_axes and at_rank(operand, out.dim()).shape[:-1] == out.shape[:-1]


def _on_image(call: Call) -> tuple[Any, ...] | None:
    """The shape of the image, and each argument with whether it holds tokens."""
    out, args = call.out, call.node.args
    if out.dim() not in (3, 4) or out.shape[1:-2].numel() > 1 or call.node.kwargs:
        return None
    holds = [_has_each_token(call[n], out) for n in range(len(args))]
    holds = holds if call.op in ARITHMETIC else [holds[0], *[False] * (len(args) - 1)]
    others = [call[n] for n, is_tokens in enumerate(holds) if not is_tokens and call.op in ARITHMETIC]
    if not _treats_tokens_alike(call) or any(
        isinstance(operand, Tensor) and operand.shape[:-1].numel() > 1 for operand in others
    ):
        return None
    images = [_image_behind(call[n], call.producer(n)) if is_tokens else None for n, is_tokens in enumerate(holds)]
    if not any(images) or "norm_over_last_axis" in rules_of(call.node) or not out.is_floating_point():
        return None
    if not _stays_in_image(call):
        return None
    shape = list(call.value_of(next(filter(None, images))).shape[:3])
    return shape, holds, *(image or argument for image, argument in zip(images, args, strict=True))


@builtin(_BY_TOKEN, when=_on_image, operands=_on_image)
def tokens_in_image(shape: list[int], holds: list[bool], *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """One row of tokens fills an eighth of each tile. What treats each token alike stays in its image.

    Before: linear(image.flatten(1, 2))
    After:  linear(image).flatten(1, 2)
    """
    operands = [
        operand.reshape(*shape, -1) if is_tokens and list(operand.shape[:-1]) != shape else operand
        for operand, is_tokens in zip(args, holds, strict=True)
    ]
    if op in (aten.softmax.int, aten.slice.Tensor):
        operands[1] = 3
    elif op is aten.matmul.default:  # quantized, an image times a batch of one matrix is three times as slow
        operands[1] = operands[1].reshape(operands[1].shape[-2:])
    return op(*operands).reshape(out.shape)


def _images_to_concatenate(call: Call) -> tuple[Any, ...] | None:
    if call.rank != 3 or call["dim"] not in (-1, 2) or not call.out.is_floating_point():
        return None
    images = [_image_behind(call.value_of(piece), call.call_of(piece)) for piece in call.operand(0)]
    if not all(images) or len({call.value_of(image).shape[:3] for image in filter(None, images)}) > 1:
        return None
    return (images,) if _stays_in_image(call) else None


@builtin(aten.cat.default, when=_images_to_concatenate, operands=_images_to_concatenate, moves_data=True)
def cat_in_image(images: list[Tensor], *, out: Tensor) -> Tensor:
    """Concatenates the features of tokens, such as heads of attention, in the image that they come from.

    Before: cat([a.flatten(1, 2), b.flatten(1, 2)], -1)
    After:  cat([a, b], -1).flatten(1, 2)
    """
    return torch.cat(images, -1).reshape(out.shape)


def _is_large_layer(call: Call | None) -> bool:
    return bool(call and call.op is aten.linear.default and call.is_static(1) and call[1].numel() >= _FEWEST_WEIGHTS)


def _rows(tokens: Tensor) -> int | None:
    """Of their image. No row may span two sequences, which is slow to undo. The compiler folds a single row."""
    batch, length, _ = tokens.shape
    if batch == 1:
        return exact_rows(length)
    return _TILE if _TILE % batch == 0 and batch * length % _TILE == 0 else 1


def _wastes_rows(call: Call) -> bool:
    """For a linear layer, or the norm before one. Heads of attention that are joined may yet turn out to be images."""
    is_norm = call.op is not aten.linear.default and len(call[1]) == 1
    is_expensive = any(map(_is_large_layer, call.consumers)) if is_norm else _is_large_layer(call)
    if not is_expensive or call.rank != 3 or _rows(call.x) is None:
        return False
    if len(call.x) > 1:
        return call.pays("tokens_in_rows", _is_short_batch(call))
    move = behind(call.producer(), RESHAPES)
    joins_heads = move is not None and move.op is aten.permute.default and move.rank == 4
    return not joins_heads and call.pays("tokens_in_rows", _is_long_in_16_bits(call))


@builtin(aten.linear.default, aten.layer_norm.default, aten.rms_norm.default, when=_wastes_rows)
def tokens_in_rows(x: Tensor, *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Under 8 sequences leave rows of each tile empty: makes one image of them, in which the tokens stay.

    Before: linear(tokens)
    After:  linear(tokens.reshape(1, 8, -1, width)).reshape(...)
    """
    return op(x.reshape(1, _rows(x) or 1, -1, x.shape[2]), *args).reshape(out.shape)
