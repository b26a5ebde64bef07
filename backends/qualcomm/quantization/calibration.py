"""Calibrates a rewritten program, and exports it with Q and DQ nodes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.export import ExportedProgram

from .._passes.internals import mkldnn
from ..capture.samples import Samples
from ..capture.state import first_state, written_buffers
from ..errors import QnnPassesError, first_line
from ..internals import forget_quantized_modules
from ..support import progress
from ..support.host import quietly, release_memory
from .observed import Observed
from .ties import tie_ranges
from .weights import Memo, fingerprint, round_all

_WORTH_SHARING = 1 << 10  # elements


def calibrate(
    programs: Mapping[str, ExportedProgram], samples: Samples, soc: str, as_stock: bool = False
) -> dict[str, Observed]:
    """There must be at least one of `samples` for each method."""
    methods, state = dict[str, Observed](), first_state(programs.values())
    with quantizing("Calibrating", len(samples)) as advance:
        for method, program in programs.items():
            methods[method] = Observed(program, soc, as_stock, state, methods)
        for observed in methods.values():
            for _ in observed.runs(samples.calls(), observed.note_joins, calibrates=True):
                advance()
        tie_ranges(list(methods.values()))
        return methods


def convert(methods: Mapping[str, Observed], samples: Samples, memo: Memo) -> dict[str, ExportedProgram]:
    """The method with the most data rounds the weights for all."""
    programs, seen = {}, dict[tuple[torch.dtype, bytes], torch.Tensor]()
    with quantizing("Quantizing"):
        for method in sorted(methods, key=samples.bytes_of, reverse=True):
            round_all(methods[method], samples, memo)
            programs[method] = methods[method].converted(next(iter(samples.of_method(method))))
            if len(methods) > 1:
                _share_equal_tensors(programs[method], seen)
            release_memory()
    return {method: programs[method] for method in methods}


def _share_equal_tensors(program: ExportedProgram, seen: dict[tuple[torch.dtype, bytes], torch.Tensor]) -> None:
    """Each method has made its embeddings and the scales of its blocks anew."""
    state = written_buffers(program)
    for name, data in program.state_dict.items():
        if data.numel() > _WORTH_SHARING and name not in state:
            program.state_dict[name] = seen.setdefault((data.dtype, fingerprint(data)), data)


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
    finally:
        forget_quantized_modules()
