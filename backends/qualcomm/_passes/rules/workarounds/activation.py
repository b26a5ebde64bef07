"""Faults of activations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine import Call, builtin, fault
from ...engine.layout_analysis import LAYOUT_SENSITIVE
from ...internals import OpOverload
from ...ops import LAYERS, LEAST_SCORE_SPAN, POWERS, PRODUCTS, RESHAPES, RESHAPES_AND_PERMUTES, aten, is_barrier
from ...precision import FP16, INT8, INT16, QUANTIZED
from ...qdq import is_dequantize
from ..checks import as_given, behind, follows_a_broadcast, is_plain_sum, shapes_after, shapes_before
from ..decompose.pad import TILE
from ..shapes import along, as_tensor, barrier, idle_clamp, part

_UNFOLDED_SIDE = 13
_READ_IMAGES = aten.conv2d.default, aten.mean.dim, aten.adaptive_avg_pool2d.default, aten.mul.Tensor, aten.add.Tensor


@fault("The scales of SELU and ELU are dropped", "x = randn(2, 8); F.selu(x * 4)")
@builtin(aten.elu, when=lambda call: call["scale"] != 1 or call["input_scale"] != 1)
def scaled_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """Stock drops both scales of elu, and with them those of SELU.

    Before: selu(x)
    After:  elu(x, alpha) * scale
    """
    if input_scale == 1:
        return F.elu(x, alpha) * scale
    negative = x.clamp(max=0.0) * input_scale
    return (x.relu() + (F.elu(negative, alpha) if input_scale > 0 else negative.expm1() * alpha)) * scale


def _slopes_miss_their_axis(call: Call) -> bool:
    if not call.is_static(1) or call.rank > 5:
        return True
    if call[1].numel() == 1 or call.rank == 2:
        return False
    return call.rank < 4 or not any(neighbour.op in LAYOUT_SENSITIVE for neighbour in call.neighbours)


@fault(
    "PReLU away from a convolution lays its slopes on the last axis",
    "x = -torch.ones(1, 4, 6); F.prelu(x, tensor([0.1, 0.5, 1, 2]))",
)
@builtin(aten.prelu, when=_slopes_miss_their_axis, operands=lambda call: (*as_given(call), call.quantized))
def prelu(x: Tensor, slope: Tensor, quantized: bool) -> Tensor:
    """The HTP lays the slopes along the last axis, which holds the channels only right beside a convolution.

    A select takes half the cycles of the sum in fp16, and more than it when quantized.

    Before: prelu(x, slopes)
    After:  where(x > 0, x, x * slopes)
    """
    slope = along(slope, 1, x.dim()) if slope.numel() > 1 else slope.reshape(())
    return x.relu() + x.clamp(max=0.0) * slope if quantized else torch.where(x > 0, x, x * slope)


def _adds_both_sides(call: Call) -> bool:
    sides = [behind(call.producer(index), [aten.mul.Tensor]) for index in (0, 1)]
    clamped = [side.source(0) for side in sides if side and side.op in (aten.relu.default, aten.clamp.default)]
    return len(clamped) == 2 and clamped[0] is clamped[1]


@fault(
    "The compiler crashes on a sum after a batch of PReLUs that are written out",
    "x = randn(2, 8, 3, 8); y = randn(2, 8, 3, 8); x.relu() + x.clamp(max=0) * 0.25 + y[:1]",
    FP16,
    when=lambda call: call.out.shape[:-3].numel() > 1,
)
@fault(
    "The same if a PReLU with a slope for each channel is scaled and added to its input",
    "x = randn(1, 3, 16, 16); x + nn.PReLU(3)(x) * 3",
    INT16,
    when=lambda call: call.rank == 4,
)
@builtin(aten.add.Tensor, aten.sub.Tensor, when=_adds_both_sides, operands=as_given, once=True)
def written_prelu(*sides: Tensor, op: OpOverload) -> Tensor:
    """The compiler fuses the two sides into one operator, which it cannot split or scale: puts a barrier after them.

    Before: relu(x) + clamp(x, max=0) * slope
    After:  barrier(relu(x) + clamp(x, max=0) * slope)
    """
    return barrier(op(*sides))


def _gates_its_input(call: Call) -> bool:
    products = [consumer for consumer in call.consumers if consumer and consumer.op is aten.mul.Tensor]
    gates = any(call.source(0) in (product.source(0), product.source(1)) for product in products)
    if call.op is aten.silu.default:
        return call.rank <= 4 and not _keeps_its_rows(call, call.consumers)
    readers = [reader for product in products for reader in product.consumers]
    return call.rank <= 4 and gates and not _keeps_its_rows(call, readers)


def _keeps_its_rows(gate: Call, readers: Sequence[Call | None]) -> bool:
    """Whether the image is one that the compiler does not refold: large enough, and with no view on either side."""
    layer = gate.producer(0, [aten.conv2d.default])
    if layer is None or layer.symbolic or layer.out.dim() != 4 or min(layer.out.shape[2:]) < _UNFOLDED_SIDE:
        return False
    return all(reader is not None and reader.op in _READ_IMAGES for reader in readers)


@fault(
    "SiLU after a 2-D convolution or a linear layer is wrong, at up to 8 columns",
    "x = randn(1, 32, 16, 8); F.silu(nn.Conv2d(32, 32, 3)(x))",
    INT16,
)
@fault("The same at 9 to 12 rows", "x = randn(1, 32, 12, 32); F.silu(nn.Conv2d(32, 32, 1)(x))", INT16)
@builtin(aten.silu.default, aten.sigmoid.default, when=_gates_its_input)
def silu_in_16_bits(x: Tensor, *, op: OpOverload) -> Tensor:
    """In 16 bits the compiler refolds a narrow or low image for its fused SiLU, and mixes up rows: scales the gate.

    The factor is within half a step of 1. A barrier would cost eight times the layer.

    Before: silu(x)
    After:  x * (sigmoid(x) * (1 - 2 ** -17))
    """
    gate = x.sigmoid() * (1 - 2.0**-17)
    return x * gate if op is aten.silu.default else gate


@fault("`tanh` of a layer's result with 16 rows shuffles them", "x = randn(16, 16); nn.Linear(16, 8)(x).tanh()", INT16)
@fault("The same before a product, as in Mish", "x = randn(16, 16); x.tanh() * x", INT16)
@fault("The same for a batch of them", "x = randn(2, 1, 16, 4); nn.Linear(4, 4)(x).tanh()", INT16)
@builtin(aten.tanh.default, when=lambda call: call.x.shape[-3:-1] in ((16,), (1, 16)))
def tanh_of_16_rows(x: Tensor) -> Tensor:
    """In 16 bits the compiler refolds the rows for its kernel, and forgets it in a fusion: takes two halves.

    Before: tanh(x), for 16 rows
    After:  tanh(x.reshape(-1, 8, width)).reshape(x.shape)
    """
    return x.reshape(-1, 8, x.shape[-1]).tanh().reshape(x.shape)


@fault("`log_softmax` is wrong far under the greatest value", "x = randn(4, 8); (x * 120).log_softmax(-1)", FP16)
@builtin(aten.log_softmax.int, when=lambda call: call.rank)
def wide_log_softmax(x: Tensor, dim: int, dtype: Any) -> Tensor:
    """The HTP takes the logarithm of probabilities that fp16 has lost: subtracts that of their total.

    Before: log_softmax(x)
    After:  shifted - log(sum(exp(shifted))), where shifted = x - amax(x)
    """
    shifted, spare = x - x.amax(dim, keepdim=True), max(1, x.shape[dim] // 4096)
    terms = shifted.exp() if spare == 1 else shifted.exp() * (1 / spare)
    total = terms.sum(dim, keepdim=True).log()
    return shifted - (total if spare == 1 else total + math.log(spare))


def _follows_a_factor(call: Call) -> bool:
    before = call.producer(0, [aten.mul.Tensor, aten.div.Tensor])
    return before is not None and any(before.number(before.operand(index)) is not None for index in (0, 1))


def _has_nearly_equal_scores(call: Call) -> bool:
    return call.op is aten.softmax.int and 0 <= call.observed(0).high - call.observed(0).low < LEAST_SCORE_SPAN


@fault(
    "`log_softmax` after a constant factor such as 1 or 2 is uniform",
    "x = randn(2, 5, 5); (x * 2).log_softmax(2)",
    QUANTIZED,
    when=lambda call: call.op is aten.log_softmax.int,
)
@fault(
    "A softmax is wrong after a factor that leaves its scores within about 0.2",
    "x = randn(2, 4, 8, 8); (x * 0.01).softmax(-1)",
    INT16,
    when=_has_nearly_equal_scores,
)
@fault(
    "The same within about 0.01",
    "x = randn(64, 10); (x * 0.0005).softmax(-1)",
    INT8,
    when=_has_nearly_equal_scores,
)
@builtin(aten.softmax.int, aten.log_softmax.int, when=_follows_a_factor)
def softmax_after_factor(x: Tensor, dim: int, dtype: Any, *, op: OpOverload) -> Tensor:
    """The compiler folds the factor into the kernel, whatever encoding lies between them: puts a barrier there.

    Before: softmax(x * factor)
    After:  softmax(barrier(x * factor))
    """
    return op(barrier(x), dim)


def _floor_under_fp16(call: Call) -> float | None:
    """What PyTorch has where the HTP has zero: an epsilon that fp16 cannot hold, or zero. None if it has none."""
    before, bounds = call.producer(0, [aten.add.Tensor]), call.bounds(0)
    terms = [before.number(before.operand(index)) for index in (0, 1)] if before else []
    floors = [number for number in (*terms, bounds.low) if number is not None and 0 < number < 2**-24]
    return floors[0] if floors else None if bounds.low > 0 else 0.0


@fault("The logarithm of zero is -7.6", "x = tensor([0.0, 0.5, 1]); x.clamp(min=1e-10).log()", FP16)
@builtin(
    aten.log.default,
    when=lambda call: _floor_under_fp16(call) is not None,
    operands=lambda call: (call.operand(0), _floor_under_fp16(call)),
    once=True,
)
def log_of_zero(x: Tensor, floor: float) -> Tensor:
    """An epsilon under 6e-8 is zero in fp16, and the HTP's logarithm of that is an ordinary number: selects.

    Before: log(x + 1e-10)
    After:  where(x == 0, log(1e-10), log(x))
    """
    return torch.where(x == 0, math.log(floor) if floor else -math.inf, x.log())


_DOMAINS = {aten.exp.default: (-87.0, 88.0), aten.atan.default: (-32000.0, 32000.0)}


@fault("`exp` is garbage beyond 88 on either side", "x = tensor([-3000.0, -500, -100, -90, 0]); x.exp()", FP16)
@fault("`atan` is wrong beyond 32,768", "x = tensor([-4e4, 1, 5e4, 6e4]); x.atan()", FP16)
@builtin(_DOMAINS, when=lambda call: not call.bounds(0).within(*_DOMAINS[call.op]))
def within_domain(x: Tensor, *, op: OpOverload) -> Tensor:
    """Clamps the argument to where the HTP's kernel works. The result is the same in fp16.

    Before: exp(x)
    After:  exp(clamp(x, -87, 88))
    """
    return op(x.clamp(*_DOMAINS[op]))


def _holds_a_volume(call: Call | None) -> bool:
    """Whether it is reshaped from rank 5, or joins such a piece."""
    source = behind(call, RESHAPES)
    joins_one = source is not None and source.op is aten.cat.default and any(map(_holds_a_volume, source.producers))
    return joins_one or any(len(shape) >= 5 for shape in shapes_before(call))


def _follows_rank_5(call: Call) -> bool:
    """By reshapes: from a batch, or also back to that rank. One slope in 8 bits needs neither."""
    before = [shape for shape in shapes_before(call.producer()) if len(shape) >= 5]
    returns = call.op is not aten.silu.default and any(len(shape) >= 5 for shape in shapes_after(call))
    has_one_slope = call.op is aten.leaky_relu.default or (call.op is aten.prelu.default and call[1].numel() == 1)
    is_moved = has_one_slope and call.precision.is_among(INT8) and _holds_a_volume(call.producer())
    return call.rank < 5 and (is_moved or any(returns or shape[0] > 1 for shape in before))


@fault(
    "The compiler fails on a sigmoid between reshapes from and to rank 5",
    "x = randn(2, 8, 4, 8, 8); x.flatten(0, 1).sigmoid().reshape(2, 8, 4, 8, 8)",
)
@fault(
    "Sigmoid and SiLU are wrong after a reshape from a batch of rank 5 with a narrow last axis",
    "x = randn(2, 4, 32, 8, 3); x.flatten(0, 1).sigmoid()",
    FP16,
)
@fault("The compiler fails on a leaky ReLU there", "x = randn(2, 3, 4, 16, 32); F.leaky_relu(x) + x.tanh()", INT8)
@fault(
    "The same from one volume, before a convolution",
    "x = randn(1, 2, 6, 18, 18); nn.Conv2d(12, 12, 3)(F.leaky_relu(x.flatten(1, 2)))",
    INT8,
)
@fault(
    "The same through a `cat`",
    "x = randn(1, 3, 3, 17, 20); y = randn(1, 9, 17, 20); "
    "nn.Conv2d(18, 8, 3)(F.leaky_relu(torch.cat([x.flatten(1, 2), y], 1)))",
    INT8,
)
@builtin([op.default for op in (aten.sigmoid, aten.silu, aten.leaky_relu, aten.prelu)], when=_follows_rank_5)
def activation_between_reshapes(x: Tensor, *args: Any, op: OpOverload) -> Tensor:
    """The compiler moves it before the reshape, where its kernel is wrong or missing: puts a barrier between them.

    Before: sigmoid(volume.flatten(0, 1))
    After:  sigmoid(barrier(volume.flatten(0, 1)))
    """
    return op(barrier(x), *args)


def _reads_moved_volume(call: Call) -> bool:
    move = behind(call.producer(), RESHAPES)
    return call.rank == 3 and move is not None and move.op is aten.permute.default and move.rank == 5


@fault(
    "The compiler fails on a sigmoid of a batch of transposed volumes at rank 3",
    "x = randn(2, 7, 17, 7, 6); x.permute(0, 4, 1, 2, 3).flatten(2).sigmoid()",
    FP16,
)
@builtin(aten.sigmoid.default, aten.silu.default, when=lambda call: _reads_moved_volume(call) and len(call.x) > 1)
def sigmoid_after_volume(x: Tensor, *, op: OpOverload) -> Tensor:
    """The compiler moves the sigmoid before the reshape, and has no kernel for that rank: puts a barrier between them.

    Before: sigmoid(volume.permute(order).flatten(2))
    After:  sigmoid(barrier(volume.permute(order).flatten(2)))
    """
    return op(barrier(x))


def _may_underflow(call: Call) -> bool:
    exponent = call.number(call.operand(1))
    return call.out.is_floating_point() and (exponent is None or abs(exponent) > 5)


@fault("A power under `exp(-88)` is garbage", "x = torch.rand(64); x**100", FP16)
@builtin(POWERS, when=_may_underflow, once=True)
def vanishing_power(x: Tensor, exponent: Any) -> Tensor:
    """The HTP takes a power by way of `exp`: selects zero where that would leave its domain.

    Before: x ** 100
    After:  where(log(abs(x)) * 100 < -60, 0, x ** 100)
    """
    power = torch.where((x.abs().log() * exponent).clamp(min=-100.0) < -60, 0.0, x.pow(exponent))
    return torch.where(exponent == 0, 1.0, power) if isinstance(exponent, Tensor) else power


_ONE_TILE = 1024  # values of fp16


def _is_small_with_one_exponent(call: Call) -> bool:
    has_one_exponent = not isinstance(call[1], Tensor) or call[1].numel() == 1
    return has_one_exponent and call.out.is_floating_point() and call.out.numel() <= _ONE_TILE


@fault(
    "A power of a few hundred values or fewer is wrong after a pad",
    "x = randn(1, 4, 4, 12); F.pad(x, (1, 0))[:, :, :1, :4] ** 3",
    FP16,
)
@fault(
    "The same after the least values of a `topk` or a `sort`", "x = randn(4, 16); x.topk(5, -1, False)[0] ** 3", FP16
)
@builtin(POWERS, when=_is_small_with_one_exponent)
def small_power(x: Tensor, exponent: Any, *, out: Tensor) -> Tensor:
    """The kernel for one exponent depends on what ran before it: gives each value its own.

    Before: x ** 3
    After:  x ** full(x.shape, 3)
    """
    row = x.flatten().expand(max(x.numel(), 2))
    exponents = as_tensor(exponent, row).flatten() * torch.ones(row.shape, dtype=row.dtype)
    return part(row.pow(exponents), 0, 0, x.numel()).reshape(out.shape)


_FAINT = 2**-5  # under this these functions are within 1e-5 of their argument


def _is_faint(call: Call) -> bool:
    return not is_dequantize(call.operand(0)) and 0 < call.observed(0).size < _FAINT


@fault(
    "`tanh`, `atan` and `sin` are off by up to 2e-4 however small their input is",
    "x = randn(4, 64) * 3e-4; x.sin()",
    INT16,
)
@builtin(aten.tanh.default, aten.atan.default, aten.sin.default, when=_is_faint, once=True)
def faint_argument(x: Tensor, *, op: OpOverload) -> Tensor:
    """Where all samples are near zero, selects the argument itself.

    Before: sin(x)
    After:  where(abs(x) < 1 / 32, x, sin(x))
    """
    return torch.where(x.abs() < _FAINT, x, op(x))


_FUSED_THROUGH = RESHAPES_AND_PERMUTES | {aten.add.Tensor}


def _ends_a_layer(call: Call | None, depth: int = 4) -> bool:
    """Whether the compiler can compute the value in a convolution's last step. It takes a residual along."""
    if call is None or not call.has_one_consumer or not depth:
        return False
    is_layer = call.op is aten.conv2d.default
    return is_layer or (
        call.op in _FUSED_THROUGH and any(_ends_a_layer(producer, depth - 1) for producer in call.producers)
    )


