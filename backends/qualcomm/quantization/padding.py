"""A mask that hides nothing in any sample would get ranges with no room for its fill, and then never hide anything."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from .._passes.ops import LAYERS, PRODUCTS, aten
from .._passes.rules.legalize.fills import is_added_to_scores
from ..capture.samples import Sample, Samples

_END_A_MASK = LAYERS | PRODUCTS | {aten.embedding.default}


def _reaches_softmax(source: Node) -> bool:
    reached, waiting = {source}, [source]
    while waiting:
        readers = {user for user in waiting.pop().users if user.target not in _END_A_MASK} - reached
        reached |= readers
        waiting += readers
    return any(node.target is aten.softmax.int for node in reached)


def _hiding_value(node: Node, masks: Iterable[Tensor]) -> float | None:
    """What would hide a key, if all of `masks` show every key."""
    ends = {float(end) for mask in masks for end in (mask.min(), mask.max())}
    is_float = node.meta["val"].is_floating_point()
    if ends == {0} and is_float:
        return torch.finfo(node.meta["val"].dtype).min if is_added_to_scores(node) else None
    return 1 - ends.pop() if ends in ({0}, {1}) else None


def padded_sample(program: ExportedProgram, samples: Samples) -> Sample | None:
    """Returns the first sample with the second half of each mask hidden, or None if no mask shows all its keys."""
    names = program.graph_signature.user_inputs
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    padded, is_changed = next(iter(samples)), False
    for index, (name, mask) in enumerate(zip(names, padded, strict=True)):
        has_keys = isinstance(mask, Tensor) and mask.numel() and mask.shape[-1:].numel() > 1 and not mask.is_complex()
        if has_keys and _reaches_softmax(nodes[name]):
            hidden = _hiding_value(nodes[name], (sample[index] for sample in samples))
            if hidden is not None:
                padded[index], is_changed = mask.clone(memory_format=torch.contiguous_format), True
                padded[index][..., mask.shape[-1] // 2 :] = hidden
    return padded if is_changed else None
