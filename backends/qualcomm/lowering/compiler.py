"""The last stage: the stock passes, the partitioner and the HTP compiler, in a child process."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.qnn_sdk_setup import disable_mkldnn_on_amd
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram

from .. import progress
from .._passes.internals import mkldnn
from .._passes.program import copy_program
from ..capture.state import has_initial_state
from ..errors import QnnPassesError
from ..host import TORCH_LOCK
from ..internals import lift_constant_tensor_pass
from ..isolation import isolated
from ..options import compiler_specs, no_fp16
from .borders import drop_output_reshapes, is_free_reshape
from .partitioner import HtpPartitioner
from .placement import Placement, is_operator, placement
from .stock_passes import run_export_passes
from .to_edge import decompositions, to_edge


@dataclass(frozen=True)
class Compiled:
    """`buffer` is the .pte, and empty after a dry run."""

    placements: list[Placement]
    delegates: int
    buffer: bytes
    log: str = ""


def compile_program(
    program: ExportedProgram, soc: str, precision: str, timeout: float, verbose: bool, dry_run: bool
) -> Compiled:
    """A dry run stops once every operator has its place."""
    _warm_up()
    with progress.stage(f"{'Checking' if dry_run else 'Compiling'} for {soc}"):
        work = functools.partial(_compile, program, soc, precision, dry_run)
        compiled, log = isolated(work, "The compiler", timeout, verbose)
    return replace(compiled, log=log)


class RecordingPartitioner(HtpPartitioner):
    """Keeps the place of each operator. In a dry run it delegates nothing."""

    def __init__(self, specs: list[Any], dry_run: bool, skip_mutable_buffer: bool) -> None:
        super().__init__(specs, skip_mutable_buffer=skip_mutable_buffer)
        self._dry_run, self.delegates = dry_run, 0
        self.placements: list[Placement] = []

    def generate_partitions(self, edge_program: ExportedProgram) -> list[Any]:
        partitions = super().generate_partitions(edge_program)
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


def delegate(
    program: ExportedProgram, specs: list[Any], dry_run: bool = False
) -> tuple[EdgeProgramManager, RecordingPartitioner]:
    partitioner = RecordingPartitioner(specs, dry_run, skip_mutable_buffer=has_initial_state(program))
    with QnnManagerContext({"forward": specs}):
        passes, config = partitioner.edge_passes(), qnn_edge_config()
        program = run_export_passes(copy_program(program), partitioner.backend)
        kept_whole, only_some = partitioner.ops_to_not_decompose(program)
        if only_some:
            return to_edge_transform_and_lower(program, passes, [partitioner], compile_config=config), partitioner
        edge = to_edge(program, replace(config, preserve_ops=kept_whole)).transform(passes)
        lift_constant_tensor_pass(edge.exported_program())
        return edge.to_backend(partitioner), partitioner


def _compile(program: ExportedProgram, soc: str, precision: str, dry_run: bool) -> Compiled:
    edge, partitioner = delegate(program, compiler_specs(soc, precision), dry_run)
    placed = Compiled(partitioner.placements, partitioner.delegates, b"")
    refused = [each for each in placed.placements if each.reason]
    if precision.startswith("fp16") and any(
        "FP16" in str(each.reason).upper() and "SOC" in str(each.reason).upper() for each in refused
    ):
        raise no_fp16(soc)
    if dry_run:
        return placed
    drop_output_reshapes(edge.exported_program())
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])] * partitioner.skip_mutable_buffer)
    try:
        return replace(placed, buffer=bytes(edge.to_executorch(config).buffer))
    except Exception as error:
        lacking = [each for each in refused if each.op.split(".")[1:2] and f"::{each.op.split('.')[1]}" in str(error)]
        if not lacking:
            raise
        raise QnnPassesError(
            f"{lacking[0].origin} runs neither on the HTP ({lacking[0].reason}) nor on ExecuTorch's CPU runtime. "
            "Give it a rule of your own (extra_rules=), or write that line with other operators."
        ) from error


@functools.cache
def _warm_up() -> None:
    """Stock reads the CPU's vendor once for each process, which takes a second. Each child inherits such answers."""
    with TORCH_LOCK, mkldnn():
        disable_mkldnn_on_amd()
        decompositions()