def _follows_a_layer(call: Call) -> bool:
    before = call.producer()
    if before and call.op is aten.sigmoid.default and _gates_its_input(call):
        return before.op is aten.conv2d.default or any(map(_ends_a_layer, before.producers))
    return call.rank <= 4 and _ends_a_layer(before)


@fault(
    "Fused into a convolution, SiLU and sigmoid are seven times as coarse, which makes EfficientNet wrong",
    "x = randn(1, 32, 8, 8); F.silu(F.conv2d(x, torch.eye(32)[..., None, None] * 4)).clamp(max=0)",
    FP16,
)
@fault(
    "The same for `tanh`, where no Transpose lies between them",
    "x = randn(1, 32, 8, 8); (nn.Conv2d(32, 32, 1)(x / 30).permute(0, 2, 3, 1).tanh() * 30).sin()",
    FP16,
)
@builtin(aten.silu.default, aten.sigmoid.default, aten.tanh.default, when=_follows_a_layer)
def activation_after_layer(x: Tensor, *, op: OpOverload) -> Tensor:
    """The fused kernel is coarse: gives the layer an idle clamp to fuse instead.

    GELU and what follows a linear layer stay fused. Few models show their error, and apart they are far slower.

    Before: silu(conv2d(x))
    After:  silu(clamp(conv2d(x), min=-65504))
    """
    return op(idle_clamp(x))


