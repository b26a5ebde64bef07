"""Long 1-D signals as images. The HTP's tiles have 8 rows, of which a signal fills one.

A convolution folds its signal into rows, and leaves the unfolding to its readers. Each of them that works on rows
hands it on, so a chain folds once. The last row may end in surplus steps, whose values mean nothing.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import ARITHMETIC, UNFOLD_ROWS, aten, overloads
from ..conv_geometry import Sizes, border_padding, zero_padding
from ..shapes import channels_last, pad_axis, part
from .conv_padding import with_border_pad

ROWS = 8
SHORTEST = 96  # steps of a result
_ALIGN = 8  # columns, so that later strides divide them
_HEAVY = 1 << 17  # weights, from which one quantized convolution gains more than folding and unfolding cost
# Finite on any finite value, which the surplus steps need.
_STEPWISE = overloads(
    [ARITHMETIC - {aten.div.Tensor}, aten.pow.Tensor_Scalar, aten.div.Tensor, aten.prelu.default],
    [op.default for op in (aten.gelu, aten.relu, aten.leaky_relu, aten.elu, aten.silu, aten.tanh, aten.sigmoid)],
    [op.default for op in (aten.sin, aten.cos, aten.hardtanh, aten.hardswish, aten.clone, aten.dropout)],
)


def _rows_of(call: Call, operand: object) -> Node | None:
    found = call.call_of(operand)
    return found.operand(0) if found and found.op is UNFOLD_ROWS else None


def _folded(x: Tensor, width: int) -> Tensor:
    steps = pad_axis(channels_last(x), 1, 0, ROWS * width - x.shape[2])
    return steps.reshape(len(x), ROWS, width, -1).permute(0, 3, 1, 2)


def _is_step(image: Tensor, length: int) -> Tensor:
    return torch.arange(image[0, 0].numel()).reshape(1, 1, *image.shape[2:]) < length


def _with_neighbours(image: Tensor, before: int, after: int, modes: tuple[str, str]) -> Tensor:
    """Each row between the end of the row above and the start of the one below. `modes` pad the two ends."""
    width, pieces = image.shape[3], [image]
    if before > 0:
        above, first = image[:, :, :-1, width - before :], image[:, :, :1, : before + 1]
        if modes[0] == "constant":
            pieces.insert(0, F.pad(above, (0, 0, 1, 0)))
        else:
            pieces.insert(0, torch.cat([F.pad(first, (before, 0, 0, 0), modes[0])[..., :before], above], 2))
    if after > 0:
        below, last = image[:, :, 1:, :after], image[:, :, -1:, -after - 1 :]
        if modes[1] == "constant":
            pieces.append(F.pad(below, (0, 0, 0, 1)))
        else:
            pieces.append(torch.cat([below, F.pad(last, (0, after, 0, 0), modes[1])[..., -after:]], 2))
    return torch.cat(pieces, 3) if len(pieces) > 1 else image


def _padding(call: Call) -> tuple[Any, int, int, str]:
    """The unpadded signal, the amounts and the mode. A border pad at the end needs rows with no surplus."""
    if (pad := border_padding(call)) and pad["mode"] != "circular":
        (before, after), length, step = pad[1], pad.x.shape[2], call["stride"][0]
        if not after or (length % (ROWS * _ALIGN * step) == 0 and call.out.shape[2] * step <= length):
            return pad.operand(0), before, after, pad["mode"]
    source, ((before, after),) = zero_padding(call)
    return source, before, after, "constant"


def _gains_by_rows(call: Call) -> bool:
    if call.op is aten.pad.default:
        layers = (each for each in call.consumers if each and each.op is aten.conv1d.default)
        return any(_padding(each)[0] is not call.node for each in layers)
    return call.op in (aten.conv1d.default, aten.group_norm.default)


def _is_handed_on(call: Call) -> bool:
    """Whether its rows would reach another operator that gains by them."""
    waiting, seen = [call], set[Node]()
    while waiting:
        for reader in filter(None, waiting.pop().consumers):
            if _gains_by_rows(reader):
                return True
            if reader.node not in seen and (reader.op in _STEPWISE or reader.op is aten.batch_norm.default):
                seen.add(reader.node)
                waiting.append(reader)
    return False


def _long_convolution(call: Call) -> tuple[Any, ...] | None:
    if call.x.dim() != 3 or not (call.is_static("weight") and call.x.is_floating_point()):
        return None
    (source, before, after, mode), step, steps = _padding(call), call["stride"][0], call.out.shape[2]
    length, span = call.value_of(source).shape[2], call["dilation"][0] * (call[1].shape[2] - 1) + 1
    width, image = _ALIGN * math.ceil(max(steps, length / step) / ROWS / _ALIGN) * step, _rows_of(call, source)
    reach, modes = span - step - before, (mode, mode if after else "constant")
    own = call.value_of(image).shape[3] if image else 0
    if own % step == 0 and ROWS * own >= steps * step and (modes[1] == "constant" or ROWS * own == length):
        width = own
    else:
        image = None
    if steps < 2 * ROWS or min(before, after) < 0 or max(before, reach) + (mode != "constant") > width:
        return None
    # In fp16 the compiler spreads a row that keeps its length by itself, unless a GELU follows.
    has_gelu = any(each and each.op is aten.gelu.default for each in call.consumers)
    is_spread = not call.quantized and step == 1 and steps == length and not has_gelu
    is_alone = call.quantized and image is None and call[1].numel() < _HEAVY and not _is_handed_on(call)
    # A border pad that the rows cannot take is left to `border_pad_into_conv1d`, where that applies.
    merges_pad = mode == "constant" and with_border_pad(call) is not None
    usually = steps >= SHORTEST and 4 * (span - step) <= width and not (is_spread or is_alone or merges_pad)
    if not call.pays("conv1d_in_rows", usually):
        return None
    is_cleared = image is not None and length < ROWS * width and (steps - 1) * step + span - before > length
    layer = [call.operand(name) for name in ("weight", "bias", "dilation", "groups")]
    return image or source, width, length if is_cleared else None, before, reach, modes, step, *layer


@builtin(aten.conv1d.default, when=_long_convolution, operands=_long_convolution)
def conv1d_in_rows(
    x: Tensor,
    width: int,
    length: int | None,
    before: int,
    after: int,
    modes: tuple[str, str],
    step: int,
    weight: Tensor,
    bias: Tensor | None,
    dilation: Sizes,
    groups: int,
    *,
    out: Tensor,
) -> Tensor:
    """A long convolution runs on 8 rows, each with a piece of its neighbours."""
    image = x if x.dim() == 4 else _folded(x, width)
    if length is not None:  # its padding lies on the surplus
        image = image * _is_step(image, length).to(image.dtype)
    image = _with_neighbours(image, before, after, modes)
    image = aten.conv2d(image, weight.unsqueeze(2), bias, [1, step], [0, 0], [1, *dilation], groups)
    return UNFOLD_ROWS(part(image, 3, 0, width // step), out.shape[2])


def _on_rows(call: Call) -> tuple[Any, ...] | None:
    """Its arguments, if each is a signal in the same rows, or is the same at every step."""
    images = [_rows_of(call, each) for each in call.node.args]
    shapes = {call.value_of(each).shape for each in images if each}
    if len(shapes) != 1 or not call.out.is_floating_point() or next(iter(shapes))[:2] != call.out.shape[:2]:
        return None
    is_risky = {aten.div.Tensor: any(images[1:]), aten.pow.Tensor_Scalar: call.get("exponent") != 2}.get(call.op)
    for image, value in zip(images, map(call.__getitem__, range(len(images))), strict=True):
        if isinstance(value, Tensor) and value.shape[-1:] not in ([call.out.shape[2:]] if image else [(), (1,)]):
            is_risky = is_risky or call.op is not aten.prelu.default
    return (
        None
        if is_risky
        else (*(image or own for image, own in zip(images, call.node.args, strict=True)), call.node.kwargs)
    )


@builtin(_STEPWISE, when=_on_rows, operands=_on_rows)
def stepwise_in_rows(*args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """What works step by step works on the rows."""
    *operands, options = args
    if op is not aten.prelu.default:
        operands = [
            each.unsqueeze(-1) if isinstance(each, Tensor) and 0 < each.dim() < 4 else each for each in operands
        ]
    return UNFOLD_ROWS(op(*operands, **options), out.shape[2])


def _normalized_rows(call: Call) -> tuple[Any, ...] | None:
    image = _rows_of(call, call.operand(0))
    names = ("num_groups", "weight", "bias", "eps")
    return (image, *map(call.operand, names)) if image and call.is_static("weight") else None


@builtin(aten.group_norm.default, when=_normalized_rows, operands=_normalized_rows)
def group_norm_in_rows(
    image: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *, out: Tensor
) -> Tensor:
    """The surplus is set to the group's mean, where it only thins the variance, by a known factor."""
    (batch, channels, length), share = out.shape, out.shape[2] / image[0, 0].numel()
    if share < 1:
        is_step = _is_step(image, length)
        mean = (image * is_step.to(image.dtype)).mean((2, 3), keepdim=True)
        if groups < channels:
            mean = mean.reshape(batch, groups, -1).mean(2, keepdim=True).expand(-1, -1, channels // groups)
        image = torch.where(is_step, image, mean.reshape(batch, channels, 1, 1) * (1 / share))
        weight = (torch.ones(channels) if weight is None else weight) * math.sqrt(share)
    return UNFOLD_ROWS(aten.group_norm(image, groups, weight, bias, eps * share), length)


def _scaled_rows(call: Call) -> tuple[Any, ...] | None:
    image = _rows_of(call, call.operand(0))
    return (image, *list(call.operands.values())[1:]) if image and not call["training"] else None


@builtin(aten.batch_norm.default, when=_scaled_rows, operands=_scaled_rows)
def batch_norm_in_rows(image: Tensor, *args: Any, out: Tensor) -> Tensor:
    """There it can fold into the convolution."""
    return UNFOLD_ROWS(aten.batch_norm(image, *args), out.shape[2])
