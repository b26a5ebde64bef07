"""The precision of each operator that gives the fewest cycles for a given noise, as minimum cuts."""

import collections
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import networkx

from .._passes.precision import Precision
from ..cost.rough import conversion_cycles

Bits = int | None
Choice = Mapping[Any, Precision]  # for each operator of the model
_FINEST, _STEPS = 1e22, 14
_CLOSE = 1.12
_UNIT = 16  # capacities are whole numbers, as rounding errors would leak through a cut


@dataclass
class Figures:
    """The rough cycles of a part of the graph, and the loss that its rounding causes."""

    cycles: float = 0.0
    noise: float = 0.0

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(self.cycles + other.cycles, self.noise + other.noise)


@dataclass(frozen=True)
class Link:
    """A tensor between two operators. `noise` arises where the reader has fewer bits than the writer."""

    writer: Hashable
    reader: Hashable
    elements: int
    noise: Mapping[Bits, float]

    def figures(self, written: Bits, read: Bits) -> Figures:
        """Returns the cost of the conversion between those widths."""
        is_coarser = (read or math.inf) < (written or math.inf)
        return Figures(conversion_cycles(self.elements, written, read), self.noise[read] * is_coarser)


@dataclass
class Tradeoff:
    """The costs of a graph. `options` has the figures of each operator in each precision that it may take."""

    options: dict[Hashable, dict[Precision, Figures]] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)

    def absorb(self, other: "Tradeoff", names: Mapping[Any, Hashable]) -> None:
        """Adds the operators of another method under `names`. Those of one name get one precision."""
        names = {name: names.get(name, name) for name in other.options}
        for name, offered in other.options.items():
            known = self.options.get(names[name], dict.fromkeys(offered, Figures()))
            self.options[names[name]] = {key: known[key] + figures for key, figures in offered.items() if key in known}
        self.links += [replace(link, writer=names[link.writer], reader=names[link.reader]) for link in other.links]

    def figures(self, choice: Choice) -> Figures:
        """Returns the total for a choice of precisions."""
        parts = [self.options[name][precision] for name, precision in choice.items()]
        bits = {name: precision.activation_bits for name, precision in choice.items()}
        parts += [link.figures(bits[link.writer], bits[link.reader]) for link in self.links]
        return sum(parts, Figures())

    def uniform(self, precision: Precision) -> Choice:
        """Returns the choice that gives each operator that precision, or the nearest that it may take."""
        return {
            name: max(
                options, key=lambda option: (option == precision, option.activation_bits == precision.activation_bits)
            )
            for name, options in self.options.items()
        }

    def within(self, noise: float) -> Choice:
        """Returns the cheapest choice with no more noise than that, or else one that comes close to the least
        there is.
        """
        low, high, found = 1.0, _FINEST, self.at_price(_FINEST)
        noise = noise if noise >= (least := self.figures(found).noise) else _CLOSE * least
        for _ in range(_STEPS):
            choice = self.at_price(price := math.sqrt(low * high))
            low, high, found = (low, price, choice) if self.figures(choice).noise <= noise else (price, high, found)
        return found

    def at_price(self, price: float) -> Choice:
        """Returns the best choice if a unit of noise is worth `price` cycles. Each width in turn takes the operators
        that gain.
        """

        def total(figures: Figures) -> int:
            return round(_UNIT * (figures.cycles + price * figures.noise))

        best: dict[Hashable, dict[Bits, Precision]] = {}
        for name, options in self.options.items():
            slowest_first = sorted(options, key=lambda option: -total(options[option]))
            best[name] = {precision.activation_bits: precision for precision in slowest_first}
        widths = {name: min(by_width, key=lambda bits: bits or math.inf) for name, by_width in best.items()}
        for wider in (16, None):
            offered = {name: wider if wider in best[name] else bits for name, bits in widths.items()}
            gains = {
                name: total(options[best[name][widths[name]]]) - total(options[best[name][offered[name]]])
                for name, options in self.options.items()
            }
            apart = collections.Counter[tuple[Hashable, Hashable]]()
            for link in self.links:
                stay, reader_moves, writer_moves, both_move = (
                    total(link.figures(first[link.writer], second[link.reader]))
                    for first in (widths, offered)
                    for second in (widths, offered)
                )
                gains[link.writer] += stay - writer_moves
                gains[link.reader] += writer_moves - both_move
                apart[link.writer, link.reader] += max(reader_moves + writer_moves - stay - both_move, 0)
            widths |= {name: offered[name] for name in _movers(gains, apart)}
        return {name: best[name][bits] for name, bits in widths.items()}


def _movers(gains: dict[Hashable, int], apart: Mapping[tuple[Hashable, Hashable], int]) -> set[Hashable]:
    """The set with the greatest gain, less `apart` for each pair of which only the second is in it."""
    graph, stay, move = networkx.DiGraph(), 0, 1
    graph.add_nodes_from((stay, move))
    graph.add_weighted_edges_from(((*pair, cost) for pair, cost in apart.items()), "capacity")
    edges = ((name, move, gain) if gain > 0 else (stay, name, -gain) for name, gain in gains.items())
    graph.add_weighted_edges_from(edges, "capacity")
    _, (_, moved) = networkx.minimum_cut(graph, stay, move, flow_func=networkx.flow.boykov_kolmogorov)
    return moved - {move}
