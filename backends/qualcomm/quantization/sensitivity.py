"""How much of the loss each rounding causes, from the gradients of PT2E's observed graph.

An error `e` in a tensor moves the outputs by `J e`. A few backward passes from random directions give its square for
all tensors at once, where trying each alone would take a run for each.
"""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torchao.quantization.pt2e import MinMaxObserver

from .._passes.engine.call import Call
from .._passes.internals import tree_leaves
from .._passes.ops import ROUNDINGS, aten, is_float
from .._passes.rules.shapes import FP16_MAX
from ..capture.samples import Sample, Samples, digest
from .observed import Observed
from .observers import ActivationRange, Use
from .rounding import Rounded

Noise = dict[tuple[Node, int | None], float]  # by an observer and its bits, or by a layer and those of its weights
Values = dict[Node, Tensor]
WIDTHS = (8, 16, None)
UNSEEN = 0.05  # of the mean importance, for every value: a gradient is blind past a flat stretch
_DIRECTIONS = 3
_LARGEST_CONSTANT = 1 << 20  # a table beyond this is judged by the rows that are read from it
_OVERFLOW = 1e6


def measure(observed: Observed, weights: Mapping[tuple[Node, int], Rounded], samples: Samples, metric: Any) -> Noise:
    """Returns the loss that each rounding causes.

    For "kl" and "cosine" the sum over a plan is about its loss. For any other metric it only ranks plans.
    """
    noise = collections.defaultdict[tuple[Node, int | None], float](float)
    for sample in (samples.at([index]) for index in range(len(samples))):
        shifts = None
        for values, found in gradients(observed, sample, metric, {layer for layer, _ in weights}, _DIRECTIONS):
            shifts = shifts or {key: _shift(observed, key[0], rounded, values) for key, rounded in weights.items()}
            for key, square in _squares(observed, values, found, shifts):
                noise[key] += square / (_DIRECTIONS * len(samples))
    return noise


def gradients(
    observed: Observed, samples: Samples, metric: Any, layers: set[Node], directions: int
) -> Iterator[tuple[Values, Values]]:
    """Yields the values at the observers and after `layers`, with their gradients, for each sample and direction."""
    torch.set_num_threads(torch.get_num_threads())  # in a forked process, autograd's threads would race to do this
    for call in samples.calls():
        random = torch.Generator().manual_seed(int.from_bytes(digest(call[1])[:4], "little"))
        with torch.inference_mode(False), torch.enable_grad():
            values, outputs, decisive = _run(observed, call, layers)
        for _ in range(directions if outputs or decisive else 0):
            with torch.inference_mode(False), torch.enable_grad():
                pulls = [(output * random_direction(output.detach(), metric, random)).sum() for output in outputs]
                pulls += [(output * random_direction(output.detach(), None, random)).sum() for output in decisive]
                found = torch.autograd.grad(pulls, list(values.values()), retain_graph=True, allow_unused=True)
            yield values, {node: gradient for node, gradient in zip(values, found, strict=True) if gradient is not None}


def _run(observed: Observed, call: tuple[str, Sample], layers: set[Node]) -> tuple[Values, list[Tensor], list[Tensor]]:
    """The tensors to ask about, the outputs, and the floats that no gradient passes as they decide on integers."""
    values, decisive = {}, []
    # A layer's input may have a fixed range, as after tanh, and its weights are rounded all the same.
    around_layers = layers | {layer.all_input_nodes[0] for layer in layers}

    def see(node: Node, value: Any) -> Any:
        value = value.clone() if isinstance(value, Tensor) and value.is_inference() else value
        if not is_float(value):
            return value
        if node.op == "get_attr":
            return value.detach().clone() if observed.editor.is_mutable(node) else value.detach()
        is_small = observed.source(node).op != "get_attr" or value.numel() <= _LARGEST_CONSTANT
        if node in around_layers or (is_small and rounds_values(observed.observer(node))):
            values[node] = value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
        if value.requires_grad and any(map(_decides, node.users)):
            decisive.append(value)
        return value

    (results,) = observed.runs([call], see)
    return values, [leaf for leaf in tree_leaves(results) if is_float(leaf) and leaf.requires_grad], decisive


