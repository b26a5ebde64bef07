"""The compiler folds a sequence into 8 rows, and is slow at each operator where that leaves a remainder."""

import collections
import functools
from collections.abc import Iterator

import networkx
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ...engine import Call, Editor, graph_rule
from ...ops import NORMS, RESHAPES, RESHAPES_AND_PERMUTES, aten, is_float
from ...origin import is_kept_on_cpu, stamp
from ...qdq import has_encodings
from ..decompose.pad import TILE
from ..shapes import resized
from .independent_axes import Axes, operand_axes

_ON_THE_LAST_AXIS = aten.linear.default, *NORMS
_FEWEST_TOKENS = 32
_LARGEST_BATCH = {8: 7, 16: 1, None: 0}  # that gains, by the bits of the activations
_LAYERS_FOR_A_BOUNDARY = 3  # that make up for its pad or crop


def _starts_a_region(call: Call) -> bool:
    adds_positions = call.op is aten.add.Tensor and call.constant(1) is not None
    tokens = call.out.shape[1] if (adds_positions or call.op in _ON_THE_LAST_AXIS) and call.out.dim() == 3 else 0
    return tokens >= _FEWEST_TOKENS and tokens % TILE != 0 and operand_axes(call, -2) is not None


class _Tokens:
    """The operators that treat each token alike, from a layer or a norm on. `read` has their operands' `axes`."""

    def __init__(self, editor: Editor) -> None:
        self.calls, self.axes, self.read = dict[Node, Call](), Axes(), dict[Node, Axes]()
        for call in filter(None, (Call.of(node, editor) for node in editor.graph.nodes)):
            if is_float(call.out) and not call.symbolic and not is_kept_on_cpu(call.node):
                self._follow(call)
        for node, call in reversed(list(self.calls.items())):
            # A crop goes before the moves, so that those stay one chain.
            if call.op in RESHAPES_AND_PERMUTES and not any(self.stays(node, user) for user in node.users):
                del self.calls[node], self.axes[node], self.read[node]

    def _follow(self, call: Call) -> None:
        if _starts_a_region(call):
            found: int | None = -2
        elif self.axes.keys().isdisjoint(call.node.all_input_nodes):
            return
        else:
            found = next((axis for axis in range(-call.out.dim(), 0) if self._carries(call, axis)), None)
        if found:
            self.calls[call.node], self.axes[call.node] = call, found
            self.read[call.node] = operand_axes(call, found) or {}

    def _carries(self, call: Call, axis: int) -> bool:
        return any(self.axes.get(node) == wanted for node, wanted in (operand_axes(call, axis) or {}).items())

    def stays(self, node: Node, user: Node) -> bool:
        """Whether `user` takes it with the added tokens."""
        return node in self.axes and self.read.get(user, {}).get(node) == self.axes[node]

    def regions(self) -> Iterator[list[Node]]:
        """Each in the order of the graph."""
        graph = networkx.Graph((node, user) for node in self.calls for user in node.users if self.stays(node, user))
        order = {node: place for place, node in enumerate(self.calls)}
        return (sorted(region, key=order.__getitem__) for region in networkx.connected_components(graph))


def _usually_pays(tokens: _Tokens, region: list[Node]) -> bool:
    first = tokens.calls[region[0]]
    counts = collections.Counter(node.target for node in region)
    padded = {operand for node in region for operand in tokens.read[node] if not tokens.stays(operand, node)}
    cropped = [node for node in region if not all(tokens.stays(node, user) for user in node.users)]
    # Each product has a crop of keys or values, which is cheap.
    boundaries = sum(first.data_of(operand) is None for operand in padded) + len(cropped) - counts[aten.matmul.default]
    is_short_batch = len(first.out) <= _LARGEST_BATCH[first.precision.activation_bits]
    return is_short_batch and counts[aten.linear.default] >= _LAYERS_FOR_A_BOUNDARY * boundaries


def _pad(editor: Editor, tokens: _Tokens, region: list[Node]) -> None:
    length = tokens.calls[region[0]].out.shape[tokens.axes[region[0]]]
    added, longer, cropped = -length % TILE, dict[Node, Node](), dict[Node, Node]()

    @functools.cache
    def padded(node: Node, axis: int) -> Node:
        if (data := editor.constant(node)) is not None:
            return editor.add_constant(torch.cat([data, data.narrow(axis, length - added, added)], axis), place)
        axis, pieces = axis % editor.value(node).dim(), [node]
        if (call := Call.of(node, editor)) and call.op is aten.cat.default and call["dim"] % call.rank == axis:
            pieces = call.operand(0) if call.value_of(call.operand(0)[-1]).shape[axis] >= added else pieces
        size = editor.value(pieces[-1]).shape[axis]
        last = editor.chain(pieces[-1], [(aten.slice.Tensor, axis, size - added, size)], place, place)
        return editor.add_call(aten.cat.default, ([*pieces, last], axis), {}, place, place)

    def operand(node: Node) -> Node:
        if tokens.stays(node, place):
            return longer[node]
        source = cropped.get(node, node)
        return padded(source, read[node]) if node in read else source

    for place in region:
        axis, shape = tokens.axes[place], tokens.calls[place].out.shape
        # Anew, as an earlier region may have replaced its operands.
        read = operand_axes(Call(place, tokens.calls[place].op, editor), axis) or {}
        target, args = place.target, map_arg(place.args, operand)
        if target in RESHAPES:
            target, args = aten.reshape.default, (args[0], resized(shape, axis, length + added))
        longer[place] = editor.add_call(target, args, dict(map_arg(place.kwargs, operand)), place, place)
        stamp(longer[place], has_added_tokens=True)
        cropped[place] = editor.chain(longer[place], [(aten.slice.Tensor, axis % len(shape), 0, length)], place, place)
    for node in region:
        node.replace_all_uses_with(cropped[node])
    editor.erase_unused([*cropped.values(), *region])


@graph_rule
def pad_tokens(editor: Editor) -> None:
    """A transformer runs on a multiple of 8 tokens. The added ones copy the last, and no query attends to them.

    Before: blocks(x), for 197 tokens
    After:  blocks(cat([x, x[:, -3:]], 1))[:, :197], with keys and values cropped to 197
    """
    if has_encodings(editor.graph) or editor.context.training:
        return
    tokens = _Tokens(editor)
    found = [region for region in tokens.regions() if any(node.target is aten.matmul.default for node in region)]
    for region in [
        region for region in found if tokens.calls[region[0]].pays("pad_tokens", _usually_pays(tokens, region))
    ]:
        editor.fired("pad_tokens", region[0])
        _pad(editor, tokens, region)
