"""The operators that rules aim for: the stock backend builds them, and its quantizer annotates them."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import torch

from ..errors import QnnPassesError
from .internals import OpOverload, OpOverloadPacket, aten_op, schema, tree_leaves
from .qdq import unquantized

aten = torch.ops.aten
Operators = OpOverload | OpOverloadPacket | Iterable["Operators"]


def overloads(*ops: Operators) -> frozenset[OpOverload]:
    """Returns the overloads of operators, packets and lists of them.

    A packet such as `aten.std` stands for its overloads that compute tensors and write to no argument.
    """
    found: set[OpOverload] = set()
    for op in ops:
        if isinstance(op, OpOverload):
            found.add(op)
        elif isinstance(op, OpOverloadPacket):
            found.update(overload for overload in op.op_overloads() if _is_functional(overload))
        elif isinstance(op, list | tuple | set | frozenset | dict):
            found.update(overloads(*op))
        else:
            raise QnnPassesError(f"{op!r} is not an operator. Name one from torch.ops, such as torch.ops.aten.elu.")
    return frozenset(found)


def _is_functional(op: OpOverload) -> bool:
    signature = schema(op)
    return not signature.is_mutable and any("Tensor" in str(returned.type) for returned in signature.returns)


@torch.library.custom_op("qnn_passes::divide_integers", mutates_args=())
def _divide_integers(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The HTP's exact int32 division, which stock does not reach. backend/builders.py builds it.

    It truncates, but floors if the divisor is a constant power of two. Its callers are right either way.
    """
    return torch.div(x, y, rounding_mode="trunc")


_divide_integers.register_fake(lambda x, y: x.new_empty(torch.broadcast_shapes(x.shape, y.shape)))
DIVIDE_INTEGERS = torch.ops.qnn_passes.divide_integers.default


@torch.library.custom_op("qnn_passes::convert", mutates_args=())
def _convert(x: torch.Tensor) -> torch.Tensor:
    """Marks a boundary between two precisions, which the Q and DQ nodes around it name. Stock erases a bare pair."""
    return x.clone()


_convert.register_fake(torch.empty_like)
_convert.register_autograd(lambda _, gradient: gradient)
CONVERT = torch.ops.qnn_passes.convert.default


@torch.library.custom_op("qnn_passes::rounded_rms_norm", mutates_args=())
def _rounded_rms_norm(x: torch.Tensor, shape: list[int], weight: torch.Tensor, eps: float) -> torch.Tensor:
    """A quantized RmsNorm with a bias of half a step, for which ATen's has no argument."""
    return torch.rms_norm(x, shape, weight, eps)


_rounded_rms_norm.register_fake(lambda x, *_: torch.empty_like(x))
ROUNDED_RMS_NORM = torch.ops.qnn_passes.rounded_rms_norm.default


@torch.library.custom_op("qnn_passes::unfold_rows", mutates_args=())
def _unfold_rows(image: torch.Tensor, length: int) -> torch.Tensor:
    """The first steps of a signal that lies in the rows of an image. It lives only between two phases of rules."""
    return image.flatten(2)[..., :length].clone()


_unfold_rows.register_fake(lambda image, length: image.new_empty(*image.shape[:2], length))
UNFOLD_ROWS = torch.ops.qnn_passes.unfold_rows.default
BARRIER = aten.maximum.default  # of a value with itself


def is_barrier(node: torch.fx.Node) -> bool:
    """Whether the node is a fusion barrier: the maximum of a value with itself."""
    return aten_op(node.target) is BARRIER and len(set(map(unquantized, node.all_input_nodes))) == 1


def for_any_strides(target: Any) -> Any:
    """Returns `reshape` for a view, which insists on the strides that it was traced with, and else the same target."""
    return aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target


