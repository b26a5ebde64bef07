"""Chooses the integers of each layer's weights from the inputs that it gets, and corrects its bias."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from .._passes.engine.call import Call
from ..capture.samples import Samples, digest
from ..support import progress
from ..support.host import release_memory
from .observed import Observed
from .observers import LayerWeights
from .rounding import MOST_ROWS, Moments, Rounded, round_weights, rows_of

Memo = dict[bytes, Rounded]
_SAMPLES = 64
_MOMENT_BYTES = 1 << 28  # held at once
Wanted = Mapping[Any, tuple[list[Call], LayerWeights]]


def round_all(observed: Observed, samples: Samples, memo: Memo) -> None:
    """In place, after calibration. Layers that share their weights are rounded for all their inputs."""
    wanted = {node: (layers, observed.observer(node)) for node, layers in roundable(observed).items()}
    wanted = {node: each for node, each in wanted.items() if each[1].quant_max <= (127 if len(samples) > 1 else 7)}
    for node, rounded in rounded_weights(observed, wanted, samples, memo).items():
        use_rounded(observed, layers := wanted[node][0], rounded)
        if len(layers) == 1 and observed.is_stored(bias := layers[0].operand(2)):
            observed.store(bias, observed.stored(bias) - rounded.shift)


def use_rounded(observed: Observed, layers: list[Call], rounded: Rounded) -> None:
    """For layers that share their weights."""
    observed.observer(node := layers[0].operand(1)).sizes = rounded.sizes
    observed.integers |= {each.node.name: rounded.integers.view(observed.stored(node).shape) for each in layers}


def roundable(observed: Observed) -> dict[Node, list[Call]]:
    """The layers that read each observer of weights."""
    layers = collections.defaultdict(list)
    for call in observed.layers():
        layers[call.operand(1)].append(call)
    alike = (node for node, calls in layers.items() if len({call.get("groups", 1) for call in calls}) == 1)
    return {node: layers[node] for node in alike if observed.stored(node).dim() > 1}


def rounded_weights(observed: Observed, wanted: Wanted, samples: Samples, memo: Memo) -> dict[Any, Rounded]:
    """`memo` spares a search the layers that an earlier build has rounded, and gives all methods the same weights."""
    keys, counts, calibration = {}, collections.Counter[bytes](), samples.digest
    for name, each in wanted.items():
        counts[key := _key(observed, *each) + calibration] += 1
        keys[name] = key + b"%d" % counts[key]
    # State needs its calls in a row.
    chosen = samples.at(range(min(len(samples), _SAMPLES))) if observed.state else samples.spread(_SAMPLES)
    missing = collections.defaultdict(list)
    for name, (layers, _) in wanted.items():
        if keys[name] not in memo:
            missing[layers[0].operand(1)].append(name)
    with progress.stage("Rounding weights", len(missing), "layer") as advance:
        layers_of = {node: wanted[names[0]][0] for node, names in missing.items()}
        for node, moments in _moments(observed, layers_of, chosen):
            for name in missing[node]:
                memo[keys[name]] = round_weights(observed.stored(node), wanted[name][1], moments)
            del moments
            release_memory()
            advance()
    return {name: memo[key] for name, key in keys.items()}


def stored_biases(observed: Observed) -> dict[Node, Tensor]:
    """By their observers."""
    return {bias: observed.stored(bias) for each in observed.layers() if observed.is_stored(bias := each.operand(2))}


def saved_layers(observed: Observed) -> Callable[[], None]:
    """What it returns gives all layers the integers, scales and biases that they have now."""
    integers, biases = dict(observed.integers), stored_biases(observed)
    observers = (observed.observer(each.operand(1)) for each in observed.layers())
    sizes = {observer: observer.sizes for observer in observers}

    def restore() -> None:
        observed.integers = dict(integers)
        for observer, own in sizes.items():
            observer.sizes = own
        for bias, data in biases.items():
            observed.store(bias, data)

    return restore


def _key(observed: Observed, layers: list[Call], observer: LayerWeights) -> bytes:
    weight = observed.stored(layers[0].operand(1))
    return digest([weight, observer.steps(observer.sizes_of(weight))])


class _Inputs:
    """The rows that reach a layer. While they take less memory than their moments, they are kept as they are."""

    def __init__(self, observed: Observed, layers: list[Call], calls: int) -> None:
        weight = observed.stored(layers[0].operand(1))
        self._shape, self._rows = (layers[0].get("groups", 1), weight.shape[1:].numel()), list[Tensor]()
        count = calls * sum(min(layer.out.numel() // len(weight), MOST_ROWS) for layer in layers)
        self._moments = Moments(*self._shape) if count > self._shape[1] else None
        self.nbytes = self._moments.products.nbytes if self._moments else 4 * count * math.prod(self._shape)

    def add(self, rows: Tensor) -> None:
        self._moments.add(rows) if self._moments else self._rows.append(rows)

    def moments(self) -> Moments:
        moments = self._moments or Moments(*self._shape)
        for rows in self._rows:
            moments.add(rows)
        return moments


def _moments(observed: Observed, layers: dict[Node, list[Call]], samples: Samples) -> Iterator[tuple[Node, Moments]]:
    """Runs the samples once for each batch of layers that fit in memory: a byte for each weight, if that is more."""
    waiting = collections.deque(layers)
    most_bytes = max(_MOMENT_BYTES, sum(observed.stored(node).numel() for node in layers))
    while waiting:
        batch: dict[Node, _Inputs] = {}
        while waiting and sum(inputs.nbytes for inputs in batch.values()) < most_bytes:
            node = waiting.popleft()
            batch[node] = _Inputs(observed, layers[node], len(samples))
        _measure(observed, batch, [call for node in batch for call in layers[node]], samples)
        while batch:
            node, inputs = batch.popitem()
            yield node, inputs.moments()


def _measure(observed: Observed, inputs: dict[Node, _Inputs], layers: list[Call], samples: Samples) -> None:
    readers = collections.defaultdict(list)
    for call in layers:
        readers[call.operand(0)].append(call)

    def see(node: Node, value: Any) -> Any:
        for call in readers.get(node, ()):
            inputs[call.operand(1)].add(rows_of(value, observed.stored(call.operand(1)), call.operands))
        return value

    collections.deque(observed.runs(samples.calls(), see), 0)
