"""Calls as users write them, and which method of a program each is for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._passes.internals import tree_leaves
from ..errors import QnnPassesError, unknown_name
from .inputs import checked_inputs, describe, own_copy
from .method import Method

Methods = Mapping[str, Method]
Call = tuple[str, list[Any]]  # a method and its flat inputs


def signature_of(flat: Sequence[Any]) -> str:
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
        raise QnnPassesError(f"The program was not compiled for {signature_of(tree_leaves(given))}. It has:{known}")
    return fitting[0]


def checked_call(
    methods: Methods, method: Any, inputs: Any, keywords: Mapping[str, Any] | None = None, as_model: bool = False
) -> Call:
    """With no `method`, the inputs pick it. With `as_model`, positions are those of the model's own parameters."""

    def call(name: str) -> Call:
        return name, checked_inputs(
            methods[name].exported, inputs, keywords, methods[name].positional if as_model else ()
        )

    if method is not None or len(methods) == 1:
        return call(next(iter(methods)) if method is None else checked_method(methods, method))
    fitting = dict[str, list[Any]]()
    for name in methods:
        try:
            fitting.update([call(name)])
        except QnnPassesError:
            continue
    signatures = {name: signature_of(each.inputs) for name, each in methods.items()}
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
        raise QnnPassesError(f"{name} is empty. Give at least one tuple of inputs.")


def _holds_samples(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Tensor | str)
