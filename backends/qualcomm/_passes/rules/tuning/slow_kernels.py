"""Operators whose 16-bit kernel costs many times the one in fp16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...engine import Call, Editor, builtin, graph_rule
from ...ops import EXTREMES, aten, is_float
from ...origin import is_kept_on_cpu
from ...qdq import has_encodings
from ..shapes import part

_TILE = 8
_WIDEST_SLOW_NORM = 64
_FEWEST_ROWS = 256  # of a norm, and
_FEWEST_TOKENS = 32  # of an extremum, that are worth the operators around them


def _is_narrow_in_16_bits(call: Call) -> bool:
    if call.symbolic or call.precision.activation_bits != 16 or len(call[1]) != 1:
        return False
    if call["weight"] is None or call["eps"] is None or not call.is_static("weight"):
        return False
    rows = call.x.shape[:-1].numel()
    return 1 < call.x.shape[-1] <= _WIDEST_SLOW_NORM and rows >= _FEWEST_ROWS and rows % _TILE == 0


@builtin(aten.rms_norm.default, when=_is_narrow_in_16_bits)
def rms_as_layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """An RmsNorm pays for each row. Beside its negative a row has a mean of zero, and LayerNorm gives the same.

    Before: rms_norm(x)
    After:  layer_norm(cat([x, -x], -1))[..., :width]
    """
    width = x.shape[-1]
    rows = x.reshape(1, _TILE, -1, width)
    both = aten.layer_norm(torch.cat([rows, -rows], -1), [2 * width], weight.repeat(2), None, eps)
    return part(both, -1, 0, width).reshape(x.shape)


def _compares_tokens(call: Call) -> bool:
    if call.symbolic or call.precision.activation_bits != 16 or not is_float(call.out) or is_kept_on_cpu(call.node):
        return False
    if call.out.dim() != 3 or any(value.shape != call.out.shape for value in call.inputs):
        return False
    return len(call.out) == 1 and call.out.shape[1] >= _FEWEST_TOKENS and call.out.shape[1] % _TILE == 0


@graph_rule
def extremum_in_rows(editor: Editor) -> None:
    """The compiler folds tokens into rows, except for `maximum` and `minimum`, which then take one value at a time.

    Before: maximum(a, b)
    After:  maximum(a.reshape(1, 8, -1, width), b.reshape(1, 8, -1, width)).reshape(a.shape)
    """
    for node in [] if has_encodings(editor.graph) else list(editor.graph.nodes):
        call = Call.of(node, editor) if node.target in EXTREMES else None
        if call and _compares_tokens(call):
            fold = aten.reshape.default, [1, _TILE, -1, call.out.shape[2]]
            rows = {source: editor.chain(source, [fold], node, node) for source in node.all_input_nodes}
            result = editor.add_call(node.target, tuple(rows[argument] for argument in node.args), {}, node, node)
            editor.fired("extremum_in_rows", node)
            editor.replace(node, editor.chain(result, [(aten.reshape.default, list(call.out.shape))], node, node))
