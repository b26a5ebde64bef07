"""Small volumes as images, with each frame of each channel as a channel of its own.

A Conv3d becomes a Conv2d with banded weights, which take a pad of the depth along. That multiplies by many zeros, but
it fills the tiles' 32 channels, and norms and pads of images cost less.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...engine.layout_analysis import regions
from ...ops import ELEMENTWISE, REDUCTIONS, RESHAPES_AND_PERMUTES, aten, is_float
from ..conv_geometry import TILE_DEPTH
from ..decompose.norm import uses_running_statistics
from ..decompose.pad import pad_amounts
from ..shapes import at_rank

_DEEPEST = 256  # channels of the image; at twice that it takes three times the cycles of the volume
_FEWEST_PIXELS = 256  # of a frame
# By the bits of an activation: up to what multiple of the volume's products the image pays, with no norm and with one.
_WORTH: dict[int | None, tuple[float, float]] = {8: (1.0, 3.0), 16: (0.5, 0.5)}
_WORTH_OTHERWISE = 0.0, 0.5
_NORMS = {aten.group_norm.default, aten.instance_norm.default}
_BY_CHANNEL = _NORMS | {aten.batch_norm.default, aten.prelu.default}  # their weights have a value for each channel
_ENDS_A_VOLUME = RESHAPES_AND_PERMUTES | REDUCTIONS | {aten.adaptive_avg_pool3d.default}


def _depth_amounts(pad: Call) -> Sequence[int]:
    return pad_amounts(pad.x, pad[1]).get(2, (0, 0))


def _channels(conv: Call) -> tuple[int, int]:
    """Of the images that it would read and write."""
    source = (conv.producer(0, [aten.pad.default]) or conv).x
    return conv.x.shape[1] * source.shape[2], conv.out.shape[1:3].numel()


def _fits(call: Call) -> bool:
    """Whether it has a form on the image."""
    if call.symbolic or origin.is_kept_on_cpu(call.node) or not is_float(call.out) or call.out.dim() != 5:
        return False
    computed = [call.value_of(source) for source in call.node.all_input_nodes if call.data_of(source) is None]
    volumes = [call.out, *computed]
    if not all(is_float(volume) and volume.dim() == 5 and volume.numel() for volume in volumes):
        return False
    if call.op in ELEMENTWISE:
        return all(operand.shape[1:3] == call.out.shape[1:3] for operand in computed)
    if call.op is aten.cat.default:
        return call["dim"] % 5 == 1 and all(piece.dim() == 5 for piece in call[0])
    if len(computed) != 1 or call.is_static(0):
        return False
    if call.op is aten.pad.default:
        is_for_layers = all(consumer and consumer.op is aten.conv3d.default for consumer in call.consumers)
        return len(call[1]) <= 6 and (not any(_depth_amounts(call)) or (is_for_layers and not call["value"]))
    if call.op is aten.conv3d.default:
        is_plain = call["groups"] == 1 and all(len(call[name]) == 3 for name in ("stride", "padding", "dilation"))
        return is_plain and max(_channels(call)) <= _DEEPEST
    if call.op is aten.batch_norm.default:
        return uses_running_statistics(call)
    return call.op in _BY_CHANNEL and call.get("running_mean") is None


def _is_closed(calls: dict[Node, Call]) -> bool:
    """Beside other layers on volumes, each boundary would take two Transposes."""
    outside = [neighbour for call in calls.values() for neighbour in (*call.producers, *call.consumers) if neighbour]
    volumes = (neighbour for neighbour in outside if neighbour.node not in calls and neighbour.op not in _ENDS_A_VOLUME)
    return not any(volume.rank == 5 and any(value.dim() == 5 for value in volume.inputs) for volume in volumes)


def _tiles(*channels: int) -> int:
    return math.prod(math.ceil(count / TILE_DEPTH) for count in channels)


def _usually_pays(calls: Sequence[Call]) -> bool:
    """Deep groups are slow in an image, and so is the reshape of a batch but in 8 bits."""
    layers = [call for call in calls if call.op is aten.conv3d.default]
    norms = [
        call.x.shape[1:3].numel() // call.get("num_groups", call.x.shape[1]) for call in calls if call.op in _NORMS
    ]
    first, bits = layers[0].x, layers[0].precision.activation_bits
    if len(layers) < 2 or first.shape[3:].numel() < _FEWEST_PIXELS or max(norms, default=0) > TILE_DEPTH:
        return False
    as_images = sum(_tiles(*_channels(layer)) for layer in layers)
    as_volumes = sum(_tiles(*layer[1].shape[:2]) * layer[1].shape[2] * layer.out.shape[2] for layer in layers)
    worth = _WORTH.get(bits, _WORTH_OTHERWISE)[bool(norms)]
    return (len(first) == 1 or bits == 8) and as_images <= worth * as_volumes


def _banded(conv: Call) -> Tensor:
    """The weights that give each frame of the result from the frames before any pad."""
    pad, weight = conv.producer(0, [aten.pad.default]), conv.constant("weight")
    assert weight is not None
    frames = torch.eye((pad or conv).x.shape[2], dtype=weight.dtype)[None]
    if pad:
        frames = F.pad(frames, list(_depth_amounts(pad)), pad["mode"])
    step, zeros, dilation = (conv[name][0] for name in ("stride", "padding", "dilation"))
    windows = F.pad(frames[0], [zeros] * 2).unfold(1, dilation * (weight.shape[2] - 1) + 1, step)[..., ::dilation]
    return torch.einsum("oikhw,dek->oeidhw", weight.detach(), windows).flatten(2, 3).flatten(0, 1)


def _form(editor: Editor, call: Call, images: dict[Node, Node]) -> tuple[Any, tuple[Any, ...]]:
    """The operator and its arguments on the image."""
    channels, depth = call.out.shape[1:3]

    def stored(data: Tensor) -> Node:
        return editor.add_constant(data, call.node)

    def operand(node: Node) -> Node:
        data = editor.constant(node)
        if data is None:
            return images[node]
        if call.op is aten.cat.default:
            return stored(data.flatten(1, 2))
        if data.numel() == 1 and (call.op in ELEMENTWISE or call.op is aten.prelu.default):
            return stored(data.reshape([1] * min(data.dim(), 1)))
        if call.op in ELEMENTWISE:
            return stored(at_rank(data, 5).expand(-1, channels, depth, -1, -1).flatten(1, 2))
        return stored(data.repeat_interleave(depth))

    if call.op is aten.conv3d.default:
        geometry = (call[name][1:] for name in ("stride", "padding", "dilation"))
        bias = map_arg(call.operand("bias"), operand)
        return aten.conv2d.default, (images[call.operand(0)], stored(_banded(call)), bias, *geometry)
    args: Any = map_arg(call.node.args if call.op in ELEMENTWISE else tuple(call.operands.values()), operand)
    if call.op is aten.pad.default:
        return call.op, (args[0], [*call[1], 0, 0][:4], *args[2:])
    if call.op is aten.instance_norm.default:
        return aten.group_norm.default, (args[0], channels, args[1], args[2], call["eps"])
    return call.op, (args[0], 1) if call.op is aten.cat.default else args


def _as_image(editor: Editor, calls: Sequence[Call]) -> None:
    images: dict[Node, Node] = {}
    for call in calls:
        node = call.node
        for operand in node.all_input_nodes:
            if operand not in images and editor.constant(operand) is None:
                shape = list(editor.value(operand).flatten(1, 2).shape)
                images[operand] = editor.chain(operand, [(aten.reshape.default, shape)], node, node)
        op, args = _form(editor, call, images)
        images[node] = editor.add_call(op, args, dict(node.kwargs) if op in ELEMENTWISE else {}, node, node)
    for call in reversed(calls):
        node = call.node
        editor.fired("volume_as_image", node)
        if node.users:
            editor.replace(node, editor.chain(images[node], [(aten.reshape.default, list(call.out.shape))], node, node))


@graph_rule
def volume_as_image(editor: Editor) -> None:
    """3-D convolutions on few channels and frames run in 2-D, with the norms, pads and activations between them.

    Before: conv3d(x, weight)
    After:  conv2d(x.flatten(1, 2), banded weight).unflatten(1, ...)
    """
    calls = {node: call for node in editor.graph.nodes if (call := Call.of(node, editor)) and _fits(call)}
    for region in list(regions(list(calls))):
        volume_calls = {node: calls[node] for node in sorted(region)}
        members = list(volume_calls.values())
        layer = next((member for member in members if member.op is aten.conv3d.default), None)
        is_alike = layer is not None and all(member.precision == layer.precision for member in members)
        if layer and is_alike and _is_closed(volume_calls) and layer.pays("volume_as_image", _usually_pays(members)):
            _as_image(editor, members)
