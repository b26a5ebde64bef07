"""Evens out the ranges of a tensor's channels, with factors that the layers on both sides take into their weights.

Between convolutions that is cross-layer equalization (Nagel et al., 2019), and after a norm it is SmoothQuant (Xiao et
al., 2023). Each space gets the strength that leaves the least rounding noise in its readers, which may be none.
"""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._passes.engine import Call, Editor
from .._passes.exported_programs import run_watched
from .._passes.ops import NORMS
from ..capture.samples import Samples
from .channels import Space, change_writers, data_of, replace_data, spaces
from .statistics import ChannelStatistics

_STRENGTHS = (0.25, 0.5, 0.75)
_QUIETEST = 1 / 32  # of the loudest channel. One that calibration found quieter may yet wake up
_WORTH = 0.9  # of the noise that there was


def equalize(editor: Editor, samples: Samples) -> bool:
    """Equalizes the graph in place. Returns whether it changed anything."""
    found = [space for space in spaces(editor, mixes=False) if any(map(_reads_8_bits, space.readers))]
    axes = {reader.operand(0): space.axes[reader.operand(0)] for space in found for reader in space.readers}
    seen = collections.defaultdict[Node, ChannelStatistics](ChannelStatistics)

    def see(node: Node, value: Any) -> Any:
        if node in axes:
            seen[node].add(value, axes[node])
        return value

    for sample in samples if found else ():
        run_watched(editor.module, sample, see)
    # A layer may read one space and write the next, so all factors come from the weights as they were.
    factors = {
        node: scales for space in found if (scales := _factors(editor, space, seen)) is not None for node in space.axes
    }
    for space in spaces(editor, mixes=False):
        if (scales := factors.get(next(iter(space.axes)))) is not None:
            change_writers(editor, space, scales.mul)
            for reader in space.readers:
                weight = reader.node.all_input_nodes[1]
                scaled = _by_input(editor, reader) / _for_groups(scales, reader)
                replace_data(editor, reader.node, weight, scaled.reshape(editor.value(weight).shape))
    return bool(factors)


def _reads_8_bits(reader: Call) -> bool:
    return reader.precision.activation_bits == 8


def _by_input(editor: Editor, reader: Call) -> Tensor:
    """The weights as groups, outputs, inputs and places of the kernel."""
    weight, groups = data_of(editor, reader.node.all_input_nodes[1]), reader.get("groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _for_groups(by_channel: Tensor, reader: Call) -> Tensor:
    return by_channel.reshape(reader.get("groups", 1), 1, -1, 1)


def _factors(editor: Editor, space: Space, seen: dict[Node, ChannelStatistics]) -> Tensor | None:
    inputs = [seen[reader.operand(0)] for reader in space.readers]
    sizes = torch.stack([value.size / value.size.max() for value in inputs]).amax(0).clamp(min=_QUIETEST)
    if not sizes.isfinite().all():
        return None
    tried = torch.stack([sizes**-strength for strength in (0, *_STRENGTHS)])
    noise = torch.stack([_noise(editor, *pair, tried) for pair in zip(space.readers, inputs, strict=True)])
    noise = (noise / noise[:, :1]).mean(0)
    return _on_the_grid(editor, space, tried[noise.argmin()]) if noise.min() < _WORTH else None


def _on_the_grid(editor: Editor, space: Space, factors: Tensor) -> Tensor:
    """A norm's weights have 8 bits and one scale, so the nearest factors that leave them exact."""
    writers = {call for call, _, _ in space.written}
    if len(writers) > 1 or (norm := writers.pop()).target not in NORMS:
        return factors
    gains = data_of(editor, norm.all_input_nodes[1]).abs()
    step = (gains * factors).max() / 127
    return ((gains * factors / step).round().clamp(min=1) * step / gains).where(gains > 0, factors)


def _noise(editor: Editor, reader: Call, x: ChannelStatistics, tried: Tensor) -> Tensor:
    """In the reader's outputs, from rounding its input and its weights, for each row of factors."""
    weight, precision = _by_input(editor, reader), reader.precision
    gains, sizes = weight.square().sum((1, 3)).flatten(), weight.abs().amax(3, keepdim=True)
    found = []
    for factors in tried:
        step = ((x.high * factors).max() - (x.low * factors).min()) / 2 ** (precision.activation_bits or 16)
        steps = (sizes / _for_groups(factors, reader)).amax((2, 3)) / 2 ** ((precision.weight_bits or 16) - 1)
        energy = _for_groups(x.energy * factors.square(), reader).sum((1, 2, 3)) * weight.shape[3]
        found.append(step**2 * (gains / factors.square()).sum() + steps.square().sum(1) @ energy)
    return torch.stack(found)
