"""Resizing. The HTP resizes in 2-D and derives the scale from the sizes; other cases go axis by axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import aten, overloads
from ...precision import INT16
from ..shapes import along, apply_matrix, in_depth, in_planes, part, within_limit

Scales = Sequence[float | None]
_NEAREST = overloads(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_NEAREST_EXACT = overloads(
    aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d
)
_LINEAR = overloads(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_FILTERS = {
    op: packet.default
    for packet in (aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa)
    for op in overloads(packet)
}


def _scales(call: Call) -> list[float | None]:
    """The scale that the caller gave for each axis, where it differs from the ratio of the sizes."""
    given = (
        call.get("scale_factors")
        or [call[name] for name in call.operands if name.startswith("scales")]
        or [None] * (call.rank - 2)
    )
    pairs = zip(given, call.x.shape[2:], call.out.shape[2:], strict=True)
    return [
        None if scale is None or call.get("align_corners") or scale * old == new else scale for scale, old, new in pairs
    ]


def _is_whole_ratio(old: int, new: int, scale: float | None) -> bool:
    return new % old == 0 and scale is None


def _is_native_nearest(call: Call) -> bool:
    return call.op is aten.upsample_nearest2d.vec and all(
        map(_is_whole_ratio, call.x.shape[2:], call.out.shape[2:], _scales(call))
    )


def _by_planes(x: Tensor, size: Sequence[int], resize: Any) -> Tensor:
    """Resizes 1 to 3 axes with a 2-D operator."""

    def plane(image: Tensor, *wanted: int) -> Tensor:
        return image if image.shape[2:] == wanted else resize(image, list(wanted))

    if len(size) == 1:
        return plane(x.unsqueeze(2), 1, *size).squeeze(2)
    if len(size) == 2:
        return plane(x, *size)
    x = in_depth(x, lambda image: plane(image, size[0], image.shape[3]))
    return in_planes(x, lambda image: plane(image, *size[1:]))


@fault("A nearest resize off a whole ratio picks other pixels", "x = ramp(1, 1, 4, 4); F.interpolate(x, (6, 6))")
@builtin(
    _NEAREST,
    _NEAREST_EXACT,
    when=lambda call: not _is_native_nearest(call),
    operands=lambda call: (call.operand(0), _scales(call)),
    moves_data=True,
)
def nearest_resize(x: Tensor, scales: Scales, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP picks PyTorch's pixels only in 2-D at whole ratios. Other axes gather the positions that PyTorch picks.

    Before: interpolate(x, size, mode="nearest")
    After:  x.index_select(axis, positions), for each axis
    """
    for axis, scale in enumerate(scales, 2):
        old, new = x.shape[axis], out.shape[axis]
        if not _is_whole_ratio(old, new, scale):
            x = x.index_select(axis, _picked(op, old, new, scale, axis - 2, len(scales)))
    return _by_planes(x, out.shape[2:], lambda image, size: aten.upsample_nearest2d.vec(image, size, None))


def _picked(op: OpOverload, old: int, new: int, scale: float | None, axis: int, count: int) -> Tensor:
    """Asks the kernel of the same rank, as they differ in their shortcuts."""
    size, scales = (
        [new if other == axis else 1 for other in range(count)],
        [scale if other == axis else None for other in range(count)],
    )
    return (
        op.overloadpacket.default(along(torch.arange(float(old)), axis + 2, count + 2), size, *scales).flatten().int()
    )


@fault(
    "A linear resize in 1-D, or by a scale factor that gives no whole size, is misplaced",
    "x = ramp(1, 1, 4); F.interpolate(x, scale_factor=2.0, mode='linear')",
    when=lambda call: call.rank == 3 or any(_scales(call)),
)
@builtin(
    _LINEAR,
    when=lambda call: call.op is not aten.upsample_bilinear2d.vec or any(_scales(call)),
    operands=lambda call: (call.operand(0), _scales(call), call["align_corners"]),
)
def linear_resize(x: Tensor, scales: Scales, align_corners: bool, *, out: Tensor) -> Tensor:
    """Stock is wrong in 1-D, has no 3-D form, and ignores a scale factor that does not give a whole size.

    Before: interpolate(x, size, mode="trilinear")
    After:  a bilinear resize of the depth, then one of each frame
    """
    for axis, scale in enumerate(scales, 2):
        old, new = x.shape[axis], out.shape[axis]
        if align_corners and new == 1:  # in 16 bits the compiler fails on two such resizes in a row
            x = part(x, axis, 0, 1)
        elif scale is not None and old != new:
            source = ((torch.arange(float(new)) + 0.5) / scale - 0.5).clamp(0, old - 1)
            low = source.floor()
            weight = along(source - low, axis, x.dim())
            x = (
                x.index_select(axis, low.int()) * (1 - weight)
                + x.index_select(axis, (low + 1).clamp(max=old - 1).int()) * weight
            )
    return _by_planes(
        x, out.shape[2:], lambda image, size: aten.upsample_bilinear2d.vec(image, size, align_corners, None)
    )


def _is_native_bicubic(call: Call) -> bool:
    return call.op is aten.upsample_bicubic2d.vec and not any(_scales(call)) and not call.precision.is_among(INT16)


@fault(
    "A bicubic resize ignores such a scale factor",
    "x = ramp(1, 1, 4, 4); F.interpolate(x, scale_factor=1.7, mode='bicubic')",
    when=lambda call: any(_scales(call)),
)
@fault(
    "A bicubic resize by a whole ratio gives half of each value",
    "x = randn(1, 3, 16, 16); F.interpolate(x, scale_factor=2.0, mode='bicubic')",
    INT16,
)
@builtin(
    _FILTERS,
    when=lambda call: not _is_native_bicubic(call),
    operands=lambda call: (call.operand(0), _scales(call), call["align_corners"]),
)
def filtered_resize(x: Tensor, scales: Scales, align_corners: bool, *, op: OpOverload, out: Tensor) -> Tensor:
    """The HTP does not antialias, and its bicubic resize ignores the scale factor: a constant matrix for each axis.

    Before: interpolate(x, size, antialias=True)
    After:  x @ matrix, for each axis
    """
    for axis, scale in enumerate(scales, 2):
        old, new = x.shape[axis], out.shape[axis]
        within_limit(old * max(old, new), "the resizing matrix")
        matrix = _FILTERS[op](torch.eye(old).reshape(1, old, 1, old), [1, new], align_corners, None, scale)
        x = apply_matrix(x, axis, matrix.reshape(old, new))
    return x
