"""Matrix products."""

from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import aten
from ...precision import INT16
from ..shapes import EXPANSION_LIMIT, barrier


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
    """FullyConnected needs a stored matrix and a stored vector.

    Before: linear(x, weight, bias)
    After:  x @ weight.T + bias
    """
    product = x @ weight.t()
    return product if bias is None else product + bias


@builtin(aten.addmm.default, aten.addmv, aten.baddbmm.default, aten.addbmm)
def product_plus(
    term: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1, *, op: OpOverload
) -> Tensor:
    """The HTP has no product with an added term.

    Before: addmm(term, left, right)
    After:  left @ right + term
    """
    if op is aten.addbmm.default:
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    product = left @ right if alpha == 1 else left @ right * alpha
    return product if beta == 0 else product + (term if beta == 1 else term * beta)


def _squares_in_two_widths(call: Call) -> bool:
    is_narrowed = call.precision.is_among(INT16) and not call.hardware.has_16_bit_weights
    return is_narrowed and call.operand(0) is call.operand(1)


@builtin(aten.matmul.default, aten.bmm.default, aten.mm.default, when=_squares_in_two_widths)
def matrix_square(left: Tensor, right: Tensor) -> Tensor:
    """Before v73 the second operand has 8 bits, so it needs a tensor of its own.

    Before: x @ x
    After:  x @ barrier(x)
    """
    return left @ barrier(right)


_MANY_MATRICES = 1024
_SMALL_PRODUCT = 512  # multiplications


def _has_many_small_matrices(call: Call) -> bool:
    if min(call.x.dim(), call[1].dim()) < 3:
        return False
    count, terms = call.out.shape[:-2].numel(), call.out.numel() * call.x.shape[-1]
    is_batched = min(value.shape[:-2].numel() for value in call.inputs) > 1
    return is_batched and count > _MANY_MATRICES and terms <= min(count * _SMALL_PRODUCT, EXPANSION_LIMIT)


@builtin(aten.matmul.default, aten.bmm.default, when=_has_many_small_matrices)
def many_small_products(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    """The compiler makes a MatMul for each, in a time that grows with their square: multiplies and sums, with the batch
    as the last axis.

    Before: left @ right
    After:  (left[..., None] * right[..., None, :, :]).sum(-2), with the batch last
    """
    rows, columns = (operand.expand(*out.shape[:-2], -1, -1).flatten(0, -3) for operand in (left, right))
    terms = rows.permute(1, 2, 0)[:, :, None] * columns.permute(1, 2, 0)[None]
    return terms.sum(1).permute(2, 0, 1).reshape(out.shape)


@builtin(aten.bilinear)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None, *, out: Tensor) -> Tensor:
    """PyTorch's decomposition ends in an operator with no kernel.

    Before: bilinear(left, right, weight)
    After:  (linear(left, weight) * right).sum(-1)
    """
    outputs, _, width = weight.shape
    mixed = aten.linear(left.reshape(-1, left.shape[-1]), weight.transpose(1, 2).flatten(0, 1)).reshape(
        -1, outputs, width
    )
    result = (mixed * right.reshape(-1, 1, width)).sum(2)
    return (result if bias is None else result + bias).reshape(out.shape)


@builtin(aten.linalg_cross, aten.cross)
def cross(left: Tensor, right: Tensor, dim: int | None = -1, *, out: Tensor) -> Tensor:
    """PyTorch's decomposition indexes in a way that stock builds wrongly.

    Before: cross(a, b)
    After:  a.roll(-1) * b.roll(1) - a.roll(1) * b.roll(-1)
    """
    dim = list(out.shape).index(3) if dim is None else dim
    return left.roll(-1, dim) * right.roll(1, dim) - left.roll(1, dim) * right.roll(-1, dim)
