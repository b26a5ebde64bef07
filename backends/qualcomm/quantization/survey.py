"""From a calibrated graph to the cycles and the noise of each operator in each precision."""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from .._passes import origin
from .._passes.hardware import Hardware
from .._passes.ops import CLAMPS, CONVERT, LAYERS, MOVES, aten, is_barrier, is_float
from .._passes.precision import A8W8, A16W8, A16W16, FLOAT, Precision, planned_precision
from ..capture.samples import Samples
from ..cost.rough import operator_cycles
from .observed import Observed
from .observers import ChannelWeights
from .rounding import Rounded
from .sensitivity import WIDTHS, Noise, measure
from .tradeoff import Choice, Figures, Link, Tradeoff
from .weights import Memo, roundable, rounded_weights

_NARROW = Precision("8a4w"), Precision("16a4w")
_BEFORE_A_CLAMP = 2  # a conversion there keeps it from fusing, and spends steps on what it cuts off
_KEEP_VALUES = MOVES | {aten.relu.default, aten.max_pool2d.default}
_WORTH_4_BITS = 0.9  # of a layer's cycles with 8


def survey(
    observed: Observed, seen: Samples, unseen: Samples, metric: Any, hardware: Hardware, fixed: Choice, memo: Memo
) -> Tradeoff:
    """Returns the tradeoff among all precisions. `fixed` has the operators whose precision the user has named."""
    weights = _rounded(observed, seen, memo, with_4_bits=True)

    def offered(layers: list[Node]) -> list[Precision]:
        wide = [FLOAT] * hardware.has_fp16 + [A16W16] * (bool(layers) and hardware.has_16_bit_weights)
        return [A8W8, A16W8, *wide, *_NARROW * (bool(layers) and all((layer, 4) in weights for layer in layers))]

    return _tradeoff(observed, _noise(observed, weights, unseen, metric), offered, fixed)


def survey_activations(observed: Observed, samples: Samples, metric: Any) -> Tradeoff:
    """Returns the tradeoff between 8-bit and 16-bit activations, with the weights as they are."""
    return _tradeoff(observed, _noise(observed, {}, samples, metric), lambda _: [A8W8, A16W8], {})


def survey_weights(observed: Observed, seen: Samples, samples: Samples, metric: Any, memo: Memo) -> Tradeoff:
    """Returns the tradeoff between 8-bit and 16-bit weights, with activations in 16 bits."""
    noise = _noise(observed, _rounded(observed, seen, memo, with_4_bits=False), samples, metric)
    return _tradeoff(observed, noise, lambda layers: [A16W8, *[A16W16] * bool(layers)], {})


def _noise(observed: Observed, weights: dict[tuple[Node, int], Rounded], samples: Samples, metric: Any) -> Noise:
    with contextlib.suppress(RuntimeError):  # an operator with no gradient, which leaves the uniform plans
        return measure(observed, weights, samples, metric)
    return {}


def _tradeoff(
    observed: Observed, noise: Noise, offered: Callable[[list[Node]], list[Precision]], fixed: Choice
) -> Tradeoff:
    found = Tradeoff()
    nodes = [node for node in observed.module.graph.nodes if node.op == "call_function" and planned_precision(node)]
    nodes = [node for node in nodes if node.target is not CONVERT]
    for name, group in itertools.groupby(sorted(nodes, key=_name), _name):
        pieces = list(group)
        found.options[name] = {fixed[name]: Figures()} if name in fixed else {}
        for precision in () if name in fixed else offered([piece for piece in pieces if piece.target in LAYERS]):
            cycles = sum(operator_cycles(piece, _weight(observed, piece), precision) for piece in pieces)
            own_noise = sum(_own_noise(observed, piece, precision, noise) for piece in pieces)
            found.options[name][precision] = Figures(cycles, own_noise)
    for reader in nodes:
        for operand in reader.all_input_nodes:
            writer = _writer(observed, operand)
            is_other = writer.op == "call_function" and _name(writer) != _name(reader)
            if is_other and _name(writer) in found.options and is_float(value := writer.meta.get("val")):
                by_bits = {bits: noise.get((operand, bits), 0.0) for bits in WIDTHS}
                elements = value.numel() * (_BEFORE_A_CLAMP if reader.target in CLAMPS else 1)
                found.links.append(Link(_name(writer), _name(reader), elements, by_bits))
    return found


def _name(node: Node) -> str:
    return origin.record(node if node.target is not operator.getitem else node.all_input_nodes[0]).node


def _writer(observed: Observed, operand: Node) -> Node:
    source = observed.source(operand)
    return _writer(observed, source.all_input_nodes[0]) if source.target is CONVERT else source


def _weight(observed: Observed, node: Node) -> Tensor | None:
    if node.target not in LAYERS and node.target is not aten.embedding.default:
        return None
    return observed.editor.value(observed.source(node.all_input_nodes[node.target in LAYERS]))


def _rounded(
    observed: Observed, calibration: Samples, memo: Memo, with_4_bits: bool
) -> dict[tuple[Node, int], Rounded]:
    """The weights of each layer in 8 bits, and in 4 where loading them is what takes its time."""
    wanted: dict[tuple[Node, int], Any] = {}
    for node, layers in roundable(observed).items():
        if not isinstance(observer := observed.observer(node), ChannelWeights):
            continue
        wanted[node, 8] = layers, observer.with_bits(8)
        narrow, wide = (
            operator_cycles(layers[0].node, observed.stored(node), precision) for precision in (_NARROW[0], A8W8)
        )
        is_faster = with_4_bits and narrow < _WORTH_4_BITS * wide
        if is_faster and layers[0].get("groups", 1) == 1 and observed.stored(node).dim() < 5:
            wanted[node, 4] = layers, observer.with_bits(4)
    found = rounded_weights(observed, wanted, calibration, memo)
    return {(call.node, bits): rounded for (node, bits), rounded in found.items() for call in wanted[node, bits][0]}


def _own_noise(observed: Observed, node: Node, precision: Precision, noise: Noise) -> float:
    """Of its result, its weights, and the inputs and constants that it reads. Moving a value rounds nothing."""
    bits = precision.activation_bits
    rounds = node.target not in _KEEP_VALUES and not is_barrier(node)
    places = [user for user in node.users if rounds and observed.observer(user)]
    if node.target is not aten.embedding.default:  # its result is rounded as its table is
        places += [source for source in node.all_input_nodes if _writer(observed, source).op != "call_function"]
    of_activations = sum(noise.get((place, bits), 0.0) for place in places)
    return of_activations + noise.get((node, precision.weight_bits), 0.0)
