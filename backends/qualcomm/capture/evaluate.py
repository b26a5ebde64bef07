"""Runs a functional program on the CPU. Neither its buffers nor the inputs change."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from .._passes.exported_programs import graph_arguments, run_watched
from ..support.host import TORCH_LOCK
from .state import State


def evaluate(program: ExportedProgram, inputs: list[Any], state: Mapping[str, Tensor]) -> tuple[list[Any], State]:
    """Returns the flat outputs and the new state. A buffer that `state` lacks has its first value."""
    with as_reference():
        values = program.graph_module(*graph_arguments(program, inputs, state))
    results = list(zip(program.graph_signature.output_specs, values, strict=True))
    written = {str(spec.target): value.clone() for spec, value in results if spec.kind == OutputKind.BUFFER_MUTATION}
    return [value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT], {**state, **written}


def watch(program: ExportedProgram, inputs: list[Any], state: State, see: Callable[[Node, Any], Any]) -> None:
    """Runs the graph node by node. `see` returns the value to go on with."""
    with as_reference():
        run_watched(program.graph_module, graph_arguments(program, inputs, state), see)


class _StableSorts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (torch.ops.aten.sort.default, torch.ops.aten.argsort.default):
            return function(*args, **kwargs or {})
        named = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
        return function.overloadpacket.stable(args[0], stable=True, **named)


@contextlib.contextmanager
def as_reference() -> Iterator[None]:
    """The context in which PyTorch gives reference results: with no gradients, and with stable sorts, as on the HTP."""
    with TORCH_LOCK, torch.no_grad(), _StableSorts():
        yield
