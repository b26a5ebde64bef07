"""torch.export, for a model called as its users call it."""

import functools
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from .._passes.internals import tree_map
from ..errors import QnnPassesError, first_line
from ..support.host import quietly
from .inputs import Arguments, readings

_EXPORTABLE = (torch.Tensor, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool, type(None))


def export_call(model: torch.nn.Module, inputs: Any) -> tuple[ExportedProgram, Arguments, list[str]]:
    """The program, the arguments that `inputs` stand for, and the types of the outputs that were left out."""
    errors, dropped = [], dict[str, None]()
    for reading in readings(model, inputs):
        if isinstance(reading, QnnPassesError):
            errors.append(reading)
            continue
        try:
            return export(_without_opaque_outputs(model, dropped), *reading), reading, list(dropped)
        except QnnPassesError as error:
            errors.append(error)
    if len(errors) > 1 and errors[0].__cause__ is None:
        raise QnnPassesError(f"{errors[0]} Taken as one argument, the mapping fails too: {errors[1]}") from errors[1]
    raise errors[0]


def _without_opaque_outputs(model: torch.nn.Module, dropped: dict[str, None]) -> torch.nn.Module:
    """A shallow copy that returns None for an object that PyTorch cannot look into, such as a cache."""
    if isinstance(model, torch.fx.GraphModule | torch.jit.ScriptModule):
        return model

    def exportable(value: Any) -> Any:
        return value if isinstance(value, _EXPORTABLE) else dropped.setdefault(type(value).__name__)

    @functools.wraps(model.forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        cleaned = tree_map(exportable, result)
        return cleaned if dropped else result

    twin = _shallow_copy(model)
    inner, twin.forward = twin.forward, call
    return twin


def with_forward(model: torch.nn.Module, forward: Callable[..., Any]) -> Any:
    """A shallow copy, in which that function is the method `forward`."""
    twin = _shallow_copy(model)
    twin.forward = types.MethodType(forward, twin)
    return twin


def _shallow_copy(model: torch.nn.Module) -> Any:
    twin = object.__new__(type(model))  # `copy.copy` refuses a layer with a parametrization
    vars(twin).update(vars(model))
    return twin


def export(
    module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None
) -> ExportedProgram:
    try:
        with quietly():
            return torch.export.export(module, arguments, keywords)
    except Exception as error:
        library = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(library)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
        branches = "DataDependent" in type(error).__name__
        cause = (
            "it branches on a tensor's value; use torch.where or torch.cond"
            if branches
            else first_line(error).rstrip(".")
        )
        raise QnnPassesError(f"torch.export cannot trace the model{place}: {cause}.") from error
