"""Calibrates a rewritten program, and exports it with Q and DQ nodes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from .._passes.engine import Editor
from .._passes.internals import mkldnn
from ..capture.samples import digest
from ..capture.state import first_state
from ..errors import QnnPassesError, first_line
from ..internals import forget_quantized_modules
from ..support import progress
from ..support.host import quietly, release_memory
from .algorithms import Algorithms
from .observed import Observed
from .padding import padded_sample
from .shared_encodings import tie_ranges
from .tables import later_positions, observe_whole_tables, pack_tables
from .weights import Memo

_LATER, _CALLS_AT_LATER_POSITIONS = (0.1, 0.45, 0.8), 8


def calibrate(
    programs: Mapping[str, ExportedProgram], algorithms: Algorithms, soc: str, as_stock: bool = False
) -> dict[str, Observed]:
    """Transforms and observes each method, and runs the samples. There must be at least one sample for each method."""
    methods, state, samples = dict[str, Observed](), first_state(programs.values()), algorithms.samples
    held: dict[bytes, torch.Tensor] = {}  # what a transform makes for several methods
    with quantizing("Calibrating", len(samples), "sample") as advance:
        for method, program in programs.items():
            module = _transformed(method, program, algorithms, soc) if algorithms.names else None
            for name, data in list(module.named_buffers(recurse=False)) if module and len(programs) > 1 else ():
                setattr(module, name, data if name in state else held.setdefault(digest([data]), data))
            methods[method] = Observed(program, soc, as_stock, state, methods, module)
        (first := next(iter(methods.values()))).calibrate(samples.calls(), advance)
        for method, observed in methods.items():
            if not as_stock and (padded := padded_sample(programs[method], samples.of_method(method))):
                observed.calibrate([(method, padded)])
            observe_whole_tables(observed)
        for share in _LATER:
            with later_positions(methods.values(), share) as has_positions:
                first.calibrate(itertools.islice(samples.calls(), _CALLS_AT_LATER_POSITIONS * has_positions))
        tie_ranges(list(methods.values()))
        for observed in methods.values():
            algorithms.clip(observed)
        return methods


def _transformed(method: str, program: ExportedProgram, algorithms: Algorithms, soc: str) -> GraphModule:
    def observe(editor: Editor) -> Observed:
        alone = dict[str, Observed]()
        alone[method] = Observed(program, soc, False, {}, alone, editor.module)
        return alone[method]

    return algorithms.transform(lambda: Editor(program.module(check_guards=False)), observe).module


def convert(
    methods: Mapping[str, Observed], algorithms: Algorithms, memo: Memo, share: Callable[[ExportedProgram], None]
) -> dict[str, ExportedProgram]:
    """Rounds the weights, and returns each method with Q and DQ nodes.

    The method with the most data rounds the weights for all. `share` gets each result as soon as it is made.
    """
    programs, samples = {}, algorithms.samples
    with quantizing("Quantizing", len(methods), "method") as advance:
        for method in sorted(methods, key=samples.bytes_of, reverse=True):
            pack_tables(methods[method])
            algorithms.round(methods[method], memo)
            programs[method] = methods[method].converted(next(iter(samples.of_method(method))))
            share(programs[method])
            release_memory()
            advance()
    return {method: programs[method] for method in methods}


@contextlib.contextmanager
def quantizing(text: str, total: int | None = None, noun: str = "") -> Iterator[Callable[[], None]]:
    """A stage of quantization: shows its progress, silences stock, and turns a foreign exception into our error."""
    try:
        with progress.stage(text, total, noun) as advance, quietly(), torch.no_grad(), mkldnn():
            yield advance
    except QnnPassesError:
        raise
    except Exception as error:
        way_out = "Name the module in fp16 (`precision`), or lower all of it in fp16."
        raise QnnPassesError(f"{text} failed ({first_line(error)}). {way_out}") from error
    finally:
        forget_quantized_modules()
