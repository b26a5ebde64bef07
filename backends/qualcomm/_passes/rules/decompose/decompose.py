"""The last resort: PyTorch's own decomposition, whose pieces then pass through every other rule."""

import functools
from typing import Any

from ...engine import Call, Decline, builtin
from ...internals import OpOverload, call_composite, is_composite, python_decompositions, tree_leaves
from ...ops import NATIVE, aten

# Making and taking apart complex values is the business of the complex rules.
_LEFT_ALONE = NATIVE | {aten.complex.default, aten.real.default, aten.imag.default, aten.constant_pad_nd.default}


def has_decomposition(op: OpOverload) -> bool:
    """Whether PyTorch defines the operator in terms of others."""
    return is_composite(op) or bool(python_decompositions(op))


def decomposed(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Calls the first of PyTorch's definitions that takes these arguments."""
    candidates = python_decompositions(op)
    if is_composite(op):
        candidates.insert(0, functools.partial(call_composite, op))
    for function in candidates:
        if (result := function(*args, **kwargs)) is not NotImplemented:
            return result
    raise Decline("PyTorch has no decomposition of it for these arguments")


def _is_foreign(call: Call) -> bool:
    computes_tensors = any(hasattr(leaf, "shape") for leaf in tree_leaves(call.out))
    return (
        call.op not in _LEFT_ALONE and call.op.namespace == "aten" and computes_tensors and has_decomposition(call.op)
    )


@builtin(when=_is_foreign, last_resort=True)
def pytorch_decomposition(*args: Any, op: OpOverload, **kwargs: Any) -> Any:
    """Stock decomposes only after it has annotated and lifted scalars, which leaves the pieces unquantized or on the
    CPU.

    Before: any ATen operator that no other rule takes
    After:  the operators of PyTorch's decomposition
    """
    return decomposed(op, *args, **kwargs)
