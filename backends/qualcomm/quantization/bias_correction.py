"""Gives each layer's channels the mean that they have in floats, with all the rounding before the layer.

The samples go through the graph side by side, so that each layer sees the corrections before it.
"""

import collections
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .._passes.ops import for_any_strides
from ..capture.samples import Samples
from ..support import progress
from .observed import Observed
from .rounded_run import Rounder

_BYTES = 1 << 28  # of the largest tensor, for all samples together
_FEWEST_ROWS = 256  # in all samples. The mean of fewer is mostly chance


def corrected_biases(observed: Observed, samples: Samples) -> dict[Node, Tensor]:
    """By their observers."""
    values = (node.meta.get("val") for node in observed.module.graph.nodes if node.op == "call_function")
    largest = max((4 * each.numel() for each in values if isinstance(each, Tensor)), default=1)
    samples = samples.spread(_BYTES // max(largest, 1))
    axes = {
        call.node: 1 - observed.stored(call.operand(1)).dim()
        for call in observed.layers()
        if observed.is_stored(bias := call.operand(2)) and len(bias.users) == 1 and call.precision.activation_bits == 8
    }
    sums = collections.defaultdict[Node, Any](float)

    def see(node: Node, value: Any) -> Any:
        if node in axes:
            sums[node] += _means(value, axes[node])
        return value

    collections.deque(observed.runs(samples.calls(), see), 0)
    return _side_by_side(observed, samples, axes, sums) if sums else {}


def _means(x: Tensor, axis: int) -> Tensor:
    return x.unsqueeze(0).mean([each for each in range(-x.dim() - 1, 0) if each != axis])


def _side_by_side(
    observed: Observed, samples: Samples, axes: dict[Node, int], sums: dict[Node, Tensor]
) -> dict[Node, Tensor]:
    nodes, rounder, biases = list(observed.module.graph.nodes), Rounder(observed), {}
    inputs = (node for node in nodes if node.op == "placeholder")
    held: dict[Node, list[Any]] = dict(zip(inputs, map(list, zip(*samples, strict=True)), strict=True))

    def run(node: Node, index: int) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: held[operand][index])
        if node.op == "call_function":
            return for_any_strides(node.target)(*args, **kwargs)
        return rounder(node, args[0]) if node.op == "call_module" else observed.attribute(node)

    for node in (node for node in nodes if node.op not in ("placeholder", "output")):
        held[node] = results = [run(node, index) for index in range(len(samples))]
        if node in axes and results[0].numel() * len(samples) >= _FEWEST_ROWS * len(sums[node]):
            shift = (sums[node] - sum(_means(each, axes[node]) for each in results)).nan_to_num(0, 0, 0) / len(samples)
            biases[node.all_input_nodes[2]] = observed.stored(node.all_input_nodes[2]) + shift
            for each in results:
                each.movedim(axes[node], -1).add_(shift)
        for operand in node.all_input_nodes:
            if max(operand.users) is node:
                del held[operand]
        progress.refresh()
    return biases
