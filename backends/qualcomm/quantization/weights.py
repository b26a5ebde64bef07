"""Chooses the integers of each layer's weights from the inputs that it gets, and corrects its bias."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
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
Requests = Mapping[Any, tuple[list[Call], LayerWeights]]


def round_all(observed: Observed, samples: Samples, memo: Memo) -> None:
    """Rounds all weights of a calibrated graph in place. Layers that share their weights are rounded for all their
    inputs.
    """
    wanted = {node: (layers, observed.observer(node)) for node, layers in roundable(observed).items()}
    wanted = {
        node: request for node, request in wanted.items() if request[1].quant_max <= (127 if len(samples) > 1 else 7)
    }
    for node, rounded in rounded_weights(observed, wanted, samples, memo).items():
        use_rounded(observed, layers := wanted[node][0], rounded)
        if len(layers) == 1 and observed.is_stored(bias := layers[0].operand(2)):
            observed.store(bias, observed.stored(bias) - rounded.shift)


def use_rounded(observed: Observed, layers: list[Call], rounded: Rounded) -> None:
    """Gives those integers and scales to layers that share their weights."""
    observed.observer(node := layers[0].operand(1)).sizes = rounded.sizes
    observed.integers |= {layer.node.name: rounded.integers.view(observed.stored(node).shape) for layer in layers}


def roundable(observed: Observed) -> dict[Node, list[Call]]:
    """Returns the layers that read each observer of weights."""
    layers = collections.defaultdict(list)
    for call in observed.layers():
        layers[call.operand(1)].append(call)
    alike = (node for node, calls in layers.items() if len({call.get("groups", 1) for call in calls}) == 1)
    return {node: layers[node] for node in alike if observed.stored(node).dim() > 1}


def rounded_weights(observed: Observed, wanted: Requests, samples: Samples, memo: Memo) -> dict[Any, Rounded]:
    """Rounds the weights of each request, and leaves the graph alone.

    `memo` spares a search the layers that an earlier build has rounded, and gives all methods the same weights.
    """
    keys, counts, calibration = {}, collections.Counter[bytes](), samples.digest
    for name, request in wanted.items():
        counts[key := _key(observed, *request) + calibration] += 1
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
    """Returns the layers' biases, by the nodes of their observers."""
    return {bias: observed.stored(bias) for layer in observed.layers() if observed.is_stored(bias := layer.operand(2))}


def saved_layers(observed: Observed) -> Callable[[], None]:
    """Returns a function that restores the integers, scales and biases that all layers have now."""
    integers, biases = dict(observed.integers), stored_biases(observed)
    observers = (observed.observer(layer.operand(1)) for layer in observed.layers())
    sizes = {observer: observer.sizes for observer in observers}

    def restore() -> None:
        observed.integers = dict(integers)
        for observer, saved in sizes.items():
            observer.sizes = saved
        for bias, data in biases.items():
            observed.store(bias, data)

    return restore


def _key(observed: Observed, layers: list[Call], observer: LayerWeights) -> bytes:
    weight = observed.stored(layers[0].operand(1))
    return digest([weight, observer.steps(observer.sizes_of(weight))])


class _LayerInputs:
    """The rows that reach a layer. While they take less memory than their moments, they are kept as they are."""

    def __init__(self, observed: Observed, layers: list[Call], calls: int) -> None:
        weight = observed.stored(layers[0].operand(1))
        self._shape, self._rows = (layers[0].get("groups", 1), weight.shape[1:].numel()), list[Tensor]()
        count = calls * sum(min(layer.out.numel() // len(weight), MOST_ROWS) for layer in layers)
        self._moments = Moments(*self._shape) if count > self._shape[1] else None
        self.nbytes = self._moments.hessian.nbytes if self._moments else 4 * count * math.prod(self._shape)

    def add(self, rows: Tensor) -> None:
        self._moments.add(rows) if self._moments else self._rows.append(rows)

    def moments(self) -> Moments:
        moments = self._moments or Moments(*self._shape)
        for rows in self._rows:
            moments.add(rows)
        return moments


def _moments(observed: Observed, layers: dict[Node, list[Call]], samples: Samples) -> Iterator[tuple[Node, Moments]]:
    """Runs the samples once for each batch of layers that fit in memory: a byte for each weight, if that is more.

    Layers that read the same rows, as all heads' queries, keys and values do, share their moments.
    """
    alike = collections.defaultdict(list)
    for node, calls in layers.items():
        alike[tuple(_rows_read(observed, call) for call in calls)].append(node)
    waiting = collections.deque(map(tuple, alike.values()))
    most_bytes = max(_MOMENT_BYTES, sum(observed.stored(node).numel() for node in layers))
    while waiting:
        batch: dict[tuple[Node, ...], _LayerInputs] = {}
        while waiting and sum(inputs.nbytes for inputs in batch.values()) < most_bytes:
            nodes = waiting.popleft()
            batch[nodes] = _LayerInputs(observed, layers[nodes[0]], len(samples))
        _measure(observed, {call: inputs for nodes, inputs in batch.items() for call in layers[nodes[0]]}, samples)
        while batch:
            nodes, inputs = batch.popitem()
            yield from zip(nodes, itertools.repeat(inputs.moments()))


def _rows_read(observed: Observed, layer: Call) -> Hashable:
    """Returns a key that is equal for layers which multiply their weights with the same rows."""
    x, weight, _, *settings = layer.operands.values()
    return observed.source(x), observed.stored(weight).shape[1:], repr(settings)


def _measure(observed: Observed, inputs: Mapping[Call, _LayerInputs], samples: Samples) -> None:
    readers = collections.defaultdict(list)
    for call in inputs:
        readers[call.operand(0)].append(call)

    def see(node: Node, value: Any) -> Any:
        for call in readers.get(node, ()):
            inputs[call].add(rows_of(value, observed.stored(call.operand(1)), call.operands))
        return value

    collections.deque(observed.runs(samples.calls(), see), 0)
