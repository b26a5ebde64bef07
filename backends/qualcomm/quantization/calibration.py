"""Calibrates a rewritten program, and exports it with Q and DQ nodes."""

import collections
import contextlib
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from .. import progress
from .._passes.internals import mkldnn
from ..errors import QnnPassesError, first_line
from ..host import quietly
from .observed import Observed
from .samples import Samples
from .weights import Memo, round_all


def quantize(program: ExportedProgram, samples: Samples, soc: str, as_stock: bool, memo: Memo) -> ExportedProgram:
    """There must be at least one of `samples`."""
    with calibrated(program, samples, soc, as_stock) as observed:
        round_all(observed, samples, memo)
        return observed.converted(next(iter(samples)))


@contextlib.contextmanager
def calibrated(program: ExportedProgram, samples: Samples, soc: str, as_stock: bool = False) -> Iterator[Observed]:
    try:
        with progress.stage("Calibrating"), quietly(), torch.no_grad(), mkldnn():
            observed = Observed(program, soc, as_stock)
            collections.deque(observed.runs(samples, lambda _, value: value, calibrates=True), 0)
            yield observed
    except QnnPassesError:
        raise
    except Exception as error:
        raise QnnPassesError(
            f"Quantizing failed ({first_line(error)}). Check the calibration data for NaN, or try fp16."
        ) from error
