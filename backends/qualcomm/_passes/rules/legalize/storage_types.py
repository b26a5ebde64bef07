"""Types that the HTP does not compute in. They become int32 or float32, except as the graph's inputs and outputs."""

from typing import Any

import torch
from torch import Tensor

from ...engine import Call, builtin
from ...internals import OpOverload, tree_map
from ...ops import CASTS, aten
from ..checks import first_operand

_COMPUTED_IN = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.float64, torch.bfloat16), torch.float32),
}
_READS_BITS = (aten.view.dtype, aten.view_copy.dtype, aten._assert_tensor_metadata.default)
_TAKES_BYTES_FOR_A_MASK = (aten.index.Tensor, aten.index_put.default)


def _computes_in_storage_type(call: Call) -> bool:
    if call.op.namespace not in ("aten", "transformers") or call.op in CASTS or call.op in _READS_BITS:
        return False
    if call.op in _TAKES_BYTES_FOR_A_MASK and torch.uint8 in [getattr(index, "dtype", None) for index in call[1]]:
        return False
    dtypes = {tensor.dtype for tensor in call.tensors}
    return not dtypes.isdisjoint(_COMPUTED_IN) and not any(dtype.is_complex for dtype in dtypes)


@builtin(when=_computes_in_storage_type, operands=lambda call: (call.node.args, call.node.kwargs))
def computing_type(args: tuple[Any, ...], kwargs: dict[str, Any], *, op: OpOverload) -> Any:
    """The HTP refuses bytes, 16-bit integers and bfloat16, and makes garbage of float64.

    Before: bytes + 1
    After:  (bytes.int() + 1).to(uint8)
    """

    def widened(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(_COMPUTED_IN.get(value.dtype, value.dtype))
        return _COMPUTED_IN.get(value, value) if isinstance(value, torch.dtype) else value

    args, kwargs = tree_map(widened, (args, kwargs))
    return (aten.reshape.default if op is aten.view.default else op)(*args, **kwargs)


def _cast_behind(call: Call) -> tuple[Any, ...] | None:
    first = call.producer(0, CASTS) if call.x.dtype in _COMPUTED_IN and not call.out.is_complex() else None
    return (first.operand(0), call.x.dtype) if first and not first.x.is_complex() else None


@builtin(CASTS, when=_cast_behind, operands=_cast_behind)
def cast_through_storage_type(x: Tensor, middle: torch.dtype) -> Tensor:
    """Merges two casts. Floats keep the digits that bfloat16 would drop.

    Before: x.to(uint8).int()
    After:  x.int() % 256
    """
    if middle.is_floating_point:
        return x if x.is_floating_point() else x.float()
    return x if x.dtype == middle else _wrapped(x, middle)


def _wrapped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that a cast gives, in int32. A remainder that changes nothing is dropped later."""
    low, count = torch.iinfo(dtype).min, 1 << torch.iinfo(dtype).bits
    return (x.int() - low) % count + low if low else x.int() % count


def _narrows_an_output(call: Call) -> bool:
    narrows = _COMPUTED_IN.get(call.out.dtype) == torch.int32 and call.x.dtype not in (call.out.dtype, torch.bool)
    return narrows and None in call.consumers and not call.x.is_complex()


@builtin(CASTS, when=_narrows_an_output, operands=first_operand, once=True)
def wrapping_cast(x: Tensor, *, out: Tensor) -> Tensor:
    """PyTorch's cast to a narrow integer wraps around, and the HTP's saturates.

    Before: x.to(uint8)
    After:  (x.int() % 256).to(uint8)
    """
    return _wrapped(x, out.dtype)
