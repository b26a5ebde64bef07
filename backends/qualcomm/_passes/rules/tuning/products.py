"""Work around a matrix product that it can do for free."""

import math
from typing import Any

from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import RESHAPES, RESHAPES_AND_PERMUTES, aten
from ..checks import repeats_blocks

_DEPTH = 3  # moves between a layer and its scale
_CACHED = 4  # keys for each query, beyond which copying them costs more than folding the queries
_SAFE = 2.0**-6  # smaller factors would push weights under fp16's normal numbers


def _scaled_layer(call: Call) -> tuple[Any, ...] | None:
    """The layer's operands, the factor, and the moves in between."""
    for index in (0, 1) if call.op is aten.mul.Tensor else (0,):
        other, step, moves = call.operand(1 - index), call.producer(index), list[Any]()
        factor = call.number(other)
        passed = RESHAPES_AND_PERMUTES if factor else {aten.permute.default}
        while step and step.op in passed and step.has_one_consumer and len(moves) < _DEPTH:
            moves.insert(
                0,
                (step.op, step[1]) if step.op is aten.permute.default else (aten.reshape.default, list(step.out.shape)),
            )
            step = step.producer()
        if not (
            step and step.op is aten.linear.default and step.has_one_consumer and call[index].shape == call.out.shape
        ):
            continue
        data = call.data_of(other)
        if (
            step.constant(1) is None
            or not step.is_static(2)
            or len(step.operand(1).users) > 1
            or step.precision != call.precision
        ):
            continue
        if not factor and (data is None or not _is_by_feature(data, call.out.dim(), moves)):
            continue
        sizes = [abs(factor)] if factor else [float(extreme) for extreme in data.detach().abs().aminmax()]  # type: ignore[union-attr]
        if (
            call.out.dtype == step.out.dtype
            and (call.quantized or _SAFE <= min(sizes) <= max(sizes) <= 1 / _SAFE)
            and min(sizes)
        ):
            return *step.operands.values(), factor or other, moves
    return None


def _is_by_feature(factor: Tensor, rank: int, permutes: list[Any]) -> bool:
    axis = rank - 1
    for _, order in permutes:
        axis = [axis % rank for axis in order].index(axis)
    return factor.numel() == (factor.shape[axis - rank] if factor.dim() >= rank - axis else 1)


@builtin(aten.mul.Tensor, aten.div.Tensor, when=_scaled_layer, operands=_scaled_layer)
def scale_into_linear(x: Tensor, weight: Tensor, bias: Any, factor: Any, moves: list[Any], *, op: OpOverload) -> Tensor:
    """A constant factor after a linear layer, as attention's scale or a layer scale, goes into its weights.

    Before: linear(x, weight, bias) * factor
    After:  linear(x, weight * factor, bias * factor)
    """
    factor = factor.reshape(-1) if isinstance(factor, Tensor) else factor
    x = aten.linear(x, op(weight.t(), factor).t(), *([] if bias is None else [op(bias, factor)]))
    for move, argument in moves:
        x = move(x, argument)
    return x


def _shared_heads(call: Call) -> tuple[Any, ...] | None:
    """The queries, the keys or values before each head was repeated, and whether they are transposed."""
    if call.x.dim() != 4 or call[1].dim() != 4 or call.x.shape[:2] != call[1].shape[:2]:
        return None
    swap = call.producer(1, [aten.permute.default])
    if swap and [axis % 4 for axis in swap[1]] != [0, 1, 3, 2]:
        return None
    joined = swap.producer(0, RESHAPES) if swap else call.producer(1, RESHAPES)
    spread = joined and joined.producer(0, [aten.expand.default])
    if not joined or not spread or not spread.x.numel():
        return None
    (batch, heads, *rest), group = joined.out.shape, spread.out.numel() // spread.x.numel()
    if not repeats_blocks(spread, math.prod(rest)) or heads % group:
        return None
    operands = call.operand(0), spread.operand(0), [batch, heads // group, *rest], bool(swap)
    return operands if call.pays("grouped_queries", rest[0] > _CACHED * call.x.shape[2]) else None


@builtin(aten.matmul.default, when=_shared_heads, operands=_shared_heads)
def grouped_queries(x: Tensor, shared: Tensor, shape: list[int], is_transposed: bool, *, out: Tensor) -> Tensor:
    """Heads that share their keys and values become rows of one product, so that the cache is not copied for each.

    Before: queries @ repeat_kv(keys).mT
    After:  (queries.reshape(batch, kv_heads, -1, width) @ keys.mT).reshape(...)
    """
    shared = shared.reshape(shape)
    return (x.reshape(*shape[:2], -1, x.shape[3]) @ (shared.transpose(2, 3) if is_transposed else shared)).reshape(
        out.shape
    )
