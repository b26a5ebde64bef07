"""The first part of a model, for one whose end cannot be traced."""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

from torch.nn import Module

from ..errors import QnnPassesError, unknown_name
from .private_copy import private_copy, with_forward

_results: ContextVar[dict[str, Any]] = ContextVar("results")  # of the running call, by path


class _Reached(BaseException):
    """Ends a `forward` early. A model's own `except Exception` lets it pass."""


def up_to(model: Module, *paths: str) -> Module:
    """Returns the first part of a model, for one whose end cannot be traced.

    The result takes the model's inputs and shares its weights. It returns the first result of the module, or a tuple
    with that of each.

    Args:
        model: The whole model, which is not changed.
        paths: The paths of the modules at which to stop, such as "head".
    """
    known = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    if strangers := [path for path in paths or [""] if path not in known]:
        raise unknown_name("module", strangers[0], known, "`model.named_modules()` has the paths.")
    copy = private_copy(model)
    for path in (path for path in known if any(f"{end}.".startswith(f"{path}.") for end in paths)):
        module = copy.get_submodule(path)
        module.__class__ = _stopping(type(module), path, {*paths})

    @functools.wraps(type(model).forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        _results.set(results := dict[str, Any]())
        with contextlib.suppress(_Reached):
            type(self).forward(self, *args, **kwargs)
        _results.set({})
        if missing := [path for path in paths if path not in results]:
            raise QnnPassesError(f"The model never calls its module {missing[0]}.")
        return tuple(results[path] for path in paths) if len(paths) > 1 else results[paths[0]]

    return with_forward(copy, forward)


def _stopping(base: Any, path: str, ends: set[str]) -> type[Module]:
    """PyTorch's tracer cannot bear an exception that leaves a module's call. So each call returns, and raises anew."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(_Reached):
            return base.forward(self, *args, **kwargs)

    def call(self: Module, *args: Any, **kwargs: Any) -> Any:
        _results.get().setdefault(path, result := base.__call__(self, *args, **kwargs))
        if ends <= _results.get().keys():
            raise _Reached
        return result

    return type(base.__name__, (base,), {"forward": forward, "__call__": call, "__module__": base.__module__})