def _follows_a_linear_layer(call: Call | None, depth: int = 5) -> bool:
    """Also through a constant factor, which the compiler folds into the layer."""
    if call is None or not depth:
        return False
    is_scaling = call.op in (aten.mul.Tensor, aten.div.Tensor) and (call.is_static(0) or call.is_static(1))
    if is_scaling or call.op in _FUSED_THROUGH:
        return any(_follows_a_linear_layer(before, depth - 1) for before in call.producers)
    return call.op is aten.linear.default or call.op in PRODUCTS


@fault(
    "Fused into a linear layer or a matrix product, `tanh` is off by 0.005, which a soft cap multiplies",
    "x = randn(2, 16, 64); (nn.Linear(64, 4)(x) / 30).tanh() * 30",
    FP16,
    when=lambda call: _follows_a_linear_layer(call.producer()),
)
@fault(
    "The same after a sum of two tensors of one shape, as in a recurrent cell",
    "x = randn(1, 8, 8, 32) / 40; y = randn(1, 8, 8, 32) / 40; (x + y).tanh()",
    FP16,
    when=lambda call: is_plain_sum(behind(call.producer(), [aten.permute.default])),
)
@builtin(aten.tanh.default)
def tanh_after_linear(x: Tensor) -> Tensor:
    """The fused kernel is coarse: puts a barrier before it.

    Before: tanh(linear(x))
    After:  tanh(barrier(linear(x)))
    """
    return barrier(x).tanh()


