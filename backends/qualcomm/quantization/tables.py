"""Tables that the CPU looks up. Calibration reaches few of their rows, and an app may reach any."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.fx import Node

from .._passes.precision import planned_precision
from .._passes.rows import BLOCK, READ_ROWS, READ_RUN, READS
from .observed import Observed

_AT_ONCE = 1 << 12  # rows
_CLIPS = 1.0, 0.95, 0.9, 0.85, 0.8


def _reads(observed: Observed) -> list[Node]:
    return [node for node in observed.module.graph.nodes if node.target in READS]


def observe_whole_tables(observed: Observed) -> None:
    """Shows the observers after each look-up the extremes of the whole table."""
    for read in _reads(observed):
        ends = torch.stack(observed.attribute(read.all_input_nodes[0]).aminmax()).float()
        for observer in filter(None, map(observed.observer, read.users)):
            observer(ends)


@contextlib.contextmanager
def later_positions(methods: Iterable[Observed], share: float) -> Iterator[bool]:
    """Moves the calls that `share` of the tables of positions further on. Yields whether there is any such table.

    Attention sees only distances, so the outputs stay the same. But slow rotations reach the values of a long text.
    """
    runs = [(observed, read) for observed in methods for read in _reads(observed) if read.target is READ_RUN]
    tables = [read.all_input_nodes[0] for _, read in runs]
    for (observed, read), table in zip(runs, tables, strict=True):
        data = observed.attribute(table)
        read.replace_input_with(table, observed.editor.add_constant(data.roll(-int(share * len(data)), 0), read))
    try:
        yield bool(runs)
    finally:
        for (observed, read), table in zip(runs, tables, strict=True):
            read.replace_input_with(shifted := read.all_input_nodes[0], table)
            observed.editor.erase_unused([shifted])


def pack_tables(observed: Observed) -> None:
    """Gives each embedding the bits of its precision's weights, in place: 8 with a scale for each row, or 4
    in blocks.
    """
    for read in (read for read in _reads(observed) if read.target is READ_ROWS):
        table, bits = read.all_input_nodes[0], planned_precision(read).weight_bits or 16
        data = observed.attribute(table).detach()
        if bits < 16:
            pack = _in_nibbles if bits <= 4 and data.shape[1] % BLOCK == 0 else _in_bytes
            parts = map(torch.cat, zip(*(pack(rows.float()) for rows in data.split(_AT_ONCE)), strict=True))
            read.args = *(observed.editor.add_constant(part, read) for part in parts), read.args[2]
            observed.editor.erase_unused([table])


def _in_bytes(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return (rows / scales).round().to(torch.int8), scales


def _in_nibbles(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The value of a block that is largest in size becomes -8, or a little more where that loses less."""
    blocks = rows.view(len(rows), -1, BLOCK)
    largest = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
    scales = torch.stack([largest * clip / -8 for clip in _CLIPS]).bfloat16()
    integers = (blocks / scales).nan_to_num(0).round().clamp(-8, 7)
    best = (integers * scales - blocks).square().sum(3, keepdim=True).argmin(0, keepdim=True)
    low, high = (integers.take_along_dim(best, 0).view(rows.shape) + 8).to(torch.uint8).chunk(2, 1)
    return low | high << 4, scales.take_along_dim(best, 0).view(len(rows), -1)
