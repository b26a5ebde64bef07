"""Runs a functional program on the CPU. Neither its buffers nor the inputs change."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from .._passes.program import stored_tensors
from ..host import TORCH_LOCK


def evaluate(program: ExportedProgram, inputs: list[Any]) -> list[Any]:
    """The flat outputs."""
    pairs = zip(evaluate_with_state(program, inputs), program.graph_signature.output_specs, strict=True)
    return [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def evaluate_with_state(program: ExportedProgram, inputs: list[Any]) -> list[Any]:
    """The new values of the buffers that it writes to, and then the outputs."""
    with TORCH_LOCK, torch.no_grad():
        return list(program.graph_module(*graph_arguments(program, inputs)))


def graph_arguments(program: ExportedProgram, inputs: list[Any]) -> list[Any]:
    stored, supply = stored_tensors(program), iter(inputs)
    return [
        next(supply) if spec.kind == InputKind.USER_INPUT else stored[spec.arg.name]
        for spec in program.graph_signature.input_specs
    ]
