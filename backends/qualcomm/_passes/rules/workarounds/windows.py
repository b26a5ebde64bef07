"""Faults of convolutions and pools that read a pad, a cat or a reshape in place, and of pools by themselves."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import RESHAPES, aten
from ...precision import FP16, INT8, INT16
from ..checks import behind, is_to_channels_first
from ..conv_geometry import Sizes
from ..decompose.pad import TILE
from ..shapes import barrier, per_axis

_WINDOWS = (aten.conv2d.default, aten.max_pool2d.default, aten.avg_pool2d.default)
_SEEN_THROUGH = RESHAPES | {aten.permute.default, aten.slice.Tensor, aten.pad.default, aten.cat.default}


def _as_given(call: Call) -> tuple[Any, ...]:
    return call.node.args if not call.node.kwargs else tuple(call.operands.values())


def _has_filled_border(call: Call | None, depth: int = 8) -> bool:
    """Whether a value comes from a pad with a fill, or from a cat with a uniform constant, which becomes one."""
    if call is None or not depth or call.op not in _SEEN_THROUGH:
        return False
    if call.op is aten.pad.default and call["value"]:
        return True
    pieces = map(call.data_of, call.operand(0)) if call.op is aten.cat.default else ()
    if any(data is not None and data.numel() and data.min() == data.max() != 0 for data in pieces):
        return True
    return any(_has_filled_border(before, depth - 1) for before in call.producers)


@fault(
    "A convolution or a pool after a pad with a fill other than zero reads shifted columns",
    "x = randn(1, 32, 14, 8); nn.Conv2d(32, 16, 5, padding=1)(F.pad(x, (2, 0), value=-2.0))",
)
@fault(
    "The same for a transposed convolution",
    "x = randn(2, 16, 13, 18); nn.ConvTranspose2d(16, 8, 2)(F.pad(nn.Conv2d(16, 16, 2)(x), (1, 1, 3, 3), value=1.5))",
    INT8 + INT16 + FP16,
)
@builtin(
    _WINDOWS, aten.conv_transpose2d.input, when=lambda call: _has_filled_border(call.producer()), operands=_as_given
)
def window_after_fill(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """The compiler merges the pad into the layer's own padding, whatever its fill: puts a barrier between them."""
    return op(barrier(x), *args)


def _pad_before(call: Call) -> Call | None:
    before = behind(call.producer(), (aten.permute.default, aten.slice.Tensor))
    return before if before and before.op is aten.pad.default else None


def _has_hidden_pad(call: Call) -> bool:
    """The rules for a convolution's padding see only a pad that comes just before it."""
    pad = _pad_before(call)
    return pad is not None and (pad.node is not call.source(0) or call.op is not aten.conv2d.default)


