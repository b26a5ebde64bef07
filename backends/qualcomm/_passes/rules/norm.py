"""Normalization. The HTP has GroupNorm, LayerNorm and RmsNorm, up to rank 4 and with stored weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import origin
from ..call import Call
from ..checks import only_first_output
from ..internals import OpOverload
from ..ops import CONVOLUTIONS, RESHAPES, TRANSPOSED_CONVOLUTIONS, aten
from ..qdq import is_dequantize
from ..rule import builtin, overloads
from ..shapes import along, as_image, from_image, part

_BATCH_NORMS = overloads(
    aten.batch_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
)
_HIDE_LAYOUT = RESHAPES | {aten.permute.default, aten.linear.default, aten.matmul.default}


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _statistics(call: Call) -> tuple[Any, ...]:
    return tuple(call.operands.get(name) for name in ("weight", "bias", "running_mean", "running_var", "eps"))


def _uses_running_statistics(call: Call) -> bool:
    return (
        only_first_output(call)
        and call.get("running_mean") is not None
        and not call.get("training")
        and not call.get("use_input_stats")
    )


def _scale_and_shift(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    scale = _affine((variance + eps).rsqrt(), weight, None)
    return scale, _affine(-mean, scale, bias)


def _convolution_before(call: Call) -> Call | None:
    """Also through the reshape that ends a 1-D convolution."""
    reshape = call.producer(0, RESHAPES)
    if reshape and not (reshape.has_one_consumer and reshape.x.shape[:2] == reshape.out.shape[:2]):
        return None
    conv = (reshape or call).producer(0, CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS)
    if (
        conv is None
        or not conv.has_one_consumer
        or conv.constant(1) is None
        or not conv.is_static(2)
        or conv.x.dim() != conv[1].dim()
    ):
        return None
    return conv if all(call.is_static(name) for name in ("weight", "bias", "running_mean", "running_var")) else None


def _with_convolution(call: Call) -> tuple[Any, ...]:
    conv = _convolution_before(call)
    assert conv is not None
    return conv.op, conv["groups"], tuple(conv.operands.values()), _statistics(call), list(call.x.shape)


@builtin(
    _BATCH_NORMS,
    when=lambda call: _uses_running_statistics(call) and _convolution_before(call),
    operands=_with_convolution,
)
def batch_norm_into_conv(
    conv: OpOverload, groups: int, args: tuple[Any, ...], statistics: tuple[Any, ...], shape: Sequence[int]
) -> Tensor:
    """Folds a batch norm into the weights of the convolution before it; stock skips transposed ones."""
    (x, weight, bias, *rest), (scale, shift) = args, _scale_and_shift(*statistics)
    if conv in CONVOLUTIONS:
        weight = weight * along(scale, 0, weight.dim())
    else:
        weight = (weight.unflatten(0, (groups, -1)) * scale.reshape(groups, 1, -1, *[1] * (weight.dim() - 2))).flatten(
            0, 1
        )
    return conv(x, weight, shift if bias is None else bias * scale + shift, *rest).reshape(shape)


@builtin(
    _BATCH_NORMS,
    aten.instance_norm,
    when=_uses_running_statistics,
    operands=lambda call: (call.operand(0), *_statistics(call)),
)
def batch_norm(x: Tensor, *statistics: Any) -> Tensor:
    """Stock ignores eps, drops the mean when there is no bias, and stops at rank 4."""
    return _affine(x, *(along(each, 1, x.dim()) for each in _scale_and_shift(*statistics)))


@builtin(
    _BATCH_NORMS,
    when=lambda call: only_first_output(call) and call.get("running_mean") is None,
    operands=lambda call: (call.operand(0), *_statistics(call)),
)
def batch_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: None, variance: None, eps: float
) -> Tensor:
    """Stock takes momentum and eps for the mean and the variance when there are no running statistics."""
    merged = x.transpose(0, 1).reshape(1, x.shape[1], x.shape[0], -1)
    return aten.group_norm(merged, x.shape[1], weight, bias, eps).reshape(x.transpose(0, 1).shape).transpose(0, 1)


@builtin(
    aten.instance_norm,
    when=lambda call: call["use_input_stats"],
    operands=lambda call: (call.operand(0), *_statistics(call)),
)
def instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, variance: Any, eps: float
) -> Tensor:
    """Stock's InstanceNorm ignores eps and stops at rank 4. GroupNorm with a group for each channel is the same."""
    return aten.group_norm(x, x.shape[1], weight, bias, eps)


@builtin(aten.native_group_norm.default, when=only_first_output, tidy=True)
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Tensor:
    """Spells a group norm in the form that the quantizer annotates."""
    return aten.group_norm(x, groups, weight, bias, eps)


@builtin(aten.native_layer_norm.default, when=only_first_output, tidy=True)
def native_layer_norm(*args: Any) -> Tensor:
    """Spells a layer norm in the form that the quantizer annotates."""
    return aten.layer_norm(*args)


def _lacks_stored_weights(call: Call) -> bool:
    names = [name for name in ("weight", "bias") if name in call.operands]
    if not all(map(call.is_static, names)):
        return True
    absent = [call[name] is None for name in names]
    return any(absent) and not is_dequantize(call.operand(0)) and (call.quantized or absent == [True, False])