def rounds_values(observer: Any) -> bool:
    """Whether it observes a tensor that is rounded to 16 bits or fewer with one scale."""
    return isinstance(observer, MinMaxObserver) and observer.quant_max < 2**16


def _decides(node: Node) -> bool:
    results = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]
    is_choice = node.op == "call_function" and not all(map(is_float, results))
    return is_choice or node.target in ROUNDINGS or node.target is aten.sign.default


def random_direction(output: Tensor, metric: Any, random: torch.Generator) -> Tensor:
    """Returns a direction whose product with an error in `output`, squared, is on average the loss."""
    ordinary, output = output.abs() < 1e30, torch.atleast_1d(output)
    direction, rows = torch.randn(output.shape, generator=random), output[..., 0].numel()
    if metric in ("kl", "top1"):
        shares = output.softmax(-1)
        direction = direction * shares.sqrt()
        direction = (direction - shares * direction.sum(-1, keepdim=True)) / math.sqrt(2 * rows)
    elif metric == "cosine" and output.dim() <= 3:
        direction = direction / (output.norm(dim=-1, keepdim=True).clamp(min=1e-12) * math.sqrt(2 * rows))
    else:
        direction = direction / output.where(ordinary, 0).norm().clamp(min=1e-12)
    return direction.reshape(ordinary.shape).where(ordinary, 0).to(output.dtype)


@torch.no_grad()
def _shift(observed: Observed, layer: Node, rounded: Rounded, values: Values) -> Tensor | None:
    """What the rounded weights add to the layer's result."""
    call = Call(layer, layer.target, observed.editor)  # type: ignore[arg-type]
    x, weight, bias, *settings = call.operands.values()
    if x not in values:
        return None
    error = rounded.weight.reshape(observed.stored(weight).shape) - observed.stored(weight)
    return call.op(values[x], error, None if bias is None else -rounded.shift, *settings)


@torch.no_grad()
def _squares(observed: Observed, values: Values, gradients: Values, shifts: Any) -> Iterator[tuple[Any, float]]:
    for (layer, bits), shift in shifts.items():
        if shift is not None and layer in gradients:
            # A channel's weights err alike at all positions, and apart from those of other channels.
            effect = (gradients[layer] * shift).movedim(-1 if layer.target is aten.linear.default else 1, 0)
            yield (layer, bits), _finite(effect.reshape(len(effect), -1).sum(1).square().sum())
    for node, gradient in gradients.items():
        for bits in WIDTHS if rounds_values(observer := observed.observer(node)) else ():
            effect = gradient * _error(values[node], observer, bits)
            # The first is exact for errors that are independent, and the second also sees those that add up.
            yield (node, bits), _finite((effect.square().sum() + effect.sum().square()) / 2)


def _error(x: Tensor, observer: Any, bits: int | None) -> Tensor:
    is_ours = isinstance(observer, ActivationRange)
    if is_ours and observer.holds_fill:
        x = x.where(x.abs() < Use.HUGE, 0)
    if bits is None:  # the rules scale what would overflow
        scale = 2.0 ** max(math.frexp(float(x.abs().nan_to_num(0, 0).max()) / FP16_MAX)[1], 0) if x.numel() else 1
        return (x / scale).half().to(x.dtype).mul_(scale).sub_(x).nan_to_num_(0, 0, 0)
    low, high = observer.range(bits) if is_ours else (min(float(observer.min_val), 0), max(float(observer.max_val), 0))
    step = max(high - low, 1e-12) / (2**bits - 1)
    return x.clamp(low, high).div_(step).round_().mul_(step).sub_(x)


def _finite(square: Tensor) -> float:
    return float(square.nan_to_num(0, _OVERFLOW).clamp(max=_OVERFLOW))
