"""The compiler's own estimate of what a program costs."""

import collections
import functools
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.exir import EdgeProgramManager
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch.export import ExportedProgram

from .. import sdk
from .._passes import origin
from .._passes.exported_programs import copy_program
from .._passes.origin import Origin
from ..backend.compiler import RecordingPartitioner, delegate
from ..backend.job import Job
from ..capture.method import FORWARD
from ..core.chips import htp_arch, soc_name
from ..core.language import tokens_of
from ..errors import QnnPassesError
from ..internals import SOC_INFO, get_qnn_pass_manager_cls
from ..support import progress
from ..support.documents import Document
from ..support.isolation import die_with_parent, isolated
from . import htp_profile
from .footprint import megabytes
from .latency import FITTED_SOC, Prediction, fits, predict
from .rough import floor_cycles
from .traffic import copied_bytes, crossing_bytes

Dlc = tuple[bytes, int]  # a delegate's graph, and its number of Transposes
_SHOWN = 20  # parts
ESTIMATED_SOCS = ("QCS9100", "SA8797")  # HTP v73 and v81. The compiler has no cost model for a phone's chip.


@dataclass(frozen=True)
class Part:
    """A run of operators in one module. `origin` is its heaviest, and `cycles` its share of the job."""

    module: str
    origin: Origin
    operators: int
    cycles: int
    floor_cycles: int
    spill_bytes: int
    transposes: int


@dataclass(frozen=True)
class Estimate(Prediction, Document):
    """The predicted time and memory of one method, and the compiler's estimate of its cycles. Nothing in it is
    measured.

    It also has the fields of a `Prediction`.

    Args:
        soc: The chip that the cycles are for: QCS9100 or SA8797.
        cycles: The compiler's estimate.
        cycles_low: The compiler's lower bound.
        cycles_high: The compiler's upper bound.
        ddr_bytes: The traffic to and from main memory.
        spill_bytes: The part of that which comes from running out of VTCM.
        transposes: The number of Transpose operators.
        uncosted_ops: The number of operators for which the compiler has no cost.
        not_counted: The operators on the CPU, which the cycles leave out.
        method: The method, in a file with several.
        floor_cycles: A lower bound, from the multiply-accumulates and the bytes moved.
        parts: The cycles by module. Only a profile has them.
        io_bytes: The bytes that cross between the CPU and the DSP in each call, state among them.
        cpu_copy_bytes: The rows of tables, and the state, that the CPU copies in each call.
        memory_bytes: What the method needs on a device.
    """

    soc: str
    cycles: int
    cycles_low: int
    cycles_high: int
    ddr_bytes: int
    spill_bytes: int
    transposes: int
    uncosted_ops: int
    not_counted: list[str]
    method: str | None = None
    floor_cycles: int = 0
    parts: list[Part] = field(default_factory=list)
    io_bytes: int = 0
    cpu_copy_bytes: int = 0
    memory_bytes: int = 0

    def __str__(self) -> str:
        no_time = f"There is no predicted time: only {', '.join(fits())} have the data for one."
        lines = [
            self.describe_latency(bool(self.not_counted)) or no_time,
            *[f"Predicted memory: {megabytes(self.memory_bytes)}."] * bool(self.memory_bytes),
            f"The compiler's estimate for {self.soc} (HTP v{htp_arch(self.soc)}), not a measurement:",
            *[f"  method      {self.method}"] * bool(self.method),
            f"  cycles      {self.cycles:,} (from {self.cycles_low:,} to {self.cycles_high:,})",
            f"  floor       {self.floor_cycles:,}, from the multiply-accumulates and the bytes moved",
            f"  DDR traffic {self.ddr_bytes:,} bytes, of which {self.spill_bytes:,} spill",
            f"  each call   {self.io_bytes:,} bytes cross to or from the DSP, the CPU copies {self.cpu_copy_bytes:,}",
            f"  Transposes  {self.transposes}",
        ]
        uncosted, on_cpu = self.uncosted_ops, ", ".join(self.not_counted)
        if uncosted:
            lines.append(f"  The compiler has no cost for {uncosted} of its operators, so the cycles are too few.")
        lines += [f"  Not counted, as they run on the CPU: {on_cpu}"] * bool(on_cpu)
        lines += [f"\n{'cycles':>12}{'floor':>12}{'spill':>12}{'Transposes':>12}  module"] * bool(self.parts)
        for part in sorted(self.parts, key=lambda part: -part.cycles)[:_SHOWN]:
            line = f", at {part.origin.file}:{part.origin.line}" * bool(part.origin.file)
            figures = f"{part.cycles:>12,}{part.floor_cycles:>12,}{part.spill_bytes:>12,}{part.transposes:>12}"
            lines.append(f"{figures}  {part.module or 'the model itself'}{line}")
        return "\n".join(lines)


