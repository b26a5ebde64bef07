"""Forward substitution, as gated delta networks write it: a thousand operators, on which the compiler spends minutes.

for i in range(1, n):
    a[..., i, :i] = a[..., i, :i] + (a[..., i, :i, None] * a[..., :i, :i]).sum(-2)
"""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...ops import aten
from ..algebra import bare, seen
from ..shapes import indices, scalar


def _step(call: Call, node: Any, op: Any) -> Call | None:
    found = call.call_of(bare(call, node))
    return found if found and found.op is op else None


def _window(call: Call, node: Any, matrix: Any) -> tuple[range | int, range] | None:
    """The row or rows and the columns of `matrix` that a value views."""
    if (node := bare(call, node)) is matrix:
        return range(size := call.value_of(matrix).shape[-1]), range(size)
    found = seen(call, node)
    if (
        not found
        or found.op not in (aten.slice.Tensor, aten.select.int)
        or not (inner := _window(call, found.operand(0), matrix))
    ):
        return None
    (rows, columns), axis = inner, found["dim"] % found.x.dim() - found.x.dim()
    key = found["index"] if found.op is aten.select.int else slice(found["start"], found["end"], found["step"])
    if axis == -2 and isinstance(rows, range):
        return rows[key], columns
    return (rows, columns[key]) if axis == -1 and isinstance(key, slice) else None


def _substitutes_row(call: Call, row: int) -> bool:
    matrix, known = bare(call, call.operand(0)), range(row)
    write = _step(call, call.operand(1), aten.slice_scatter.default)
    if call["dim"] % call.rank != call.rank - 2 or call["index"] != row or not write:
        return False
    if (
        _window(call, write.operand(0), matrix) != (row, range(call.x.shape[-1]))
        or write["dim"] % write.rank != write.rank - 1
    ):
        return False
    copy = _step(call, write.operand(1), aten.copy.default)
    add = _step(call, (copy or write).operand(1), aten.add.Tensor)
    total = add and add["alpha"] == 1 and _step(call, add.operand(1), aten.sum.dim_IntList)
    product = total and _step(call, total.operand(0), aten.mul.Tensor)
    column = product and _step(call, product.operand(0), aten.unsqueeze.default)
    if not (add and total and product and column):
        return False
    return (
        range(call.x.shape[-1])[write["start"] : write["end"] : write["step"]] == known
        and total["dim"] in ([-2], [call.rank - 2])
        and column["dim"] in (-1, call.rank - 1)
        and _window(call, add.operand(0), matrix) == _window(call, column.operand(0), matrix) == (row, known)
        and _window(call, product.operand(1), matrix) == (known, known)
    )


def _is_strictly_lower(call: Call | None) -> bool:
    if (
        call is not None
        and call.op is aten.masked_fill.Scalar
        and call[2] == 0
        and (mask := call.constant(1)) is not None
    ):
        return not (~mask).expand(call.out.shape).triu().any()
    if call is not None and call.op is aten.neg.default:
        return _is_strictly_lower(call.producer())
    return call is not None and call.op is aten.tril.default and call[1] < 0


def _substituted(call: Call) -> tuple[Any] | None:
    if call.rank < 2 or not 8 <= call.x.shape[-1] == call.x.shape[-2] or not call.x.is_floating_point():
        return None
    step: Call | None = call
    for row in range(call.x.shape[-1] - 1, 0, -1):
        if (
            not step
            or step.op is not aten.select_scatter.default
            or not seen(call, step.node)
            or not _substitutes_row(step, row)
        ):
            return None
        step = step.producer()
    return (step.node,) if step and _is_strictly_lower(step) else None


@builtin(aten.select_scatter.default, when=_substituted, operands=_substituted)
def forward_substitution(lower: Tensor) -> Tensor:
    """The loop gives `inverse(I - A) - I`. Blocks of twice the size take two products each, in log n steps.

    Before: the loop over the n rows of A
    After:  inverse = inverse + inverse @ corners of A @ inverse, for blocks of 2, 4, 8 ...
    """
    size = lower.shape[-1]
    rows, columns, eye = indices(size)[:, None], indices(size), torch.eye(size, dtype=lower.dtype)

    def corners(half: int) -> Tensor:
        return torch.where((rows // half == columns // half + 1) & (rows // half % 2 == 1), lower, scalar(0, lower))

    inverse = eye + corners(1)
    for level in range(1, (size - 1).bit_length()):
        inverse = inverse + inverse @ corners(1 << level) @ inverse
    return inverse - eye
