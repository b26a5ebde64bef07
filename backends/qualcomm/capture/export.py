"""torch.export, for a model called as its users call it."""

import functools
from typing import Any

import torch
from torch.export import ExportedProgram

from .._passes.internals import tree_map
from ..errors import QnnPassesError
from ..support.host import quietly
from .detections import tracing_detectors
from .diagnosis import describe_failure, naming_the_traceable_part
from .inputs import Arguments, readings
from .private_copy import private_copy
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
            with naming_the_traceable_part(model, *reading):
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


def export(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> ExportedProgram:
    """Calls torch.export, and turns its failure into an error that names the line."""
    try:
        with quietly(), tracing_detectors():
            return torch.export.export(module, arguments, keywords)
    except (Exception, SystemExit) as error:
        raise QnnPassesError(describe_failure(error, module)) from error
