"""Forms that spare a Transpose or a slow kernel at rank 5."""

import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ... import origin
from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import ELEMENTWISE, RESHAPES, aten
from ...precision import INT8
from ..checks import is_channels_last
from ..legalize.rank import is_too_high
from ..shapes import as_image, between_fills, channels_first, channels_last, from_image, in_frames

SLAB = 1 << 18  # elements of stored fill that are worth the Pad they spare
_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 256  # of a frame, for which a Transpose is cheaper at rank 4


def _folds_channels_last(call: Call) -> bool:
    return call.rank == 5 and is_too_high(call) and is_channels_last(call)


@builtin(ELEMENTWISE, when=_folds_channels_last)
def elementwise_between_conv3d(*args: Any, op: OpOverload, out: Tensor, **kwargs: Any) -> Tensor:
    """Many operators stop at rank 4. Between 3-D convolutions, folding frames into the batch costs no Transpose.

    Before: gelu(volume)
    After:  gelu(volume as a batch of frames, channels last), reshaped back
    """
    return in_frames(functools.partial(op, **kwargs), args, out)


def _pads_volume(call: Call) -> bool:
    return call.rank == 5 and call["mode"] == "constant" and call.x.is_floating_point() and min(call[1]) >= 0


@builtin(
    aten.pad.default,
    when=_pads_volume,
    operands=lambda call: (call.operand(0), call[1], call["value"] or 0.0, is_channels_last(call)),
    moves_data=True,
)
def pad_rank(x: Tensor, pad: Sequence[int], value: float, between_convolutions: bool) -> Tensor:
    """At rank 5 the HTP's Pad costs some fifty times what it does at rank 4.

    Before: pad(volume)
    After:  pad(volume.flatten(0, 1)).unflatten(0, ...)
    """
    amounts = [*pad, *[0] * (10 - len(pad))]
    if between_convolutions and not any(pad[:4]) and not any(pad[6:]) and x[:, :, 0].numel() * max(pad) <= SLAB:
        return between_fills(x, 2, amounts[4], amounts[5], value)
    if between_convolutions:
        x, amounts = channels_last(x), [*amounts[6:8], *amounts[:6], *amounts[8:]]
    if any(amounts[:6]):
        x = aten.pad(x.flatten(0, 1), amounts[:6], "constant", value).unflatten(0, x.shape[:2])
    if any(amounts[6:]):
        x = aten.pad(x.flatten(2, 3), [0] * 4 + amounts[6:], "constant", value).unflatten(2, x.shape[2:4])
    return channels_first(x) if between_convolutions else x


def _repeats_pixels(call: Call) -> bool:
    spatial = call.rank in (4, 5) and call["dim"] is not None and call["dim"] % call.rank >= 2
    return spatial and call.x.is_floating_point() and is_channels_last(call)


@builtin(
    aten.repeat_interleave.self_int,
    when=_repeats_pixels,
    operands=lambda call: (call.operand(0),),
    moves_data=True,
)
def repeat_pixels(x: Tensor, *, out: Tensor) -> Tensor:
    """Between convolutions a nearest resize does the same with no Transpose.

    Before: image.repeat_interleave(2, -1)
    After:  interpolate(image, size, mode="nearest")
    """
    return F.interpolate(x, out.shape[2:])


def _normalized_image(call: Call) -> tuple[Any, ...] | None:
    """The result of the norm that `group_norm_at_rank_4` has folded, if this call alone reads it."""
    found: Call | None = call
    for ops in ([aten.permute.default], RESHAPES, [aten.permute.default], [aten.group_norm.default]):
        if not (found and (found := found.producer(0, ops)) and found.has_one_consumer):
            return None
        if "group_norm_at_rank_4" not in origin.rules_of(found.node) or call.quantized:
            return None
    return (found.node,) if found else None


@builtin(aten.silu.default, when=_normalized_image, operands=_normalized_image)
def silu_after_group_norm(image: Tensor, *, out: Tensor) -> Tensor:
    """In fp16 the compiler fuses the two, if no reshape lies between them.

    Before: silu(as_volume(group_norm(image)))
    After:  as_volume(silu(group_norm(image)))
    """
    return from_image(aten.silu(image), out.shape[0], *out.shape[2:])


def _graph_ends(call: Call) -> tuple[Any, ...] | None:
    """Whether to fold the input and the output, and then the convolution's own arguments."""
    ends = [(call.x.shape, call.operand(0).op == "placeholder"), (call.out.shape, call.consumers == [None])]
    folds = [is_end and shape[1] >= _FEWEST_CHANNELS for shape, is_end in ends]
    if not (call.precision in INT8 and call.rank == 5 and any(folds)):
        return None
    usually = len(call.x) == 1 and min(shape[3:].numel() for shape, _ in ends) >= _FEWEST_PIXELS
    return (*folds, *call.operands.values()) if call.pays("volume_at_border", usually) else None


@builtin(aten.conv3d.default, when=_graph_ends, operands=_graph_ends)
def volume_at_border(folds_input: bool, folds_output: bool, x: Tensor, *args: Any) -> Tensor:
    """In 8 bits, the Transpose of a model's input or output costs as little as half at rank 4.

    Before: conv3d(input)
    After:  conv3d(input, moved to channels last at rank 4)
    """
    result = aten.conv3d(from_image(x.flatten(3), len(x), *x.shape[2:]) if folds_input else x, *args)
    return as_image(result, len(x), result.shape[2], -1).reshape(result.shape) if folds_output else result