def estimate(job: Job, method: str, soc: str | None) -> Estimate:
    """Estimates one method on `soc`, or else on the job's oldest chip. The cycles are for the nearest chip with a cost
    model.
    """
    chips, named = replace(job.chips, names=(job.chips.weakest,), pool_weights=False), soc_name(soc or job.chips.oldest)
    chip = min(ESTIMATED_SOCS, key=lambda other: abs(htp_arch(other) - htp_arch(named)))
    if (version := htp_profile.api_version(sdk.require().libraries)) not in htp_profile.INTERFACE_BYTES:
        way_out = "Unset QNN_SDK_ROOT to use the pip package."
        raise QnnPassesError(f"The estimate does not know version {version[0]}.{version[1]} of QNN's C API. {way_out}")
    program = job.programs[method]

    def compose() -> tuple[list[Dlc], list[str], int]:
        partitioner = RecordingPartitioner(chips.specs(job.precision, online_prepare=True), False, job.contexts)
        edge = delegate(job, {FORWARD: partitioner}, method)  # the name that the profile looks for
        on_cpu = list(dict.fromkeys(place.op for place in partitioner.placements if place.refusal))
        return delegate_graphs(edge), on_cpu, crossing_bytes(edge.exported_program())

    with progress.stage(f"Estimating cycles for {chip}"):
        (graphs, on_cpu, crossing), _ = isolated(compose, "The compiler", job.timeout, job.verbose)
        is_fp16 = not job.precision.is_quantized
        on = functools.cache(
            lambda model_chip: estimate_graphs(graphs, on_cpu, model_chip, is_fp16, job.timeout, chips.vtcm_mb)
        )
        found = on(chip)
        if named in fits() and graphs:
            fitted, tokens = on(FITTED_SOC), tokens_of(program)
            found = replace(
                found, **predict(named, fitted.cycles, len(graphs), fitted.uncosted_ops, tokens).predicted()
            )
    copied = copied_bytes(program, job.storage, job.overwritten.get(method, ()))
    return replace(
        found, floor_cycles=floor_cycles(program.graph.nodes, crossing), io_bytes=crossing, cpu_copy_bytes=copied
    )


def delegate_graphs(edge: EdgeProgramManager) -> list[Dlc]:
    """Returns the graph of each delegate of a program that was lowered with `online_prepare`."""
    modules = [module for _, module, _ in get_lowered_submodules(edge.exported_program().graph_module)]
    return [(bytes(module.processed_bytes), _transposes(module.original_module)) for module in modules]


def _transposes(program: ExportedProgram) -> int:
    """Counts the Transposes that QNN gets, after stock's layout pass."""
    graph = get_qnn_pass_manager_cls()().transform_for_preprocess_pipeline(copy_program(program)).graph
    orders = [list(node.args[1]) for node in graph.nodes if origin.op_name(node) == "aten.permute_copy.default"]
    return sum(order != sorted(order) for order in orders)


def estimate_graphs(
    graphs: list[Dlc], on_cpu: list[str], chip: str, fp16: bool, timeout: float, vtcm_mb: int | None = None
) -> Estimate:
    """Has the compiler finalize each graph for that chip, and adds up their figures."""
    total: collections.Counter[Any] = collections.Counter()
    for dlc, _ in graphs:
        events, log = isolated(functools.partial(_finalize, dlc, chip, fp16, vtcm_mb), "The estimate", timeout)
        total.update({kind: value for kind, value, _ in events})
        total.update({name: int(value) for name, value in re.findall(r"(\w+)_bytes=(\d+)", log)})
    return Estimate(
        soc=chip,
        cycles=total[htp_profile.CYCLES],
        cycles_low=total[htp_profile.CYCLES_LOW],
        cycles_high=total[htp_profile.CYCLES_HIGH],
        ddr_bytes=total["read_total"] + total["write_total"],
        spill_bytes=total["spill"] + total["fill"],
        transposes=sum(count for _, count in graphs),
        uncosted_ops=total[htp_profile.UNCOSTED],
        not_counted=on_cpu,
    )


def _finalize(dlc: bytes, chip: str, fp16: bool, vtcm_mb: int | None) -> list[tuple[int, int, str]]:
    info, libraries = SOC_INFO[QcomChipset[chip]], str(sdk.require().libraries)
    Path("graph.dlc").write_bytes(dlc)
    job = json.dumps([libraries, info.soc_model.value, min(vtcm_mb or math.inf, info.htp_info.vtcm_size_in_mb), fp16])
    command = [sys.executable, "-I", "-S", htp_profile.__file__, job]
    search = os.pathsep.join(filter(None, [libraries, os.environ.get("LD_LIBRARY_PATH")]))
    subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": search}, preexec_fn=die_with_parent, check=True)
    return json.loads(Path("events.json").read_text())
