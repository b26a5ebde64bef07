"""From what the user passes to an ExportedProgram that records where each node came from."""

import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from .._passes import origin
from .._passes.functional import functional_program, updates_statistics
from .._passes.internals import tree_leaves, tree_map
from .._passes.program import copy_program, stored_tensors
from ..errors import QnnPassesError, first_line, unknown_name
from ..native_log import quiet_python

aten = torch.ops.aten


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    """A tuple of contiguous tensors, from a tuple, a list, one tensor or NumPy arrays."""

    def convert(value: Any) -> Any:
        value = torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value
        return value.detach().cpu().contiguous() if isinstance(value, Tensor) else value

    return tree_map(convert, tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,))


def capture(model: Any, inputs: Any) -> tuple[ExportedProgram, list[Any]]:
    """Our own copy of the program, and its flat inputs."""
    if isinstance(model, ExportedProgram):
        program = copy_program(model)
        inputs = model.example_inputs if inputs is None else inputs
    elif not isinstance(model, torch.nn.Module):
        raise QnnPassesError(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.")
    if inputs is None:
        raise QnnPassesError("Example inputs are needed: call lower(model, (x,)).")
    if isinstance(model, torch.nn.Module):
        program = export(model, as_arguments(inputs))
    for node in program.graph.nodes:
        if (
            node.op == "placeholder"
            and isinstance(value := node.meta.get("val"), Tensor)
            and node.name in program.graph_signature.user_inputs
        ):
            node.meta["val"] = value.contiguous()  # the delegate reads every input in row-major order
        if updates_statistics(node) or (node.target is aten.dropout.default and node.args[2] and node.args[1]):
            raise QnnPassesError(f"The model is in training mode ({origin.origin_of(node)}). Call model.eval() first.")
        if node.op == "call_function":
            origin.stamp(node)
    return program, checked_inputs(program, inputs)


def export(
    module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None
) -> ExportedProgram:
    try:
        with quiet_python(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.export.export(module, arguments, keywords)
    except Exception as error:
        library = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1] / "lowering"), "<")
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(library)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
        branches = "DataDependent" in type(error).__name__
        cause = (
            "it branches on a tensor's value; use torch.where or torch.cond"
            if branches
            else first_line(error).rstrip(".")
        )
        raise QnnPassesError(f"torch.export cannot trace the model{place}: {cause}.") from error


def input_values(program: ExportedProgram) -> dict[str, Any]:
    """The fake value of each user input, by name."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node.name: node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT}


def checked_inputs(program: ExportedProgram, inputs: Any) -> list[Any]:
    """Flat inputs that fit the program."""
    given, wanted = tree_leaves(as_arguments(inputs)), input_values(program)
    if len(given) != len(wanted):
        raise QnnPassesError(
            f"The model takes {len(wanted)} inputs ({', '.join(wanted)}), and {len(given)} were given."
        )
    for value, (name, fake) in zip(given, wanted.items(), strict=True):
        if not isinstance(fake, Tensor):
            if isinstance(fake, int | float | str) and (isinstance(value, Tensor) or value != fake):
                raise QnnPassesError(f"Input {name} was fixed to {fake!r} when the model was exported.")
        elif not isinstance(value, Tensor) or value.dtype != fake.dtype or not _fits(value, fake):
            raise QnnPassesError(f"Input {name} must be {describe(fake)}, not {describe(value)}.")
    return given


def _fits(value: Tensor, fake: Tensor) -> bool:
    return value.dim() == fake.dim() and all(
        isinstance(wanted, torch.SymInt) or size == wanted for size, wanted in zip(value.shape, fake.shape, strict=True)
    )


def describe(value: Any) -> str:
    """Such as "float32[1, 3, 8, 8]"."""
    return (
        f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if isinstance(value, Tensor)
        else type(value).__name__
    )


def evaluate(program: ExportedProgram, inputs: list[Any]) -> list[Any]:
    """The program's flat outputs on the CPU. Neither its buffers nor the inputs change."""
    program = functional_program(copy_program(program))
    pairs = zip(evaluate_all(program, inputs), program.graph_signature.output_specs, strict=True)
    return [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def evaluate_all(program: ExportedProgram, inputs: list[Any]) -> list[Any]:
    """Of a functional program, with the new values of what it writes to."""
    stored, supply = stored_tensors(program), iter(inputs)
    arguments = [
        next(supply) if spec.kind == InputKind.USER_INPUT else stored[spec.arg.name]
        for spec in program.graph_signature.input_specs
    ]
    with torch.no_grad():
        return list(program.graph_module(*arguments))


def mark_for_cpu(program: ExportedProgram, names: str | Iterable[str]) -> None:
    """A name is a module path, an operator (`aten.sin`, `sin`) or one node (`node:sin_1`)."""
    spellings = {node: _spellings(node) for node in program.graph.nodes if node.op == "call_function"}
    for name in [names] if isinstance(names, str) else names:
        wanted = str(name).strip().removeprefix("torch.ops.").replace("::", ".")
        matches = [node for node, known in spellings.items() if wanted in known]
        if not matches:
            known = set().union(*spellings.values())
            raise unknown_name(
                "module or operator",
                name,
                known,
                "keep_on_cpu takes a module path, an operator or a node of this model.",
            )
        for node in matches:
            origin.stamp(node, cpu=True)


def _spellings(node: torch.fx.Node) -> set[str]:
    record = origin.record(node)
    parts = record["op"].split(".")
    paths = [path.split(".") for path in origin.module_paths(node) if path]
    modules = {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}
    return {f"node:{record['node']}", record["op"], ".".join(parts[:2]), *parts[1:2], *modules}
