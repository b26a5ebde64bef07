"""The last stage: the stock passes, the partitioner and the HTP compiler, in a child process."""

import functools
import gc
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.qnn_sdk_setup import disable_mkldnn_on_amd
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from torch.export import ExportedProgram

from .._passes.internals import mkldnn
from .._passes.program import copy_program
from ..core.chips import Chips
from ..core.formats import METHOD, Formats, to_json
from ..core.options import no_fp16
from ..errors import QnnPassesError
from ..internals import lift_constant_tensor_pass
from ..support import progress
from ..support.host import TORCH_LOCK, release_large_blocks_at_once, release_memory, stock_warnings
from ..support.isolation import isolated
from ..support.native_log import warnings_in
from .app_formats import check_integers, tag_integers
from .borders import drop_output_reshapes, is_free_reshape
from .memory import MemoryPlanner
from .partitioner import EdgePass, HtpPartitioner
from .partitions import split_by_weights
from .placement import Placement, is_operator, placement
from .stock_passes import run_export_passes
from .to_edge import decompositions, to_edge

_WORTH_COLLECTING = 1 << 26  # bytes of weights, as a collection takes half a second


@dataclass(frozen=True)
class Job:
    """The programs of one .pte by method, and for each the state that a delegate may overwrite in place."""

    programs: Mapping[str, ExportedProgram]
    overwritten: Mapping[str, Set[str]]
    chips: Chips
    precision: str
    shares_weights: bool = False
    contexts: int = 1
    formats: Mapping[str, Formats] = field(default_factory=dict)

    @property
    def is_large(self) -> bool:
        weights = (data for each in self.programs.values() for data in each.state_dict.values())
        return sum(data.nbytes for data in weights) > _WORTH_COLLECTING


@dataclass(frozen=True)
class Compiled:
    """One method. `buffer` is the whole .pte, and empty after a dry run. `copied` has the state that the CPU writes."""

    placements: list[Placement]
    delegates: int
    buffer: bytes = b""
    log: str = ""
    shares_weights: bool = False
    copied: Sequence[str] = ()
    warnings: Sequence[str] = ()


def compile_methods(job: Job, timeout: float, verbose: bool, dry_run: bool) -> dict[str, Compiled]:
    """A dry run stops once every operator has its place."""
    _warm_up()
    if job.is_large:
        gc.collect()  # the float graphs of calibration
    release_memory()

    def work() -> tuple[dict[str, Compiled], list[str]]:
        release_large_blocks_at_once()
        with stock_warnings() as said:
            methods = _compile(job, dry_run)
        _tidy_up()  # before the parent gets its copy of the file
        return methods, said

    with progress.stage(f"{'Checking' if dry_run else 'Compiling'} for {job.chips}"):
        (methods, said), log = isolated(work, "The compiler", timeout, verbose)
    said = list(dict.fromkeys([*said, *warnings_in(log)]))
    return {name: replace(each, log=log, warnings=said) for name, each in methods.items()}


class RecordingPartitioner(HtpPartitioner):
    """Keeps the place of each operator. In a dry run it delegates nothing."""

    def __init__(self, specs: list[Any], dry_run: bool, contexts: int) -> None:
        # A delegate would neither initialize state of its own, nor share it with another method.
        super().__init__(specs, skip_mutable_buffer=True)
        self._dry_run, self._contexts, self.delegates = dry_run, contexts, 0
        self.placements: list[Placement] = []

    def generate_partitions(self, edge_program: ExportedProgram) -> list[Any]:
        partitions = split_by_weights(super().generate_partitions(edge_program), self._contexts, edge_program)
        inside = {node for partition in partitions for node in partition.nodes}
        for node in filter(is_operator, edge_program.graph.nodes):
            if node in inside:
                self.placements.append(placement(node, None))
            elif not is_free_reshape(node, inside):
                self.placements.append(
                    placement(node, self.refused.get(node, "it depends on no input, and a delegate needs one"))
                )
        self.delegates = len(partitions)
        return [] if self._dry_run else partitions


