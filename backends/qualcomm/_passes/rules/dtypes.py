"""Casts, and operands of mixed or unusual types."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import origin
from ..call import Call
from ..internals import OpOverload, tree_leaves, tree_map_only
from ..ops import ARITHMETIC, COMPARISONS, EXTREMES, FLOAT_FUNCTIONS, POWERS, ROUNDINGS, aten
from ..rule import builtin
from ..shapes import indicator


def _kind(value: Any) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    if isinstance(value, Tensor):
        return 2 if value.is_floating_point() else int(value.dtype != torch.bool)
    return 2 if isinstance(value, float) else int(not isinstance(value, bool))


def _casts(source: int, target: int) -> Any:
    return lambda call: (_kind(call.x), _kind(call.out)) == (source, target) and not call.x.is_complex()


@builtin(aten._to_copy, when=lambda call: _casts(2, 1)(call) and not _is_rounded(call))
def truncating_cast(x: Tensor, *, out: Tensor, quantized: bool) -> Tensor:
    """The HTP rounds a float where PyTorch truncates it, and stock drops a cast to integer that is cast back."""
    # A quantized whole number may lie just under its value, so it moves away from the edge.
    return (x.trunc() + x.sign() * 0.25 if quantized else x.trunc().round()).to(out.dtype)


def _is_rounded(call: Call) -> bool:
    found = call.producer()
    while found and (
        found.op.namespace != "aten" or found.op in (aten.reshape.default, aten.view.default, aten.permute.default)
    ):
        found = found.producer()
    return "truncating_cast" in origin.rules_of(call.node) or (found is not None and found.op in ROUNDINGS)


@builtin(aten._to_copy, when=lambda call: _kind(call.out) == 0 and _kind(call.x) != 0)
def cast_to_bool(x: Tensor) -> Tensor:
    """The HTP's cast to bool rounds, so that small values become false."""
    return x != 0


@builtin(aten._to_copy, when=lambda call: call.quantized and _casts(0, 2)(call))
def cast_from_bool(x: Tensor, *, out: Tensor) -> Tensor:
    """The HTP has no cast from bool to a quantized type."""
    return indicator(x, out.dtype)


def _values(call: Call) -> list[Any]:
    if call.op is aten.where.self:
        return [call[1], call[2]]
    arguments = [call[name] for name in ("self", "other", "exponent", "min", "max", "tensors") if name in call.operands]
    return [each for each in tree_leaves(arguments) if each is not None]


def _common_dtype(call: Call) -> torch.dtype:
    return torch.result_type(call[0], call[1]) if call.op in COMPARISONS else call.out.dtype


def _mixes_types(call: Call) -> bool:
    wanted = _common_dtype(call)
    integers = (torch.int32, torch.int64)  # stock narrows int64 by itself
    tensors = [each for each in _values(call) if isinstance(each, Tensor)]
    return not wanted.is_complex and any(
        each.dtype != wanted and not (each.dtype in integers and wanted in integers) for each in tensors
    )


@builtin(
    [ARITHMETIC, COMPARISONS, EXTREMES, FLOAT_FUNCTIONS, POWERS, aten.where.self, aten.cat.default, aten.clamp.default],
    when=_mixes_types,
    operands=lambda call: (_common_dtype(call), call.node.args, call.node.kwargs),
)
def promote_operands(dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any], *, op: OpOverload) -> Tensor:
    """The HTP does not promote types: every operand is cast to the type that PyTorch computes in."""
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
    stage="late",
)
def move_bools_as_integers(*args: Any, op: OpOverload) -> Tensor:
    """The HTP does not slice or gather booleans."""
    return op(*(each.int() if isinstance(each, Tensor) and each.dtype == torch.bool else each for each in args)) != 0
