"""One spelling for each operator, so that other rules need to know only that one. None of this is reported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload
from ...ops import CASTS, COPIES, RESHAPES, aten, overloads
from ..checks import first_operand
from ..shapes import part, per_axis

_DROPOUTS = overloads(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_VIEW_COPIES = {
    overload: getattr(getattr(aten, name), overload.__name__.split(".")[1])
    for name in (
        "view",
        "squeeze",
        "unsqueeze",
        "permute",
        "transpose",
        "t",
        "slice",
        "select",
        "expand",
        "alias",
        "detach",
        "unfold",
    )
    for overload in overloads(getattr(aten, f"{name}_copy"))
}


def _changes_nothing(call: Call) -> bool:
    if call.op in CASTS:
        return call.x.dtype == call.out.dtype
    if call.op in _DROPOUTS:
        return not call["train"] or call["p"] == 0
    if call.op is aten.permute.default:
        return [axis % call.rank for axis in call[1]] == list(range(call.rank))
    if call.op is aten.flip.default:
        return all(call.x.shape[axis] == 1 for axis in call[1] if call.rank)
    if call.op is aten.pad.default:
        return not any(call[1])
    return call.op in COPIES or call.x.shape == call.out.shape


@builtin(
    [
        COPIES,
        _DROPOUTS,
        CASTS,
        RESHAPES,
        aten.slice.Tensor,
        aten.expand.default,
        aten.permute.default,
        aten.flip.default,
        aten.pad.default,
    ],
    when=_changes_nothing,
    operands=first_operand,
    moves_data=True,
)
def identity(x: Tensor) -> Tensor:
    """Drops a copy, a cast or a view that changes nothing.

    Before: x.clone(), or x.to(x.dtype)
    After:  x
    """
    return x


@builtin(
    aten._assert_tensor_metadata.default,
    aten._assert_async.msg,
    aten._assert_async.default,
    operands=lambda call: (),
    moves_data=True,
)
def assertion() -> None:
    """Drops an assertion, as ExecuTorch does later, so that it keeps no operator alive.

    Before: _assert_tensor_metadata(x)
    After:  nothing
    """


@builtin(_VIEW_COPIES, moves_data=True)
def view_for_copy(*args: Any, op: OpOverload) -> Tensor:
    """Spells `permute_copy` and its kin as views.

    Before: permute_copy(x, order)
    After:  permute(x, order)
    """
    return aten.reshape(*args) if op is aten.view_copy.default else _VIEW_COPIES[op](*args)


@builtin(aten.view_as, aten.reshape_as, aten.ravel, operands=first_operand, moves_data=True)
def reshape_as(x: Tensor, *, out: Tensor) -> Tensor:
    """Spells a reshape with its sizes.

    Before: x.view_as(y)
    After:  x.reshape(y.shape)
    """
    return x.reshape(out.shape)


@builtin(aten.expand_as, aten.broadcast_to, operands=first_operand, moves_data=True)
def expand_as(x: Tensor, *, out: Tensor) -> Tensor:
    """Spells an expand with its sizes.

    Before: x.expand_as(y)
    After:  x.expand(y.shape)
    """
    return x.expand(out.shape)


@builtin(aten.transpose.int, aten.swapaxes, aten.swapdims, aten.t, moves_data=True)
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    """Spells a transpose as a permute.

    Before: x.transpose(1, 2)
    After:  x.permute(0, 2, 1)
    """
    order = list(range(x.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@builtin(aten.movedim, aten.moveaxis, moves_data=True)
def movedim(x: Tensor, source: Any, destination: Any) -> Tensor:
    """Spells a movedim as a permute.

    Before: x.movedim(1, -1)
    After:  x.permute(0, 2, 3, 1)
    """
    moved = {
        new % x.dim(): old % x.dim()
        for old, new in zip(per_axis(source, 1), per_axis(destination, 1), strict=True)
        if x.dim()
    }
    others = (axis for axis in range(x.dim()) if axis not in moved.values())
    return x.permute([moved[axis] if axis in moved else next(others) for axis in range(x.dim())])


@builtin(aten.select.int, moves_data=True)
def select(x: Tensor, dim: int, index: int, *, out: Tensor) -> Tensor:
    """Spells a select as a slice, which needs no change of layout.

    Before: x[:, 3]
    After:  x[:, 3:4].reshape(...)
    """
    index %= x.shape[dim]
    return part(x, dim, index, index + 1).reshape(out.shape)


@builtin(aten.narrow.default, moves_data=True)
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Spells a narrow as a slice.

    Before: x.narrow(1, 2, 3)
    After:  x[:, 2:5]
    """
    start += x.shape[dim] * (start < 0)
    return part(x, dim, start, start + length)


@builtin(
    [
        aten.split.Tensor,
        aten.split.sizes,
        aten.split_with_sizes,
        aten.chunk,
        aten.unbind.int,
        aten.unsafe_split,
        aten.unsafe_chunk,
    ],
    [aten.split_copy, aten.split_with_sizes_copy, aten.unbind_copy, aten.tensor_split.sections],
    operands=lambda call: (call.operand(0), call["dim"]),
    moves_data=True,
)
def split(x: Tensor, dim: int, *, out: Sequence[Tensor]) -> list[Tensor]:
    """Spells a split as slices.

    Before: x.chunk(2, 1)
    After:  x[:, :half], x[:, half:]
    """
    pieces, start = [], 0
    for result in out:
        stop = start + (result.shape[dim] if result.dim() == x.dim() else 1)
        piece = part(x, dim, start, stop)
        pieces.append(piece if result.dim() == x.dim() else piece.reshape(result.shape))
        start = stop
    return pieces


@builtin(aten.stack.default, moves_data=True)
def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Spells a stack as a cat.

    Before: stack([x, y])
    After:  cat([x[None], y[None]])
    """
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@builtin(aten.constant_pad_nd, when=lambda call: min(call[1], default=0) >= 0 and call.rank <= 5, moves_data=True)
def constant_pad_nd(x: Tensor, pad: Sequence[int], value: float) -> Tensor:
    """Spells a constant pad as `pad`, the form that the quantizer annotates.

    Before: constant_pad_nd(x, amounts, value)
    After:  pad(x, amounts, "constant", value)
    """
    return aten.pad(x, pad, "constant", float(value))


def _names_an_unpadded_axis(call: Call) -> bool:
    return call["mode"] == "constant" and len(call[1]) > 2 and not any(call[1][-2:])


@builtin(aten.pad.default, when=_names_an_unpadded_axis, moves_data=True)
def shorter_pad(x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Tensor:
    """Drops the leading axes that a constant pad leaves alone, so that rules can tell its axes by its length.

    Before: pad(x, [1, 1, 0, 0])
    After:  pad(x, [1, 1])
    """
    return aten.pad(x, pad[:-2], mode, value)


@builtin(
    CASTS,
    when=lambda call: call.op is not aten._to_copy.default or set(call.node.kwargs) != {"dtype"},
    operands=first_operand,
)
def cast(x: Tensor, *, out: Tensor) -> Tensor:
    """Spells a cast as `_to_copy` with a dtype and nothing else.

    Before: x.type_as(y)
    After:  _to_copy(x, dtype=y.dtype)
    """
    return aten._to_copy(x, dtype=out.dtype)
