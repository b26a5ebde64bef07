"""Inputs as users pass them, checked against a program."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .._passes.internals import tree_leaves, tree_map
from ..errors import QnnPassesError


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    """A tuple of contiguous tensors, from a tuple, a list, one tensor or NumPy arrays."""

    def convert(value: Any) -> Any:
        value = torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value
        return value.detach().cpu().contiguous() if isinstance(value, Tensor) else value

    return tree_map(convert, tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,))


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
