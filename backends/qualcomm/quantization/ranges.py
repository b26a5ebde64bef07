"""Tells each observer what its tensor is for, from the operators that read it."""

import collections
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

from executorch.backends.qualcomm.quantizer.observers.per_block_param_observer import PerBlockParamObserver
from executorch.backends.qualcomm.quantizer.observers.per_channel_param_observer import PerChannelParamObserver
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, MinMaxObserver

from .._passes.ops import CLAMPS, CONVERT, LAYERS, LEAST_SCORE_SPAN, MOVES, PRODUCTS, aten, has_static_shape, is_barrier
from .mask_ranges import Masks
from .observers import FADED, ActivationRange, BiasRange, BlockWeights, ChannelWeights, LayerWeights, Use

Observers = dict[Node | tuple[Node, Node], Any]
_ANYTHING = -math.inf, math.inf
_LONGEST_SUM = 1024  # terms that the kernel adds in one piece
# The kernels are wrong on a range that spans less than these, in 8 bits and in 16.
_LEAST_BEFORE: dict[Any, tuple[float, float]] = {
    aten.softmax.int: (2.0**-5, LEAST_SCORE_SPAN),
    aten.elu.default: (0.0, 0.5),
}
_LEAST_AFTER: dict[Any, tuple[float, float]] = {aten.elu.default: (0.0, 0.5), aten.log_softmax.int: (0.0, 2.0)}
# Beyond these, the function changes by less than a step of 16 bits.
_FLAT_OUTSIDE: dict[Any, tuple[float, float]] = {
    aten.relu.default: (0.0, math.inf),
    aten.relu6.default: (0.0, 6.0),
    aten.gelu.default: (-4.25, math.inf),  # here the HTP's 16-bit kernel gives 0, and below -4.5 as much as -0.0014
    aten.silu.default: (-FADED, math.inf),
    aten.hardswish.default: (-3.0, math.inf),
    aten.hardsigmoid.default: (-3.0, 3.0),
    aten.sigmoid.default: (-FADED, FADED),
    aten.tanh.default: (-FADED / 2, FADED / 2),
}


def refine(module: GraphModule, observers: Observers, masks: Masks, has_short_factors: bool) -> None:
    """Swaps our observers in, and describes each one's use, in place. Observers that the user named stay as
    they are.
    """
    _replace(observers, dict(_own_observers(observers)))
    tensors, readers = collections.defaultdict[Any, set[Node]](set), collections.defaultdict[Any, set[Any]](set)
    for place, observer in observers.items():
        tensors[observer].add(place if isinstance(place, Node) else place[0])
        readers[observer].update(place.users if isinstance(place, Node) else place[1:])
    for observer, users in readers.items():
        if isinstance(observer, ActivationRange):
            ends = [end for user in users for end in _behind_moves(user)]
            observer.use = _use(ends, tensors[observer])
            observer.use.unclamped = list(_before_clamps(tensors[observer], observers))
            observer.use.terms = list(_terms(tensors[observer], observers))
            sources = (observers.get(node.all_input_nodes[0]) for node in tensors[observer] if node.target is CONVERT)
            observer.use.converted = list(filter(None, sources))
            masks.describe(observer.use, tensors[observer], observers)
        elif isinstance(observer, LayerWeights):
            layers = [user for user in users if user.target in LAYERS and (user.args[0], user) in observers]
            observer.readers = [
                (observers[layer.args[0], layer], functools.partial(operator.attrgetter(bias.target), module))
                for layer in layers
                for bias in layer.args[2:3]
                if bias is not None and bias.op == "get_attr"
            ]
            observer.ends = tuple(
                (observers[layer.args[0], layer], observers[layer], _least_factor(layer))
                for layer in layers
                if layer in observers
            )
            if has_short_factors:  # of the layers that share these weights, only one can be suited
                observer.rescaled = _in_16_bits(max(sorted(users), key=_result_size), observers)


def _before_clamps(tensors: set[Node], observers: Observers) -> Iterator[ActivationRange]:
    """Of the inputs that others read too. The rest are cut to the clamp's own range."""
    for clamp in (tensor for tensor in tensors if tensor.target in CLAMPS):
        source = clamp.all_input_nodes[0]
        before = observers.get((source, clamp))
        if len(source.users) > 1 and isinstance(before, ActivationRange) and source < min(tensors):
            yield before


def _terms(tensors: set[Node], observers: Observers) -> Iterator[ActivationRange]:
    for tensor in tensors:
        writer = tensor.all_input_nodes[0] if tensor.target in CLAMPS else tensor
        for term in writer.all_input_nodes if writer.target is aten.add.Tensor else ():
            if isinstance(observer := observers.get((term, writer)), ActivationRange):
                yield observer


def _result_size(node: Node) -> int:
    value = node.meta.get("val")
    return value.numel() if value is not None and has_static_shape(value) else 0


def _in_16_bits(layer: Node, observers: Observers) -> tuple[Any, Any] | None:
    """The observers before and after a layer, if it has them at that width."""
    ends = observers.get((layer.all_input_nodes[0], layer)), observers.get(layer)
    return (
        ends if all(isinstance(observer, ActivationRange) and observer.quant_max > 255 for observer in ends) else None
    )


