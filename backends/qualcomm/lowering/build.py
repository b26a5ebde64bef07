"""One lowering: rules, quantization, the stock passes and the compiler."""

import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any

from executorch import exir
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.qnn_sdk_setup import disable_mkldnn_on_amd
from executorch.backends.qualcomm.utils.utils import qnn_edge_config
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram

from .. import progress
from .._passes.editor import Journal
from .._passes.internals import mkldnn
from .._passes.qdq import is_dequantize
from ..errors import QnnPassesError
from ..isolation import isolated
from ..native_log import quiet_python
from .borders import drop_output_reshapes, is_free_reshape
from .internals import lift_constant_tensor_pass
from .options import Options, compiler_specs
from .partitioner import Partitioner
from .placement import Placement, is_operator, placement
from .quantizer import quantize
from .state import has_initial_state, without_trial_run


@dataclass(frozen=True)
class Build:
    """`prepared` is the program that went to the backend: rewritten, and with Q and DQ nodes if quantized."""

    prepared: ExportedProgram
    journal: Journal
    placements: list[Placement]
    delegates: int
    buffer: bytes
    log: str


def is_quantized(program: ExportedProgram) -> bool:
    return any(map(is_dequantize, program.graph.nodes))


def precision_of(program: ExportedProgram) -> str:
    """Of a program that came quantized, from the ranges of its activations and weights."""
    bits: dict[bool, list[int]] = {True: [], False: []}
    for node in filter(is_dequantize, program.graph.nodes):
        bounds = [each for each in node.args[1:] if isinstance(each, int)][-2:]
        if len(bounds) == 2 and (width := (bounds[1] - bounds[0]).bit_length()) <= 16:
            bits[node.all_input_nodes[0].op == "placeholder"].append(width)
    return f"{max(bits[False]) if bits[False] else 'fp16'}a{min(bits[True], default=8)}w"


def build(program: ExportedProgram, inputs: list[Any], options: Options, compiles: bool = True) -> Build:
    """Without `compiles`, stops once every operator has its place."""
    pipeline, quantizes = options.pipeline(), options.precision != "fp16" and not is_quantized(program)
    with progress.stage("Rewriting"), quiet_python(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        prepared = pipeline.on_program(program, quantized=quantizes)
        prepared = without_trial_run(prepared, inputs, options.timeout)
    if quantizes:
        prepared = quantize(prepared, inputs, options)
    _warm_up()
    with progress.stage(f"Compiling for {options.soc}" if compiles else f"Checking for {options.soc}"):
        work = functools.partial(_compile, prepared, options, compiles)
        (placements, delegates, buffer), log = isolated(work, "The compiler", options.timeout, options.verbose)
    return Build(prepared, pipeline.journal, placements, delegates, buffer, log)


class _Surveyor(Partitioner):
    """Records the partition, and with `delegates` off does not hand it to the compiler."""

    def __init__(self, specs: list[Any], delegates: bool, skip_mutable_buffer: bool) -> None:
        super().__init__(specs, skip_mutable_buffer=skip_mutable_buffer, rules=[])
        self._delegates, self.partitions = delegates, 0
        self.placements: list[Placement] = []

    def generate_partitions(self, edge_program: ExportedProgram) -> list[Any]:
        partitions = super().generate_partitions(edge_program)
        inside = {node for partition in partitions for node in partition.nodes}
        for node in filter(is_operator, edge_program.graph.nodes):
            if node in inside:
                self.placements.append(placement(node, None))
            elif not is_free_reshape(node, inside):
                self.placements.append(
                    placement(node, self._refused.get(node, "it depends on no input, and a delegate needs one"))
                )
        self.partitions = len(partitions)
        return partitions if self._delegates else []


def to_edge(
    prepared: ExportedProgram, specs: list[Any], delegates: bool = True
) -> tuple[EdgeProgramManager, _Surveyor]:
    partitioner = _Surveyor(specs, delegates, skip_mutable_buffer=has_initial_state(prepared))
    with QnnManagerContext({"forward": specs}):
        passes, config = partitioner.edge_passes(), qnn_edge_config()
        program = partitioner.transform_for_pre_decomposition(prepared)
        kept_whole, only_some = partitioner.ops_to_not_decompose(program)
        if only_some:
            edge = to_edge_transform_and_lower(prepared, passes, [partitioner], compile_config=config)
            return edge, partitioner
        # The same steps, with one retrace in place of two.
        edge = exir.to_edge(program, compile_config=replace(config, preserve_ops=kept_whole)).transform(passes)
        lift_constant_tensor_pass(edge.exported_program())
        return edge.to_backend(partitioner), partitioner


def _compile(prepared: ExportedProgram, options: Options, compiles: bool) -> tuple[list[Placement], int, bytes]:
    edge, survey = to_edge(prepared, compiler_specs(options.soc, options.precision), compiles)
    refused = [each for each in survey.placements if each.reason]
    if options.precision == "fp16" and any(
        "FP16" in str(each.reason).upper() and "SOC" in str(each.reason).upper() for each in refused
    ):
        raise QnnPassesError(f"The HTP of {options.soc} has no fp16. Quantize the model: precision='16a8w' or '8a8w'.")
    if not compiles:
        return survey.placements, survey.partitions, b""
    drop_output_reshapes(edge.exported_program())
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])] * has_initial_state(prepared))
    try:
        return survey.placements, survey.partitions, bytes(edge.to_executorch(config).buffer)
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
    """Stock reads the CPU's vendor once for each process, which takes a second. Each child inherits the answer."""
    with mkldnn():
        disable_mkldnn_on_amd()
