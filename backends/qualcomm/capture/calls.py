"""Calls as users write them, and which method of a program each is for."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from .._passes.internals import tree_leaves
from ..errors import QnnPassesError, unknown_name
from .inputs import checked_inputs, describe, own_copy
from .method import Method

Methods = Mapping[str, Method]
MethodCall = tuple[str, list[Any]]  # a method and its flat inputs


def signature_of(inputs: Any) -> str:
    """Describes inputs by their dtypes and shapes."""
    return ", ".join(describe(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in tree_leaves(inputs))


def checked_method(methods: Iterable[str], name: object) -> str:
    """Returns the name of a method as the program has it, or raises."""
    if str(name).strip() not in methods:
        raise unknown_name("method", name, methods)
    return str(name).strip()


def pick_call(
    signatures: Mapping[str, Any], method: Any, flatten: Callable[[str], list[Any]], given: Any
) -> MethodCall:
    """Returns the method and the flat inputs of a call. With no `method` it takes the one that the inputs fit.

    `flatten` checks the inputs for a method, and raises if they do not fit.
    """
    if method is not None or len(signatures) == 1:
        name = next(iter(signatures)) if method is None else checked_method(signatures, method)
        return name, flatten(name)
    fitting = {}
    for name in signatures:
        with contextlib.suppress(QnnPassesError):
            fitting[name] = flatten(name)
    if len(fitting) > 1:
        raise QnnPassesError(f"These inputs fit {' and '.join(fitting)}. Name one with method=.")
    if not fitting:
        known = "".join(f"\n  {name}: {signature_of(inputs)}" for name, inputs in signatures.items())
        raise QnnPassesError(f"The program was not compiled for {signature_of(own_copy(given))}. It has:{known}")
    return fitting.popitem()


def checked_call(
    methods: Methods, method: Any, inputs: Any, keywords: Any = None, as_model: bool = False
) -> MethodCall:
    """Returns the method and the flat inputs of a user's call. With `as_model`, positions are those of `forward`."""

    def flatten(name: str) -> list[Any]:
        chosen = methods[name]
        return chosen.from_model(
            checked_inputs(chosen.exported, inputs, keywords, chosen.positional if as_model else ())
        )

    return pick_call(
        {name: method.inputs for name, method in methods.items()}, method, flatten, [inputs, keywords or {}]
    )


def checked_calls(methods: Methods, samples: Any, name: str, method: Any = None) -> Iterator[MethodCall]:
    """Yields the calls that `samples` stand for. `name` is the argument that they came in, for errors.

    A sample is inputs, or a pair of a method and inputs. `samples` may also map methods to their samples.
    """
    if not isinstance(samples, Iterable) or isinstance(samples, str):
        raise QnnPassesError(f"{name} must be an iterable of the model's inputs, not {type(samples).__name__}.")
    if isinstance(samples, Mapping):
        are_lists = all(
            isinstance(group, Iterable) and not isinstance(group, Tensor | str) for group in samples.values()
        )
        is_by_method = samples and are_lists and set(samples) <= set(methods)
        samples = ((key, sample) for key, group in samples.items() for sample in group) if is_by_method else [samples]
    count = 0
    for count, sample in enumerate(samples, 1):
        is_pair = isinstance(sample, list | tuple) and len(sample) == 2 and isinstance(sample[0], str)
        is_named = is_pair and (sample[0] in methods or len(methods) > 1)
        try:
            yield checked_call(methods, *(sample if is_named else (method, sample)))
        except QnnPassesError as error:
            raise QnnPassesError(f"{error}" + f" That is in sample {count - 1} of {name}." * (count > 1)) from None
    if not count:
        raise QnnPassesError(f"{name} is empty. Give at least one tuple of inputs.")
