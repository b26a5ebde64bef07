"""The memory that a method needs on a device, from its file."""

import contextlib

from ..errors import QnnPassesError
from ..runtime.context_binary import binaries_of
from ..runtime.pte import Pte


def memory_bytes(pte: Pte) -> int:
    """Adds the weights and code for one chip, the spill-fill buffers and ExecuTorch's tensors, but not QNN's
    libraries.
    """
    held = len(pte.buffer) - pte.context_bytes + sum(pte.plan.non_const_buffer_sizes)
    contexts, spills = sum(map(len, pte.contexts)), [0]
    with contextlib.suppress(QnnPassesError):  # a later QNN has built it
        graphs = binaries_of(pte, pte.socs[-1]) if pte.socs else []
        contexts, spills = sum(len(graph.data) for graph in graphs), [0, *(graph.spill_bytes for graph in graphs)]
    contexts = max(contexts, sum(map(len, pte.contexts)) * pte.shares_weights)  # a pool lies beside the chips' parts
    return held + contexts + (max if pte.shares_spill else sum)(spills)


def megabytes(size: int) -> str:
    """Formats a number of bytes for people."""
    return f"{size / 1e6:,.{0 if size >= 1e7 else 2}f} MB"
