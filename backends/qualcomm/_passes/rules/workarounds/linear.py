"""Faults of matrix products."""

import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import MOVED_ACROSS, PRODUCTS, RESHAPES, aten
from ...precision import A16W8, FP16, INT16, QUANTIZED
from ...qdq import is_dequantize
from ..checks import as_given, behind, shapes_after, shapes_before
from ..shapes import barrier, pad_axis, part


@fault(
    "The compiler hangs on a product with nothing to sum",
    "x = randn(1, 1); nn.Linear(1, 8)(x)",
    QUANTIZED + FP16,
)
@builtin(
    [aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default],
    when=lambda call: call.x.shape[-1] == 1 and call[1].dim() >= 2,
)
def product_over_one_value(
    left: Tensor, right: Tensor, bias: Tensor | None = None, *, op: OpOverload, out: Tensor
) -> Tensor:
    """The compiler fails on some products with nothing to sum: multiplies by broadcasting.

    Before: linear(x, weight), with one input feature
    After:  x * weight.T
    """
    product = left * (right.t() if op is aten.linear.default else right)
    return (product if bias is None else product + bias).reshape(out.shape)


def _resembles_hadamard(call: Call) -> bool:
    weight = call.constant(1) if call.get("bias") is None and not is_dequantize(call.operand(1)) else None
    if weight is None or weight.dim() < 2 or weight.numel() != len(weight) ** 2 or len(weight) != weight.shape[1]:
        return False
    return all(rows.abs().max() - rows.abs().min() <= 2e-4 for rows in (weight[0], weight))  # one row is quick


@fault(
    "A Haar or Hadamard matrix as a weight with no bias is wrong or refused",
    "x = randn(4, 2); x @ tensor([[1.0, 1], [1, -1]])",
    (*QUANTIZED, "fp16a8w"),
)
@builtin(aten.linear.default, aten.matmul.default, aten.conv2d.default, when=_resembles_hadamard)
def hadamard_weight(x: Tensor, weight: Tensor, bias: None = None, *args: Any, op: OpOverload) -> Tensor:
    """Stock's quantizer makes a Haar or Hadamard matrix an operator that is refused or wrong. A bias stops it.

    Before: linear(x, weight)
    After:  linear(x, weight, zeros)
    """
    zeros = torch.zeros(len(weight), dtype=x.dtype)
    return aten.linear(x, weight.t(), zeros) if op is aten.matmul.default else op(x, weight, zeros, *args)


def _may_lose_its_reshapes(call: Call) -> bool:
    """Whether the rows are cut anew, from a tensor with the same batch or the same planes as a reshaped result."""
    if not call.out.is_floating_point() or not call.out.dim():
        return False
    rows = call.out.shape[:-1].numel()
    results = [shape for shape in (call.out.shape, *shapes_after(call)) if math.prod(shape[-2:-1]) != rows]
    batches = {math.prod(result[:-2]) for result in results}
    planes = {tuple(result[1:-1]) for result in results if len(result) > 3}
    sources = shapes_before(call.producer())
    is_squeezed = any(len(source) == 5 and 1 in source[2:4] for source in sources) and 4 in map(len, results)
    recut = [source for source in sources if source[-1:] != call.x.shape[-1:]]
    is_cut = any(math.prod(shape[:-2]) in batches or tuple(shape[1:-1]) in planes for shape in recut)
    return is_cut or (is_squeezed and call.op is not aten.linear.default)


