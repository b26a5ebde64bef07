"""Long 1-D signals as images. The HTP's tiles have 8 rows, of which a signal fills one.

A convolution folds its signal into rows, and leaves the unfolding to its readers. Each of them that works on rows
hands it on, so a chain folds once.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import ARITHMETIC, ELEMENTWISE, RESHAPES, UNFOLD_ROWS, aten, is_barrier, is_float, overloads
from ..checks import as_given, wants_channels_last
from ..conv_geometry import TILE_DEPTH, Sizes, border_padding, zero_padding
from ..shapes import at_rank, channels_first, channels_last, idle_clamp, pad_axis, part
from .conv_padding import with_border_pad
from .signal_rows import ROWS, exact_rows, in_rows, input_in_rows, is_step, rows_of, with_neighbours

SHORTEST = 96  # steps of a result
_LONG = 2048  # steps, from which more rows are still wide enough for what a layer reaches
_ALIGN = 8  # columns, so that later strides divide them
_TILE_WIDTH = 4  # columns in fp16; a `cat` of whole tiles is cheaper
_NARROW = 128  # channels, up to which that outweighs convolving the extra columns
_FARTHEST = 2  # rows from which a row takes its neighbours
_HEAVY = 1 << 17  # weights, from which one quantized convolution gains more than folding and unfolding cost
_EXPENSIVE = {op.default for op in (aten.gelu, aten.sin, aten.cos)}
# Finite on any finite value, which the surplus steps need.
_STEPWISE = overloads(
    [ARITHMETIC - {aten.div.Tensor}, aten.pow.Tensor_Scalar, aten.div.Tensor, aten.prelu.default],
    [op.default for op in (aten.gelu, aten.relu, aten.leaky_relu, aten.elu, aten.silu, aten.tanh, aten.sigmoid)],
    [op.default for op in (aten.sin, aten.cos, aten.hardtanh, aten.hardswish, aten.clone, aten.dropout)],
)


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
        layers = (consumer for consumer in call.consumers if consumer and consumer.op is aten.conv1d.default)
        return any(_padding(layer)[0] is not call.node for layer in layers)
    return call.op in (aten.conv1d.default, aten.conv_transpose1d.default, aten.group_norm.default)


def _is_expensive(call: Call) -> bool:
    return call.op in _EXPENSIVE


def _is_coarse_when_fused(call: Call | None) -> bool:
    """On a short signal fusing it saves little, and over a dozen layers its error adds up."""
    return call is not None and call.op is aten.gelu.default and not call.quantized


def _feeds(call: Call, is_goal: Callable[[Call], bool]) -> bool:
    """Whether its rows would reach such an operator."""
    waiting, seen = [call], set[Node]()
    while waiting:
        for reader in filter(None, waiting.pop().consumers):
            if is_goal(reader):
                return True
            if reader.node not in seen and (reader.op in _STEPWISE or reader.op is aten.batch_norm.default):
                seen.add(reader.node)
                waiting.append(reader)
    return False


def _keeps_its_rows(conv: Call) -> bool:
    """Whether a signal that is folded already stays so, however short it is or far the layer reaches."""
    is_read_in_rows = _feeds(conv, lambda reader: _is_expensive(reader) or _gains_by_rows(reader))
    return is_read_in_rows and not any(map(_is_coarse_when_fused, conv.consumers))


def _takes_whole_tiles(conv: Call) -> bool:
    """Its result is then cropped, which would keep an activation from being fused."""
    fuses_nothing = all(consumer and consumer.op in ARITHMETIC for consumer in conv.consumers)
    return fuses_nothing and conv["stride"][0] == 1 and not conv.quantized and conv.x.shape[1] <= _NARROW


def _takes_strides_as_channels(conv: Call) -> bool:
    is_plain = conv["groups"] == 1 and conv["dilation"][0] == 1
    gains = not conv.quantized or (conv.precision.activation_bits == 16 and conv["stride"][0] == 2)
    return is_plain and conv.pays("stride_as_channels", gains and conv.x.shape[1] % TILE_DEPTH == 0)


def _new_rows(call: Call, steps: int, unit: int) -> tuple[int, int]:
    """The number and width of the rows for a signal that is not folded yet. In fp16 a surplus is cheap."""
    rows = (exact_rows(steps, unit) if call.quantized and steps >= _LONG else None) or ROWS
    return rows, unit * math.ceil(steps / rows / unit)


def _long_convolution(call: Call) -> tuple[Any, ...] | None:
    if call.x.dim() != 3 or not (call.is_static("weight") and call.x.is_floating_point()):
        return None
    (source, before, after, mode), step, steps = _padding(call), call["stride"][0], call.out.shape[2]
    length, span = call.value_of(source).shape[2], call["dilation"][0] * (call[1].shape[2] - 1) + 1
    (rows, width), image = _new_rows(call, max(steps * step, length), _ALIGN * step), rows_of(call, source)
    reach, modes = span - step - before, (mode, mode if after else "constant")
    plane = call.value_of(image).shape[2:] if image else torch.Size([0, 0])
    if plane[1] % step == 0 and plane.numel() >= steps * step and (modes[1] == "constant" or plane.numel() == length):
        rows, width = plane
    else:
        image = None
    farthest = _FARTHEST * width if mode == "constant" else width - 1
    if steps < 2 * ROWS or min(before, after) < 0 or max(before, reach) > farthest:
        return None
    # In fp16 the compiler spreads a row that keeps its length by itself, but not an expensive function beside it.
    is_spread = not call.quantized and step == 1 and steps == length and not _feeds(call, _is_expensive)
    is_alone = call.quantized and image is None and call[1].numel() < _HEAVY and not _feeds(call, _gains_by_rows)
    # A border pad that the rows cannot take is left to `border_pad_into_conv1d`, where that applies.
    merges_pad = mode == "constant" and with_border_pad(call) is not None
    usually = steps >= SHORTEST and 4 * (span - step) <= width and not (is_spread or is_alone or merges_pad)
    if not call.pays("conv1d_in_rows", usually or (image is not None and not merges_pad and _keeps_its_rows(call))):
        return None
    # Its padding may lie on the surplus.
    is_cleared = image is not None and length < rows * width and (steps - 1) * step + span - before > length
    layer = [call.operand(name) for name in ("weight", "bias", "dilation", "groups")]
    unused = 0
    if mode == "constant" and _takes_whole_tiles(call):
        unused, reach = -before % _TILE_WIDTH, reach + -reach % _TILE_WIDTH
    is_input = call.quantized and source.op == "placeholder"
    signal = image or source, is_input, rows, width, length if is_cleared else None
    in_channels = mode == "constant" and step > 1 and _takes_strides_as_channels(call)
    return *signal, before + unused, reach, unused, modes, step, in_channels, *layer


def _for_whole_strides(weight: Tensor, before: int, step: int) -> tuple[Tensor, int, int]:
    """The weights that read the steps of a stride as channels, and how many strides they reach on each side."""
    lead, idle = math.ceil(before / step), -before % step
    phases = pad_axis(weight, 2, idle, -(idle + weight.shape[2]) % step).unflatten(2, (-1, step))
    return phases.permute(0, 3, 1, 2).flatten(1, 2), lead, phases.shape[2] - 1 - lead


@builtin(aten.conv1d.default, when=_long_convolution, operands=_long_convolution)
def conv1d_in_rows(
    x: Tensor,
    is_input: bool,
    rows: int,
    width: int,
    length: int | None,
    before: int,
    after: int,
    unused: int,
    modes: tuple[str, str],
    step: int,
    in_channels: bool,
    weight: Tensor,
    bias: Tensor | None,
    dilation: Sizes,
    groups: int,
    *,
    out: Tensor,
) -> Tensor:
    """Runs a long 1-D convolution on the rows of an image, each extended by a piece of its neighbours.

    Before: conv1d(x)
    After:  unfold_rows(conv2d(with_neighbours(x as 8 rows)))
    """
    image, columns = input_in_rows(x, rows, width) if is_input else in_rows(x, rows, width, length), width // step
    if in_channels:
        image = channels_first(channels_last(image).reshape(len(out), rows, columns, -1))
        weight, before, after = _for_whole_strides(weight, before, step)
        step = 1
    image = with_neighbours(image, before, after, modes)
    image = aten.conv2d(image, weight.unsqueeze(2), bias, [1, step], [0, 0], [1, *dilation], groups)
    return UNFOLD_ROWS(part(image, 3, unused, unused + columns), out.shape[2])


def _long_transposed(call: Call) -> tuple[Any, ...] | None:
    is_plain = call["groups"] == 1 and max(call["dilation"]) == 1 and call.is_static("bias")
    if call.x.dim() != 3 or not is_plain or call.constant("weight") is None:
        return None
    (step,), (crop,), length, steps = call["stride"], call["padding"], call.x.shape[2], call.out.shape[2]
    image, align = rows_of(call, call.operand(0)), _ALIGN // math.gcd(_ALIGN, step)
    rows, width = _new_rows(call, max(math.ceil(steps / step), length), align)
    if image and call.value_of(image).shape[2:].numel() * step >= steps:
        rows, width = call.value_of(image).shape[2:]
    else:
        image = None
    before, after = max(call[1].shape[2] - 1 - crop, 0) // step, -(-crop // step)
    usually = steps >= SHORTEST and (call.quantized or _feeds(call, _is_expensive))
    if max(before, after) > width or not call.pays("transposed_in_rows", usually):
        return None
    signal = image or call.operand(0), rows, width, length if image and length < rows * width else None
    return *signal, before, after, step, crop, call.operand(1), call.operand("bias")


@builtin(aten.conv_transpose1d.default, when=_long_transposed, operands=_long_transposed)
def transposed_in_rows(
    x: Tensor,
    rows: int,
    width: int,
    length: int | None,
    before: int,
    after: int,
    step: int,
    crop: int,
    weight: Tensor,
    bias: Tensor | None,
    *,
    out: Tensor,
) -> Tensor:
    """A plain convolution gives each phase of the result as channels. Channels last, those are the steps in order.

    Before: conv_transpose1d(x, stride=s)
    After:  unfold_rows(conv2d(x as rows, s times the filters), with each pixel split into s steps)
    """
    lead, taps = after * step - crop, before + after + 1
    phases = pad_axis(weight, 2, lead, taps * step - lead - weight.shape[2]).unflatten(2, (taps, step)).flip(2)
    kernel = phases.permute(3, 1, 0, 2).flatten(0, 1).unsqueeze(2)
    image = with_neighbours(in_rows(x, rows, width, length), before, after, ("constant", "constant"))
    image = aten.conv2d(image, kernel, None if bias is None else bias.repeat(step))
    return UNFOLD_ROWS(channels_first(channels_last(image).reshape(len(out), rows, width * step, -1)), out.shape[2])


def _on_rows(call: Call) -> tuple[Any, ...] | None:
    """Its arguments, if each is a signal in the same rows, or is the same at every step."""
    images = [rows_of(call, argument) for argument in call.node.args]
    shapes = {call.value_of(image).shape for image in images if image}
    if len(shapes) != 1 or not call.out.is_floating_point() or next(iter(shapes))[:2] != call.out.shape[:2]:
        return None
    is_risky = {aten.div.Tensor: any(images[1:]), aten.pow.Tensor_Scalar: call.get("exponent") != 2}.get(call.op)
    for image, value in zip(images, map(call.__getitem__, range(len(images))), strict=True):
        if isinstance(value, Tensor) and value.shape[-1:] not in ([call.out.shape[2:]] if image else [(), (1,)]):
            is_risky = is_risky or call.op is not aten.prelu.default
    return (
        None
        if is_risky
        else (*(image or argument for image, argument in zip(images, call.node.args, strict=True)), call.node.kwargs)
    )


@builtin(_STEPWISE, when=_on_rows, operands=_on_rows)
def stepwise_in_rows(*args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """Applies an elementwise operator to the rows of a folded signal, so that it stays folded.

    Before: gelu(unfold_rows(image))
    After:  unfold_rows(gelu(image))
    """
    *operands, options = args
    if op is not aten.prelu.default:
        operands = [
            at_rank(operand, 3).unsqueeze(-1) if isinstance(operand, Tensor) and 0 < operand.dim() < 4 else operand
            for operand in operands
        ]
    return UNFOLD_ROWS(op(*operands, **options), out.shape[2])


def _normalized_rows(call: Call) -> tuple[Any, ...] | None:
    image = rows_of(call, call.operand(0))
    names = ("num_groups", "weight", "bias", "eps")
    return (image, *map(call.operand, names)) if image and call.is_static("weight") else None


@builtin(aten.group_norm.default, when=_normalized_rows, operands=_normalized_rows)
def group_norm_in_rows(
    image: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *, out: Tensor
) -> Tensor:
    """Normalizes a folded signal. Its surplus is set to the group's mean, which shrinks the variance by a known factor.

    Before: group_norm(unfold_rows(image))
    After:  unfold_rows(group_norm(where(is_step, image, mean)))
    """
    (batch, channels, length), share = out.shape, out.shape[2] / image[0, 0].numel()
    if share < 1:
        is_real = is_step(image, length)
        mean = (image * is_real.to(image.dtype)).mean((2, 3), keepdim=True)
        if groups < channels:
            mean = mean.reshape(batch, groups, -1).mean(2, keepdim=True).expand(-1, -1, channels // groups)
        image = torch.where(is_real, image, mean.reshape(batch, channels, 1, 1) * (1 / share))
        weight = (torch.ones(channels) if weight is None else weight) * math.sqrt(share)
    return UNFOLD_ROWS(aten.group_norm(image, groups, weight, bias, eps * share), length)


def _scaled_rows(call: Call) -> tuple[Any, ...] | None:
    image = rows_of(call, call.operand(0))
    return (image, *list(call.operands.values())[1:]) if image and not call["training"] else None


@builtin(aten.batch_norm.default, when=_scaled_rows, operands=_scaled_rows)
def batch_norm_in_rows(image: Tensor, *args: Any, out: Tensor) -> Tensor:
    """Applies a batch norm to the rows of a folded signal, where it can fold into the convolution.

    Before: batch_norm(unfold_rows(image))
    After:  unfold_rows(batch_norm(image))
    """
    return UNFOLD_ROWS(aten.batch_norm(image, *args), out.shape[2])


def _is_row_of_image(call: Call | None) -> bool:
    if call is None or call.op not in RESHAPES or call.x.dim() != 4 or call.x.shape[2] != 1:
        return False
    return call.out.shape == (*call.x.shape[:2], call.x.shape[3]) and wants_channels_last(call.producer())


def _follows_a_row(call: Call) -> bool:
    is_signal = call.rank == 3 and not (call.node.kwargs or is_barrier(call.node)) and all(map(is_float, call.tensors))
    if not is_signal or call.out.shape[2] == 1:  # one step lies alike in both layouts
        return False
    return any(_is_row_of_image(producer) and producer.out.shape == call.out.shape for producer in call.producers)


@builtin(ELEMENTWISE, when=_follows_a_row, operands=lambda call: (_is_coarse_when_fused(call), *as_given(call)))
def signal_in_image(stays_unfused: bool, *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """A 1-D convolution gives an image of one row. What follows it stays at that rank, and so channels last.

    Before: relu(conv2d(x).squeeze(2))
    After:  relu(conv2d(x)).squeeze(2)
    """
    operands = [
        at_rank(argument, 3).unsqueeze(2) if isinstance(argument, Tensor) and argument.dim() else argument
        for argument in args
    ]
    return op(idle_clamp(operands[0]) if stays_unfused else operands[0], *operands[1:]).squeeze(2)
