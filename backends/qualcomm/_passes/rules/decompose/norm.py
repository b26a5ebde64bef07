"""Normalization. The HTP has GroupNorm, LayerNorm and RmsNorm, up to rank 4 and with stored weights."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin, fault
from ...internals import OpOverload
from ...ops import aten, overloads
from ...qdq import is_dequantize
from ..checks import only_first_output
from ..shapes import along

BATCH_NORMS = overloads(
    aten.batch_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Returns `x * weight + bias`, where either may be None."""
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def norm_statistics(call: Call) -> tuple[Any, ...]:
    """Returns a batch norm's weight, bias, running mean, running variance and eps."""
    return tuple(call.operands.get(name) for name in ("weight", "bias", "running_mean", "running_var", "eps"))


def uses_running_statistics(call: Call) -> bool:
    """Whether a batch or instance norm normalizes by its stored statistics."""
    return (
        only_first_output(call)
        and call.get("running_mean") is not None
        and not call.get("training")
        and not call.get("use_input_stats")
    )


def scale_and_shift(
    weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the factor and the term that a batch norm in eval mode amounts to."""
    scale = affine((variance + eps).rsqrt(), weight, None)
    return scale, affine(-mean, scale, bias)


@fault(
    "Batch norm ignores `eps`",
    "x = randn(1, 4, 4, 4); nn.BatchNorm2d(4, eps=1.0)(x)",
    when=lambda call: call["eps"] != 1e-5 or call["bias"] is None,
)
@builtin(
    BATCH_NORMS,
    aten.instance_norm,
    when=uses_running_statistics,
    operands=lambda call: (call.operand(0), *norm_statistics(call)),
)
def batch_norm(x: Tensor, *statistics: Any) -> Tensor:
    """Stock ignores eps, drops the mean when there is no bias, and stops at rank 4.

    Before: batch_norm(x, running statistics)
    After:  x * scale + shift
    """
    return affine(x, *(along(vector, 1, x.dim()) for vector in scale_and_shift(*statistics)))


@builtin(
    BATCH_NORMS,
    when=lambda call: only_first_output(call) and call.get("running_mean") is None,
    operands=lambda call: (call.operand(0), *norm_statistics(call)),
)
def batch_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: None, variance: None, eps: float
) -> Tensor:
    """Stock takes momentum and eps for the mean and the variance when there are no running statistics.

    Before: batch_norm(x), with no running statistics
    After:  group_norm(x with its batch moved into the height, groups=channels)
    """
    merged = x.transpose(0, 1).reshape(1, x.shape[1], x.shape[0], -1)
    return aten.group_norm(merged, x.shape[1], weight, bias, eps).reshape(x.transpose(0, 1).shape).transpose(0, 1)


@fault(
    "Instance norm ignores `eps`",
    "x = ramp(1, 1, 4, 4) * 0.005; nn.InstanceNorm2d(1, eps=1e-3)(x)",
    when=lambda call: call["eps"] != 1e-5,
)
@builtin(
    aten.instance_norm,
    when=lambda call: call["use_input_stats"],
    operands=lambda call: (call.operand(0), *norm_statistics(call)),
)
def instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, variance: Any, eps: float
) -> Tensor:
    """Stock's InstanceNorm ignores eps and stops at rank 4. GroupNorm with a group for each channel is the same.

    Before: instance_norm(x)
    After:  group_norm(x, groups=channels)
    """
    return aten.group_norm(x, x.shape[1], weight, bias, eps)


def _lacks_stored_weights(call: Call) -> bool:
    names = [name for name in ("weight", "bias") if name in call.operands]
    if not all(map(call.is_static, names)):
        return True
    absent = [call[name] is None for name in names]
    is_partial = absent == [True, False] or (absent == [False, True] and call.op is aten.group_norm.default)
    return any(absent) and not is_dequantize(call.operand(0)) and (call.quantized or is_partial)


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
    """Stock needs stored weights, and encodes the ones that it makes up wrongly: supplies both, and applies computed
    ones after.

    Before: layer_norm(x, computed weight, None)
    After:  layer_norm(x, ones, zeros) * computed weight
    """
    grouped = op is aten.group_norm.default
    shape = x.shape[1:2] if grouped else layout
    ones, zeros = torch.ones(shape, dtype=x.dtype), torch.zeros(shape, dtype=x.dtype)
    inner = [weight if stored and weight is not None else ones, bias if stored and bias is not None else zeros]
    result = op(x, layout, *inner[: 1 if op is aten.rms_norm.default else 2], eps)
    if stored:
        return result
    return affine(
        result, *(along(vector, 1, x.dim()) if grouped and vector is not None else vector for vector in (weight, bias))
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
    """Computes `F.normalize` as one RmsNorm, whose squares neither overflow fp16 nor get quantized.

    Before: x / norm(x).clamp(min=eps)
    After:  rms_norm(x, weight=1 / sqrt(n))
    """
    size = x.shape[dim]
    return aten.rms_norm(
        x.movedim(dim, -1), [size], torch.full([size], size**-0.5, dtype=x.dtype), eps * eps / size
    ).movedim(-1, dim)