def _least_factor(layer: Node) -> float:
    """From a channel's sum to its result. Well under it that channel overflows, or its neighbours do."""
    is_strided = layer.target is aten.conv2d.default and layer.args[3:4] not in ((), ([1, 1],))
    return 2.0**-14 if is_strided and layer.all_input_nodes[1].meta["val"].shape[1] == 1 else 2.0**-22


def _own_observers(observers: Observers) -> Iterator[tuple[Any, Any]]:
    for place, old in observers.items():
        if isinstance(place, Node):
            continue
        shared = {name: getattr(old, name, None) for name in ("dtype", "quant_min", "quant_max")}
        if place[1].target in LAYERS and type(old) is PerChannelParamObserver:
            yield old, ChannelWeights(old.ch_axis, qscheme=old.qscheme, **shared)
        elif place[1].target in LAYERS and type(old) is PerBlockParamObserver:
            yield old, BlockWeights(block_size=old.block_size, **shared)
        elif type(old) is MinMaxObserver and old.quant_max >= 2**30:
            yield old, BiasRange(qscheme=old.qscheme, eps=float(old.eps), **shared)
        elif type(old) is MinMaxObserver and (
            place[1].target in PRODUCTS or isinstance(observers.get(place[0]), ActivationRange)
        ):
            # Stock's choice for the second operand of a product, which would clip the headroom and the greatest value.
            yield old, ActivationRange(qscheme=old.qscheme, eps=float(old.eps), **shared)


def _replace(observers: Observers, new: dict[Any, Any]) -> None:
    for place, old in observers.items():
        observers[place] = new.get(old, old)
        if isinstance(old, DerivedObserverOrFakeQuantize):
            old.obs_or_fqs = [new.get(observer, observer) for observer in old.obs_or_fqs]


def range_that_matters(node: Node) -> tuple[float, float]:
    """Returns the range beyond which the node's readers cannot tell its values from the ends."""
    return _hull([_needed_by(reader) for user in node.users for reader in _behind_moves(user)])


def _hull(ends: list[tuple[float, float]]) -> tuple[float, float]:
    return (min(low for low, _ in ends), max(high for _, high in ends)) if ends else _ANYTHING


def _behind_moves(user: Node) -> list[Node]:
    is_move = user.target in MOVES or user.target is CONVERT or is_barrier(user)
    return [reader for later in user.users for reader in _behind_moves(later)] if is_move else [user]


def _use(readers: list[Node], tensors: set[Node]) -> Use:
    # The compiler drops a clamp that its input's range makes idle, and then a conversion that is converted back.
    is_converted = any(tensor.op != "call_function" or tensor.target is CONVERT for tensor in tensors)
    ends = [_ANYTHING if is_converted and reader.target in CLAMPS else _needed_by(reader) for reader in readers]
    softmaxes = [reader for reader in readers if reader.target is aten.softmax.int and reader.args[0] in tensors]
    is_by_rows = readers == [softmax for softmax in softmaxes if softmax.args[1] in (-1, softmax.meta["val"].dim() - 1)]
    in_softmax = bool(readers) and is_by_rows and all(tensor.meta["val"].dim() for tensor in tensors)
    in_exp = bool(readers) and all(reader.target is aten.exp.default for reader in readers)
    spans = [_LEAST_BEFORE.get(reader.target) for reader in readers] + [
        _LEAST_AFTER.get(tensor.target) for tensor in tensors
    ]
    in_8_bits, in_16_bits = zip((0.0, 0.0), *filter(None, spans), strict=True)
    if any(map(_keeps_partial_results, tensors)):
        ends, in_softmax, in_exp = [], False, False
    return Use(
        *_hull(ends),
        in_softmax=in_softmax,
        in_exp=in_exp,
        is_output=all(reader.op == "output" for reader in readers),
        reaches_output=any(reader.op == "output" for reader in readers),
        least_spans=(max(in_8_bits), max(in_16_bits)),
        is_from_softmax=any(tensor.target is aten.softmax.int for tensor in tensors),
        is_second_factor=any(reader.target in PRODUCTS and reader.args[1] in tensors for reader in readers),
    )


def _keeps_partial_results(node: Node) -> bool:
    """In the range of its result, which therefore must not be cut."""
    if node.target is aten.sum.dim_IntList and (size := _result_size(node)):
        return _result_size(node.all_input_nodes[0]) > size * _LONGEST_SUM
    return node.target in (aten.cumsum.default, aten.log_softmax.int)


def _needed_by(reader: Node) -> tuple[float, float]:
    if reader.target in (aten.clamp.default, aten.hardtanh.default) and not reader.kwargs:
        unset = _ANYTHING if reader.target is aten.clamp.default else (-1.0, 1.0)
        low, high = (*reader.args[1:], None, None)[:2]
        if isinstance(low, float | int | None) and isinstance(high, float | int | None):
            return unset[0] if low is None else low, unset[1] if high is None else high
    return _FLAT_OUTSIDE.get(aten.silu.default if _is_self_gated(reader) else reader.target, _ANYTHING)


def _is_self_gated(reader: Node) -> bool:
    """Whether it is `x * sigmoid(x)`, as which stock writes SiLU."""
    sides = reader.all_input_nodes if reader.target is aten.mul.Tensor else []
    return any(gate.target is aten.sigmoid.default and gate.args[0] in sides for gate in sides)
