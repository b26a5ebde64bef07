"""The bytes that each call moves outside the HTP, which the compiler's cycles leave out."""

from collections.abc import Container

from executorch.backends.qualcomm.utils.constants import QCOM_QUANTIZED_IO
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .._passes.exported_programs import placeholders, results_of
from .._passes.rows import READS
from ..backend.row_writes import Storage, stored_dtype, writes_of
from ..capture.state import state_ends


def crossing_bytes(delegated: ExportedProgram) -> int:
    """Returns the bytes of the inputs and outputs of all delegates."""
    total = 0
    for _, module, _ in get_lowered_submodules(delegated.graph_module):
        inputs = (
            node for node, spec in placeholders(module.original_module).items() if spec.kind == InputKind.USER_INPUT
        )
        for node in (*inputs, *results_of(module.original_module.graph)):
            if isinstance(value := node.meta.get("val"), Tensor):
                total += value.numel() * node.meta.get(QCOM_QUANTIZED_IO, value.dtype).itemsize
    return total


def copied_bytes(program: ExportedProgram, storage: Storage, overwritten: Container[str]) -> int:
    """Returns the bytes of the rows that the CPU reads and writes, and of the state that no delegate writes
    in place.
    """
    total, writes = (
        sum(node.meta["val"].nbytes for node in program.graph.nodes if node.target in READS),
        writes_of(program),
    )
    for name, (old, new) in state_ends(program).items():
        if name in writes:
            total += writes[name].all_input_nodes[-1].meta["val"].numel() * stored_dtype(storage[name]).itemsize
        elif old is not new and name not in overwritten:
            total += old.meta["val"].nbytes
    return total
