"""Every private name of torch and ExecuTorch that the passes use. tests/test_internals.py exercises them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._guards import detect_fake_mode
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import register_pytree_node, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_core_decompositions = functools.cache(core_aten_decompositions)


def empty_fake(mode: FakeTensorMode, like: torch.Tensor) -> torch.Tensor:
    """A contiguous fake tensor. Built directly where it can be, as that is many times faster than dispatching."""
    if all(isinstance(size, int) for size in like.shape):
        return FakeTensor(mode, torch.empty(like.shape, dtype=like.dtype, device="meta"), torch.device("cpu"))
    with mode, mode.shape_env.suppress_guards():  # type: ignore[union-attr]
        return torch.empty(like.shape, dtype=like.dtype)


def row_major_fake(value: Any) -> torch.Tensor:
    """Returns a contiguous fake tensor of the same shape, in the same fake mode."""
    return empty_fake(value.fake_mode, value)


def mkldnn(enabled: bool | None = None) -> Any:
    """Sets this one flag for a block, or leaves it, and restores it after, whatever the block does to it."""
    enabled = bool(torch.backends.mkldnn.enabled) if enabled is None else enabled
    return torch.backends.mkldnn.flags(enabled=enabled, deterministic=None, allow_tf32=None, fp32_precision=None)


def is_edge(target: object) -> bool:
    """Whether a node's target is an operator of edge dialect."""
    return isinstance(target, EdgeOpOverload)


def aten_op(target: object) -> OpOverload | None:
    """The ATen operator behind a node's target, in either dialect."""
    if isinstance(target, EdgeOpOverload):
        return target._op
    return target if isinstance(target, OpOverload) else None


def schema(op: OpOverload) -> Any:
    """Returns the operator's schema."""
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines the operator in terms of others, in C++ or in Python."""
    return _COMPOSITE in op.py_kernels or is_cpp_composite(op)


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Calls PyTorch's own definition of a composite operator."""
    with torch._C.DisableTorchFunction():  # or the tracer records the operator itself
        return op.decompose(*args, **kwargs)


def python_decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """Returns PyTorch's decompositions of the operator that are written in Python.

    The export table wraps C++ composites in a partial, and those are left out.
    """
    core = None if isinstance(entry := _core_decompositions().get(op), functools.partial) else entry
    return list(dict.fromkeys(filter(None, [core, op.py_kernels.get(_COMPOSITE), decomposition_table.get(op)])))


def is_cpp_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines the operator in terms of others, in C++."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


@functools.cache
def aten_names() -> frozenset[str]:
    """Returns the names of all ATen operators, without their overloads."""
    names = torch._C._dispatch_get_all_op_names()
    return frozenset(name.removeprefix("aten::").split(".")[0] for name in names if name.startswith("aten::"))


def register_list_type(cls: type) -> None:
    """Lets PyTorch's tree functions look inside a subclass of list."""
    register_pytree_node(cls, lambda values: (list(values), None), lambda values, _: cls(values))


def input_spec(module: torch.fx.GraphModule) -> Any:
    """How an unlifted module's (args, kwargs) flatten into its placeholders."""
    return module._in_spec
