"""The last stage: the stock passes, the partitioner and the HTP compiler, in a child process."""

import functools
import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.qnn_sdk_setup import disable_mkldnn_on_amd
from executorch.backends.qualcomm.utils.utils import qnn_edge_config, update_spill_fill_size
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph

from .._passes.exported_programs import copy_program
from .._passes.internals import mkldnn, tree_flatten
from .._passes.refusal import Refusal
from ..capture.widened import widen_weights
from ..core.formats import METHOD, Formats
from ..core.language import CHUNK, MAX_LENGTH, STEP, TAKES_PROMPTS
from ..errors import QnnPassesError
from ..internals import lift_constant_tensor_pass
from ..support import progress
from ..support.host import TORCH_LOCK, release_large_blocks_at_once, release_memory, stock_warnings
from ..support.isolation import isolated
from ..support.native_log import warnings_in
from .app_formats import check_integers, retype_integers, tag_integers
from .high_rank_io import drop_output_reshapes, is_free_reshape
from .job import Job
from .memory import MemoryPlanner
from .partitioner import EdgePass, HtpPartitioner
from .partitions import split_by_weights
from .placement import Placement, is_operator, placement
from .prompt_loop import with_prompt_loop
from .row_reads import with_reads
from .row_writes import add_writes, tag_caches
from .shared_state import add_flag, check_flag, dependent_methods
from .stock_passes import run_export_passes
from .to_edge import decompositions, to_edge

_MOST_GRAPHS = 64  # that share their weights in one context
_CONSTANT = Refusal("it depends on no input, and a delegate needs one", "Store the value in a buffer.")


@dataclass(frozen=True)
class Compiled:
    """The compiler's result. `buffer` is the .pte, and empty after a dry run. `copied` has the state that the CPU
    writes.
    """

    buffer: bytes = b""
    log: str = ""
    shares_weights: bool = False
    placements: Mapping[str, list[Placement]] = field(default_factory=dict)
    delegates: Mapping[str, int] = field(default_factory=dict)
    copied: Mapping[str, list[str]] = field(default_factory=dict)
    warnings: Sequence[str] = ()


def compile_job(job: Job, dry_run: bool = False) -> Compiled:
    """Compiles the job in a child process. A dry run stops once every operator has its place."""
    _warm_up()
    _tidy_up(job)  # the float graphs of calibration

    def work() -> tuple[Compiled, list[str]]:
        if job.is_large:
            release_large_blocks_at_once()
        with stock_warnings() as said:
            compiled = _compile(job, dry_run)
        _tidy_up(job)  # before the parent gets its copy of the file
        return compiled, said

    with progress.stage(f"{'Checking' if dry_run else 'Compiling'} for {job.chips}"):
        (compiled, said), log = isolated(work, "The compiler", job.timeout, job.verbose)
    return replace(compiled, log=log, warnings=list(dict.fromkeys([*said, *warnings_in(log)])))


class RecordingPartitioner(HtpPartitioner):
    """A partitioner that records where each operator runs. In a dry run it delegates nothing."""

    def __init__(self, specs: list[Any], dry_run: bool, contexts: int) -> None:
        super().__init__(specs)
        self.specs, self._dry_run, self._contexts, self.delegates = specs, dry_run, contexts, 0
        self.placements: list[Placement] = []

    def generate_partitions(self, edge_program: ExportedProgram) -> list[Any]:
        """Returns the partitions, split into as many contexts as were asked for."""
        partitions = split_by_weights(super().generate_partitions(edge_program), self._contexts, edge_program)
        inside = {node for partition in partitions for node in partition.nodes}
        for node in filter(is_operator, edge_program.graph.nodes):
            if node in inside:
                self.placements.append(placement(node, None))
            elif not is_free_reshape(node, inside):
                self.placements.append(placement(node, self.refused.get(node, _CONSTANT)))
        self.delegates = len(partitions)
        return [] if self._dry_run else partitions


Partitioners = dict[str, RecordingPartitioner]


@torch.no_grad()  # constants that were made under inference_mode take no part in autograd
def delegate(job: Job, partitioners: Partitioners, method: str | None = None) -> EdgeProgramManager:
    """Lowers the methods that have a partitioner. The nth delegates of all of them go into one context.

    With `method` there is one partitioner, whose key gives that method and its graphs their name.
    """
    exported, passes, config = {}, {}, qnn_edge_config()
    with QnnManagerContext({name: partitioner.specs for name, partitioner in partitioners.items()}):
        for name, partitioner in partitioners.items():
            detached, formats = job.detached[method or name], job.formats.methods.get(method or name, Formats())
            tags = functools.partial(tag_integers, formats), functools.partial(tag_caches, detached.writes, job.storage)
            passes[name] = [*partitioner.edge_passes(), *map(EdgePass, tags)]
            exported[name] = run_export_passes(widen_weights(copy_program(detached.program)), partitioner.backend)
        kept_whole = {
            name: partitioner.ops_to_not_decompose(exported[name]) for name, partitioner in partitioners.items()
        }
        if any(only_some for _, only_some in kept_whole.values()):
            lists = {name: [partitioner] for name, partitioner in partitioners.items()}
            return to_edge_transform_and_lower(exported, passes, lists, compile_config=config)
        for name, (ops, _) in kept_whole.items():
            edge = to_edge(exported[name], replace(config, preserve_ops=ops)).transform(passes[name])
            exported[name] = _never_copied(lift_constant_tensor_pass(edge.exported_program()))
            del edge
            _tidy_up(job)
        return EdgeProgramManager(exported, None, config).to_backend(partitioners)


