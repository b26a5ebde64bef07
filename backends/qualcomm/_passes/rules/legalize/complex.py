"""Complex values inside a graph, as pairs of real tensors.

Each rule ends in `complex`, which `complex_parts` then cancels.
"""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload, tree_map_only
from ...ops import MOVES, aten, overloads

_LINEAR = MOVES | overloads(
    aten.cat, aten.add.Tensor, aten.sub.Tensor, aten.neg, aten.sum, aten.mean, aten.where.self, aten.constant_pad_nd
)


def parts(z: Any) -> tuple[Any, Any]:
    """Returns the real and the imaginary part of a tensor or a number."""
    if isinstance(z, Tensor):
        return (aten.real(z), aten.imag(z)) if z.is_complex() else (z, torch.zeros_like(z))
    return z.real, z.imag


def _takes_complex(call: Call) -> bool:
    return any(tensor.is_complex() for tensor in call.tensors)


def made_of(call: Call) -> Call | None:
    """Returns the call of `complex` that made the first argument, if there is one."""
    return call.producer(0, [aten.complex.default])


@builtin(aten.view_as_real, aten.view_as_real_copy, when=made_of, moves_data=True)
def view_as_real(z: Tensor) -> Tensor:
    """The HTP has no complex type.

    Before: view_as_real(complex(a, b))
    After:  stack([a, b], -1)
    """
    return torch.stack(parts(z), -1)


@builtin(aten.view_as_complex, aten.view_as_complex_copy, when=lambda call: None not in call.consumers, moves_data=True)
def view_as_complex(x: Tensor) -> Tensor:
    """The HTP has no complex type.

    Before: view_as_complex(x)
    After:  complex(x[..., 0], x[..., 1])
    """
    return torch.complex(x[..., 0], x[..., 1])


@builtin(aten.polar.default)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    """The HTP has no complex type.

    Before: polar(size, angle)
    After:  complex(size * cos(angle), size * sin(angle))
    """
    return torch.complex(size * angle.cos(), size * angle.sin())


def _is_linear(call: Call) -> bool:
    fills = call.op in (aten.pad.default, aten.constant_pad_nd.default) and call["value"]
    return _takes_complex(call) and not fills and not call.node.kwargs.get("dtype")


@builtin(_LINEAR, when=_is_linear)
def complex_linear(*args: Any, op: OpOverload, **kwargs: Any) -> Tensor:
    """Sums and data movement treat both parts alike.

    Before: f(z)
    After:  complex(f(z.real), f(z.imag))
    """

    def one(index: int) -> Tensor:
        arguments = tree_map_only(
            Tensor,
            lambda tensor: parts(tensor)[index] if tensor.is_complex() or tensor.is_floating_point() else tensor,
            args,
        )
        if op in (aten.add.Tensor, aten.sub.Tensor) and not isinstance(args[1], Tensor):
            arguments = arguments[0], parts(args[1])[index]
        return (aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op)(
            *arguments, **kwargs
        )

    return torch.complex(one(0), one(1))


@builtin(aten.mul.Tensor, aten.div.Tensor, aten.matmul, aten.mm.default, aten.bmm.default, when=_takes_complex)
def complex_product(x: Any, y: Any, *, op: OpOverload) -> Tensor:
    """The HTP has no complex type.

    Before: complex(a, b) * complex(c, d)
    After:  complex(a * c - b * d, a * d + b * c)
    """
    x_complex, y_complex = (
        operand.is_complex() if isinstance(operand, Tensor) else isinstance(operand, complex) for operand in (x, y)
    )
    if not y_complex:
        return torch.complex(*(op(part, y) for part in parts(x)))
    (a, b), (c, d) = parts(x), parts(y)
    if op is aten.div.Tensor:
        size = abs(y)
        return x * (torch.complex(c / size, -d / size) if isinstance(y, Tensor) else y.conjugate() / size) / size
    return torch.complex(op(a, c) - op(b, d), op(a, d) + op(b, c)) if x_complex else torch.complex(op(x, c), op(x, d))


@builtin(aten.abs, aten.angle, aten.conj, aten._conj, aten.conj_physical, aten.exp.default, when=_takes_complex)
def complex_function(z: Tensor, *, op: OpOverload) -> Tensor:
    """The HTP has no complex type.

    Before: abs(z), angle(z)
    After:  hypot(z.real, z.imag), atan2(z.imag, z.real)
    """
    real, imag = parts(z)
    if op is aten.abs.default:
        return torch.hypot(real, imag)
    if op is aten.angle.default:
        return torch.atan2(imag, real)
    return torch.polar(real.exp(), imag) if op is aten.exp.default else torch.complex(real, -imag)


@builtin(
    aten._to_copy,
    aten.to.dtype,
    when=lambda call: call.out.is_complex() and not call.x.is_complex(),
    operands=lambda call: (call.operand(0),),
)
def cast_to_complex(x: Tensor, *, out: Tensor) -> Tensor:
    """The HTP has no complex type.

    Before: x.to(complex64)
    After:  complex(x, zeros)
    """
    return torch.complex(*parts(x.to(out.dtype.to_real())))
