"""A weight that stays in its 16 bits, and that everything takes for float32."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from .._passes.internals import schema, tree_map_only
from .._passes.ops import aten
from .._passes.rows import READ_ROWS
from ..support.host import release_memory

# These only choose among the values, so their small results are widened, and not the weight.
_CHOOSE = {
    READ_ROWS,
    aten.embedding.default,
    aten.index_select.default,
    aten.aminmax.default,
    aten.amax.default,
    aten.amin.default,
}
_AT_ONCE = 1 << 20  # values
_scratch = threading.local()


class Widened(Tensor):
    """A 16-bit weight that acts as float32. An operator gets a copy for that call alone, and a view is a
    Widened again.
    """

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> "Widened":
        """Wraps a 16-bit tensor, without copying it."""
        widened = Tensor._make_wrapper_subclass(cls, stored.shape, stored.stride(), dtype=torch.float32)
        widened.stored = stored.detach()
        return widened

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def call(unwrap: Callable[[Widened], Tensor]) -> Any:
            return op(*tree_map_only(cls, unwrap, args), **tree_map_only(cls, unwrap, kwargs or {}))

        if schema(op).is_mutable and isinstance(args[0], cls):
            # Stock's quantizer overwrites the infinities of every weight, also where there are none.
            if not call(lambda weight: weight.stored.clone()).equal(args[0].stored):
                raise TypeError(f"{op} would change a weight that is stored in {args[0].stored.dtype}")
            return args[0]
        if op.is_view or op is aten.clone.default:
            return tree_map_only(Tensor, cls, call(lambda weight: weight.stored))
        if op is aten.mm.default and isinstance(args[1], cls):
            return torch.cat([args[0] @ rows.T for rows in _widened_pieces(args[1].stored.T)], 1)
        if op is aten.convolution.default and _is_pointwise(*args):
            return torch.cat([op(args[0], rows, *args[2:]) for rows in _widened_pieces(args[1].stored)], 1)
        if op in _CHOOSE:
            return tree_map_only(Tensor, Tensor.float, call(lambda weight: weight.stored))
        release_memory()  # the holes that earlier copies have left
        return call(lambda weight: weight.stored.float())

    def data_ptr(self) -> int:
        """Returns the address of the 16-bit data."""
        return self.stored.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({self.stored!r})"


def as_stored(tensor: Tensor) -> Tensor:
    """Returns the 16-bit data of a Widened, and any other tensor as it is."""
    return tensor.stored if isinstance(tensor, Widened) else tensor


def _pieces(stored: Tensor) -> tuple[Tensor, ...]:
    return stored.split(max(_AT_ONCE // stored[0].numel(), 1))


def _widened_pieces(stored: Tensor) -> Iterator[Tensor]:
    """Each lasts until the next. They take turns in one buffer, as thousands of new ones would fragment the heap."""
    for piece in _pieces(stored):
        if len(getattr(_scratch, "values", ())) < piece.numel():
            with torch.inference_mode(False):
                _scratch.values = torch.empty(max(piece.numel(), _AT_ONCE))
        yield _scratch.values[: piece.numel()].view(piece.shape).copy_(piece)


def _is_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> bool:
    """And so plain that its outputs may be computed a few at a time."""
    *_, is_transposed, _, groups = settings
    return (
        isinstance(weight, Widened)
        and bias is None
        and not is_transposed
        and groups == 1
        and weight.shape[2:].numel() == 1
    )


def changed_rows(weight: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `change` to each vector of the last axis, in float32. The result is stored as the weight was."""
    if not isinstance(weight, Widened):
        return change(weight.detach().float()).to(weight.dtype)
    result = torch.empty_like(weight.stored)
    for old, new in zip(_widened_pieces(weight.stored), _pieces(result), strict=True):
        new.copy_(change(old))
    release_memory()
    return Widened(result)


def hide_widened(module: torch.nn.Module) -> Callable[[ExportedProgram], ExportedProgram]:
    """Replaces each Widened, which torch.export cannot trace, with memory that is never touched.

    It returns a function that puts them into the exported program.
    """
    stand_ins: dict[int, tuple[Widened, torch.nn.Parameter]] = {}
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(weight, Widened):
                stand_in = torch.nn.Parameter(torch.empty(weight.shape), False)
                setattr(owner, name, stand_ins.setdefault(id(weight), (weight, stand_in))[1])

    def restore(program: ExportedProgram) -> ExportedProgram:
        weights = {stand_in.data_ptr(): weight for weight, stand_in in stand_ins.values()}
        for name, data in program.state_dict.items() if weights else ():
            program.state_dict[name] = weights.get(data.data_ptr(), data)
        return program

    return restore


def widen_weights(program: ExportedProgram) -> ExportedProgram:
    """Replaces each Widened with a real float32 tensor, in place, as the compiler reads their memory."""
    for name, data in program.state_dict.items():
        if isinstance(data, Widened):
            plain = data.stored.float()
            program.state_dict[name] = (
                torch.nn.Parameter(plain, False) if isinstance(data, torch.nn.Parameter) else plain
            )
    return program