def _never_copied(program: ExportedProgram) -> ExportedProgram:
    """ExecuTorch deep-copies each delegate's weights, in case a backend writes to them. This one does not."""
    for name, data in program.state_dict.items():
        alias: Any = torch.nn.Parameter(data.detach(), False) if isinstance(data, torch.nn.Parameter) else data.detach()
        alias.__deepcopy__ = functools.partial(lambda same, _: same, alias)
        program.state_dict[name] = alias
    return program


def _delegated(job: Job, dry_run: bool) -> tuple[dict[str, ExportedProgram], Partitioners, bool]:
    """Lowers all methods, and says whether they share their weights, which needs as many delegates in each."""
    chips = replace(job.chips, htp={"use_multi_contexts": True, **job.chips.htp}) if job.shares_spill else job.chips
    specs = chips.specs(job.precision, job.shares_weights)
    partitioners = {name: RecordingPartitioner(specs, dry_run, job.contexts) for name in job.programs}
    methods, size, programs = list(partitioners), _MOST_GRAPHS if job.shares_weights else 1, {}
    try:
        for group in (methods[start : start + size] for start in range(0, len(methods), size)):
            if group == [CHUNK] and job.may_take_prompts and not job.shares_weights:
                programs[CHUNK] = delegate(job, {STEP: partitioners[CHUNK]}, CHUNK).exported_program(STEP)
            else:
                edge = delegate(job, {name: partitioners[name] for name in group})
                programs |= {name: edge.exported_program(name) for name in group}
        return programs, partitioners, job.shares_weights
    except AssertionError:
        if len({partitioners[name].delegates for name in group}) == 1:
            raise
    return _delegated(replace(job, shares_weights=False), dry_run)


def _compile(job: Job, dry_run: bool) -> Compiled:
    programs, partitioners, shares_weights = _delegated(job, dry_run)
    placements = {name: partitioner.placements for name, partitioner in partitioners.items()}
    delegates = {name: partitioner.delegates for name, partitioner in partitioners.items()}
    placed = Compiled(shares_weights=shares_weights, placements=placements, delegates=delegates)
    if dry_run:
        return placed
    programs = {name: with_reads(program, job.detached[name].reads) for name, program in programs.items()}
    if job.shares_spill:
        calls = (call for program in programs.values() for call in get_lowered_submodules(program.graph_module))
        update_spill_fill_size([module for _, module, _ in calls])
    main, dependent = dependent_methods(programs)
    for name, program in programs.items():
        if dependent and name in (main, *dependent):
            add_flag(program)
        drop_output_reshapes(program)
        check_integers(job.formats.methods.get(name, Formats()), program)
        if names := job.input_names.get(name):  # the file stores this structure, as that of a call by keywords
            program.module_call_graph[0].signature.in_spec = tree_flatten(((), dict.fromkeys(names, 0)))[1]
    takes_prompts = job.may_take_prompts and not shares_weights
    constants = dict(job.constants) | {TAKES_PROMPTS: True} if takes_prompts else dict(job.constants)
    if job.formats:
        constants[METHOD] = job.formats.to_json()
    edge = EdgeProgramManager(programs, constants or None, qnn_edge_config())

    def amend(method: str, graph: Graph, signature: ExportGraphSignature) -> None:
        retype_integers(job.formats.methods.get(method, Formats()), graph, signature)
        add_writes(job.detached[method].writes, job.storage, edge.exported_program(method), graph)
        if method in dependent:
            check_flag(graph)

    planner = MemoryPlanner(programs, job.overwritten, amend, job.chips.shared_buffer)
    _tidy_up(job)
    try:
        with torch.no_grad():  # state that was traced with a gradient could not be written to
            buffer = bytes(edge.to_executorch(planner.config()).buffer)
    except Exception as error:
        refused = (place for places in placements.values() for place in places if not place.has_kernel)
        if not (lacking := next(refused, None)) or not lacking.refusal:
            raise
        raise QnnPassesError(
            f"{lacking.origin} runs neither on the HTP ({lacking.refusal.reason}) nor on ExecuTorch's CPU runtime. "
            "Give it a rule of your own (extra_rules=), or write that line with other operators."
        ) from error
    buffer = with_prompt_loop(buffer, job.constants[MAX_LENGTH]) if takes_prompts else buffer
    return replace(placed, buffer=buffer, copied=planner.copied)


def _tidy_up(job: Job) -> None:
    """Frees old graphs of a large job, which are reference cycles and hold weights."""
    if job.is_large:
        gc.collect()
        release_memory()


@functools.cache
def _warm_up() -> None:
    """Stock reads the CPU's vendor once for each process, which takes a second. Each child inherits such answers."""
    with TORCH_LOCK, mkldnn():
        disable_mkldnn_on_amd()
        decompositions()