def _follows_narrow_weights(call: Call) -> bool:
    """Through a change of shape, of which stock adds one to a linear layer."""
    direct = call.producer()
    before = behind(direct, RESHAPES_AND_PERMUTES | {aten.slice.Tensor})
    if before is None or before.op not in LAYERS or (before.precision.weight_bits or 0) >= 8:
        return False
    return before is not direct or (before.op is aten.linear.default and call.rank > 2)


@fault(
    "ReLU after a reshaped layer with 4-bit weights, as a linear one of a batch, gives a sixteenth",
    "x = randn(2, 16, 64); F.linear(x, torch.eye(64).roll(1, 0)).relu()",
    ("16a4w",),
)
@builtin(aten.relu.default, when=_follows_narrow_weights)
def relu_after_4_bits(x: Tensor) -> Tensor:
    """The compiler loses the weights' shift where it moves ReLU across the reshape: clamps instead.

    Before: relu(linear(x).reshape(shape))
    After:  clamp(linear(x).reshape(shape), min=0)
    """
    return x.clamp(min=0.0)


@fault(
    "`hardsigmoid` of an image is garbage at some heights",
    "x = randn(1, 32, 9, 4); nn.Conv2d(32, 32, 1)(F.hardsigmoid(x))",
    FP16,
)
@builtin(aten.hardsigmoid.default, when=lambda call: call.x.shape[2:].numel() > 1)
def hardsigmoid_of_image(x: Tensor) -> Tensor:
    """Writes `hardsigmoid` out. A gate with one value for each channel keeps the kernel.

    Before: hardsigmoid(x)
    After:  clamp(x, -3, 3) / 6 + 0.5
    """
    return x.clamp(-3.0, 3.0) * (1 / 6) + 0.5


