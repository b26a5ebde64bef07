"""What to tell the user when torch.export fails: the line, the cause, and the part of the model that can be traced."""

import contextlib
import functools
import inspect
import itertools
import site
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import Module

from .._passes.exported_programs import placeholders, results_of
from .._passes.internals import tree_leaves
from .._passes.origin import is_of_torch
from ..errors import QnnPassesError, first_line
from .inputs import has_static_shapes
from .prefix import up_to
from .private_copy import private_copy

_OURS = tuple(str(Path(__file__).parents[1] / folder) for folder in ("capture", "transformers"))
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


def describe_failure(error: BaseException, module: Module) -> str:
    """Says why export failed, with the innermost line outside PyTorch, and the user's own line that leads there."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame for frame in frames if not is_of_torch(frame.filename) and not frame.filename.startswith(_OURS)]
    users_lines = [frame for frame in lines if not frame.filename.startswith(_INSTALLED)]
    places = dict.fromkeys(
        f"{frame.filename}:{frame.lineno} ({frame.line})" for frame in [*lines[-1:], *users_lines[-1:]]
    )
    place = f" at {', called from '.join(places)}" if places else _definition(module)
    advice = "it branches on a tensor's value; use torch.where or torch.cond"
    cause = advice if isinstance(error, GuardOnDataDependentSymNode) else first_line(error).rstrip(".")
    return f"torch.export cannot trace the model{place}: {cause}."


def _definition(module: Module) -> str:
    """For an error that comes before or after the model's own code."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return f" whose forward is at {code.co_filename}:{code.co_firstlineno}" if code else ""


@contextlib.contextmanager
def naming_the_traceable_part(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[None]:
    """Adds to an error inside it which part of the model can be traced."""
    try:
        yield
    except QnnPassesError as error:
        error.args = (f"{error}{_traceable_part(model, arguments, keywords)}",)
        raise


def _traceable_part(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    """Advice, if modules with weights return before the line that fails, and before a shape depends on the data."""
    if not isinstance(model, Module) or "forward" in vars(model):
        return ""
    watched, done = private_copy(model), dict[str, Any]()  # the first result of each, in the order in which they return

    def keep(path: str, _: Module, __: Any, result: Any) -> None:
        done.setdefault(path, result)

    for path, module in watched.named_modules():
        if path and next(module.parameters(), None) is not None:
            module.register_forward_hook(functools.partial(keep, path))
    with contextlib.suppress(Exception, SystemExit):
        torch.export.export(watched, arguments, keywords)
    static = list(itertools.takewhile(lambda path: has_static_shapes(done[path]), done))
    paths = [path for path in static if not any(path.startswith(f"{outer}.") for outer in static)]
    with contextlib.suppress(Exception):
        program = torch.export.export(up_to(model, *paths), arguments, keywords)
        results, sizes = iter(results_of(program.graph)), [len(tree_leaves(done[path])) for path in paths]
        ends = {path: [next(results) for _ in range(size)] for path, size in zip(paths, sizes, strict=True)}
        read = _ancestors([node for nodes in ends.values() for node in nodes if isinstance(node, Node)])
        last = [path for path, nodes in ends.items() if not read.issuperset(nodes)]
        stored = (spec.target for node, spec in placeholders(program).items() if node in read)
        weights = {name: weight.numel() for name, weight in model.named_parameters()}
        share = sum(weights.get(str(name), 0) for name in stored) / sum(weights.values())
        return (
            f" The part up to {' and '.join(last)} can be traced, and has {share:.0%} of the weights. Lower "
            f"qnn_passes.up_to(model, {', '.join(map(repr, last))}), and do the rest in the app."
        )
    return ""


def _ancestors(nodes: list[Node]) -> set[Node]:
    found, waiting = set[Node](), [source for node in nodes for source in node.all_input_nodes]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found
