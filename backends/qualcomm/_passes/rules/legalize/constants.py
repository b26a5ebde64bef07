"""Values that depend on no input."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Editor, builtin, graph_rule
from ...engine.fold import fold
from ...internals import OpOverload
from ...ops import aten


@graph_rule
def fold_constants(editor: Editor) -> None:
    """Stock needs stored weights, and leaves computed masks and tables on the CPU. Evaluates them, up to a size limit.

    Before: x + tril(ones(n, n))
    After:  x + stored tensor
    """
    for constant in fold(editor, list(editor.graph.nodes), limited=True):
        editor.fired("fold_constants", constant)


@builtin(
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.empty_like,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
    aten.new_empty,
)
def filled_like(x: Tensor, *args: Any, op: OpOverload, out: Tensor) -> Tensor:
    """A tensor made like another depends only on its shape.

    Before: zeros_like(x)
    After:  full(x.shape, 0)
    """
    value = args[-1] if "full" in op.__name__ else int("ones" in op.__name__)
    return torch.full(out.shape, value, dtype=out.dtype)


@builtin(
    when=lambda call: (
        isinstance(call.out, Tensor) and not call.out.numel() and call.inputs and call.op.namespace == "aten"
    ),
    operands=lambda call: (),
)
def empty_result(*, out: Tensor) -> Tensor:
    """The HTP has no tensor without elements.

    Before: x[:0]
    After:  a stored empty tensor, which its readers drop
    """
    return torch.zeros(out.shape, dtype=out.dtype)
