"""A model to trace. Tracing swaps the weights of its modules for fake ones, which the caller's threads must not see."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

_TABLES = frozenset(name for name, value in vars(Module()).items() if isinstance(value, dict | set))


def shallow_copy(value: Any) -> Any:
    """Returns a new object of the same type with the same attributes."""
    copy = object.__new__(type(value))  # `copy.copy` refuses a layer with a parametrization
    vars(copy).update(vars(value))
    return copy


def with_forward(model: Module, forward: Callable[..., Any]) -> Any:
    """Returns a shallow copy of the model, with that function as its method `forward`."""
    module = shallow_copy(model)
    module.forward = types.MethodType(forward, module)
    return module


def private_copy(model: Any) -> Any:
    """Copies the modules and what leads to them: containers, methods, closures and helper objects. Tensors
    are shared.
    """
    copies: dict[int, tuple[Any, Any]] = {}  # with the original, whose id must not be used again

    def copied(value: Any) -> Any:
        if id(value) not in copies:
            holds_modules = _holds_modules(value)
            copies[id(value)] = value, shallow_copy(value) if holds_modules else value
            for name, part in vars(value).items() if holds_modules else ():
                vars(copies[id(value)][1])[name] = copied(part).copy() if name in _TABLES else copied(part)
            if not holds_modules:
                copies[id(value)] = value, rebuilt(value)
        return copies[id(value)][1]

    def rebuilt(value: Any) -> Any:
        old = _parts(value)
        new = list(map(copied, old))
        return value if all(a is b for a, b in zip(old, new, strict=True)) else _with_parts(value, new)

    return copied(model)


def _holds_modules(value: Any) -> bool:
    if isinstance(value, Module):
        return not isinstance(value, ScriptModule)
    is_plain_object = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
    return is_plain_object and any(isinstance(part, Module) for part in vars(value).values())


def _parts(value: Any) -> list[Any]:
    match value:
        case dict():
            return list(value.values())
        case list() | tuple():
            return list(value)
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.FunctionType():
            return [value.__defaults__, *(value.__closure__ or ())]
        case types.CellType() if value != types.CellType():
            return [value.cell_contents]
    return []


def _with_parts(value: Any, parts: list[Any]) -> Any:
    match value:
        case dict():
            (table := value.copy()).update(zip(value, parts, strict=True))
            return table
        case list() | tuple():
            return getattr(value, "_make", type(value))(parts)
        case functools.partial():
            return functools.partial(parts[0], *parts[1], **parts[2])
        case types.FunctionType():
            function = types.FunctionType(value.__code__, value.__globals__, None, parts[0], tuple(parts[1:]))
            function.__kwdefaults__ = value.__kwdefaults__
            vars(function).update(vars(value))
            return function
    return type(value)(*parts)
