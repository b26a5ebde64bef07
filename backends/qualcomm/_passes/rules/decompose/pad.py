"""Pads in every mode and spelling. These rules also run in edge dialect and under symbolic shapes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....errors import QnnPassesError, unknown_name
from ... import origin
from ...engine import Call, Decline, Rule, builtin, fault
from ...ops import MAX_RANK, aten
from ...precision import INT8, INT16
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


def pad_mode(call: Call) -> str:
    """Returns the mode of a pad in any spelling."""
    return _MODES.get(call.op) or call["mode"]


def pad_amounts(x: Tensor, pad: Sequence[int]) -> Amounts:
    """Returns the amounts before and after, for each axis that is padded."""
    pairs = {x.dim() - 1 - index: pair for index, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}
    return {axis: pair for axis, pair in pairs.items() if any(pair)}


def _static_amounts(call: Call) -> Amounts:
    if not all(isinstance(amount, int) for amount in call[1]):
        raise Decline("the amount of padding is symbolic")
    return pad_amounts(call.x, call[1])


def _copies_borders(call: Call) -> bool:
    if pad_mode(call) == "constant":
        return False
    for axis, pair in _static_amounts(call).items():
        size, reflects = call.x.shape[axis], pad_mode(call) == "reflect"
        if pad_mode(call) == "replicate" or not isinstance(size, int):
            continue
        # A circular pad wraps what a crop leaves. At the end PyTorch wraps that again as far as it needs to. At the
        # start, or if nothing is left, it returns memory that it has not written.
        is_wrapped_once = pad_mode(call) == "circular" and max(pair) > 0 and not 0 < -pair[0] < size
        crop = -min(*pair, 0) if is_wrapped_once else 0
        if max(pair) > size - reflects - crop:
            raise QnnPassesError(
                f"{origin.origin_of(call.node)}: a {pad_mode(call)} pad of {max(pair)} must be "
                f"{'smaller than' if reflects else 'at most'} "
                f"dimension {axis} of its input, which has size {size - crop}{' after its crop' * bool(crop)}. "
                "Pad by less, or use mode='replicate'."
            )
    return True


def _is_tiny(x: Tensor) -> bool:
    return all(isinstance(size, int) for size in x.shape) and x.numel() <= TINY


def _beats_the_native_pad(call: Call) -> bool:
    if not _copies_borders(call):
        return False
    native = pad_mode(call) == "reflect" and call.rank == len(call[1]) == 4 and min(call[1]) > 0
    small = native and _is_tiny(call.x) and call.x.shape[1] <= 8
    return not (call.x.dtype == torch.float32 and small and not call.quantized)


@builtin(
    *_PADS,
    when=_beats_the_native_pad,
    operands=lambda call: (call.operand(0), call[1], pad_mode(call)),
    moves_data=True,
    symbolic=True,
)
def border_pad(x: Tensor, pad: Sequence[int], mode: str, *, strategy: str = "auto") -> Tensor:
    """The HTP's Pad refuses rank 5 in reflect mode, is wrong in replicate mode, and has no circular mode.

    Before: pad(x, [1, 1], "reflect")
    After:  cat([x[..., 1:2], x, x[..., -2:-1]], -1), for each axis
    """
    amounts = pad_amounts(x, pad)
    # By the estimate, height before width is cheapest, except in a volume of few channels. Depth comes last.
    thin_volume = x.dim() == 5 and isinstance(x.shape[1], int) and x.shape[1] < 32
    order = sorted(amounts, key=lambda axis: -axis if thin_volume else (axis < x.dim() - 2) * x.dim() + axis)
    for axis in order:
        before, after = amounts[axis]
        if mode == "circular":  # it wraps around what is left after cropping; the other modes read the whole input
            x, before, after = _crop(x, axis, -before, -after), max(before, 0), max(after, 0)
            while isinstance(size := x.shape[axis], int) and after > size:
                x, after = torch.cat([x, x], axis), after - size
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


def fill_value(call: Call) -> float:
    """Returns the fill of a constant pad."""
    return call["value"] or 0


def _stock_mishandles_fill(call: Call) -> bool:
    if pad_mode(call) != "constant" or not all(isinstance(amount, int) for amount in call[1]):
        return False
    crops = min(call[1], default=0) < 0
    return (
        crops or call.x.dim() > MAX_RANK or not call.x.is_floating_point() or (call.quantized and fill_value(call) != 0)
    )


@fault("A negative amount in a constant pad is read as unsigned", "x = randn(1, 3, 9); F.pad(x, (-1, 2))")
@fault(
    "A fill value outside the input's range is clipped",
    "x = randn(2, 3, 8); F.pad(x, (1, 1), value=7.5)",
    INT8 + INT16,
)
@builtin(
    aten.pad.default,
    aten.constant_pad_nd,
    when=_stock_mishandles_fill,
    operands=lambda call: (call.operand(0), call[1], fill_value(call), call.quantized),
    moves_data=True,
    symbolic=True,
)
def constant_pad(x: Tensor, pad: Sequence[int], value: float, is_quantized: bool) -> Tensor:
    """Stock gets negative amounts wrong, clips a quantized fill value to the input's range, and stops at rank 5.

    Before: pad(x, [-1, 2], value=7.5)
    After:  cat([x[..., 1:], full(7.5)], -1)
    """
    amounts = pad_amounts(x, pad)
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


def with_strategy(rules: list[Rule], strategy: Any) -> list[Rule]:
    """The same rules, with `border_pad` held to one strategy."""
    if strategy not in STRATEGIES:
        raise unknown_name("pad strategy", strategy, STRATEGIES)
    if strategy == "auto":
        return rules
    function = functools.partial(border_pad.function, strategy=strategy)
    chosen = dataclasses.replace(border_pad, function=function, when=_copies_borders)
    absorbing = "border_pad_into_conv1d", "volume_as_image"
    return [chosen if rule is border_pad else rule for rule in rules if rule.name not in absorbing]