@builtin(
    aten.group_norm,
    aten.layer_norm,
    aten.rms_norm,
    when=_lacks_stored_weights,
    operands=lambda call: (
        call.operand(0),
        call[1],
        call.operand("weight"),
        call.operands.get("bias"),
        call["eps"],
        call.is_static("weight") and ("bias" not in call.operands or call.is_static("bias")),
    ),
)
def norm_weights(
    x: Tensor, layout: Any, weight: Tensor | None, bias: Tensor | None, eps: float, stored: bool, *, op: OpOverload
) -> Tensor:
    """Stock needs stored weights, and encodes the ones that it makes up wrongly: supplies both, and applies
    computed ones after.
    """
    grouped = op is aten.group_norm.default
    shape = x.shape[1:2] if grouped else layout
    ones, zeros = torch.ones(shape, dtype=x.dtype), torch.zeros(shape, dtype=x.dtype)
    inner = [weight if stored and weight is not None else ones, bias if stored and bias is not None else zeros]
    result = op(x, layout, *inner[: 1 if op is aten.rms_norm.default else 2], eps)
    if stored:
        return result
    return _affine(
        result, *(along(each, 1, x.dim()) if grouped and each is not None else each for each in (weight, bias))
    )


def _normalized(call: Call) -> tuple[Any, ...] | None:
    """The input, axis and eps of F.normalize, which arrives as x / norm(x).clamp(min=eps)."""
    bound = call.producer(1, [aten.clamp.default])
    norm = (
        bound.producer(0, [aten.linalg_vector_norm.default])
        if bound and bound["max"] is None and 0 < bound["min"] <= 1e-6
        else None
    )
    if (
        bound
        and norm
        and norm.operand(0) is call.operand(0)
        and norm["ord"] == 2
        and norm["keepdim"]
        and len(norm["dim"] or ()) == 1
    ):
        return (call.operand(0), norm["dim"][0], bound["min"]) if call.rank and call.x.is_floating_point() else None
    return None


@builtin(aten.div.Tensor, when=_normalized, operands=_normalized)
def normalize(x: Tensor, dim: int, eps: float) -> Tensor:
    """As one RmsNorm, whose squares neither overflow fp16 nor get quantized."""
    size = x.shape[dim]
    return aten.rms_norm(
        x.movedim(dim, -1), [size], torch.full([size], size**-0.5, dtype=x.dtype), eps * eps / size
    ).movedim(-1, dim)


@builtin(aten.group_norm, when=lambda call: call.rank != 4)
def group_norm_at_rank_4(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor:
    """GroupNorm refuses rank 5, and is wrong at rank 3 with a batch."""
    image = as_image(x, x.shape[0], math.prod(x.shape[2:-1]), -1)
    return from_image(aten.group_norm(image, groups, weight, bias, eps), x.shape[0], *x.shape[2:])


def _normalized_image(call: Call) -> tuple[Any, ...] | None:
    """The result of the norm that `group_norm_at_rank_4` has folded, if this call alone reads it."""
    found: Call | None = call
    for ops in ([aten.permute.default], RESHAPES, [aten.permute.default], [aten.group_norm.default]):
        if not (found and (found := found.producer(0, ops)) and found.has_one_consumer):
            return None
        if "group_norm_at_rank_4" not in origin.rules_of(found.node) or call.quantized:
            return None
    return (found.node,) if found else None


@builtin(aten.silu.default, when=_normalized_image, operands=_normalized_image, tidy=True)
def silu_after_group_norm(image: Tensor, *, out: Tensor) -> Tensor:
    """In fp16 the compiler fuses the two, if no reshape lies between them."""
    return from_image(aten.silu(image), out.shape[0], *out.shape[2:])


def _is_off_last_axis(call: Call) -> bool:
    if call.op is aten.layer_norm.default and call.rank == 4 and not is_dequantize(call.operand(0)):
        return len(call[1]) > 1 or any(each and each.op not in _HIDE_LAYOUT for each in call.consumers)
    return len(call[1]) > 1 or not 2 <= call.rank <= 4 or call["eps"] is None


@builtin(aten.layer_norm, aten.rms_norm, when=_is_off_last_axis)
def norm_over_last_axis(x: Tensor, shape: Sequence[int], *args: Any, op: OpOverload) -> Tensor:
    """LayerNorm and RmsNorm cover one axis and stop at rank 4, and stock's layout pass fails on a LayerNorm before
    a convolution.
    """
    outer = list(x.shape[: x.dim() - len(shape)]) or [1]
    kept = 1 if op is aten.layer_norm.default and x.dim() == 4 else 2
    rows = x.reshape(-1, *outer[1:][-kept:], math.prod(shape))
    args = tuple(each.flatten() if isinstance(each, Tensor) else each for each in args)
    if op is aten.rms_norm.default and args[1] is None:
        args = args[0], torch.finfo(x.dtype).eps
    return op(rows, [math.prod(shape)], *args).reshape(x.shape)


@builtin(aten.rms_norm, when=lambda call: call.rank > 2 and call.x.shape[-1] <= 32)
def narrow_rms_norm(x: Tensor, *args: Any) -> Tensor:
    """In fp16 an RmsNorm over 32 values or fewer can be wrong, except on a matrix."""
    return aten.rms_norm(x.flatten(0, -2), *args).reshape(x.shape)


@builtin(aten.rms_norm, when=lambda call: call.quantized and call.x.shape[-1] == 1 and call["weight"] is not None)
def rms_norm_of_one_value(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """The compiler fails on a quantized RmsNorm over one value: takes it over two copies."""
    return part(aten.rms_norm(torch.cat([x, x], -1), [2], weight.expand(2), eps), -1, 0, 1)
