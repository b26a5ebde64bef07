"""Activations that a model writes out. They are known by their values, so that every spelling is found."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ...engine import Call, builtin
from ...ops import CASTS, COPIES, aten, overloads
from .. import algebra

_KNOWN: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu by tanh": functools.partial(F.gelu, approximate="tanh"),
    **{
        function.__name__: function
        for function in (F.silu, F.mish, F.softplus, F.hardswish, F.hardsigmoid, torch.sigmoid)
    },
}
_CURVES = overloads(
    [
        op.default
        for op in (aten.erf, aten.erfc, aten.tanh, aten.sigmoid, aten.exp, aten.log, aten.log1p, aten.softplus)
    ],
    [op.default for op in (aten.relu, aten.relu6, aten.hardtanh, aten.clamp, aten.hardsigmoid, aten.special_ndtr)],
)
# All are continuous, so no difference hides between the probes.
_STEPS = overloads(
    [_CURVES, algebra.PRODUCTS, algebra.QUOTIENTS, algebra.SUMS, algebra.DIFFERENCES, algebra.POWERS],
    [aten.neg, aten.abs, aten.rsub],
)
_LONGEST = 16  # operators
_FAR = torch.logspace(1, 5, 65, dtype=torch.float64)
_PROBES = torch.cat([-_FAR, torch.linspace(-10, 10, 1281, dtype=torch.float64), _FAR])
_VALUES = {name: function(_PROBES) for name, function in _KNOWN.items()}


def _activation(call: Call) -> tuple[Node, str] | None:
    """Walks up until all paths meet in one value, and tries the steps from there on."""
    steps, waiting = list[Call](), {call.node}
    while waiting and len(steps) < _LONGEST:
        step = algebra.seen(call, latest := max(waiting))
        if (
            not step
            or step.out.shape != call.out.shape
            or not (step.op in _STEPS or step.op in CASTS or step.op in COPIES)
        ):
            return None
        steps.insert(0, step)
        waiting = (waiting - {latest}) | {source for source in latest.all_input_nodes if call.number(source) is None}
        curved = len(steps) > 1 and any(step.op in _CURVES for step in steps)
        if len(waiting) == 1 and curved and (name := _name_of(steps, x := next(iter(waiting)))):
            return (x, name) if call.value_of(x).shape == call.out.shape else None
    return None


def _name_of(steps: list[Call], x: Node) -> str | None:
    values: dict[Node, Any] = {x: _PROBES}
    for step in steps:
        args, kwargs = map_arg(
            (step.node.args, step.node.kwargs),
            lambda x, step=step: values[x] if x in values else torch.tensor(step.number(x), dtype=torch.float64),  # type: ignore[misc]
        )
        values[step.node] = step.op(*args, **kwargs) if step.op in _STEPS else args[0]
    got = values[steps[-1].node]
    usable = got.isfinite() | (_PROBES.abs() <= 80)  # further out, PyTorch's own exponential overflows
    return next((name for name, want in _VALUES.items() if torch.allclose(got[usable], want[usable], 2e-5, 2e-5)), None)


@builtin(_STEPS, when=_activation, operands=_activation)
def written_activation(x: Tensor, name: str, *, out: Tensor) -> Tensor:
    """Replaces the formula of GELU, SiLU or their kin with one operator, in which no cube or exponential overflows.

    Before: 0.5 * x * (1 + erf(x / sqrt(2)))
    After:  gelu(x)
    """
    return _KNOWN[name](x.to(out.dtype))
