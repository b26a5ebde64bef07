"""Faults of operators that read a pad, a crop or a `cat` in place.

The compiler makes these three a view of their input, with an offset into its tiles, or merges them into the padding of
their reader. Many kernels are right only at the offsets that common networks have. So only those are let through, and
every other view is copied by a barrier.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import REDUCTIONS, RESHAPES, RESHAPES_AND_PERMUTES, aten
from ...origin import origin_of, rules_of
from ...precision import FP16, INT8, INT16
from ..checks import as_given, behind, either_order, folds_a_signal
from ..conv_geometry import kernel_spans, zero_padding
from ..decompose.pad import TILE, pad_amounts
from ..shapes import barrier, cat_with_barriers, part

WINDOWS = (aten.conv2d.default, aten.max_pool2d.default, aten.avg_pool2d.default)
_SEEN_THROUGH = RESHAPES_AND_PERMUTES | {aten.pad.default, aten.slice.Tensor, aten.cat.default}
_NEAR = 64  # calls looked at, which keeps a sweep linear
_NARROWEST_TILE = 4  # columns
_USUAL_SPAN = 16.0  # of a tensor that no sample reached
_WIDENING = 4  # an encoding may be wider than the samples, as where other tensors share it


def fill_of(cat: Call, piece: Any) -> float | None:
    """Returns the one value that a constant piece of a cat holds once it is rounded, or None if it holds several."""
    data = cat.data_of(piece)
    if data is None or not data.numel():
        return None
    low, high = (float(end.half()) for end in data.detach().float().aminmax())
    return low if low == high or (cat.quantized and high - low < _coarsest_step(cat)) else None


def _coarsest_step(cat: Call) -> float:
    span = cat.observed().span if cat.observed() else _USUAL_SPAN
    return _WIDENING * span / 2 ** (cat.precision.activation_bits or 8)


def is_pad(call: Call) -> bool:
    """Whether the compiler takes the call for a pad, as it does a cat with a uniform constant."""
    if call.op is aten.cat.default:
        return any(fill_of(call, piece) is not None for piece in call.operand(0))
    return call.op is aten.pad.default


def _places(x: Tensor) -> dict[tuple[int, int], int]:
    """Each axis of more than one value, by what a reshape that leaves it whole keeps of it."""
    return {(x.shape[:axis].numel(), size): axis for axis, size in enumerate(x.shape) if size != 1}


def _is_seen_through(call: Call) -> bool:
    """In 16 bits the compiler moves a ReLU before the view."""
    return call.op in _SEEN_THROUGH or (call.op is aten.relu.default and call.precision.is_among(INT16))


def _views(call: Call | None, along: set[int]) -> Iterator[Call]:
    """The pads that a value comes from, and its crops and cats along these axes, the nearest first."""
    queue, seen = [(call, along, False)], {call and call.node}
    for step, axes, is_regrouped in queue:
        if step is None or not _is_seen_through(step):
            continue
        if step.op is aten.permute.default:
            axes = {step[1][axis] % step.rank for axis in axes}
        elif step.op in RESHAPES:
            old, new = _places(step.x), _places(step.out)
            regroups = old.keys() != new.keys()
            if regroups and is_regrouped:  # what lies between two regroupings is a real copy
                continue
            axes = {axis for place, axis in old.items() if new.get(place) in axes}
            is_regrouped |= regroups
        elif step.op is not aten.relu.default and (is_pad(step) or step["dim"] % step.rank in axes):
            yield step
        for source in filter(None, map(step.call_of, _sources(step))):
            if source.node not in seen and len(queue) < _NEAR:
                seen.add(source.node)
                queue.append((source, axes, is_regrouped))


def _sources(move: Call) -> list[Any]:
    """The smaller pieces of a border pad are slices of its largest."""
    if move.op is not aten.cat.default:
        return [move.operand(0)]
    pieces = move.operand(0)
    is_border = "border_pad" in rules_of(move.node)
    return [max(pieces, key=lambda piece: move.value_of(piece).numel())] if is_border else pieces


def views_of_image(call: Call) -> list[Call]:
    """Returns the pads, crops and cats before the call that shift the rows or the columns of its first operand."""
    return list(_views(call.producer(), {call.x.dim() - 2, call.x.dim() - 1}))


def _has_usual_zeros(conv: Call, views: list[Call]) -> bool:
    """One pad just before it: as TensorFlow's "same", or that of a causal convolution of a signal."""
    source, sides = zero_padding(conv)
    if len(views) > 1 or source is conv.operand(0):
        return False
    sizes, is_signal = conv.value_of(source).shape[2:], conv.x.shape[2] == 1
    return all(
        span <= size and (max(pair) <= span // 2 or (is_signal and sum(pair) < span))
        for size, span, pair in zip(sizes, kernel_spans(conv), sides, strict=True)
    )


def _has_usual_border(conv: Call, views: list[Call]) -> bool:
    """One `padding_mode` that keeps the size, which `border_pad` has laid out as the compiler does zeros."""
    if any(conv["padding"]) or [view.op for view in views] != [aten.slice.Tensor, aten.cat.default] * 2:
        return False
    is_one_pad = len({origin_of(view.node) for view in views}) == 1 and "border_pad" in rules_of(views[0].node)
    is_adjacent = views[0].node is conv.source(0)
    return is_one_pad and is_adjacent and _is_centred(conv, *views[:2]) and _is_centred(conv, *views[2:])


def _is_centred(conv: Call, crop: Call, cat: Call) -> bool:
    """Whether the border is half a window on both sides, and the image inside it begins on a tile."""
    axis = cat["dim"] % cat.rank
    half, is_odd = divmod(kernel_spans(conv)[axis - 2], 2)
    inner = max(piece.shape[axis] for piece in cat[0])
    return bool(is_odd) and crop.out.shape[axis] == inner + 2 * half and (crop["start"] + half) % _NARROWEST_TILE == 0


def _extends_signal(conv: Call, views: list[Call]) -> bool:
    """A cat along the columns before a kernel of one row, as of a stream's past, or of a signal folded into rows."""
    nearest = views[0]
    is_joined = nearest.op is aten.cat.default and not is_pad(nearest)
    return is_joined and conv[1].shape[-2] == 1 and nearest["dim"] % nearest.rank == nearest.rank - 1


def _reads_unusual_view(call: Call) -> bool:
    views = views_of_image(call)
    if not views or call.op is not aten.conv2d.default:
        return bool(views)
    return not (_has_usual_zeros(call, views) or _has_usual_border(call, views) or _extends_signal(call, views))


@fault(
    "A convolution or a pool after a pad with a fill other than zero reads shifted columns",
    "x = randn(1, 32, 14, 8); nn.Conv2d(32, 16, 5, padding=1)(F.pad(x, (2, 0), value=-2.0))",
)
@fault(
    "The same after a pad with zeros, also behind a permute or a slice",
    "x = randn(4, 12, 20, 8); nn.Conv2d(8, 8, 3, groups=8)(F.pad(x, (0, 0, 3, 0)).permute(0, 3, 1, 2))",
)
@fault(
    "The same after a `cat` along the height, as in a pad of the rows alone",
    "x = randn(2, 8, 16, 8); nn.Conv2d(8, 3, 3)(F.pad(x, (0, 0, 3, 3), 'replicate'))",
)
@fault(
    "The same after a crop of its columns",
    "x = randn(1, 4, 16, 40); nn.Conv2d(4, 16, 5)(F.pad(x, (-1, 0, 2, 3), 'reflect'))",
    INT8 + INT16 + FP16,
)
@fault("The same behind a ReLU", "x = randn(2, 3, 9, 8); nn.Conv2d(3, 16, 3)((x * x)[..., 1:-1].relu())", INT16)
@fault(
    "A convolution crashes on a cropped transposed one",
    "x = randn(2, 8, 22, 20); nn.Conv2d(3, 32, 3)(nn.ConvTranspose2d(8, 3, 3, 2)(x)[..., 1:-1, 1:-1])",
    FP16 + INT16 + INT8,
)
@builtin(WINDOWS, when=_reads_unusual_view, operands=as_given)
def window_after_view(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """A convolution or a pool loses the offset of a view: puts a barrier between them.

    Before: conv2d(pad(x, value=-2))
    After:  conv2d(barrier(pad(x, value=-2)))
    """
    return op(barrier(x), *args)


def reads_a_pad(call: Call) -> bool:
    """Whether the first operand comes from a pad, by operators that the compiler looks through."""
    return call.out.is_floating_point() and any(_views(call.producer(), set()))


@fault(
    "The mean of a padded image is garbage before a convolution, as in squeeze and excitation",
    "x = randn(1, 32, 16, 16); nn.Conv2d(32, 32, 1)(F.pad(x, (1, 2)).mean((2, 3), keepdim=True))",
    FP16 + INT16 + INT8,
)
@builtin(
    REDUCTIONS,
    [op.default for op in (aten.linear, aten.layer_norm, aten.rms_norm, aten.group_norm)],
    when=lambda call: call.rank <= 4 and reads_a_pad(call),
    operands=as_given,
)
def sum_after_pad(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """A reduction, a norm or a linear layer loses the offset of a pad: puts a barrier between them.

    Before: mean(pad(x))
    After:  mean(barrier(pad(x)))
    """
    return op(barrier(x), *args)


@either_order
def _shifts_a_moved_pad(call: Call, padded: int, term: int) -> bool:
    move = behind(call.producer(padded), RESHAPES)
    if move is None or move.op is not aten.permute.default:
        return False
    return call.rank <= 4 and call.is_static(term) and reads_a_pad(move)


@fault(
    "A stored vector that is added after a pad and a transpose is wrong, as is the bias of a padded volume",
    "x = randn(1, 16, 3, 4, 3); F.pad(x, (0, 0, 0, 2)) + randn(16, 1, 1, 1)",
    INT8,
)
@builtin(aten.add.Tensor, when=_shifts_a_moved_pad, operands=_shifts_a_moved_pad)
def term_after_pad(x: Tensor, term: Any) -> Tensor:
    """The sum reads the pad in place: puts a barrier between them.

    Before: pad(x).permute(order) + stored
    After:  barrier(pad(x).permute(order)) + stored
    """
    return barrier(x) + term


def _is_view(pad: Call, operand: Any, padded: Iterable[int]) -> bool:
    """The borders of a folded signal are left alone: they are small, and right."""
    if pad.rank > 4 or not pad.out.is_floating_point() or folds_a_signal(pad):
        return False
    return any(_views(pad.call_of(operand), {*padded, *range(2, pad.rank)}))


def _pads_a_view(call: Call) -> bool:
    return call["mode"] == "constant" and _is_view(call, call.operand(0), pad_amounts(call.x, call[1]))


@fault(
    "A constant pad after another is misplaced",
    "x = randn(1, 32, 9, 40); nn.Conv2d(32, 4, 1)(F.pad(F.pad(x, (1, 0), value=1.5), (2, 2), value=-2.0))",
)
@fault(
    "The same after a `cat` along the height",
    "x = randn(1, 8, 66, 28); F.avg_pool2d(F.pad(x, (-1, 3, 1, 2), 'replicate'), 3, 2, 1)",
    INT8 + INT16 + FP16,
)
@fault("The same after a crop", "x = randn(2, 3, 12, 18); F.pad(nn.Conv2d(3, 32, 7, 1, 1)(x)[..., 1:], (2, 0))")
@fault(
    "The same after a crop of a volume",
    "x = randn(1, 1, 96, 16, 16); F.pad(nn.Conv3d(1, 1, 3, 1, (1, 2, 2))(x)[..., 1:], (0, 2))",
    INT16,
)
@builtin(aten.pad.default, when=_pads_a_view, moves_data=True)
def pad_after_view(x: Tensor, *args: Any) -> Tensor:
    """The compiler merges a pad with the view before it, and loses the view's offset: puts a barrier between them.

    Before: pad(x[..., 1:])
    After:  pad(barrier(x[..., 1:]))
    """
    return aten.pad(barrier(x), *args)


def _with_filled_views(call: Call) -> tuple[Any, ...] | None:
    flags = [_is_view(call, piece, [call["dim"] % call.rank]) for piece in call.operand(0)] if is_pad(call) else []
    return (call.operand(0), call["dim"], flags) if any(flags) else None


@fault(
    "The same for a pad with a fill, which is a `cat` in a quantized graph",
    "x = randn(1, 1, 10, 41); F.pad(F.pad(nn.Conv2d(1, 1, 5)(x), (2, 2, 0, 0, 2, 2), value=-2.0), (2, 0), value=1.5)",
    INT8 + INT16 + FP16,
)
@builtin(aten.cat.default, when=_with_filled_views, operands=_with_filled_views, moves_data=True)
def fill_after_view(tensors: Sequence[Tensor], dim: int, flags: Sequence[bool]) -> Tensor:
    """The compiler takes the cat for a pad: puts a barrier before it.

    Before: cat([fill, pad(x)])
    After:  cat([fill, barrier(pad(x))])
    """
    return cat_with_barriers(tensors, dim, flags)


def _crops_a_pad(call: Call) -> bool:
    before = behind(call.producer(), (aten.slice.Tensor, aten.permute.default))
    return bool(call["start"]) and call.x.is_floating_point() and before is not None and is_pad(before)


@fault(
    "A crop of a pad is misplaced",
    "x = randn(1, 3, 10, 9); F.pad(F.pad(x, (0, 1, 0, 1, 0, 1), value=1.5), (1, 1))[..., 1:]",
)
@builtin(aten.slice.Tensor, when=_crops_a_pad, moves_data=True)
def crop_after_pad(x: Tensor, *args: Any) -> Tensor:
    """The compiler merges a slice with the pad before it, and loses the slice's offset: puts a barrier between them.

    Before: pad(x)[..., 1:]
    After:  barrier(pad(x))[..., 1:]
    """
    return aten.slice.Tensor(barrier(x), *args)


def _takes_a_first_quarter(call: Call) -> bool:
    """Along any axis, as a transpose or a layout may make it the innermost."""
    size, kept = (tensor.shape[call["dim"]] for tensor in (call.x, call.out))
    start, _, step = slice(call["start"], call["end"], call["step"]).indices(size)
    if (start, step) != (0, 1) or kept not in (1, 2, 4, 8, 16) or kept == size or call.x.dtype == torch.bool:
        return False
    whole = call.producer(0, [aten.slice.Tensor]) or call  # the compiler merges two slices
    others = [size for axis, size in enumerate(call.x.shape) if axis != call["dim"] % call.rank]
    tile = TILE if call.x.is_floating_point() else TILE // 2
    has_lone_row = any(rows % tile == 1 < rows for rows in (math.prod(others), math.prod(others[-2:])))
    return has_lone_row and 4 * kept in (size, whole.x.shape[call["dim"]])


@fault(
    "The first quarter of 4 to 64 columns is wrong in the last of 17, 33, 49 and so on rows",
    "x = randn(17, 32); x[:, :8]",
)
@builtin(aten.slice.Tensor, when=_takes_a_first_quarter, moves_data=True)
def first_quarter(x: Tensor, dim: int, *unused: Any, out: Tensor) -> Tensor:
    """That kernel leaves out a last tile of one row: takes half of the first half.

    Before: x[:, :8], of 32 columns
    After:  barrier(x[:, :16])[:, :8]
    """
    kept = out.shape[dim]
    return part(barrier(part(x, dim, 0, min(2 * kept, x.shape[dim]))), dim, 0, kept)


def _cuts_rows_of_a_split_batch(call: Call) -> bool:
    move = call.producer(0, [aten.permute.default])
    split = move and move.producer(0, RESHAPES)
    if not move or not split or split.rank != 4 or move[1][call["dim"]] % 4 != 2:
        return False
    return len(split.out) > 1 == split.out.shape[1] and split.out.shape[2] not in split.x.shape[-2:-1]


@fault(
    "A slice of tokens is wrong after a reshape to a batch of one head each and a transpose",
    "x = randn(48, 32); x.sin().reshape(3, 1, 16, 32).transpose(1, 2)[:, :8]",
)
@builtin(aten.slice.Tensor, when=_cuts_rows_of_a_split_batch, moves_data=True)
def rows_of_split_batch(x: Tensor, *args: Any) -> Tensor:
    """The compiler moves the slice before both, where its axis holds the whole batch: puts a barrier between them.

    Before: x.reshape(shape).transpose(1, 2)[:, :8]
    After:  barrier(x.reshape(shape).transpose(1, 2))[:, :8]
    """
    return aten.slice.Tensor(barrier(x), *args)
