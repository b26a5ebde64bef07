"""A cat has one encoding, in which a small input beside a large one vanishes, as scores do beside boxes in pixels."""

from collections.abc import Iterator

from torch.fx import Node

from .._passes import origin
from .._passes.hardware import Hardware
from .._passes.ops import MOVES, aten, is_barrier
from .._passes.precision import A16W8, A16W16, FLOAT, Precision, planned_precision
from .._passes.rules.legalize.attention import MASKED
from .observed import Observed

WIDENED = "values of very different sizes share one tensor, so it is computed in {}"
_LEAST_STEPS = {8: 8, 16: 128}  # that the smallest input must keep
_TAKE_APART = (aten.slice.Tensor, aten.index_select.default, aten.gather.default)


def widen_concats(observed: Observed, hardware: Hardware) -> dict[origin.Origin, Precision]:
    """Returns a wider precision for each cat in which an input would vanish, and for what follows until its parts are
    apart.
    """
    found = {}
    for concat in observed.module.graph.find_nodes(op="call_function", target=aten.cat.default):
        bits, sizes = (planned_precision(concat) or FLOAT).activation_bits, _sizes(observed, concat)
        if bits not in _LEAST_STEPS or not sizes or min(sizes) * 2**bits >= _LEAST_STEPS[bits] * max(sizes):
            continue
        fits = min(sizes) * 2**16 >= _LEAST_STEPS[16] * max(sizes)
        precision = FLOAT if hardware.has_fp16 and not fits else A16W16 if hardware.has_16_bit_weights else A16W8
        for node in _holding_it(observed, concat) if precision.width[0] > bits else ():
            if (planned_precision(node) or FLOAT).width < precision.width:
                found[origin.origin_of(node)] = precision
    return found


def _sizes(observed: Observed, concat: Node) -> list[float]:
    """Of its inputs, unless they are pieces of one tensor, as in a pad, or hold a mask."""
    sizes: dict[Node, float] = {}
    for source in concat.all_input_nodes:
        root = observed.source(source)
        while root.target in MOVES or is_barrier(root):
            root = observed.source(root.all_input_nodes[0])
        if root.op != "get_attr" and observed.sizes[source]:
            sizes[root] = max(sizes.get(root, 0.0), observed.sizes[source])
    return list(sizes.values()) if max(sizes.values(), default=0) < -MASKED else []


def _holding_it(observed: Observed, node: Node) -> Iterator[Node]:
    yield node
    for reader in observed.readers(node):
        if reader.target in MOVES and reader.target not in _TAKE_APART:
            yield from _holding_it(observed, reader)
        elif reader.op != "output":
            yield reader
