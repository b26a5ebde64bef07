"""Turns the residual stream of a transformer, so that an outlier is spread over all channels, as in QuaRot (Ashkboos et
al., 2024). A rotation that keeps the vector of ones commutes with a norm, once the layers after it have its weights.
"""

import functools

import torch
from torch import Tensor
from torch.fx import Node

from .._passes.engine import Call, Editor
from .._passes.ops import NORMS, RESHAPES_AND_PERMUTES, aten
from .._passes.origin import rules_of
from .._passes.rows import READ_ROWS
from ..capture.samples import Samples
from .channels import Space, change_channels, change_writers, data_of, replace_data, spaces

_HAND_ON_A_SHIFT = RESHAPES_AND_PERMUTES | {aten.slice.Tensor, aten.index_select.default, aten.mean.dim}
_POOL = _HAND_ON_A_SHIFT | {aten.mul.Tensor, aten.div.Tensor, aten.sum.dim_IntList}
_WORTH_A_LAYER = 5  # norms, as two blocks have with the last


def rotate(editor: Editor, _samples: Samples) -> bool:
    """Rotates the graph's residual streams in place. Returns whether it changed anything."""
    norms = [Call.of(node, editor) for node in editor.graph.nodes if node.target in NORMS]
    for norm in norms if len(norms) >= _WORTH_A_LAYER else ():
        if norm and _ends_the_model(norm):
            _add_identity(editor, norm)
    streams = [space for space in spaces(editor, mixes=True) if _is_stream(space)]
    for norm in (norm for space in streams for norm in space.norms):
        _fold_weights(editor, norm)
    # Folding has replaced stored operands, so the spaces are found anew.
    for space in filter(_is_stream, spaces(editor, mixes=True) if streams else ()):
        turn = functools.partial(torch.matmul, other=_rotation(space.norms[0].x.shape[-1]))
        change_writers(editor, space, turn)
        for layer in (reader.node for reader in space.readers):
            change_channels(editor, layer, layer.all_input_nodes[1], 1, turn)
    return bool(streams)


def _ends_the_model(norm: Call) -> bool:
    """Its result is returned, perhaps pooled, so no layer is there to turn it back."""

    def is_returned(call: Call) -> bool:
        readers = filter(None, call.consumers)
        return all(reader.op in _POOL and reader.out.dim() <= 4 and is_returned(reader) for reader in readers)

    return norm.quantized and not norm.symbolic and len(norm[1]) == 1 and norm.rank > 1 and is_returned(norm)


def _add_identity(editor: Editor, norm: Call) -> None:
    users, first = list(norm.node.users), norm.node.next
    weight = editor.add_constant(torch.eye(norm.out.shape[-1], dtype=norm.out.dtype), first)
    editor.reroute(norm.node, users, editor.add_call(aten.linear.default, (norm.node, weight), {}, first, norm.node))


def _is_linear(layer: Call) -> bool:
    """One with blocks of weights has become a convolution."""
    return layer.op is aten.linear.default or (
        layer.op is aten.conv2d.default and "blockwise_linear" in rules_of(layer.node)
    )


def _is_stream(space: Space) -> bool:
    is_linear = all(map(_is_linear, space.readers))
    has_8_bits = any(reader.precision.activation_bits == 8 for reader in space.readers)
    reads_tokens = any(call.target is READ_ROWS for call, _, _ in space.written)
    can_fold = all(norm.constant("weight") is not None and _layers_after(norm) for norm in space.norms)
    return is_linear and (has_8_bits or reads_tokens) and can_fold and bool(space.norms)


def _layers_after(call: Call) -> list[Node]:
    """The linear layers that read a norm, if nothing else does."""
    found = []
    for reader in call.consumers:
        if reader and _is_linear(reader):
            found.append(reader.node)
        elif reader and reader.op in _HAND_ON_A_SHIFT and (later := _layers_after(reader)):
            found += later
        else:
            return []
    return found


def _fold_weights(editor: Editor, norm: Call) -> None:
    gain, shift = norm.operand("weight"), norm.operands.get("bias")
    for layer in _layers_after(norm):
        x, weight, *bias = layer.all_input_nodes
        if shift is not None:
            total = data_of(editor, weight).flatten(1) @ data_of(editor, shift) + sum(
                data_of(editor, operand) for operand in bias
            )
            layer.args = x, weight, editor.add_constant(total, layer)
            editor.erase_unused(bias)
        change_channels(editor, layer, weight, 1, data_of(editor, gain).mul)
    for operand, fill in ((gain, 1), (shift, 0)):
        if operand is not None:
            replace_data(editor, norm.node, operand, torch.full_like(data_of(editor, operand), fill))


@functools.lru_cache(1)
def _rotation(size: int) -> Tensor:
    """Random among those that keep the vector of ones, and the same at every call."""
    bases = torch.randn(2, size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    bases[:, :, 0] = 1
    first, second = (basis * basis[0, 0].sign() for basis in torch.linalg.qr(bases).Q)
    return (first @ second.T).float()
