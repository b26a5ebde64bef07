"""Turns a rule's function into a graph, once for each distinct signature."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from ...errors import QnnPassesError, first_line
from ..exported_programs import example_shape
from ..internals import is_edge, mkldnn, schema, tree_leaves, tree_map_only
from .call import Call
from .editor import Editor
from .record import record
from .rule import Decline, Kind, Rule, RuleFailed


class Tracer:
    """Traces the rules for one graph, and remembers each trace."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._traces: dict[Hashable, Graph | Decline] = {}

    def trace(self, rule: Rule, call: Call) -> tuple[Graph, list[Node]]:
        """The rule's graph for this call, and the nodes that its placeholders stand for."""
        arguments = _arguments(rule, call)
        inputs: list[Node] = []
        map_arg(arguments, inputs.append)
        used = list(map(call.uses_output, range(len(call.out)))) if isinstance(call.out, list | tuple) else None
        signature = repr((map_arg(arguments, self._describe), self._describe(call.node), used))
        key = rule, call.node.target, call.precision, signature
        if key not in self._traces:
            try:
                self._traces[key] = self._trace(rule, call, arguments, inputs, used)
            except Decline as reason:
                self._traces[key] = Decline(str(reason))
            except QnnPassesError:
                raise
            except Exception as error:
                if rule.kind is Kind.USER:
                    raise QnnPassesError(f"Your rule {rule.name} failed on {call.op}: {first_line(error)}") from error
                self._traces[key] = RuleFailed(f"it could not be traced ({first_line(error)})")
        found = self._traces[key]
        if isinstance(found, Decline):
            raise type(found)(*found.args)
        return found, inputs

    def _describe(self, node: Node) -> Any:
        return tree_map_only(Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype), self._editor.value(node))

    def _trace(self, rule: Rule, call: Call, arguments: Any, inputs: list[Node], used: list[bool] | None) -> Graph:
        editor = self._editor
        extras = {"op": call.op, "out": call.out, "quantized": call.quantized}
        extras = {name: value for name, value in extras.items() if name in _keywords(rule.function)}

        def flat(*values: Any) -> Any:
            supply = iter(values)
            args, kwargs = _plain(map_arg(arguments, lambda _: next(supply)))
            result = rule.function(*args, **kwargs, **extras)
            if used is None:
                return _conform(result, call.out)
            results = [result] if isinstance(result, Tensor) else list(result)
            return [_conform(results[index], call.out[index]) if wanted else None for index, wanted in enumerate(used)]

        shapes = editor.fake_mode.shape_env
        no_guards = shapes.suppress_guards() if shapes else contextlib.nullcontext()
        with no_guards, torch.no_grad(), mkldnn(False):  # or an LSTM decomposes into one CPU kernel
            values = [editor.fake_like(editor.value(node)) for node in inputs]
            with editor.fake_mode:
                traced = record(flat, values, symbolic=call.symbolic, whole_composites=not is_edge(call.node.target))
        if call.op in {node.target for node in traced.nodes} and rule.last_resort:
            raise Decline("PyTorch has no decomposition of it for these arguments")
        return traced


def _arguments(rule: Rule, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional arguments with their defaults, and the keyword-only ones that the function takes."""
    if rule.operands:
        return tuple(rule.operands(call)), {}
    keyword_only = {argument.name for argument in schema(call.op).arguments if argument.kwarg_only}
    accepted = _keywords(rule.function)
    args = tuple(value for name, value in call.operands.items() if name not in keyword_only)
    taken = keyword_only if "**" in accepted else keyword_only & accepted
    return args, {name: value for name, value in call.node.kwargs.items() if name in taken}


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    """A function asks for `op`, `out` or `quantized` by having a keyword-only parameter of that name."""
    names = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            names.add("**")
        elif parameter.kind is parameter.KEYWORD_ONLY or name not in ("op", "out", "quantized"):
            names.add(name)
    return frozenset(names)


def _plain(arguments: Any) -> Any:
    """Ordinary lists in place of fx's immutable ones."""
    args, kwargs = map_aggregate(arguments, lambda argument: argument)
    return [list(argument) if isinstance(argument, list) else argument for argument in args], dict(kwargs)


def _conform(result: Any, expected: Any) -> Any:
    if expected is None:
        return None
    if not isinstance(result, Tensor) or example_shape(result) != example_shape(expected):
        got = [tuple(getattr(leaf, "shape", ())) for leaf in tree_leaves(result)]
        raise ValueError(f"it returns shape {got[0] if len(got) == 1 else got}, not {tuple(expected.shape)}")
    return result if result.dtype == expected.dtype else result.to(expected.dtype)
