"""Holds in 16 bits the few tensors or weights that cause most of the loss of 8 bits."""

from dataclasses import replace
from typing import Any

import networkx
from torch.fx import Graph

from .._passes import origin
from .._passes.ops import aten
from .._passes.precision import A8W8, A16W8, A16W16, Precision, planned_precision
from ..capture.samples import Samples
from .observed import Observed
from .rounded_run import LossProbe
from .survey import survey_activations, survey_weights
from .tradeoff import Choice, Tradeoff
from .weights import Memo

Needs = dict[origin.Origin, tuple[Precision, str]]  # the operators that get more bits, and why
MOST_CYCLES = 1.15  # of those that 8 bits take
_SENSITIVE = "it causes much of the loss of 8 bits, so it is computed in {}"
_BUDGETS, _LAST_BUDGET = (1.12, 1.05), 1.25  # the same by the rough costs, which can be far off
_REPAIR_BUDGET = 1.5  # past that, all of the model might as well have 16 bits
_CONVERSION_DISCOUNT = 4
_RETURN = 2.0  # the share of the noise that must go, for each share of the cycles
_LEAST_GAIN = 0.3  # of the noise
_HARMLESS = 1e-3  # a noise of 30 dB under the outputs, or that many nats
_RISKY_MEAN, _RISKY_PEAK = 0.01, 0.15  # half of what fails a default verdict


def activations_to_widen(observed: Observed, samples: Samples, metric: Any) -> list[Needs]:
    """Returns sets of operators in 8a8w that would gain from 16a8w, the most expensive first."""
    tradeoff = survey_activations(observed, samples, metric)
    whole = [_choice(tradeoff, budget) for budget in _BUDGETS]
    whole = whole if _gains(tradeoff, whole[0]) else [_choice(tradeoff, _LAST_BUDGET)]
    choices = [option for choice in whole for option in (choice, _best_region(tradeoff, choice))]
    choices = [choice for choice in (*choices, _tightest(tradeoff)) if _gains(tradeoff, choice)]
    return _as_needs(observed, choices, A16W8)


def weights_to_widen(observed: Observed, seen: Samples, samples: Samples, metric: Any, memo: Memo) -> list[Needs]:
    """Returns sets of layers in 16a8w that would gain from 16a16w, the most expensive first.

    Most models lose little to 8-bit weights, and a quick run spares those the survey.
    """
    losses = LossProbe(observed, samples, metric).losses(observed)
    if all(loss.mean < _RISKY_MEAN and loss.peak < _RISKY_PEAK for loss in losses):
        return []
    tradeoff = survey_weights(observed, seen, samples, metric, memo)
    choices = (_choice(tradeoff, budget, A16W8) for budget in _BUDGETS)
    return _as_needs(observed, [choice for choice in choices if _gains(tradeoff, choice, A16W8)], A16W16)


def noisiest_activations(observed: Observed, samples: Samples, metric: Any) -> list[Needs]:
    """Returns the operators in 8a8w that a repair would widen, which may cost more than the default allows."""
    tradeoff = survey_activations(observed, samples, metric)
    choice = _choice(tradeoff, _REPAIR_BUDGET)
    return _as_needs(observed, [choice] * _gains(tradeoff, choice), A16W8)


def _as_needs(observed: Observed, choices: list[Choice], wide: Precision) -> list[Needs]:
    places = [origin.origin_of(node) for node in observed.module.graph.nodes if planned_precision(node)]
    groups = dict.fromkeys(tuple(place for place in places if choice.get(place.node) == wide) for choice in choices)
    return [dict.fromkeys(group, (wide, _SENSITIVE)) for group in groups if group]


def with_folded_layers(needs: Needs, original: Graph, observed: Observed) -> Needs:
    """Adds the operators of the user's model that were folded into a widened one.

    A layer that took in its batch norm goes by the norm's name. A permute of an input follows too, as it is free only
    while no conversion parts it from its reader.
    """
    left, needs = {origin.record(node).node for node in observed.module.graph.nodes}, dict(needs)
    for node in reversed(original.nodes) if needs else ():
        if node.op != "call_function" or len(node.users) != 1:
            continue
        (reader,) = node.users
        is_folded = origin.record(node).node not in left or reader.target is aten.batch_norm.default
        moves_an_input = node.target is aten.permute.default and node.all_input_nodes[0].op == "placeholder"
        if (is_folded or moves_an_input) and (need := needs.get(origin.origin_of(reader))):
            needs[origin.origin_of(node)] = need
    return needs


def _choice(tradeoff: Tradeoff, budget: float, start: Precision = A8W8) -> Choice:
    narrow = tradeoff.figures(choice := tradeoff.uniform(start))
    if narrow.noise >= _HARMLESS:
        price = narrow.cycles / narrow.noise / _RETURN
        while tradeoff.figures(choice := tradeoff.at_price(price)).cycles > budget * narrow.cycles:
            price *= 0.8
    return choice


def _tightest(tradeoff: Tradeoff) -> Choice:
    """Returns a smaller region. To spare a conversion, one would run on through thin layers, which cost more than
    foreseen.
    """
    links = [replace(link, elements=link.elements // _CONVERSION_DISCOUNT) for link in tradeoff.links]
    return _best_region(tradeoff, _choice(Tradeoff(tradeoff.options, links), _BUDGETS[0]))


def _best_region(tradeoff: Tradeoff, choice: Choice) -> Choice:
    """Returns the choice with only one connected region in 16 bits: the one that removes the most noise."""
    graph, narrow = networkx.Graph((link.writer, link.reader) for link in tradeoff.links), tradeoff.uniform(A8W8)
    regions = networkx.connected_components(
        graph.subgraph(name for name, precision in choice.items() if precision == A16W8)
    )
    alone = ({**narrow, **dict.fromkeys(region, A16W8)} for region in regions)
    return min(alone, key=lambda choice: tradeoff.figures(choice).noise, default=narrow)


def _gains(tradeoff: Tradeoff, choice: Choice, start: Precision = A8W8) -> bool:
    return tradeoff.figures(choice).noise < (1 - _LEAST_GAIN) * tradeoff.figures(tradeoff.uniform(start)).noise