@torch.no_grad()  # constants that were made under inference_mode take no part in autograd
def delegate(
    job: Job, specs: list[Any], dry_run: bool = False
) -> tuple[EdgeProgramManager, dict[str, RecordingPartitioner]]:
    """The nth delegates of all methods go into one context."""
    programs, config = job.programs, qnn_edge_config()
    partitioners = {name: RecordingPartitioner(specs, dry_run, job.contexts) for name in programs}
    with QnnManagerContext(dict.fromkeys(programs, specs)):
        passes = {
            name: [*each.edge_passes(), EdgePass(functools.partial(tag_integers, job.formats.get(name, Formats())))]
            for name, each in partitioners.items()
        }
        own = {
            name: run_export_passes(copy_program(programs[name]), each.backend) for name, each in partitioners.items()
        }
        kept_whole = {name: each.ops_to_not_decompose(own[name]) for name, each in partitioners.items()}
        if any(only_some for _, only_some in kept_whole.values()):
            lists = {name: [each] for name, each in partitioners.items()}
            return to_edge_transform_and_lower(own, passes, lists, compile_config=config), partitioners
        for name, (ops, _) in kept_whole.items():
            edge = to_edge(own[name], replace(config, preserve_ops=ops)).transform(passes[name])
            own[name] = _never_copied(lift_constant_tensor_pass(edge.exported_program()))
            del edge
            if job.is_large:
                _tidy_up()
        return EdgeProgramManager(own, None, config).to_backend(partitioners), partitioners


def _never_copied(program: ExportedProgram) -> ExportedProgram:
    """ExecuTorch deep-copies each delegate's weights, in case a backend writes to them. This one does not."""
    for name, data in program.state_dict.items():
        alias: Any = torch.nn.Parameter(data.detach(), False) if isinstance(data, torch.nn.Parameter) else data.detach()
        alias.__deepcopy__ = functools.partial(lambda same, _: same, alias)
        program.state_dict[name] = alias
    return program


def _delegated(job: Job, dry_run: bool) -> tuple[EdgeProgramManager, dict[str, RecordingPartitioner], bool]:
    """And whether the methods share their weights, which needs as many delegates in each."""
    if job.shares_weights or len(job.programs) == 1:
        try:
            specs = job.chips.specs(job.precision, job.shares_weights)
            return *delegate(job, specs, dry_run), job.shares_weights
        except AssertionError as error:
            if "same number of partitions" not in str(error):
                raise
    programs, partitioners = {}, {}
    for name, program in job.programs.items():
        edge, own = delegate(replace(job, programs={name: program}), job.chips.specs(job.precision), dry_run)
        programs[name], partitioners[name] = edge.exported_program(name), own[name]
    return EdgeProgramManager(programs, None, qnn_edge_config()), partitioners, False


def _compile(job: Job, dry_run: bool) -> dict[str, Compiled]:
    edge, partitioners, shares = _delegated(job, dry_run)
    placed = {
        name: Compiled(each.placements, each.delegates, shares_weights=shares) for name, each in partitioners.items()
    }
    refused = [each for method in placed.values() for each in method.placements if each.reason]
    if job.precision.startswith("fp16") and any(
        "FP16" in str(each.reason).upper() and "SOC" in str(each.reason).upper() for each in refused
    ):
        raise no_fp16(job.chips.weakest)
    if dry_run:
        return placed
    for name in placed:
        drop_output_reshapes(edge.exported_program(name))
    programs = {name: edge.exported_program(name) for name in placed}
    for name, formats in job.formats.items():
        check_integers(formats, programs[name])
    planner = MemoryPlanner(programs, job.overwritten, job.formats)
    if any(job.formats.values()):
        edge = EdgeProgramManager(programs, {METHOD: to_json(job.formats)}, qnn_edge_config())
    _tidy_up()
    try:
        with torch.no_grad():  # state that was traced with a gradient could not be written to
            buffer = bytes(edge.to_executorch(planner.config()).buffer)
        return {name: replace(each, buffer=buffer, copied=planner.copied[name]) for name, each in placed.items()}
    except Exception as error:
        lacking = [each for each in refused if each.op.split(".")[1:2] and f"::{each.op.split('.')[1]}" in str(error)]
        if not lacking:
            raise
        raise QnnPassesError(
            f"{lacking[0].origin} runs neither on the HTP ({lacking[0].reason}) nor on ExecuTorch's CPU runtime. "
            "Give it a rule of your own (extra_rules=), or write that line with other operators."
        ) from error


def _tidy_up() -> None:
    """Old graphs are cycles, and hold weights."""
    gc.collect()
    release_memory()


@functools.cache
def _warm_up() -> None:
    """Stock reads the CPU's vendor once for each process, which takes a second. Each child inherits such answers."""
    with TORCH_LOCK, mkldnn():
        disable_mkldnn_on_amd()
        decompositions()
