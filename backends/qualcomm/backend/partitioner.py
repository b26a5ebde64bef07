"""The stock partitioner, with our rules and all the stock passes around it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.exir.backend.backend_api import MethodProgramsPartitionerSpec, to_backend
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition

from .._passes import origin
from .._passes.engine.rule import Rule
from .._passes.exported_programs import copy_program
from .._passes.internals import aten_op, is_edge
from .._passes.phases import RuleNames, select
from .._passes.plan import Plan
from .._passes.refusal import Refusal
from .._passes.rewriting import rewrite_program
from ..capture.method import return_written_inputs
from ..capture.state import state_ends
from ..core.chips import hardware_of
from ..errors import QnnPassesError
from ..internals import drop_unusable, lift_constant_tensor_pass
from ..support.host import deep_recursion
from .builders import round_rms_norms
from .edge_dialect import narrow_indices, passes_check, unchecked_verifier, widen_indices, with_dim_order_casts
from .partitions import partition_graph
from .refusals import refusals
from .refused import decompose_refused
from .stock_passes import run_edge_passes, run_export_passes


class HtpPartitioner(QnnPartitioner):
    """Partitions a program that has been through the rules and stock's export passes. `refused` has the last
    refusals.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A delegate would neither initialize state of its own, nor share it with another method.
        super().__init__(*args, **{"skip_mutable_buffer": True} | kwargs if len(args) < 4 else kwargs)
        self._has_edge_passes, self._taken = False, set[str]()
        self.refused: dict[Node, Refusal] = {}

    def edge_passes(self) -> list[ExportedProgramPassBase]:
        """Returns all of stock's edge passes. Without them convolutions stay on the CPU, and quantized graphs are
        wrong.
        """
        self._has_edge_passes = True
        return [EdgePass(self._transform_edge)]

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        """Returns the operators to keep whole. It adds a filter only where a node needs one, as that costs a
        retrace.
        """
        ops, stock_filter = super().ops_to_not_decompose(ep)
        if any(is_edge(node.target) for node in ep.graph.nodes):
            return [], None  # the closing check, which would abort the build over a node that we let fall back
        ops = [op for op in ops if op is not torch.ops.aten.unbind.int]  # ExecuTorch never keeps it

        def keeps(node: Node) -> bool:
            return stock_filter(node) and not origin.is_kept_on_cpu(node)

        return ops, None if all(keeps(node) for node in ep.graph.nodes if node.target in ops) else keeps

    def generate_partitions(self, edge_program: ExportedProgram) -> list[Partition]:
        """Asks QNN about each node, and groups those that it takes into the fewest delegates."""
        if not self._has_edge_passes:
            raise QnnPassesError("The partitioner needs its passes: add transform_passes=partitioner.edge_passes().")
        self.op_support_checker = None  # stock's partition() deletes it
        calls = [node for node in edge_program.graph.nodes if node.op == "call_function"]
        self.refused = refusals(edge_program, calls, self, self._taken)
        partitions = drop_unusable(self, partition_graph(edge_program.graph, self.refused), edge_program)
        for node in (node for partition in partitions for node in partition.nodes):
            origin.stamp(node, delegated=True)
        return partitions

    def tag_nodes(self, partitions: list[Partition], edge_program: ExportedProgram) -> None:
        """Tags as stock does, but keeps state outside the delegates, and has ExecuTorch store its first value."""
        super().tag_nodes(partitions, edge_program)
        for old, _ in state_ends(edge_program).values() if self.skip_mutable_buffer else ():
            old.meta.pop("delegation_tag", None)
            old.meta["et_init_buffer"] = True

    def _transform_edge(self, program: ExportedProgram) -> ExportedProgram:
        """Whether QNN takes a node shows only after the stock passes, so a refusal means a second run."""
        kept_whole = {op for op in super().ops_to_not_decompose(program)[0] if op.namespace == "aten"}
        for node in program.graph.nodes:
            if aten_op(node.target) in kept_whole:
                origin.stamp(node, kept_whole=node.name)
        result = self._run_stock_passes(copy_program(program))
        stamped = (node for node in result.graph.nodes if origin.record(node).kept_whole)
        candidates = [node for node in stamped if aten_op(node.target) in kept_whole]
        refused = refusals(result, candidates, self, self._taken) if candidates else {}
        reasons = {origin.record(node).kept_whole: reason for node, reason in refused.items()}
        return round_rms_norms(self._run_stock_passes(decompose_refused(program, reasons)) if reasons else result)

    def _run_stock_passes(self, program: ExportedProgram) -> ExportedProgram:
        skipped = {"skip_node_id_set": self.skip_node_id_set, "skip_node_op_set": self.skip_node_op_set}
        return run_edge_passes(program, self.backend, compiler_specs=self.compiler_specs_snapshot, **skipped)


class Partitioner(HtpPartitioner):
    """A QnnPartitioner that applies the rules first. Pass `transform_passes=partitioner.edge_passes()` along with it.

    Args:
        args: The arguments of QnnPartitioner.
        rules: As in `rewrite`.
        skip: As in `rewrite`.
        strategy: As in `rewrite`.
        extra_rules: As in `rewrite`.
        kwargs: The keywords of QnnPartitioner.
    """

    def __init__(
        self,
        *args: Any,
        rules: RuleNames = None,
        skip: RuleNames = None,
        strategy: str = "auto",
        extra_rules: Iterable[Rule] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._schedule = select(rules, skip, strategy, extra_rules)
        options = flatbuffer_to_option(generate_qnn_executorch_option(self.compiler_specs_snapshot))
        self._hardware = hardware_of(None if options.target_options else options.soc_info.soc_model.name)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Applies the rules, and then stock's export passes."""
        program = rewrite_program(exported_program, self._schedule, Plan(), self._hardware).program
        return_written_inputs(program)
        program = run_export_passes(program, self.backend)
        widen_indices(program)
        program.graph_module.recompile()
        return program

    def _transform_edge(self, program: ExportedProgram) -> ExportedProgram:
        """ExecuTorch checks the graph after this pass. One that it would refuse is delegated first."""
        narrow_indices(result := copy_program(program, unchecked_verifier()))
        result = super()._transform_edge(result)
        if passes_check(result, program.verifier):
            return result
        with deep_recursion():
            spec = MethodProgramsPartitionerSpec({"forward": lift_constant_tensor_pass(result)}, {"forward": self})
            return with_dim_order_casts(to_backend(spec)["forward"])


class EdgePass(ExportedProgramPassBase):
    """Makes a pass for ExecuTorch of a function on programs."""

    def __init__(self, run: Callable[[ExportedProgram], ExportedProgram]) -> None:
        self._run = run

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        """Runs the function."""
        return ExportedProgramPassResult(self._run(exported_program), True)
