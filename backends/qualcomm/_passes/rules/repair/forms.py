"""The forms that repair tries. The first paragraph of each docstring completes "Repaired ... by"."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ... import origin
from ...engine import Call, Decline, Rule
from ...engine.rule import Kind
from ...internals import OpOverload, tree_flatten, tree_unflatten
from ...ops import CONVOLUTIONS, ELEMENTWISE, NATIVE, NORMS, SOFTMAXES, aten, is_barrier, overloads
from ..decompose.decompose import decomposed, has_decomposition
from ..decompose.norm import affine
from ..shapes import along
from ..shapes import barrier as fenced

_PRODUCTS = overloads(aten.matmul.default, aten.mm.default, aten.bmm.default)


def asks_for(call: Call, action: str) -> bool:
    """Whether the plan names that action of repair for the call."""
    return action in origin.record(call.node).repairs


def _repair(*ops: Any, when: Callable[[Call], object], **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    def make(function: Callable[..., Any]) -> Rule:
        name = function.__name__

        def is_due(call: Call) -> object:
            return asks_for(call, name) and when(call)

        return Rule(name, "repair", Kind.REPAIR, function, overloads(ops), is_due, once=True, **options)

    return make


def _computed_operands(call: Call) -> list[int]:
    def is_open(operand: Any) -> bool:
        value = call.value_of(operand) if isinstance(operand, Node) and call.data_of(operand) is None else None
        fits = (
            isinstance(value, Tensor)
            and value.numel() > 0
            and (value.is_floating_point() or value.dtype == torch.int32)
        )
        return fits and not is_barrier(operand) and call.without_encodings.data_of(operand) is None

    return [index for index, argument in enumerate(tree_flatten(call.node.args)[0]) if is_open(argument)]


@_repair(
    when=lambda call: not is_barrier(call.node) and _computed_operands(call),
    operands=lambda call: (call.node.args, call.node.kwargs, _computed_operands(call)),
)
def barrier(args: tuple[Any, ...], kwargs: dict[str, Any], computed: list[int], *, op: OpOverload) -> Any:
    """a barrier before it

    Before: f(x)
    After:  f(barrier(x))
    """
    leaves, structure = tree_flatten(args)
    for index in computed:
        x = leaves[index]
        leaves[index] = fenced(x) if x.dim() <= 4 else fenced(x.flatten(0, -4)).reshape(x.shape)
    return (aten.reshape.default if op is aten.view.default else op)(*tree_unflatten(leaves, structure), **kwargs)


def _works_on_rows(call: Call) -> bool:
    if call.op in SOFTMAXES:
        return call.rank > 0 and call["dim"] % call.rank == call.rank - 1
    return call.out.dim() > 0 and (call.op not in NORMS or len(call[1]) == 1)


@_repair(ELEMENTWISE, SOFTMAXES, NORMS, aten.linear.default, when=_works_on_rows)
def rows(*args: Any, op: OpOverload, out: Tensor, **kwargs: Any) -> Tensor:
    """the same operator on plain rows, with nothing broadcast

    Before: f(x, y)
    After:  f(x.reshape(-1, width), y.expand(x.shape).reshape(-1, width)).reshape(x.shape)
    """

    def flat(x: Tensor) -> Tensor:
        return x.reshape(*[1] * (x.dim() == 2), -1, x.shape[-1])

    if op in ELEMENTWISE:
        args = tuple(
            flat(argument.expand(out.shape)) if isinstance(argument, Tensor) and argument.dim() else argument
            for argument in args
        )
    else:
        args = (flat(args[0]), -1) if op in SOFTMAXES else (flat(args[0]), *args[1:])
    return op(*args[: -1 if op is aten.linear.default and args[2] is None else None], **kwargs).reshape(out.shape)


def _has_two_outputs(call: Call) -> bool:
    return call[1].dim() >= 2 and call.out.shape[1 if call.op in CONVOLUTIONS else -1] > 1


@_repair(CONVOLUTIONS, _PRODUCTS, aten.linear.default, when=_has_two_outputs)
def halves(x: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, op: OpOverload) -> Tensor:
    """two layers with half of the outputs each, and their own padding

    Before: linear(x, weight)
    After:  cat([linear(x, weight[:half]), linear(x, weight[half:])], -1)
    """
    if op in _PRODUCTS:
        return torch.cat([op(x, half) for half in weight.chunk(2, -1)], -1)
    biases = (torch.zeros(len(weight), dtype=x.dtype) if bias is None else bias).chunk(2)
    if op is aten.linear.default:
        return torch.cat([op(x, *pair) for pair in zip(weight.chunk(2), biases, strict=True)], -1)
    stride, padding, dilation, groups = args
    if groups % 2 and groups > 1:
        raise Decline("its groups do not halve")
    if any(padding):
        padded = aten.pad(x, [side for amount in padding[::-1] for side in (amount, amount)])
        x = fenced(padded.flatten(0, 1)).reshape(padded.shape)
    layers = zip(x.chunk(2, 1) if groups > 1 else (x, x), weight.chunk(2), biases, strict=True)
    return torch.cat([op(*layer, stride, [0] * len(padding), dilation, max(groups // 2, 1)) for layer in layers], 1)


def _normalized(x: Tensor, axes: int, weight: Any, bias: Any, eps: float | None, centres: bool) -> Tensor:
    last = list(range(-axes, 0))
    x = x - x.mean(last, keepdim=True) if centres else x
    x = x * fenced(((x * x).mean(last, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt())
    return affine(x, weight, bias)


def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any) -> Tensor:
    result = _normalized(x.reshape(len(x), groups, -1), 1, None, None, eps, True).reshape(x.shape)
    return affine(result, *(vector if vector is None else along(vector, 1, x.dim()) for vector in (weight, bias)))


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    terms = (x - x.amax(dim, keepdim=True)).exp()
    return terms / fenced(terms.sum(dim, keepdim=True))


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return (x.relu() + ((x.clamp(max=0.0) * input_scale).exp() - 1) * alpha) * scale


_BY_FORMULA: dict[OpOverload, Callable[..., Tensor]] = {
    aten.layer_norm.default: lambda x, shape, w, b, eps, *_: _normalized(x, len(shape), w, b, eps, True),
    aten.rms_norm.default: lambda x, shape, w, eps: _normalized(x, len(shape), w, None, eps, False),
    aten.group_norm.default: _group_norm,
    aten.softmax.int: _softmax,
    aten.elu.default: _elu,
    aten.selu.default: lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805, 1),
    aten.gelu.default: lambda x, **_: (x * 0.5) * (1 + (x * ((x * x * 0.044715 + 1) * math.sqrt(2 / math.pi))).tanh()),
    aten.sigmoid.default: lambda x: (x * 0.5).tanh() * 0.5 + 0.5,
    aten.silu.default: lambda x: x * ((x * 0.5).tanh() * 0.5 + 0.5),
    aten.leaky_relu.default: lambda x, slope: x.relu() + x.clamp(max=0.0) * slope,
}


@_repair(when=lambda call: call.op in _BY_FORMULA or (call.op not in NATIVE and has_decomposition(call.op)))
def formula(*args: Any, op: OpOverload, **kwargs: Any) -> Any:
    """its formula in simpler operators

    Before: sigmoid(x)
    After:  tanh(x / 2) / 2 + 0.5
    """
    return _BY_FORMULA[op](*args, **kwargs) if op in _BY_FORMULA else decomposed(op, *args, **kwargs)
