"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..internals import OpOverload
from ..ops import RESHAPES, aten
from ..rule import builtin
from ..shapes import at_rank


@builtin(
    aten.linear.default,
    when=lambda call: (
        not call.is_static(1)
        or not call.is_static(2)
        or call[1].dim() != 2
        or (call[2] is not None and call[2].shape != call[1].shape[:1])
    ),
)
def computed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """FullyConnected needs a stored matrix and a stored vector."""
    product = x @ weight.t()
    return product if bias is None else product + bias


@builtin(
    aten.linear.default,
    when=lambda call: not 2 <= call.rank <= 4 or (len(call.node.args) > 2 and call[2] is None),
    tidy=True,
)
def linear_on_rows(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: Tensor) -> Tensor:
    """Gives FullyConnected a matrix of rows."""
    return aten.linear(x.reshape(-1, x.shape[-1]), weight, *([] if bias is None else [bias])).reshape(out.shape)


@builtin(aten.addmm.default, aten.addmv, aten.baddbmm.default, aten.addbmm)
def product_plus(
    term: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1, *, op: OpOverload
) -> Tensor:
    """The HTP has no product with an added term."""
    if op is aten.addbmm.default:
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    product = left @ right if alpha == 1 else left @ right * alpha
    return product if beta == 0 else product + (term if beta == 1 else term * beta)


@builtin(
    [aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default],
    when=lambda call: call.x.shape[-1] == 1 and min(call.x.dim(), call[1].dim()) >= 2,
)
def product_over_one_value(left: Tensor, right: Tensor, bias: Tensor | None = None, *, op: OpOverload) -> Tensor:
    """The compiler fails on some products with nothing to sum: multiplies by broadcasting."""
    product = left * (right.t() if op is aten.linear.default else right)
    return product if bias is None else product + bias


def _resembles_hadamard(call: Call) -> bool:
    weight = call.constant(1) if call.quantized and call.get("bias") is None else None
    if weight is None or weight.dim() < 2 or weight.numel() != len(weight) ** 2 or len(weight) != weight.shape[1]:
        return False
    return bool(weight.abs().max() - weight.abs().min() <= 2e-4)


@builtin(aten.linear.default, aten.matmul.default, aten.conv2d.default, when=_resembles_hadamard)
def hadamard_weight(x: Tensor, weight: Tensor, bias: None = None, *args: Any, op: OpOverload) -> Tensor:
    """Stock's quantizer makes a Haar or Hadamard matrix an operator that is refused or wrong. A bias stops it."""
    zeros = torch.zeros(len(weight), dtype=x.dtype)
    return aten.linear(x, weight.t(), zeros) if op is aten.matmul.default else op(x, weight, zeros, *args)


def _is_irregular(call: Call) -> bool:
    left, right = call[0], call[1]
    return (
        min(left.dim(), right.dim()) < 2 or call.rank > 4 or (right.dim() > 2 and left.shape[:-2] != right.shape[:-2])
    )


@builtin(aten.matmul, aten.mv, aten.dot, aten.vdot, when=_is_irregular)
def matmul_of_matrices(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    """MatMul takes neither vectors, nor high ranks, nor every broadcast."""
    right = right.unsqueeze(-1) if right.dim() == 1 else right
    if math.prod(right.shape[:-2]) == 1:
        return (left.reshape(-1, left.shape[-1]) @ right.reshape(right.shape[-2:])).reshape(out.shape)
    left = at_rank(left, max(left.dim(), 2))
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (each.expand(*batch, -1, -1).reshape(-1, *each.shape[-2:]) for each in (left, right))
    return (left @ right).reshape(out.shape)


def _only_reshapes(call: Call | None) -> bool:
    if call is not None and call.op is aten.permute.default:
        moved = [axis % call.rank for axis in call[1] if call.x.shape[axis] > 1]
        return moved == sorted(moved)
    return call is not None and call.op in RESHAPES


def _shapes_before(call: Call | None) -> list[Sequence[int]]:
    return [call.x.shape, *_shapes_before(call.producer())] if call and _only_reshapes(call) else []


def _shapes_after(call: Call) -> list[Sequence[int]]:
    reshapes = [each for each in call.consumers if each and _only_reshapes(each)]
    return [shape for each in reshapes for shape in (each.out.shape, *_shapes_after(each))]


def _may_lose_its_reshapes(call: Call) -> bool:
    """Whether the rows are cut anew, from a tensor with the same batch as a reshaped result."""
    if call.quantized or not call.out.is_floating_point() or not call.out.dim():
        return False
    rows = call.out.shape[:-1].numel()
    results = [each for each in (call.out.shape, *_shapes_after(call)) if math.prod(each[-2:-1]) != rows]
    batches = {math.prod(each[:-2]) for each in results}
    sources = _shapes_before(call.producer())
    return any(each[-1:] != call.x.shape[-1:] and math.prod(each[:-2]) in batches for each in sources)


@builtin(
    aten.linear.default,
    aten.matmul.default,
    aten.mm.default,
    aten.bmm.default,
    when=_may_lose_its_reshapes,
    stage="late",
)
def product_between_reshapes(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """In fp16 the compiler drops the reshapes around a product even if they change its rows: puts a `* 1` there."""
    return op(x * 1.0, *(each for each in args if each is not None))


def _is_cut_into_a_volume(call: Call) -> bool:
    shapes = [] if call.quantized or not call.out.is_floating_point() else _shapes_after(call)
    return any(len(each) >= 5 and each[-1:] != call.out.shape[-1:] for each in shapes)


@builtin(aten.matmul.default, aten.mm.default, aten.bmm.default, when=_is_cut_into_a_volume, stage="late")
def product_before_rank_5(left: Tensor, right: Tensor, *, op: OpOverload) -> Tensor:
    """In fp16 a reshape to rank 5 that cuts the rows of a product can give garbage: puts a `* 1` before it."""
    return op(left, right) * 1.0


@builtin(aten.bilinear)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None, *, out: Tensor) -> Tensor:
    """PyTorch's decomposition ends in an operator with no kernel."""
    outputs, _, width = weight.shape
    mixed = aten.linear(left.reshape(-1, left.shape[-1]), weight.transpose(1, 2).flatten(0, 1)).reshape(
        -1, outputs, width
    )
    result = (mixed * right.reshape(-1, 1, width)).sum(2)
    return (result if bias is None else result + bias).reshape(out.shape)


@builtin(aten.linalg_cross, aten.cross)
def cross(left: Tensor, right: Tensor, dim: int | None = -1, *, out: Tensor) -> Tensor:
    """PyTorch's decomposition indexes in a way that stock builds wrongly."""
    dim = list(out.shape).index(3) if dim is None else dim
    return left.roll(-1, dim) * right.roll(1, dim) - left.roll(1, dim) * right.roll(-1, dim)
