"""A network's first convolution, and `(x - mean) / std` before it. Three channels fill a tenth of each tile."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...engine import Call, builtin
from ...ops import ARITHMETIC, aten
from ..checks import per_channel
from ..conv_geometry import Sizes, zero_padding
from ..shapes import channels_first

_MOST_CHANNELS = 4
_FEWEST_PIXELS, _FEWEST_IN_A_BATCH = 1024, 224**2
_WIDEST_PATCH = 4
_SAFE_SCALE = 16  # further from one, it would take weights out of fp16's normal numbers
_SAFE_SHIFT = 4  # in the bias it cancels against products, and magnifies the rounding of their weights


class _Normalization(NamedTuple):
    """The image is `source`, permuted by `order`, times `scale` plus `shift` for each channel."""

    source: Node
    order: list[int]
    scale: Tensor
    shift: Tensor


def _one_step_back(found: _Normalization, step: Call) -> _Normalization | None:
    """The same image, in terms of the input of `step`."""
    _, order, scale, shift = found
    if step.op is aten.permute.default:
        return _Normalization(step.operand(0), [step[1][axis] % 4 for axis in order], scale, shift)
    if step.op not in ARITHMETIC or step.get("alpha", 1) != 1:
        return None
    stored = 0 if step.is_static(0) else 1
    value, image = per_channel(step, stored, order[1]), step[1 - stored]
    if value is None or (image.shape, image.dtype) != (step.out.shape, step.out.dtype):
        return None
    forms: dict[Any, tuple[Tensor | float, Tensor | float]] = {
        aten.add.Tensor: (1, value),
        aten.sub.Tensor: (1, -value) if stored else (-1, value),
        aten.mul.Tensor: (value, 0),
        aten.div.Tensor: (1 / value if stored else math.nan, 0),
    }
    factor, term = forms[step.op]
    before = _Normalization(step.operand(1 - stored), order, scale * factor, shift + scale * term)
    return before if before.scale.isfinite().all() and before.shift.isfinite().all() else None


def _normalization(conv: Call, image: Node) -> _Normalization | None:
    ones = torch.ones(conv.x.shape[1], dtype=torch.float64)
    longest, found = None, _Normalization(image, [0, 1, 2, 3], ones, ones * 0)
    while (step := conv.call_of(found.source)) and step.has_one_consumer and step.precision == conv.precision:
        if (before := _one_step_back(found, step)) is None:
            break
        longest, found = before if step.op in ARITHMETIC else longest, before
    return longest


def _is_stem(call: Call) -> bool:
    is_plain = call.rank == call.x.dim() == 4 and call["groups"] == 1 and max(call["dilation"]) == 1
    return is_plain and call.x.shape[1] <= _MOST_CHANNELS and call.constant(1) is not None and call.is_static(2)


def _normalized_stem(call: Call) -> tuple[Any, ...] | None:
    if not _is_stem(call):
        return None
    image, margins = zero_padding(call)
    found = _normalization(call, image) if min(map(min, margins)) >= 0 else None
    if found is None or len(call.operand(1).users) > 1:
        return None
    sizes = found.scale.abs()
    if not _SAFE_SCALE**-3 <= sizes.min() <= sizes.max() <= _SAFE_SCALE**3 or found.shift.abs().max() > _SAFE_SHIFT**2:
        return None
    if not call.pays("normalization_into_stem", call.x.shape[2:].numel() >= _FEWEST_PIXELS):
        return None
    affine = found.order, found.scale.tolist(), found.shift.tolist()
    return found.source, *affine, call.operand(1), call.operand("bias"), call["stride"], margins


def _fits_the_weights(scale: Sequence[float], shift: Sequence[float], is_padded: bool) -> bool:
    """A shift in the bias would also move the zeros around the image."""
    is_mild = all(1 / _SAFE_SCALE <= abs(factor) <= _SAFE_SCALE for factor in scale)
    return is_mild and max(map(abs, shift)) <= (0 if is_padded else _SAFE_SHIFT)


def _normalized_patches(x: Tensor, scale: Tensor, shift: Tensor, side: int) -> Tensor:
    """`pixel_unshuffle` of the normalized image, as one convolution."""
    scale, shift = scale.repeat_interleave(side**2), shift.repeat_interleave(side**2)
    return aten.conv2d(x, torch.diag(scale).reshape(len(scale), -1, side, side), shift, [side, side])


def _for_patches(
    patches: Tensor, weight: Tensor, margins: list[tuple[int, int]], side: int, out: Tensor
) -> tuple[Tensor, Tensor]:
    """The input and weight of a convolution with a stride of `side`, from the `pixel_unshuffle` of its input."""
    around_kernel, around_patches = list[int](), list[int]()
    for axis in (3, 2):
        margin, span = margins[axis - 2][0], weight.shape[axis]
        lead = math.ceil(margin / side)
        unused = lead * side - margin
        taps = math.ceil((unused + span) / side)
        around_kernel += [unused, taps * side - unused - span]
        around_patches += [lead, out.shape[axis] + taps - 1 - lead - patches.shape[axis]]
    return F.pad(patches, around_patches), F.pixel_unshuffle(F.pad(weight, around_kernel), side)


@builtin(aten.conv2d.default, when=_normalized_stem, operands=_normalized_stem)
def normalization_into_stem(
    source: Tensor,
    order: list[int],
    factors: list[float],
    terms: list[float],
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    margins: list[tuple[int, int]],
    *,
    out: Tensor,
) -> Tensor:
    """Folds the normalization of an image into the convolution that reads it, or into a small one before that.

    The compiler regroups a strided stem's input into patches, which is cheap only straight from the graph's input. So
    the small convolution makes the patches too.

    Before: conv2d((x - mean) / std, weight, bias)
    After:  conv2d(x, weight / std, bias - sum(weight * mean / std)), if the layer does not pad
    """
    x, scale, shift = source.permute(order), *(torch.tensor(values, dtype=out.dtype) for values in (factors, terms))
    (top, bottom), (left, right) = margins
    if _fits_the_weights(factors, terms, any((top, bottom, left, right))):
        offset = weight.sum((2, 3)) @ shift
        weight, bias = weight * scale.view(-1, 1, 1), offset if bias is None else bias + offset
    elif 1 < (side := stride[0]) == stride[-1] <= _WIDEST_PATCH and not (x.shape[2] % side or x.shape[3] % side):
        return aten.conv2d(*_for_patches(_normalized_patches(x, scale, shift, side), weight, margins, side, out), bias)
    else:
        x = _normalized_patches(x, scale, shift, 1)
    if top == bottom and left == right:
        return aten.conv2d(x, weight, bias, stride, [top, left])
    return aten.conv2d(F.pad(x, [left, right, top, bottom]), weight, bias, stride)


def _overlapping_patches(call: Call) -> tuple[Any, ...] | None:
    if not _is_stem(call) or len(call.operand(1).users) > 1:
        return None
    (image, margins), side = zero_padding(call), call["stride"][0]
    *_, height, width = call.value_of(image).shape
    is_whole = side == call["stride"][-1] and not (height % side or width % side) and min(map(min, margins)) >= 0
    if not is_whole or not 1 < side < min(call[1].shape[2:]):
        return None
    is_batch_in_16_bits = call.precision.activation_bits == 16 and len(call.out) > 1
    usually = side == _WIDEST_PATCH and height * width >= (
        _FEWEST_IN_A_BATCH if is_batch_in_16_bits else _FEWEST_PIXELS
    )
    operands = image, call.operand(1), call.operand("bias"), side, margins
    return operands if call.pays("stem_of_patches", usually) else None


@builtin(aten.conv2d.default, when=_overlapping_patches, operands=_overlapping_patches)
def stem_of_patches(
    x: Tensor, weight: Tensor, bias: Tensor | None, side: int, margins: list[tuple[int, int]], *, out: Tensor
) -> Tensor:
    """A stem with a stride of 4 and a longer kernel reads patches, made by Transposes that keep the last axis.

    Before: conv2d(x, kernel of 7, stride=4)
    After:  conv2d(pixel_unshuffle(x, 4), kernel of 2)
    """
    batch, channels, height, width = x.shape
    rows, columns = height // side, width // side
    # With the rows as the compiler's batch in both Transposes, it regroups nothing between them.
    strips = x.reshape(batch * channels, rows, side, width).transpose(0, 1).reshape(rows * batch, -1, columns, side)
    patches = strips.transpose(1, 2).reshape(rows, batch, columns, -1).transpose(0, 1)
    return aten.conv2d(*_for_patches(channels_first(patches), weight, margins, side, out), bias)
