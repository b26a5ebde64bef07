"""Operands of types, or of sizes, that the HTP does not compute with."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload, tree_leaves, tree_map_only
from ...ops import ARITHMETIC, CASTS, COMPARISONS, COPIES, EXTREMES, FLOAT_FUNCTIONS, POWERS, ROUNDINGS, aten
from ..checks import first_operand, is_integer
from ..shapes import FP16_MAX, FP16_TINY, indicator


def number_kind(value: Any) -> int:
    """Returns 0 for bool, 1 for integers and 2 for floats."""
    if isinstance(value, Tensor):
        return 2 if value.is_floating_point() else int(value.dtype != torch.bool)
    return 2 if isinstance(value, float) else int(not isinstance(value, bool))


def casts_between(source: int, target: int) -> Any:
    """Makes a check for a cast from one `number_kind` to another."""
    return lambda call: (number_kind(call.x), number_kind(call.out)) == (source, target) and not call.x.is_complex()


@builtin(aten._to_copy, when=lambda call: call.quantized and casts_between(0, 2)(call))
def cast_from_bool(x: Tensor, *, out: Tensor) -> Tensor:
    """The HTP has no cast from bool to a quantized type.

    Before: mask.float()
    After:  where(mask, 1.0, 0.0)
    """
    return indicator(x, out.dtype)


def _values(call: Call) -> list[Any]:
    if call.op is aten.where.self:
        return [call[1], call[2]]
    arguments = [call[name] for name in ("self", "other", "exponent", "min", "max", "tensors") if name in call.operands]
    return [leaf for leaf in tree_leaves(arguments) if leaf is not None]


def _common_dtype(call: Call) -> torch.dtype:
    return torch.result_type(call[0], call[1]) if call.op in COMPARISONS else call.out.dtype


def _mixes_types(call: Call) -> bool:
    wanted = _common_dtype(call)
    integers = (torch.int32, torch.int64)  # stock narrows int64 by itself
    tensors = [value for value in _values(call) if isinstance(value, Tensor)]
    return not wanted.is_complex and any(
        tensor.dtype != wanted and not (tensor.dtype in integers and wanted in integers) for tensor in tensors
    )


@builtin(
    [ARITHMETIC, COMPARISONS, EXTREMES, FLOAT_FUNCTIONS, POWERS, aten.where.self, aten.cat.default, aten.clamp.default],
    when=_mixes_types,
    operands=lambda call: (_common_dtype(call), call.node.args, call.node.kwargs),
)
def promote_operands(dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any], *, op: OpOverload) -> Tensor:
    """The HTP does not promote types: every operand is cast to the type that PyTorch computes in.

    Before: floats + integers
    After:  floats + integers.float()
    """
    condition = args[:1] if op is aten.where.self else ()
    return op(
        *condition, *tree_map_only(Tensor, functools.partial(Tensor.to, dtype=dtype), args[len(condition) :]), **kwargs
    )


@builtin(
    [
        aten.slice.Tensor,
        aten.flip.default,
        aten.index_select.default,
        aten.gather.default,
        aten.index_put.default,
        aten.scatter.src,
    ],
    when=lambda call: (
        call.x.dtype == torch.bool
        and call.out.shape != ()
        and (call.op is not aten.index_put.default or not call["accumulate"])
    ),
)
def move_bools_as_integers(*args: Any, op: OpOverload) -> Tensor:
    """The HTP does not slice or gather booleans.

    Before: mask[2:]
    After:  mask.int()[2:] != 0
    """
    return (
        op(
            *(
                argument.int() if isinstance(argument, Tensor) and argument.dtype == torch.bool else argument
                for argument in args
            )
        )
        != 0
    )


@builtin(
    COPIES,
    CASTS,
    when=lambda call: call.get("memory_format") in (torch.channels_last, torch.channels_last_3d),
    operands=first_operand,
    moves_data=True,
)
def memory_format(x: Tensor) -> Tensor:
    """ExecuTorch cannot express channels_last_3d, and the backend chooses layouts by itself.

    Before: x.contiguous(memory_format=channels_last)
    After:  x
    """
    return x


def _has_factor_outside_fp16(call: Call) -> bool:
    factor = call[1]
    return (
        isinstance(factor, int | float)
        and not call.quantized
        and call.out.is_floating_point()
        and 0 < abs(factor) < math.inf
        and not FP16_TINY <= abs(factor) <= FP16_MAX
    )


@builtin(aten.mul.Tensor, aten.div.Tensor, when=_has_factor_outside_fp16)
def factor_outside_fp16(x: Tensor, factor: float, *, op: OpOverload) -> Tensor:
    """A factor that fp16 rounds to zero or infinity is applied in several equal steps.

    Before: x * 1e-8
    After:  x * 1e-4 * 1e-4
    """
    steps = math.ceil(abs(math.log(abs(factor)) / math.log(FP16_TINY)))
    root = abs(factor) ** (1 / steps)
    for _ in range(steps - 1):
        x = op(x, root)
    return op(x, math.copysign(root, factor))


@builtin(aten.neg, aten.sign, aten.relu, ROUNDINGS, aten.trunc, when=is_integer)
def integer_unary(x: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP negates, rectifies and rounds only floats.

    Before: -integers, sign(integers)
    After:  integers * -1, clamp(integers, -1, 1)
    """
    if op is aten.neg.default:
        return x * -1
    return x.clamp(-1, 1) if op is aten.sign.default else x.clamp(min=0) if op is aten.relu.default else x