@fault(
    "`log_softmax` over one value more than a multiple of 64, as with the blank of CTC, is wrong in the last",
    "x = randn(1, 16, 129); x.log_softmax(-1)",
    QUANTIZED,
)
@builtin(
    aten.log_softmax.int,
    when=lambda call: call.rank and call["dim"] in (-1, call.rank - 1) and call.x.shape[-1] % 64 == 1,
)
def log_softmax_past_a_vector(x: Tensor, *unused: Any) -> Tensor:
    """Takes `log_softmax` over two copies, which halves each probability.

    Before: log_softmax(x)
    After:  log_softmax(cat([x, x], -1))[..., :width] + log(2)
    """
    return torch.cat([x, x], -1).log_softmax(-1)[..., : x.shape[-1]] + math.log(2)


def _excludes_zero(call: Call) -> bool:
    low, high = (call.number(call.operand(key)) or 0 for key in (1, 2))
    if low <= 0 <= high or not call.x.is_floating_point() or call.producer() is None:
        return False
    before = behind(call.producer(), RESHAPES_AND_PERMUTES)
    return not (before and is_barrier(before.node))


@fault(
    "A clamp to a range without zero, as of a count to 1 or more, clamps at zero after a layer or a sum",
    "x = randn(4, 16); (x + 1.5).clamp(min=1.0)",
    QUANTIZED,
)
@builtin(aten.clamp.default, aten.hardtanh.default, when=_excludes_zero)
def clamp_without_zero(x: Tensor, low: float | None, high: float | None, *, op: OpOverload) -> Tensor:
    """The compiler leaves the clamp to the encoding, which always holds zero: puts a barrier before it.

    Before: clamp(x, min=1)
    After:  clamp(barrier(x), min=1)
    """
    return op(barrier(x), low, high)


