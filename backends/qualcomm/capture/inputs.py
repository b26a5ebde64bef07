"""Inputs as users pass them, by position or by name, checked against a program."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from .._passes.exported_programs import placeholders, results_of
from .._passes.internals import tree_leaves, tree_map, tree_unflatten
from ..errors import QnnPassesError, unknown_name

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def own_copy(inputs: Any) -> Any:
    """Returns a copy of the inputs as row-major tensors in plain containers.

    `contiguous` would not do, as it keeps the odd strides of an axis of size 1.
    """

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):  # one that PyTorch cannot look into, such as a tokenizer's result
            return {key: own_copy(item) for key, item in value.items()}
        value = torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value
        return value.detach().cpu().clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value

    return tree_map(convert, inputs)


def _positional(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)


def readings(model: Any, inputs: Any) -> Iterator[Arguments | QnnPassesError]:
    """Yields the calls that example inputs may stand for, the likelier first. An error says why they are not
    keywords.
    """
    if isinstance(inputs, Mapping):
        parameters, names = _parameters(model), keyword_names(model)
        others = [key for key in inputs if key not in names]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if not others or (takes_any and (not names or len(others) < len(inputs))):
            yield (), dict(inputs)
        else:
            yield unknown_name("keyword", others[0], names, f"forward takes: {', '.join(names)}.")
    yield _positional(inputs), {}


def _parameters(model: Any) -> Iterable[inspect.Parameter]:
    return inspect.signature(getattr(model, "forward", model)).parameters.values()


def keyword_names(model: Any) -> list[str]:
    """Returns the parameters of `forward` that a call can fill by name."""
    return [
        parameter.name
        for parameter in _parameters(model)
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


def positional_names(model: Any) -> tuple[str, ...]:
    """Returns the parameters of `forward` that a call can fill by position."""
    if isinstance(model, ExportedProgram):
        return ()
    return tuple(
        parameter.name for parameter in _parameters(model) if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    )


def input_values(program: ExportedProgram) -> dict[str, Any]:
    """The fake value of each user input, by name."""
    pairs = placeholders(program).items()
    return {node.name: node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT}


def output_nodes(program: ExportedProgram) -> list[Any]:
    """Returns the nodes of the outputs, without state. A constant stands for itself."""
    pairs = zip(results_of(program.graph), program.graph_signature.output_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def output_values(program: ExportedProgram) -> list[Any]:
    """The fake value of each output."""
    return [node.meta.get("val") if isinstance(node, Node) else node for node in output_nodes(program)]


def parameters_of(program: ExportedProgram) -> dict[str, Any]:
    """The structure of each argument by its name, with positions among the flat inputs in place of tensors."""
    signature = program.module_call_graph[0].signature
    args, kwargs = tree_unflatten(range(signature.in_spec.num_leaves), signature.in_spec)
    names = [*(signature.forward_arg_names or ())][: len(args)]
    names += [f"argument {index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=True)) | kwargs


def input_names(program: ExportedProgram) -> list[str]:
    """Returns a name for each flat input: its parameter, its key in a mapping, or else the one from torch.export."""
    parameters, exported = parameters_of(program), list(input_values(program))
    tables = [table for table in (*parameters.values(), parameters) if isinstance(table, Mapping)]
    named = {place: str(name) for table in tables for name, place in table.items() if isinstance(place, int)}
    names = [named.get(place, name) for place, name in enumerate(exported)]
    return names if len(set(names)) == len(names) else exported


def checked_inputs(program: ExportedProgram, inputs: Any, keywords: Any = None, order: Sequence[str] = ()) -> list[Any]:
    """Returns flat inputs that fit the program, or raises. Positions are those of `order`, or else of the example."""
    args: Sequence[Any] = own_copy(_positional(inputs))
    kwargs, parameters = own_copy(dict(keywords or {})), parameters_of(program)
    if len(args) == 1 and isinstance(args[0], Mapping) and _names_parameters(args[0], parameters, order):
        kwargs, args = {**args[0], **kwargs}, []
    wanted = input_values(program)
    if kwargs or _holds_mapping(args) or len(args) == len(parameters) == len(wanted):
        fixed = {index: fake for index, fake in enumerate(wanted.values()) if not isinstance(fake, Tensor)}
        given = _by_name(parameters, [*order, *[*parameters][len(order) :]], args, kwargs, fixed)
    else:
        given = tree_leaves(args)
    if len(given) != len(wanted):
        names = ", ".join(wanted)
        raise QnnPassesError(f"The model takes {len(wanted)} inputs ({names}), and {len(given)} were given.")
    for value, (name, fake) in zip(given, wanted.items(), strict=True):
        if not isinstance(fake, Tensor):
            if isinstance(value, Tensor) or (isinstance(fake, int | float | str) and value != fake):
                raise QnnPassesError(f"Input {name} was fixed to {fake!r} when the model was exported.")
        elif not isinstance(value, Tensor) or value.dtype != fake.dtype or not _fits(value, fake):
            raise QnnPassesError(f"Input {name} must be {describe(fake)}, not {describe(value)}.")
    return given


def _names_parameters(mapping: Mapping[str, Any], parameters: dict[str, Any], order: Sequence[str]) -> bool:
    first = parameters.get(order[0]) if order else next(iter(parameters.values()), None)
    return not isinstance(first, Mapping) or (set(mapping) != set(first) and set(mapping) <= set(parameters))


def _holds_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list | tuple) and any(map(_holds_mapping, value)))


def _by_name(
    parameters: dict[str, Any], order: list[str], args: Sequence[Any], kwargs: dict[str, Any], fixed: dict[int, Any]
) -> list[Any]:
    """An argument that was fixed at export, such as a flag, may be left out."""
    if len(args) > len(order):
        raise QnnPassesError(f"The model takes {', '.join(parameters)}, and {len(args)} inputs were given by position.")
    given = dict(zip(order, args, strict=False))
    if twice := [name for name in kwargs if name in given]:
        raise QnnPassesError(f"Input {twice[0]} was given both by position and by name.")
    defaults = {name: fixed[value] for name, value in parameters.items() if isinstance(value, int) and value in fixed}
    given = {name: value for name, value in (given | kwargs).items() if value is not None or name in parameters}
    return _aligned(parameters, defaults | given, "keyword", "The model takes")


def _aligned(structure: Any, value: Any, noun: str, owner: str) -> list[Any]:
    """The leaves of `value`, with those of each mapping in the order of `structure`."""
    if isinstance(structure, Mapping) and isinstance(value, Mapping):
        names = list(map(str, structure))
        if others := [key for key in value if key not in structure]:
            raise unknown_name(noun, others[0], names, f"{owner}: {', '.join(names)}.")
        if missing := [str(key) for key in structure if key not in value]:
            raise QnnPassesError(f"The inputs lack {', '.join(missing)}. {owner}: {', '.join(names)}.")
        return [leaf for key in structure for leaf in _aligned(structure[key], value[key], "key", f"{key} holds")]
    if isinstance(structure, list | tuple) and isinstance(value, list | tuple) and len(structure) == len(value):
        return [leaf for pair in zip(structure, value, strict=True) for leaf in _aligned(*pair, noun, owner)]
    return tree_leaves(value)


def _fits(value: Tensor, fake: Tensor) -> bool:
    sizes = zip(value.shape, fake.shape, strict=False)
    return value.dim() == fake.dim() and all(
        isinstance(traced, torch.SymInt) or size == traced for size, traced in sizes
    )


def has_static_shapes(values: Any) -> bool:
    """Whether no tensor among the values has a symbolic size."""
    return all(isinstance(size, int) for value in tree_leaves(values) for size in getattr(value, "shape", ()))


def describe(value: Any) -> str:
    """Returns a value's type and shape, such as "float32[1, 3, 8, 8]"."""
    is_tensor = isinstance(value, Tensor)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if is_tensor else type(value).__name__
