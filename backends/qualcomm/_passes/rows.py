"""Operators that copy a few rows of a large tensor. The CPU runs them around the delegates, which never hold a table
and never write a cache. backend/row_reads.py and backend/row_writes.py lower them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .ops import aten

BLOCK = 32  # values of a 4-bit table that share a scale


def looked_up(table: Tensor, scales: Tensor | None, index: Tensor) -> Tensor:
    """Returns rows of a table in float32. A table of unsigned bytes has the first half of each row in its low
    nibbles.
    """
    rows = table.index_select(0, index)
    if table.dtype == torch.uint8:
        # ExecuTorch's kernels take a number only in the overloads that name one.
        high = aten.div.Scalar(rows.float(), 16).floor()
        rows = aten.sub.Scalar(torch.cat([aten.fmod.Scalar(rows.float(), 16), high], 1), 8)
    if scales is None:
        return rows.float()
    blocks = rows.float().view(len(index), scales.shape[1], -1)
    return (blocks * scales.index_select(0, index).float().unsqueeze(2)).flatten(1)


def run_of_rows(table: Tensor, start: Tensor, count: int) -> Tensor:
    """The `count` rows from `start` on."""
    return table.index_select(0, start if count == 1 else torch.arange(count) + start)


def _written(cache: Tensor, index: Tensor, rows: Tensor, axis: int, limit: float) -> Tensor:
    """The new value of a buffer, which nothing else may read. Quantized, it holds values up to `limit` in size."""
    return cache.index_copy(axis, index, rows)


def _rows_like(table: Tensor, count: int) -> Tensor:
    return table.new_empty(count, table.shape[1] * (1 + (table.dtype == torch.uint8)), dtype=torch.float32)


_read_rows = torch.library.custom_op("qnn_passes::read_rows", looked_up, mutates_args=())
_read_rows.register_fake(lambda table, scales, index: _rows_like(table, len(index)))
_read_run = torch.library.custom_op("qnn_passes::read_run", run_of_rows, mutates_args=())
_read_run.register_fake(lambda table, start, count: _rows_like(table, count))
_write_rows = torch.library.custom_op("qnn_passes::write_rows", _written, mutates_args=())
_write_rows.register_fake(lambda cache, *_: torch.empty_like(cache))

READ_ROWS, READ_RUN = torch.ops.qnn_passes.read_rows.default, torch.ops.qnn_passes.read_run.default
WRITE_ROWS = torch.ops.qnn_passes.write_rows.default
READS: dict[Any, Callable[..., Tensor]] = {READ_ROWS: looked_up, READ_RUN: run_of_rows}
