"""Gives one encoding to a tensor in all the methods that have it, and to the old and the new value of state."""

import collections
from collections.abc import Hashable, Iterator, Sequence

import networkx
from torch.fx import Node

from .._passes import origin
from .._passes.ops import CONVERT, MOVES, aten, is_barrier
from .._passes.rows import READ_ROWS
from ..capture.samples import digest
from .observed import Observed
from .observers import ActivationRange


def tie_ranges(methods: Sequence[Observed]) -> None:
    """Ties the observers in place, after calibration. Methods share a layer's weights only if its input has the same
    scale.
    """
    links = networkx.Graph()
    for observed in methods:
        links.add_edges_from(_roles(observed, len(methods) > 1))
        if len(methods) > 1 and any(node.target is READ_ROWS for node in observed.module.graph.nodes):
            links.add_edges_from(_operators(observed))
    for group in networkx.connected_components(links):
        tied = [observer for observer in group if isinstance(observer, ActivationRange)]
        for observer in tied:
            observer.tied = tied


def _roles(observed: Observed, with_layers: bool) -> Iterator[tuple[Hashable, ActivationRange]]:
    """A layer is known by its weights, as methods may reach it by different paths."""
    counts = collections.Counter[Hashable]()
    for node in observed.module.graph.nodes:
        role: Hashable = None
        if node.op == "get_attr" and node.target in observed.state:
            yield from _observers(observed, ("state", node.target), list(node.users))
        elif node.target is aten.copy_.default and (name := observed.source(node.args[0]).target) in observed.state:
            yield from _observers(observed, ("state", name), node.all_input_nodes)
        elif with_layers and node.op == "call_function" and (weights := _weights(observed, node)):
            role = node.target, origin.record(node).op, weights
        if role:
            counts[role] += 1
            yield from _observers(observed, (role, counts[role], "in"), node.all_input_nodes[:1])
            yield from _observers(observed, (role, counts[role], "out"), list(node.users))


def _operators(observed: Observed) -> Iterator[tuple[Hashable, ActivationRange]]:
    """A language model's step has seen far fewer tokens than its chunk, so each operator has one range in both."""
    pieces = collections.defaultdict[origin.Origin, list[Node]](list)
    for node in observed.module.graph.nodes:
        if node.op == "call_function" and node.target not in (*MOVES, CONVERT) and not is_barrier(node):
            pieces[origin.origin_of(node)].append(node)
    counts = collections.Counter[Hashable]()
    for place, nodes in pieces.items():
        counts[kind := (place.module, place.op)] += 1
        for node in nodes:
            counts[piece := (kind, counts[kind], node.target)] += 1
            yield from _observers(observed, (piece, counts[piece]), list(node.users))
        yield from _observers(observed, (kind, counts[kind]), list(nodes[-1].users))


def _weights(observed: Observed, node: Node) -> tuple[bytes, ...]:
    stored = filter(observed.is_stored, node.all_input_nodes)
    weights = (observed.stored(node) for node in stored if node.all_input_nodes[0].target not in observed.state)
    return tuple(digest([data]) for data in weights if data.numel() > 1)


def _observers(observed: Observed, role: Hashable, nodes: list[Node]) -> Iterator[tuple[Hashable, ActivationRange]]:
    return ((role, observer) for observer in map(observed.observer, nodes) if isinstance(observer, ActivationRange))
