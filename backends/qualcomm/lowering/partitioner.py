"""The stock partitioner, with our rules and all the stock passes around it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.exir.backend.canonical_partitioners.pattern_op_partitioner import generate_partitions_from_list_of_nodes
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import Partition
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.operator_support import create_op_support

from .._passes import origin
from .._passes.internals import aten_op, is_edge
from .._passes.pipeline import Pipeline
from .._passes.program import copy_program
from .._passes.refused import decompose_refused
from .._passes.rule import Names, Rule
from ..errors import QnnPassesError
from ..native_log import quiet_python
from .borders import cast_below_rank_5
from .internals import drop_unusable, get_qnn_pass_manager_cls, lazy_module, make_lazy
from .support import refusals


class Partitioner(QnnPartitioner):
    """A QnnPartitioner that applies the rules first. It takes the stock arguments, and those of `rewrite`.

    Pass `transform_passes=partitioner.edge_passes()` along with it.
    """

    def __init__(
        self,
        *args: Any,
        rules: Names = None,
        skip: Names = None,
        strategy: str = "auto",
        extra_rules: Iterable[Rule] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._pipeline = Pipeline.choose(rules, skip, strategy, extra_rules)
        self._has_edge_passes = False
        self._refused: dict[Node, str] = {}

    def edge_passes(self) -> list[ExportedProgramPassBase]:
        """All the stock edge passes. Without them convolutions stay on the CPU and quantized graphs are wrong."""
        self._has_edge_passes = True
        return [_EdgePasses(self._run_edge_passes)]

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        program = make_lazy(self._pipeline.on_program(exported_program))
        with quiet_python():
            return get_qnn_pass_manager_cls(self.backend)().transform_for_export_pipeline(program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        """Without a filter ExecuTorch retraces once less, so one is given only where a node needs it."""
        ops, stock_filter = super().ops_to_not_decompose(ep)
        if any(is_edge(node.target) for node in ep.graph.nodes):
            return [], None  # the closing check, which would abort the build over a node that we let fall back
        ops = [op for op in ops if op is not torch.ops.aten.unbind.int]  # ExecuTorch never keeps it

        def keeps(node: Node) -> bool:
            return stock_filter(node) and not origin.is_kept_on_cpu(node)

        return ops, None if all(keeps(node) for node in ep.graph.nodes if node.target in ops) else keeps

    def generate_partitions(self, edge_program: ExportedProgram) -> list[Partition]:
        if not self._has_edge_passes:
            raise QnnPassesError(
                "The partitioner needs its passes: add transform_passes=partitioner.edge_passes() to the call."
            )
        self.op_support_checker = None  # stock's partition() deletes it
        calls = [node for node in edge_program.graph.nodes if node.op == "call_function"]
        refused = self._refused = self._refusals(edge_program, calls)
        if refused or not calls:
            support = create_op_support(lambda _, node: node.op == "call_function" and node not in refused)
            partitions = generate_partitions_from_list_of_nodes(edge_program.graph_module, op_support=support)
        else:
            partitions = [Partition(id=0, nodes=calls)]  # the general search is quadratic
        return drop_unusable(self, partitions, edge_program)

    def _refusals(self, program: ExportedProgram, nodes: list[Node]) -> dict[Node, str]:
        return refusals(program, nodes, self.compiler_specs_snapshot, self.skip_node_id_set, self.skip_node_op_set)

    def _run_edge_passes(self, program: ExportedProgram) -> ExportedProgram:
        """Whether QNN takes a node shows only after the stock passes, so a refusal means a second run."""
        kept_whole = set(super().ops_to_not_decompose(program)[0])
        suspects = [
            node
            for node in program.graph.nodes
            if aten_op(node.target) in kept_whole and node.target.namespace == "aten"
        ]
        for node in suspects:
            origin.stamp(node, kept_whole=node.name)
        result = self._run_stock_passes(copy_program(program))
        candidates = [
            node
            for node in result.graph.nodes
            if aten_op(node.target) in kept_whole and "kept_whole" in origin.record(node)
        ]
        reasons = (
            {origin.record(node)["kept_whole"]: reason for node, reason in self._refusals(result, candidates).items()}
            if candidates
            else {}
        )
        return self._run_stock_passes(decompose_refused(program, reasons)) if reasons else result

    def _run_stock_passes(self, program: ExportedProgram) -> ExportedProgram:
        for node in program.graph.find_nodes(op="placeholder"):
            # Stock takes an int64 value that remembers its data for a float. The retrace that we spare cleared that.
            if getattr(value := node.meta.get("val"), "dtype", None) == torch.int64:
                value.constant = None
        passes = get_qnn_pass_manager_cls(self.backend)().get_to_edge_transform_passes(
            make_lazy(program),
            compiler_specs=self.compiler_specs_snapshot,
            skip_node_id_set=self.skip_node_id_set,
            skip_node_op_set=self.skip_node_op_set,
        )
        program = ExportedProgramPassManager(list(map(_staying_lazy, passes)))(program).exported_program
        cast_below_rank_5(program)
        return program


def _staying_lazy(step: Callable[[GraphModule], PassResult]) -> Callable[[GraphModule], PassResult]:
    """A pass that retraces returns an ordinary module."""

    def run(module: GraphModule) -> PassResult:
        result = step(module)
        return PassResult(lazy_module(result.graph_module), result.modified)

    run.__name__ = type(step).__name__  # for ExecuTorch's errors
    return run


class _EdgePasses(ExportedProgramPassBase):
    def __init__(self, run: Callable[[ExportedProgram], ExportedProgram]) -> None:
        self._run = run

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return ExportedProgramPassResult(self._run(exported_program), True)
