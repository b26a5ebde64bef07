"""Several methods or shapes of one program: naming them, and telling which one a call is for."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from .._passes.internals import tree_flatten, tree_leaves, tree_unflatten
from ..errors import QnnPassesError, unknown_name
from .inputs import checked_inputs, describe, own_copy, parameters_of
from .program import FORWARD, Captured

Methods = Mapping[str, Captured]
Call = tuple[str, list[Any]]  # a method and its flat inputs


def methods_of(model: Any, inputs: Any, shapes: Iterable[Any] | None) -> dict[str, tuple[Any, Any]]:
    """The model and the example inputs of each."""
    if not isinstance(model, Mapping):
        return {FORWARD: (model, inputs)} if shapes is None else _by_shape(model, inputs, shapes)
    if shapes is not None:
        raise QnnPassesError("`shapes` is for one model. With several methods, give each shape a method of its own.")
    if not model or not all(isinstance(name, str) and name.isascii() and name.isidentifier() for name in model):
        raise QnnPassesError(
            f"Name each method with letters, digits and '_', as in {{'decode': model}}, not {[*model]}."
        )
    inputs = dict.fromkeys(model) if inputs is None else inputs
    if not isinstance(inputs, Mapping) or set(inputs) != set(model):
        raise QnnPassesError(f"With several methods, `inputs` maps each of them to its inputs: {', '.join(model)}.")
    return {name: (each, inputs[name]) for name, each in model.items()}


def _by_shape(model: Any, inputs: Any, shapes: Any) -> dict[str, tuple[Any, Any]]:
    if isinstance(model, ExportedProgram):
        args, kwargs = model.example_inputs or ((), {})
        example = dict(zip(parameters_of(model), args, strict=False)) | kwargs if kwargs else args or None
        model, inputs = model.module(), example if inputs is None else inputs
    if inputs is None:
        raise QnnPassesError("Example inputs are needed: call lower(model, (x,), shapes=[...]).")
    if not isinstance(shapes, Iterable) or isinstance(shapes, Tensor | Mapping) or _as_shape(shapes):
        shapes = [shapes]
    examples = [own_copy(inputs), *(_example(own_copy(inputs), own_copy(each)) for each in shapes)]
    distinct: dict[str, Any] = {}
    for each in examples:
        distinct.setdefault(_signature(tree_leaves(each)), each)
    return {FORWARD + f"_{index}" * bool(index): (model, each) for index, each in enumerate(distinct.values())}


def _as_shape(value: Any) -> list[int] | None:
    if isinstance(value, str):
        if not re.fullmatch(r"[(\[]?\s*[1-9]\d*(\s*[xX,*]\s*[1-9]\d*)*[\s,]*[)\]]?", value.strip()):
            raise QnnPassesError(f"{value!r} is not a shape. Write it as 1x3x8x8.")
        return list(map(int, re.findall(r"\d+", value)))
    return list(value) if isinstance(value, list | tuple) and value and all(type(n) is int for n in value) else None


def _example(inputs: Any, given: Any) -> Any:
    """`given`, if it holds inputs. A shape stands for the example, tiled or cut to it."""
    leaves, structure = tree_flatten(inputs)
    places = [index for index, each in enumerate(leaves) if isinstance(each, Tensor)]
    if (shape := _as_shape(given)) and places:
        sizes: Any = [shape if leaves[index].shape == leaves[places[0]].shape else None for index in places]
    elif not isinstance(given, list | tuple) or any(isinstance(each, Tensor) for each in tree_leaves(given)):
        return given
    elif not all(sizes := list(map(_as_shape, given))) or len(sizes) != len(places):
        raise QnnPassesError(f"Each of `shapes` is inputs, a shape, or a shape for each of the {len(places)} tensors.")
    for index, size in zip(places, sizes, strict=True):
        if size and (len(size) != leaves[index].dim() or min(size) < 1):
            raise QnnPassesError(f"The shape {size} does not fit the example input, {describe(leaves[index])}.")
        for axis, length in enumerate(size or ()):
            leaves[index] = leaves[index].index_select(axis, torch.arange(length) % leaves[index].shape[axis])
    return tree_unflatten(leaves, structure)


def _signature(flat: Sequence[Any]) -> str:
    return ", ".join(describe(each) if isinstance(each, Tensor) else repr(each) for each in flat)


def checked_method(methods: Iterable[str], name: object) -> str:
    if str(name).strip() not in methods:
        raise unknown_name("method", name, methods)
    return str(name).strip()


def only_fit(fitting: Sequence[str], signatures: Mapping[str, str], given: Any) -> str:
    """The method that a call is for, from those that its inputs fit."""
    if len(fitting) > 1:
        raise QnnPassesError(f"These inputs fit {' and '.join(fitting)}. Name one with method=.")
    if not fitting:
        known = "".join(f"\n  {name}: {each}" for name, each in signatures.items())
        raise QnnPassesError(f"The program was not compiled for {_signature(tree_leaves(given))}. It has:{known}")
    return fitting[0]


def checked_call(
    methods: Methods, method: Any, inputs: Any, keywords: Mapping[str, Any] | None = None, as_model: bool = False
) -> Call:
    """With no `method`, the inputs pick it. With `as_model`, positions are those of the model's own parameters."""

    def call(name: str) -> Call:
        return name, checked_inputs(
            methods[name].program, inputs, keywords, methods[name].positional if as_model else ()
        )

    if method is not None or len(methods) == 1:
        return call(next(iter(methods)) if method is None else checked_method(methods, method))
    fitting = dict[str, list[Any]]()
    for name in methods:
        try:
            fitting.update([call(name)])
        except QnnPassesError:
            continue
    signatures = {name: _signature(each.inputs) for name, each in methods.items()}
    return (name := only_fit([*fitting], signatures, own_copy([inputs, keywords or {}]))), fitting[name]


def checked_calls(methods: Methods, samples: Any, name: str, method: Any = None) -> Iterator[Call]:
    """One at a time. A sample is inputs or a pair of a method and inputs; or `samples` maps methods to theirs.

    `name` is the argument that they came in.
    """
    if not isinstance(samples, Iterable) or isinstance(samples, str):
        raise QnnPassesError(f"{name} must be an iterable of the model's inputs, not {type(samples).__name__}.")
    if isinstance(samples, Mapping):
        is_by_method = samples and set(samples) <= set(methods) and all(map(_holds_samples, samples.values()))
        samples = ((key, each) for key, own in samples.items() for each in own) if is_by_method else [samples]
    count = 0
    for count, sample in enumerate(samples, 1):
        is_pair = isinstance(sample, list | tuple) and len(sample) == 2 and isinstance(sample[0], str)
        is_named = is_pair and (sample[0] in methods or len(methods) > 1)
        try:
            yield checked_call(methods, *(sample if is_named else (method, sample)))
        except QnnPassesError as error:
            raise QnnPassesError(f"{error}" + f" That is in sample {count - 1} of {name}." * (count > 1)) from None
    if not count:
        raise QnnPassesError(
            f"{name} is empty. Give at least one tuple of inputs, or leave it out to use the example inputs."
        )


def _holds_samples(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Tensor | str)
