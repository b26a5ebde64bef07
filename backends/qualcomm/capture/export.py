"""torch.export, for a model called as its users call it."""

import functools
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._passes.internals import tree_map
from ..errors import QnnPassesError, first_line
from ..support.host import quietly
from .inputs import Arguments, readings
from .private_copy import private_copy, shallow_copy
from .widened import hide_widened

_EXPORTABLE = (torch.Tensor, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool, type(None))


def export_call(model: Any, inputs: Any) -> tuple[ExportedProgram, Arguments, list[str]]:
    """The program, the arguments that `inputs` stand for, and the types of the outputs that were left out.

    `model` is a module, or a method of one.
    """
    errors, dropped = [], dict[str, None]()
    for reading in readings(model, inputs):
        if isinstance(reading, QnnPassesError):
            errors.append(reading)
            continue
        try:
            restore = hide_widened(traceable := _traceable(model, dropped))
            return restore(export(traceable, *reading)), reading, list(dropped)
        except QnnPassesError as error:
            errors.append(error)
    if len(errors) > 1 and errors[0].__cause__ is None:
        raise QnnPassesError(f"{errors[0]} Taken as one argument, the mapping fails too: {errors[1]}") from errors[1]
    raise errors[0]


def _traceable(model: Any, dropped: dict[str, None]) -> torch.nn.Module:
    """A copy whose `forward` is the call, and returns None for an object that PyTorch cannot look into."""
    if isinstance(model := private_copy(model), torch.fx.GraphModule | torch.jit.ScriptModule):
        return model
    entry = getattr(model, "forward", model)
    module = getattr(model, "__self__", model)
    forward = module.forward

    def exportable(value: Any) -> Any:
        return value if isinstance(value, _EXPORTABLE) else dropped.setdefault(type(value).__name__)

    @functools.wraps(entry)
    def call(*args: Any, **kwargs: Any) -> Any:
        module.forward = forward  # for a method that calls `self(x)`
        result = entry(*args, **kwargs)
        module.forward = call
        cleaned = tree_map(exportable, result)
        return cleaned if dropped else result

    module.forward = call
    return module


def with_forward(model: torch.nn.Module, forward: Callable[..., Any]) -> Any:
    """A shallow copy, in which that function is the method `forward`."""
    module = shallow_copy(model)
    module.forward = types.MethodType(forward, module)
    return module


def export(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> ExportedProgram:
    try:
        with quietly():
            return torch.export.export(module, arguments, keywords)
    except (Exception, SystemExit) as error:
        ours = (Path(__file__).parent, Path(__file__).parents[1] / "transformers")
        library = (*map(str, (Path(torch.__file__).parent, *ours)), "<")
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(library)]
        place = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
        branches = isinstance(error, GuardOnDataDependentSymNode)
        advice = "it branches on a tensor's value; use torch.where or torch.cond"
        cause = advice if branches else first_line(error).rstrip(".")
        raise QnnPassesError(f"torch.export cannot trace the model{place}: {cause}.") from error
