"""Mutable buffers. A delegate does not initialize its own, so only caches, written before they are read, go in."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from .._passes.program import copy_program
from ..isolation import isolated
from .evaluate import evaluate_with_state

CACHE_BYTES = 128 << 10  # a mutable buffer of zeros that is at least this large is taken for a cache


def written_buffers(program: ExportedProgram) -> dict[str, Tensor]:
    """By the name of the buffer. `program` must be functional."""
    stored = program.state_dict | program.constants
    return {name: stored[name] for name in program.graph_signature.buffers_to_mutate.values()}


def replace_buffer(program: ExportedProgram, name: str, data: Tensor) -> None:
    (program.state_dict if name in program.state_dict else program.constants)[name] = data


def own_state(program: ExportedProgram) -> None:
    """Gives the program copies of the buffers that it writes to."""
    for name, data in written_buffers(program).items():
        replace_buffer(program, name, data.detach().clone())


def has_initial_state(program: ExportedProgram) -> bool:
    return any(each.nbytes < CACHE_BYTES or each.any() for each in written_buffers(program).values())


def clear_warm_caches(program: ExportedProgram, inputs: list[Any], timeout: float) -> ExportedProgram:
    """Empties caches that hold nothing but what the example inputs write, as after one eager run of the model."""
    written = written_buffers(program)
    if any(each.nbytes < CACHE_BYTES for each in written.values()) or not any(each.any() for each in written.values()):
        return program
    fresh = copy_program(program)
    for name, data in written.items():
        replace_buffer(fresh, name, torch.zeros_like(data))

    def refills_them() -> bool:
        results = zip(program.graph_signature.output_specs, evaluate_with_state(fresh, inputs), strict=True)
        pairs = [(value, written[spec.target]) for spec, value in results if spec.target in written]
        return all(torch.allclose(*pair, atol=1e-5) for pair in pairs)

    # In a child, as a delegate that is later loaded here may take freed memory for its cache.
    return fresh if isolated(refills_them, "A run of the model", timeout)[0] else program