@fault(
    "The reshapes around a matrix product are dropped, even if they change its rows",
    "x = randn(2, 6, 4); y = randn(6, 5); (x.tanh().reshape(8, 6) @ y).reshape(2, 4, 5)",
    FP16,
)
@fault(
    "The compiler fails on the same around a linear layer",
    "x = randn(2, 3, 24); nn.Linear(6, 5)(x.tanh().reshape(2, 3, 4, 6)).flatten(2)",
    FP16,
)
@fault(
    "A linear layer reads the wrong rows if a reshape trades their width for the batch",
    "x = randn(4, 16, 2, 32); nn.Linear(64, 8)(x.sin().reshape(2, 16, 2, 64))",
    FP16,
)
@fault(
    "The compiler fails on a product that takes rank 5 to rank 4",
    "x = randn(2, 4, 1, 8, 32); (x.reshape(64, 32) @ randn(32, 6)).reshape(2, 4, 8, 6)",
    FP16,
)
@builtin(aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default, when=_may_lose_its_reshapes)
def product_between_reshapes(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """In fp16 the compiler drops the reshapes around a product even if they change its rows: puts a barrier there.

    Before: (x.reshape(a) @ y).reshape(b)
    After:  (barrier(x.reshape(a)) @ y).reshape(b)
    """
    return op(barrier(x), *(argument for argument in args if argument is not None))


def _becomes_a_cube(call: Call) -> bool:
    shapes = shapes_after(call) if call.out.is_floating_point() else []
    is_volume = any(len(shape) == 5 and 1 < shape[-1] in shape[1:-1] for shape in shapes)
    return is_volume or any(len(shape) == 4 and 1 < shape[0] == shape[1] == shape[2] for shape in shapes)


def _is_cut_into_a_volume(call: Call) -> bool:
    shapes = shapes_after(call, past=[aten.pad.default]) if call.out.is_floating_point() else []
    volumes = [shape for shape in shapes if len(shape) >= 5]
    is_cut = any(shape[-1:] != call.out.shape[-1:] or shape[-2:] == (1, 1) for shape in volumes)
    return is_cut or (bool(volumes) and _becomes_a_cube(call))


@fault(
    "A matrix product reshaped to rank 5 is garbage", "x = randn(4, 3); (x @ randn(3, 6)).reshape(1, 1, 4, 6, 1)", FP16
)
@fault(
    "The compiler fails on it if its width equals another of those sizes",
    "x = randn(1, 3, 5, 7, 8); x @ randn(8, 7)",
    FP16,
)
@fault("The same if its last two sizes are 1", "x = randn(1, 4, 8, 1, 12); x @ randn(12, 1)", FP16)
@builtin(aten.matmul.default, aten.mm.default, aten.bmm.default, when=_is_cut_into_a_volume)
def product_before_rank_5(left: Tensor, right: Tensor, *, op: OpOverload) -> Tensor:
    """In fp16 a reshape to rank 5 that cuts the rows of a product can give garbage: puts a barrier before it.

    Before: (x @ y).reshape(rank 5)
    After:  barrier(x @ y).reshape(rank 5)
    """
    return barrier(op(left, right))


@fault(
    "A linear layer that is reshaped to rank 5 is transposed if its width equals another of those sizes",
    "x = randn(1, 4, 5, 5, 7); nn.Linear(7, 5)(x)",
    QUANTIZED + FP16,
)
@fault(
    "The compiler fails on one that is split into as many heads as it has tokens and sequences",
    "x = randn(2, 2, 8); nn.Linear(8, 32)(x.sin()).view(2, 2, 2, 16)",
    FP16,
)
@builtin(aten.linear.default, when=_becomes_a_cube, operands=lambda call: call.node.args)
def linear_before_rank_5(*args: Tensor) -> Tensor:
    """The compiler takes the reshape for a change of layout: puts a barrier before it.

    Before: linear(x).reshape(rank 5)
    After:  barrier(linear(x)).reshape(rank 5)
    """
    return barrier(aten.linear(*args))


_ROW_TILE = 32


def _has_few_rows(call: Call) -> bool:
    if min(call.x.dim(), call[1].dim()) < 2 or not call.out.is_floating_point():
        return False
    *batch, rows, columns = call.out.shape
    return math.prod(batch) > 1 and rows < _ROW_TILE < columns


@fault(
    "A batch of products with under 32 rows and over 32 columns, as in a step of attention, is right only in the first",
    "x = randn(1, 4, 1, 16); v = randn(1, 4, 16, 64); x.softmax(-1) @ v",
    INT16,
    (69,),
)
@builtin(aten.matmul.default, aten.bmm.default, when=_has_few_rows)
def product_of_few_rows(left: Tensor, right: Tensor, *, op: OpOverload) -> Tensor:
    """Fills up a tile of rows, and drops them from the result.

    Before: left @ right
    After:  (barrier(left padded to 32 rows) @ right)[..., :rows, :]
    """
    rows = left.shape[-2]
    return part(op(barrier(pad_axis(left, -2, 0, _ROW_TILE - rows)), right), -2, 0, rows)


def _multiplies_planes(call: Call) -> bool:
    return call.x.dim() == 4 and call.x.shape[1] == 1 < len(call.x) and call[1].dim() == 2


@fault(
    "A batch of images of one channel times a matrix is wrong after a convolution",
    "x = randn(2, 8, 13, 32); nn.Conv2d(8, 1, 3, 1, 1)(x) @ randn(32, 8)",
    QUANTIZED,
)
@builtin(aten.matmul.default, when=_multiplies_planes)
def product_of_planes(left: Tensor, right: Tensor) -> Tensor:
    """The compiler loses the change of layout, which is only a reshape: multiplies at rank 3.

    Before: planes @ matrix
    After:  (planes.flatten(0, 1) @ matrix).unsqueeze(1)
    """
    return (left.flatten(0, 1) @ right).unsqueeze(1)


def _has_rows_as_long_as_the_batch(call: Call) -> bool:
    is_square = call.x.dim() == 4 and call.x.shape[2] == 1 < len(call.x) == call.x.shape[3]
    return is_square and bool(shapes_before(call.producer()))


@fault(
    "A product of single rows that were reshaped is wrong if they are as long as the batch",
    "x = randn(4, 16, 4); x.sin()[:, :, None] @ randn(4, 8)",
    QUANTIZED,
)
@builtin(aten.matmul.default, when=_has_rows_as_long_as_the_batch)
def product_of_square_batch(left: Tensor, right: Tensor) -> Tensor:
    """The compiler takes the reshape for a change of layout: puts a barrier after it.

    Before: x[:, :, None] @ y
    After:  barrier(x[:, :, None]) @ y
    """
    return barrier(left) @ right


def _has_square_of_tokens(call: Call) -> bool:
    is_square = call.x.dim() == 3 and call.x.shape[0] == call.x.shape[1] > 1
    return is_square and bool(call.producer(0, RESHAPES)) and call.precision != A16W8


def _merges_no_heads(call: Call) -> bool:
    """Nor windows. There the barrier would be a third of the time of Swin V2."""
    move = behind(call.producer(), RESHAPES)
    return move is None or move.op is not aten.permute.default or move[1] != [0, 2, 1, 3]


@fault(
    "After heads were joined, a 4-bit linear layer skips sequences if there are as many as tokens",
    "x = randn(20, 6, 20, 16); F.linear(x.transpose(1, 2).flatten(2), torch.eye(96)[::3])",
    ("16a4w",),
    when=lambda call: len(call.x) > 16,
)
@fault(
    "The compiler fails on such a layer after a 1-D convolution, if its tokens are then joined",
    "x = randn(2, 2, 48); nn.Linear(48, 16)(nn.Conv1d(2, 2, 1)(x)).view(2, 1, 32)",
    FP16,
    when=_merges_no_heads,
)
@builtin(aten.linear.default, when=_has_square_of_tokens, operands=as_given)
def linear_of_square_batch(x: Tensor, *args: Tensor) -> Tensor:
    """The compiler takes the reshape for a change of layout: puts a barrier after it.

    Before: linear(x.reshape(n, n, -1))
    After:  linear(barrier(x.reshape(n, n, -1)))
    """
    return aten.linear(barrier(x), *args)


def _makes_one_head(call: Call) -> bool:
    has_one_head = any(len(shape) == 4 and shape[2] == 1 < shape[1] for shape in shapes_after(call))
    return has_one_head and call.precision != A16W8


def _splits_the_batch(call: Call) -> bool:
    return any(
        len(shape) == 4 and min(shape[:2]) > 1 and shape[2:] == call.out.shape[1:] for shape in shapes_after(call)
    )


def _trades_features_for_batch(call: Call) -> bool:
    """The compiler sees every value at rank 4, and then this reshape changes only the first and the last axis."""
    *rows, features = (1, 1, 1, *call.out.shape)[-3:]
    shapes = ((1, 1, 1, *shape)[-3:] for shape in shapes_after(call))
    return any(list(shape[:2]) == rows and shape[2] < features for shape in shapes)


@fault(
    "A 4-bit linear layer can be wrong if its result is taken for one head, as in multi-query attention",
    "x = randn(1, 4, 37, 32); F.linear(F.pixel_shuffle(x, 2), torch.eye(64)[:16]).view(1, -1, 1, 16).sin()",
    ("16a4w",),
    when=_makes_one_head,
)
@fault(
    "The same if its batch is split in two axes, as into clips and frames",
    "x = randn(4, 16, 64); F.linear(F.linear(x, torch.eye(64)).tanh(), torch.eye(64)).view(2, 2, 16, 64)",
    ("16a4w",),
    when=_splits_the_batch,
)
@fault(
    "The same with 8-bit weights",
    "x = randn(4, 49, 64); nn.Linear(64, 64)(nn.Linear(64, 64)(x).tanh()).unflatten(0, (2, 2))",
    INT16,
    (69,),
    when=_splits_the_batch,
)
@fault(
    "The compiler fails if the features are split into as many heads as the batch has, for one token",
    "x = randn(2, 1, 64); z = randn(2, 2, 32, 8); nn.Linear(64, 64)(x).view(2, 2, 1, 32) @ z",
    FP16,
    when=_trades_features_for_batch,
)
@builtin(aten.linear.default, operands=as_given)
def linear_before_one_head(*args: Tensor) -> Tensor:
    """The compiler moves the reshape before the layer, and loses the layout: puts a barrier between them.

    Before: linear(x).view(batch, -1, 1, width)
    After:  barrier(linear(x)).view(batch, -1, 1, width)
    """
    return barrier(aten.linear(*args))


def _reads_cropped_rows(call: Call) -> bool:
    cut = behind(call.producer(), MOVED_ACROSS)
    if cut is None or cut.op is not aten.slice.Tensor:
        return False
    return bool(cut["start"]) or _reads_cropped_rows(cut)


@fault(
    "A 4-bit linear layer reads the wrong rows of a slice, as of the last token or of all but the first",
    "x = randn(1, 32, 128); F.linear(x.sin()[:, 1:], torch.eye(128)[::2])",
    ("16a4w",),
)
@builtin(aten.linear.default, when=_reads_cropped_rows, operands=as_given)
def linear_after_crop(x: Tensor, *args: Tensor) -> Tensor:
    """That kernel loses the offset of the slice: puts a barrier between them.

    Before: linear(x[:, 1:])
    After:  linear(barrier(x[:, 1:]))
    """
    return aten.linear(barrier(x), *args)


def _merges_many_rows(call: Call) -> bool:
    """Into a batch, and from an axis that holds more than one token's heads."""
    width, sources = call.x.shape[-1], shapes_before(call.producer())
    if call.x.shape[:-2].numel() == 1 or not sources or len(source := sources[-1]) < 2:
        return False
    return math.prod(source[:-1]) > 1024 and source[-1] < width < source[-2] * source[-1]


@fault(
    "A linear layer on a batch is wrong if it joins over 1,024 rows of a sum or a product, as in Qwen3.5's gated norm",
    "x = randn(1248, 16); nn.Linear(512, 32)((x * x.sin()).reshape(3, 13, 512))",
    FP16,
)
@builtin(aten.linear.default, when=_merges_many_rows, operands=as_given)
def linear_of_joined_rows(x: Tensor, *args: Tensor, out: Tensor) -> Tensor:
    """The compiler refolds those rows, and loses that in the reshape: copies them into one matrix.

    Before: linear(x.reshape(batch, tokens, width))
    After:  linear(barrier(x.reshape(-1, width))).reshape(batch, tokens, -1)
    """
    return aten.linear(barrier(x.flatten(0, -2)), *args).reshape(out.shape)


def _concatenates_a_shifted_product(call: Call) -> bool:
    for stored, other in ((0, 1), (1, 0)):
        is_broadcast = (
            call.is_static(stored) and 1 < getattr(call[stored], "shape", torch.Size()).numel() < call.out.numel()
        )
        if is_broadcast and call.producer(other, PRODUCTS):
            return any(user and user.op is aten.cat.default for user in call.consumers)
    return False


@fault(
    "A `cat` of two products is wrong if a stored tensor is broadcast over the second, as a mask is over heads",
    "x = randn(1, 2, 16, 8); y = randn(1, 2, 8, 64); z = randn(1, 2, 8, 8); "
    "torch.cat([x @ y, x @ z + randn(16, 8)], 3)",
    QUANTIZED,
)
@builtin(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, when=_concatenates_a_shifted_product)
def shifted_product_before_cat(x: Tensor, y: Tensor, *, op: OpOverload) -> Tensor:
    """Puts a barrier before the `cat`.

    Before: cat([x @ y, x @ z + mask])
    After:  cat([x @ y, barrier(x @ z + mask)])
    """
    return barrier(op(x, y))