COPIES = overloads(
    aten.clone, aten.alias, aten.detach, aten.contiguous, aten.lift_fresh_copy, aten.resolve_conj, aten.resolve_neg
)
READ_A_NUMBER = (aten.item.default, aten._local_scalar_dense.default)
CASTS = overloads(aten.to, aten.type_as, aten._to_copy)
RESHAPES = overloads(
    [op.default for op in (aten.reshape, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)],
    [aten.squeeze.dim, aten.squeeze.dims, aten.flatten.using_ints, aten.unflatten.int],
)
CLAMPS = overloads(aten.relu.default, aten.clamp.default, aten.hardtanh.default)
RESHAPES_AND_PERMUTES = RESHAPES | {aten.permute.default}
# The compiler changes their order with a layer or a slice.
MOVED_ACROSS = RESHAPES_AND_PERMUTES | CLAMPS
# The first argument is the data; any other tensor is an index.
MOVES = RESHAPES | overloads(
    [aten.permute.default, aten.slice.Tensor, aten.flip.default, aten.expand.default],
    [op.default for op in (aten.index_select, aten.gather)],
    [op.default for op in (aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle)],
    [op.default for op in (aten.reflection_pad1d, aten.reflection_pad2d, aten.pad)],
)
# Data movement from several tensors.
MERGES = overloads(aten.cat.default, aten.index_put.default, aten.scatter.src)
COMPARISONS = overloads([[op.Tensor, op.Scalar] for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)])
LOGIC = overloads(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor, aten.logical_not.default)
ARITHMETIC = overloads(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
EXTREMES = overloads(aten.maximum.default, aten.minimum.default)
ROUNDINGS = overloads(aten.floor.default, aten.ceil.default, aten.round.default)
FLOAT_FUNCTIONS = overloads(
    [op.default for op in (aten.atan, aten.cos, aten.exp, aten.log, aten.rsqrt, aten.sigmoid, aten.sin, aten.sqrt)],
    [op.default for op in (aten.elu, aten.gelu, aten.hardsigmoid, aten.hardswish, aten.leaky_relu, aten.silu)],
    aten.tanh.default,
)
POWERS = overloads(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
ELEMENTWISE = overloads(
    [COMPARISONS, LOGIC, ARITHMETIC, EXTREMES, ROUNDINGS, FLOAT_FUNCTIONS, POWERS, DIVIDE_INTEGERS, aten.where.self],
    [op.default for op in (aten.abs, aten.clamp, aten.hardtanh, aten.neg, aten.relu, aten.sign, aten._to_copy)],
)
REDUCTIONS = overloads(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
ARG_REDUCTIONS = overloads(aten.argmax.default, aten.argmin.default)
NORMS = overloads(aten.layer_norm.default, aten.rms_norm.default)  # over the last axes
SOFTMAXES = overloads(aten.softmax.int, aten.log_softmax.int)
CONVOLUTIONS = overloads(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
TRANSPOSED_CONVOLUTIONS = overloads(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
CONSTANT_PADS = {aten.pad.default, aten.constant_pad_nd.default}  # once the rules have taken the other modes
LAYERS = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {aten.linear.default}
PRODUCTS = overloads(aten.matmul.default, aten.mm.default, aten.bmm.default)
TAKE_STORED_WEIGHTS = LAYERS | {op.default for op in (aten.prelu, aten.group_norm, aten.layer_norm, aten.rms_norm)}
NATIVE = overloads(
    [MOVES, MERGES, ELEMENTWISE, REDUCTIONS, ARG_REDUCTIONS, SOFTMAXES, TAKE_STORED_WEIGHTS, PRODUCTS],
    [op.default for op in (aten.cumsum, aten.topk, aten.embedding, aten.grid_sampler)],
    [aten.avg_pool2d.default, aten.max_pool2d.default],
    [aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec],
    [aten.full.default, aten.arange, aten.scalar_tensor.default],
    [aten.rand, aten.randn, aten.rand_like, aten.randn_like],
)

LEAST_SCORE_SPAN = 0.5  # of a 16-bit softmax, whose kernel is wrong under about 0.2
MAX_RANK = 5
# At rank 5 the compiler refuses these, or accepts them and then fails, in fp16 or quantized.
STOP_AT_RANK_4 = overloads(
    [LOGIC, EXTREMES, ROUNDINGS, ARG_REDUCTIONS],
    [op.default for op in (aten.atan, aten.cos, aten.log, aten.sin, aten.sqrt, aten.tanh, aten.neg, aten.sign)],
    [op.default for op in (aten.elu, aten.gelu, aten.hardsigmoid, aten.hardswish, aten._to_copy)],
    [aten.log_softmax.int, *(op.default for op in (aten.cumsum, aten.layer_norm, aten.rms_norm, aten.group_norm))],
)


def rank_limit(op: object, tensors: Iterable[torch.Tensor] = ()) -> int:
    """Returns the greatest rank at which the HTP runs the operator on those tensors.

    Integers and booleans stop at rank 4 in every operator, as above it some crash the compiler.
    """
    return 4 if op in STOP_AT_RANK_4 or not all(tensor.is_floating_point() for tensor in tensors) else MAX_RANK


def is_float(value: object) -> TypeGuard[torch.Tensor]:
    """Whether the value is a tensor of floats."""
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def has_static_shape(value: object) -> TypeGuard[torch.Tensor]:
    """Whether the value is a tensor with no symbolic size."""
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)


def values_at(node: torch.fx.Node) -> list[Any]:
    """Returns the fake values of the node's results, and then those of its inputs."""
    return tree_leaves([source.meta.get("val") for source in (node, *node.all_input_nodes)])
