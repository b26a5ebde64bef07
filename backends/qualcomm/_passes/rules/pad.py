"""Pads in every mode and spelling. These rules also run in edge dialect and under symbolic shapes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import QnnPassesError, unknown_name
from .. import origin
from ..call import Call
from ..checks import LAYOUT_SENSITIVE
from ..ops import MAX_RANK, RESHAPES, aten
from ..rule import Decline, Rule, builtin
from ..shapes import around, between_fills, indices, resized

STRATEGIES = ("auto", "index_select", "slice", "aligned")
TINY = 1024  # elements, up to which the fewest operators are the cheapest
TILE = 8  # Concat works in place when its pieces are multiples of the HTP's tile

_MODES = {
    **{getattr(aten, f"reflection_pad{n}d").default: "reflect" for n in (1, 2, 3)},
    **{getattr(aten, f"replication_pad{n}d").default: "replicate" for n in (1, 2, 3)},
    aten._pad_circular.default: "circular",
    aten.constant_pad_nd.default: "constant",
}
_PADS = (aten.pad.default, *_MODES)
Amounts = dict[int, tuple[int, int]]  # axis: before, after


def _mode(call: Call) -> str:
    return _MODES.get(call.op) or call["mode"]


def _amounts(x: Tensor, pad: Sequence[int]) -> Amounts:
    pairs = {x.dim() - 1 - index: pair for index, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}
    return {axis: pair for axis, pair in pairs.items() if any(pair)}


def _static_amounts(call: Call) -> Amounts:
    if not all(isinstance(amount, int) for amount in call[1]):
        raise Decline("the amount of padding is symbolic")
    return _amounts(call.x, call[1])


def _copies_borders(call: Call) -> bool:
    if _mode(call) == "constant":
        return False
    for axis, pair in _static_amounts(call).items():
        size, reflects = call.x.shape[axis], _mode(call) == "reflect"
        if _mode(call) != "replicate" and isinstance(size, int) and max(pair) > size - reflects:
            raise QnnPassesError(
                f"{origin.origin_of(call.node)}: a {_mode(call)} pad of {max(pair)} must be "
                f"{'smaller than' if reflects else 'at most'} "
                f"dimension {axis} of its input, which has size {size}. Pad by less, or use mode='replicate'."
            )
    return True


def _is_tiny(x: Tensor) -> bool:
    return all(isinstance(size, int) for size in x.shape) and x.numel() <= TINY


def _beats_the_native_pad(call: Call) -> bool:
    if not _copies_borders(call):
        return False
    native = _mode(call) == "reflect" and call.rank == len(call[1]) == 4 and min(call[1]) > 0
    small = native and _is_tiny(call.x) and call.x.shape[1] <= 8
    return not (call.x.dtype == torch.float32 and small and not call.quantized)


@builtin(
    *_PADS,
    when=_beats_the_native_pad,
    operands=lambda call: (call.operand(0), call[1], _mode(call)),
    moves_data=True,
    symbolic=True,
)
def border_pad(x: Tensor, pad: Sequence[int], mode: str, *, strategy: str = "auto") -> Tensor:
    """The HTP's Pad refuses rank 5 in reflect mode, is wrong in replicate mode, and has no circular mode."""
    amounts = _amounts(x, pad)
    # By the estimate, height before width is cheapest, except in a volume of few channels. Depth comes last.
    thin_volume = x.dim() == 5 and isinstance(x.shape[1], int) and x.shape[1] < 32
    order = sorted(amounts, key=lambda axis: -axis if thin_volume else (axis < x.dim() - 2) * x.dim() + axis)
    for axis in order:
        before, after = amounts[axis]
        if mode == "circular":  # it wraps around what is left after cropping; the other modes read the whole input
            x, before, after = _crop(x, axis, -before, -after), max(before, 0), max(after, 0)
        if strategy == "auto" and mode == "replicate" and x.dim() == 3 and len(pad) == 2 and _is_tiny(x):
            return x.index_select(axis, indices(-before, x.shape[axis] + after).clamp(0, x.shape[axis] - 1))
        aligned = strategy in ("auto", "aligned") and axis >= x.dim() - 2 and x.dim() >= 4
        x = _extend(x, axis, before, after, mode, strategy == "index_select", aligned)
    return x if any(max(pair) > 0 for pair in amounts.values()) else x.clone()