def _is_mostly_negative(call: Call) -> bool:
    before = behind(call.producer(), RESHAPES_AND_PERMUTES)
    return before is not None and before.op in LAYERS and call.observed(0).high < 0.75 * min(-call.observed(0).low, 3)


@fault(
    "`hardswish` is wrong after a layer whose results are mostly negative",
    "x = randn(1, 8, 4, 4); F.hardswish(F.conv2d(x, randn(8, 8, 1, 1) * 0.05, -torch.ones(8)))",
    INT8,
)
@builtin(aten.hardswish.default, when=_is_mostly_negative)
def negative_hardswish(x: Tensor) -> Tensor:
    """The fused kernel clips its input: puts a barrier before it.

    Before: hardswish(conv2d(x))
    After:  hardswish(barrier(conv2d(x)))
    """
    return F.hardswish(barrier(x))


def _refolds_a_broadcast(call: Call) -> bool:
    """Rows and columns are the last two axes beside a convolution, and else the two before the last."""
    shapes = call.x.shape, *shapes_before(call.producer())
    planes = [shape[-3:-1] for shape in shapes if len(shape) > 2] + [shape[-2:] for shape in shapes if len(shape) == 4]
    is_flat = any(1 < rows < TILE < columns and columns % TILE == 0 for rows, columns in planes)
    return is_flat and follows_a_broadcast(call.producer(), lambda operand: operand.numel() > 1)


