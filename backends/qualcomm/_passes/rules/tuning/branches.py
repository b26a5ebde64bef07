"""Parallel convolutions of one image, as RepVGG, MobileOne and FastViT are trained, are one convolution."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...engine import Call, Editor, graph_rule
from ...ops import aten
from ...origin import is_kept_on_cpu
from ...precision import FLOAT
from ..checks import per_channel
from ..decompose.norm import norm_statistics, scale_and_shift, uses_running_statistics
from ..shapes import per_axis

_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_SAFE_WEIGHT = 2**10


class _Branch(NamedTuple):
    """`scale * layer(source) + shift`, for each channel. With no layer, the source itself."""

    source: Node
    layer: Call | None
    scale: Tensor
    shift: Tensor


def _is_plain(call: Call) -> bool:
    """In integers the largest branch would leave the others few levels of their weights."""
    is_image = isinstance(call.out, Tensor) and call.out.dim() == 4 and call.out.dtype == torch.float32
    is_in_fp16 = call.precision == FLOAT and not is_kept_on_cpu(call.node)
    return is_image and is_in_fp16 and not call.symbolic and call.get("alpha", 1) == 1


def _affine_step(call: Call) -> tuple[Node, Tensor | float, Tensor | float] | None:
    """Its input, and the factor and the term for each channel."""
    if call.op is aten.batch_norm.default and uses_running_statistics(call):
        *nodes, eps = norm_statistics(call)
        data = [call.data_of(node) for node in nodes]
        if any(node is not None and stored is None for node, stored in zip(nodes, data, strict=True)):
            return None
        return call.operand(0), *scale_and_shift(*data, eps)  # type: ignore[arg-type,call-arg]
    for stored in (0, 1) if call.op in (aten.add.Tensor, aten.mul.Tensor) else ():
        value, image = per_channel(call, stored, 1), call[1 - stored]
        if value is not None and isinstance(image, Tensor) and image.shape == call.out.shape:
            return call.operand(1 - stored), *((value, 0) if call.op is aten.mul.Tensor else (1, value))
    return None


def _branch(total: Call, node: Node) -> _Branch:
    scale, shift = torch.ones(total.out.shape[1]).double(), torch.zeros(total.out.shape[1]).double()
    while (call := total.call_of(node)) and call.has_one_consumer and _is_plain(call):
        is_layer = call.op is aten.conv2d.default and call.constant(1) is not None and max(call["dilation"]) == 1
        if is_layer and (bias := 0 if call["bias"] is None else call.constant(2)) is not None:
            return _Branch(call.operand(0), call, scale, shift + scale * bias)
        if (step := _affine_step(call)) is None:
            break
        node, scale, shift = step[0], scale * step[1], shift + scale * step[2]
    return _Branch(node, None, scale, shift)


def _weight_like(branch: _Branch, widest: Call) -> Tensor | None:
    """In the shape of that layer's, if the branch has its stride and groups, and the middle of its window."""
    outputs, inputs, *kernel = widest[1].shape
    geometry = per_axis(widest["stride"], 2), widest["groups"]
    if (layer := branch.layer) is None:
        stride_and_groups = [1, 1], widest["groups"] if outputs == widest.x.shape[1] else 0
        weight, padding = torch.eye(inputs).repeat(widest["groups"], 1)[..., None, None], [0, 0]
    else:
        stride_and_groups = per_axis(layer["stride"], 2), layer["groups"]
        weight, padding = layer.data_of(layer.operand(1)), per_axis(layer["padding"], 2)  # type: ignore[assignment]
    top, left = (wide - narrow for wide, narrow in zip(per_axis(widest["padding"], 2), padding, strict=True))
    if (
        stride_and_groups != geometry
        or min(top, left) < 0
        or [weight.shape[2] + 2 * top, weight.shape[3] + 2 * left] != kernel
    ):
        return None
    return F.pad(weight * branch.scale.view(-1, 1, 1, 1), (left, left, top, top))


def _merge(editor: Editor, total: Call) -> None:
    if len(total.inputs) != 2 or any(value.shape != total.out.shape for value in total.inputs):
        return
    first, second = (_branch(total, total.operand(index)) for index in (0, 1))
    layers = [branch.layer for branch in (first, second) if branch.layer]
    if first.source is not second.source or not layers:
        return
    widest, sign = max(layers, key=lambda layer: layer[1].shape[2:].numel()), _SIGNS[total.op]
    left, right = (_weight_like(branch, widest) for branch in (first, second))
    if left is None or right is None:
        return
    data = left + sign * right, first.shift + sign * second.shift
    if all((tensor.abs() < _SAFE_WEIGHT).all() for tensor in data):
        stored = [editor.add_constant(tensor.float(), total.node) for tensor in data]
        args = first.source, *stored, *list(widest.operands.values())[3:]
        editor.fired("merge_branches", total.node)
        editor.replace(total.node, editor.add_call(aten.conv2d.default, args, {}, total.node, widest.node))


@graph_rule
def merge_branches(editor: Editor) -> None:
    """In fp16 a sum of convolutions, batch norms and plain copies of one image becomes one convolution.

    Before: conv3x3(x) + conv1x1(x) + batch_norm(x)
    After:  conv3x3(x), with the sum of their weights
    """
    for node in [node for node in editor.graph.nodes if node.target in _SIGNS]:
        if (total := Call.of(node, editor)) and _is_plain(total):
            _merge(editor, total)