def _extend(x: Tensor, axis: int, before: int, after: int, mode: str, gathers: bool, aligned: bool) -> Tensor:
    if before <= 0 and after <= 0:
        return _crop(x, axis, -before, -after)
    size, border = x.shape[axis], _gathered_border if gathers else _sliced_border
    tiles = (TILE, TILE // 2) if axis == x.dim() - 1 else (TILE,)
    surplus = (
        next((-before % tile for tile in tiles if size >= tile), 0)
        if aligned and before > 0 and isinstance(size, int)
        else 0
    )
    pieces = [aten.slice.Tensor(x, axis, 0, surplus)] if surplus else []
    pieces += border(x, axis, before, mode, leading=True) if before > 0 else []
    pieces += [x, *(border(x, axis, after, mode, leading=False) if after > 0 else [])]
    return _crop(torch.cat(pieces, axis), axis, surplus + max(-before, 0), -after)


def _crop(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return aten.slice.Tensor(x, axis, max(before, 0), -after if after > 0 else None) if before > 0 or after > 0 else x


def _gathered_border(x: Tensor, axis: int, width: int, mode: str, leading: bool) -> list[Tensor]:
    size = x.shape[axis]
    if mode == "reflect":
        index = indices(width, 0, -1) if leading else indices(size - 2, size - 2 - width, -1)
    elif mode == "circular":
        index = indices(size - width, size) if leading else indices(0, width)
    else:
        index = torch.full((width,), 0 if leading else size - 1, dtype=torch.int32)
    return [x.index_select(axis, index)]


def _sliced_border(x: Tensor, axis: int, width: int, mode: str, leading: bool) -> list[Tensor]:
    """Counted from the ends, so that a symbolic size is never asked for."""

    def rows(start: int, count: int) -> Tensor:
        return aten.slice.Tensor(x, axis, start, start + count or None)

    if mode == "circular":
        return [rows(-width if leading else 0, width)]
    if mode == "replicate":
        return [rows(0 if leading else -1, 1)] * width
    start = 1 if leading else -1 - width
    if width > TILE:
        return [rows(start, width).flip(axis)]
    return [rows(start + offset, 1) for offset in reversed(range(width))]


def _fill(call: Call) -> float:
    return call["value"] or 0


def _stock_mishandles_fill(call: Call) -> bool:
    if _mode(call) != "constant" or not all(isinstance(amount, int) for amount in call[1]):
        return False
    crops = min(call[1], default=0) < 0
    return crops or call.x.dim() > MAX_RANK or not call.x.is_floating_point() or (call.quantized and _fill(call) != 0)


@builtin(
    aten.pad.default,
    aten.constant_pad_nd,
    when=_stock_mishandles_fill,
    operands=lambda call: (call.operand(0), call[1], _fill(call), call.quantized),
    moves_data=True,
    symbolic=True,
)
def constant_pad(x: Tensor, pad: Sequence[int], value: float, is_quantized: bool) -> Tensor:
    """Stock gets negative amounts wrong, clips a quantized fill value to the input's range, and stops at rank 5."""
    amounts = _amounts(x, pad)
    for axis, (before, after) in sorted(amounts.items()):
        shape = x.shape
        folded = x.dim() > MAX_RANK
        x, inner = (around(x, axis), 1) if folded else (x, axis)
        x = _crop(x, inner, -before, -after)
        before, after = max(before, 0), max(after, 0)
        if (before or after) and x.is_floating_point() and not (is_quantized and value):
            x = aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - inner) + [before, after], float(value))
        elif before or after:
            x = between_fills(x, inner, before, after, value)
        x = x.reshape(resized(shape, axis, x.shape[1])) if folded else x
    return x if any(max(pair) > 0 for pair in amounts.values()) else x.clone()


def _may_be_innermost(call: Call, axis: int) -> bool:
    """In memory, where stock holds what touches a convolution or a pool channels-last."""
    beside = {each.op for each in call.neighbours}
    if call.rank >= 4 and (axis == 1 or beside & LAYOUT_SENSITIVE):
        return axis == 1
    if call.rank == 3 and axis == 1 and beside & RESHAPES:  # a 1-D convolution lies behind a reshape
        return True
    return axis == call.rank - 1 or aten.permute.default in beside  # the compiler moves a pad across a transpose


def _off_innermost(x: Tensor, axis: int) -> Tensor:
    """Another rank, with the axis second to last."""
    return around(x, axis).unsqueeze(0) if x.dim() == 3 else around(x, axis)


def _innermost_end(call: Call) -> tuple[Any, ...] | None:
    """The rule's arguments, if the innermost axis is padded at its end only."""
    if _mode(call) != "constant" or call.symbolic or not call.x.is_floating_point():
        return None
    axes = [
        axis
        for axis, (before, after) in _amounts(call.x, call[1]).items()
        if before == 0 < after and _may_be_innermost(call, axis)
    ]
    return (call.operand(0), call[1], _fill(call), axes[0]) if axes else None


@builtin(aten.pad.default, aten.constant_pad_nd, when=_innermost_end, operands=_innermost_end, moves_data=True)
def innermost_end_pad(x: Tensor, pad: Sequence[int], value: float, axis: int) -> Tensor:
    """The compiler does not fill the end of the innermost axis when only that end is padded: pads it in another
    shape.
    """
    others, at = list(pad), 2 * (x.dim() - 1 - axis) + 1
    others[at] = 0
    x = aten.constant_pad_nd(_off_innermost(x, axis), [0, 0, 0, pad[at]], float(value)).reshape(
        resized(x.shape, axis, -1)
    )
    return aten.constant_pad_nd(x, others, float(value)) if any(others) else x


def _ends_in_fill(call: Call) -> bool:
    first, last = (call.data_of(call.operand(0)[index]) for index in (0, -1))
    if first is not None or last is None or not last.is_floating_point() or not last.numel():
        return False
    return (
        _may_be_innermost(call, call["dim"] % call.rank)
        and bool(last.min() == last.max())
        and (call.quantized or not last.any())
    )


@builtin(aten.cat.default, when=_ends_in_fill, moves_data=True)
def innermost_end_fill(tensors: Sequence[Tensor], dim: int, *, out: Tensor) -> Tensor:
    """The compiler takes a cat that ends in a uniform constant for such a pad."""
    return torch.cat([_off_innermost(each, dim) for each in tensors if each.numel()], -2).reshape(out.shape)


def with_strategy(rules: list[Rule], strategy: Any) -> list[Rule]:
    """The same rules, with `border_pad` held to one strategy."""
    if strategy not in STRATEGIES:
        raise unknown_name("pad strategy", strategy, STRATEGIES)
    if strategy == "auto":
        return rules
    function = functools.partial(border_pad.function, strategy=strategy)
    chosen = dataclasses.replace(border_pad, function=function, when=_copies_borders)
    return [chosen if each is border_pad else each for each in rules if each.name != "border_pad_into_conv1d"]