@fault(
    "A table that is broadcast over 2 to 7 sequences before a sigmoid meets the wrong rows",
    "x = randn(3, 16, 64); (x + randn(16, 64)).sigmoid()",
    FP16,
)
@builtin(aten.sigmoid.default, when=_refolds_a_broadcast)
def sigmoid_after_broadcast(x: Tensor) -> Tensor:
    """The compiler refolds a sigmoid's rows, and with them those of the sum or product before it: puts a barrier there.

    Before: sigmoid(x + table)
    After:  sigmoid(barrier(x + table))
    """
    return barrier(x).sigmoid()


def _is_relu6(call: Call) -> bool:
    return [call.number(call.operand(key)) for key in (1, 2)] == [0, 6]


@fault(
    "The compiler fails on ReLU6 between a 1 x 1 convolution and a depthwise one, in either order, as in MobileNetV2",
    "x = randn(1, 32, 8, 8); nn.Conv2d(32, 32, 3, groups=32)(F.relu6(nn.Conv2d(32, 32, 1)(x)))",
    ("fp16a8w",),
    (69,),
)
@builtin(aten.clamp.default, aten.hardtanh.default, when=_is_relu6)
def exact_relu6(x: Tensor, *limits: float) -> Tensor:
    """The compiler has a kernel of its own for exactly 0 and 6: moves the upper limit by less than fp16 resolves.

    Before: clamp(x, 0, 6)
    After:  clamp(x, 0, 6.0001)
    """
    return x.clamp(0.0, 6.0001)