@fault(
    "A convolution or a pool takes a pad with zeros for its own padding, also behind a permute or a slice",
    "x = randn(4, 12, 20, 8); nn.Conv2d(8, 8, 3, groups=8)(F.pad(x, (0, 0, 3, 0)).permute(0, 3, 1, 2))",
)
@builtin(_WINDOWS, when=_has_hidden_pad, operands=_as_given)
def window_after_hidden_pad(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """There it meets the faults of wide padding: puts a barrier between them."""
    return op(barrier(x), *args)


def _averages_a_border(call: Call) -> bool:
    return call.rank == 4 and (_pad_before(call) is not None or _has_filled_border(call.producer()))


@fault(
    "The mean of a padded image is garbage before a convolution, as in squeeze and excitation",
    "x = randn(1, 32, 16, 16); nn.Conv2d(32, 32, 1)(F.pad(x, (1, 2)).mean((2, 3), keepdim=True))",
    FP16 + INT16,
)
@builtin(aten.mean.dim, aten.sum.dim_IntList, when=_averages_a_border)
def mean_after_pad(x: Tensor, dim: Sizes | None, keepdim: bool, *, op: OpOverload) -> Tensor:
    """The compiler reads the pad in place, and loses its offset: puts a barrier between them."""
    return op(barrier(x), dim, keepdim)


def _reads_joined_rows(call: Call | None, depth: int = 6) -> bool:
    """Whether a value is a cat along the height that no later cat has copied, as one with a left border does."""
    if call is None or not depth or call.op not in (aten.slice.Tensor, aten.cat.default):
        return False
    if call.op is aten.slice.Tensor:
        return _reads_joined_rows(call.producer(), depth - 1)
    if call["dim"] % call.rank == 2:
        return True
    first = max(call.operand(0), key=lambda piece: call.value_of(piece).numel())
    return first is call.operand(0)[0] and _reads_joined_rows(call.call_of(first), depth - 1)


@fault(
    "A convolution of a `cat` along the height, as after a pad of the rows alone, reads garbage",
    "x = randn(2, 8, 16, 8); nn.Conv2d(8, 3, 3)(F.pad(x, (0, 0, 3, 3), 'replicate'))",
)
@fault(
    "The same after a crop of its columns",
    "x = randn(1, 4, 16, 40); nn.Conv2d(4, 16, 5)(F.pad(x, (-1, 0, 2, 3), 'reflect'))",
    INT8 + INT16 + FP16,
)
@builtin(_WINDOWS, when=lambda call: _reads_joined_rows(call.producer()), operands=_as_given)
def window_over_joined_rows(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """The compiler reads the pieces in place, and loses those that begin inside a tile: puts a barrier there."""
    return op(barrier(x), *args)


def _pads_joined_rows(call: Call) -> bool:
    is_image = call.rank == 4 and call.x.is_floating_point()
    return is_image and call["mode"] == "constant" and _reads_joined_rows(call.producer())


@fault(
    "The same for a pad with zeros that reads such a `cat`",
    "x = randn(1, 8, 66, 28); F.avg_pool2d(F.pad(x, (-1, 3, 1, 2), 'replicate'), 3, 2, 1)",
    INT8 + INT16 + FP16,
)
@builtin(aten.pad.default, when=_pads_joined_rows, moves_data=True)
def pad_over_joined_rows(x: Tensor, *args: Any) -> Tensor:
    """Puts a barrier before the pad, as one after it comes too late."""
    return aten.pad(barrier(x), *args)


def _splits_rows_into_a_batch(call: Call) -> bool:
    """In channels-last order, into images that do not begin on a tile."""
    layout = call.producer()
    if not layout or not is_to_channels_first(layout) or len(call.x) == 1 or call.x.shape[2] % TILE == 0:
        return False
    split = layout.producer(0, RESHAPES)
    if not split or split.x.dim() not in (3, 4) or (call.op is aten.conv2d.default and call[1].shape[2] == 1):
        return False
    return split.x.shape[-2:] == split.out.shape[-2:] and split.x.shape[-3] > call.x.shape[2]


@fault(
    "A convolution or a pool after a reshape that splits rows into a batch reads garbage",
    "x = randn(1, 18, 12, 3); nn.Conv2d(3, 3, 2)(x.reshape(2, 9, 12, 3).permute(0, 3, 1, 2))",
    FP16,
)
@builtin(_WINDOWS, when=_splits_rows_into_a_batch, operands=_as_given)
def batch_of_rows(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """The compiler reads each image in place, from the middle of a tile: puts a barrier before the layer."""
    return op(barrier(x), *args)


def _pads_whole_windows(call: Call) -> bool:
    kernel, stride = per_axis(call["kernel_size"], 2), per_axis(call["stride"] or call["kernel_size"], 2)
    return call.rank == 4 and any(call["padding"]) and kernel == stride and max(call["dilation"]) == 1


@fault(
    "A max pool with padding is wrong if its windows just touch",
    "x = randn(1, 8, 8, 8); F.max_pool2d(x, 2, 2, 1)",
    FP16,
)
@builtin(aten.max_pool2d.default, when=_pads_whole_windows)
def padded_max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *unused: Any) -> Tensor:
    """Repeats the edge in place of the padding, which changes no maximum."""
    rows, columns = per_axis(padding, 2)
    return aten.max_pool2d(barrier(F.pad(x, [columns, columns, rows, rows], "replicate")), kernel, stride)


def _skips_columns(call: Call) -> bool:
    kernel, stride = per_axis(call["kernel_size"], 2), per_axis(call["stride"] or call["kernel_size"], 2)
    return call.rank == 4 and kernel[1] == 1 < stride[1] and kernel[0] > 1


@fault(
    "A max pool one column wide crashes if it skips columns", "x = randn(1, 8, 8, 8); F.max_pool2d(x, (2, 1), 2)", FP16
)
@builtin(aten.max_pool2d.default, when=_skips_columns)
def narrow_max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *unused: Any) -> Tensor:
    """Skips them by a slice."""
    rows, columns = per_axis(stride or kernel, 2)
    return aten.max_pool2d(x[..., ::columns], kernel, [rows, 1], padding)
