"""Calibrates a rewritten program, and exports it with Q and DQ nodes."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.export import ExportedProgram

from .. import progress
from .._passes.internals import mkldnn
from ..errors import QnnPassesError, first_line
from ..host import quietly
from .observed import Observed
from .samples import Samples
from .weights import Memo, round_all


def calibrate(program: ExportedProgram, samples: Samples, soc: str, as_stock: bool = False) -> Observed:
    """There must be at least one of `samples`."""
    with quantizing("Calibrating", len(samples)) as advance:
        observed = Observed(program, soc, as_stock)
        for _ in observed.runs(samples, observed.note_joins, calibrates=True):
            advance()
        return observed


def convert(observed: Observed, samples: Samples, memo: Memo) -> ExportedProgram:
    with quantizing("Quantizing"):
        round_all(observed, samples, memo)
        return observed.converted(next(iter(samples)))


@contextlib.contextmanager
def quantizing(text: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    try:
        with progress.stage(text, total) as advance, quietly(), torch.no_grad(), mkldnn():
            yield advance
    except QnnPassesError:
        raise
    except Exception as error:
        raise QnnPassesError(
            f"Quantizing failed ({first_line(error)}). Check the calibration data for NaN, or try fp16."
        ) from error
