"""Every private name of torch and the stock backend that the stages use. tests/test_internals.py exercises them."""

import functools
from typing import Any

from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as BUILDERS
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table as SOC_INFO
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.program._program import lift_constant_tensor_pass
from torch._export.verifier import SpecViolationError
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

__all__ = [
    "BUILDERS",
    "SOC_INFO",
    "SpecViolationError",
    "deserialize_pte_binary",
    "get_qnn_pass_manager_cls",
    "lift_constant_tensor_pass",
]


def lazy_module(module: GraphModule) -> GraphModule:
    """Takes over the graph, and generates its Python code only if it is run.

    Stock regenerates the code twice for each of its passes, changed or not, which is a fifth of a lowering.
    """
    if isinstance(module, _LazyGraphModule):
        return module
    lazy = _LazyGraphModule(module, module.graph)
    lazy.meta.update(module.meta)
    return lazy


def make_lazy(program: ExportedProgram) -> ExportedProgram:
    """`program` must be the caller's own copy."""
    program._graph_module = lazy_module(program.graph_module)
    return program


class _IndexedSignature(ExportGraphSignature):
    """PyTorch builds these tables anew for each look-up, and stock's builders look up each tensor several times."""

    inputs_to_parameters = functools.cached_property(ExportGraphSignature.inputs_to_parameters.fget)  # type: ignore
    inputs_to_buffers = functools.cached_property(ExportGraphSignature.inputs_to_buffers.fget)  # type: ignore
    inputs_to_lifted_tensor_constants = functools.cached_property(
        ExportGraphSignature.inputs_to_lifted_tensor_constants.fget  # type: ignore
    )
    non_persistent_buffers = functools.cached_property(ExportGraphSignature.non_persistent_buffers.fget)  # type: ignore


def index_signature(program: ExportedProgram) -> ExportedProgram:
    """Makes building linear in the number of weights. The program must be a copy whose inputs no longer change."""
    signature = program.graph_signature
    program._graph_signature = _IndexedSignature(signature.input_specs, signature.output_specs)
    return program


def module_config(quantizer: Any, node: Node) -> Any:
    """The ModuleQConfig that a QnnQuantizer has for a node."""
    return quantizer._get_submodule_qconfig(node)


def recipe_is_for_training(recipe: Any) -> bool:
    return any(each.is_qat for each in (*recipe._strategies, recipe._default_strategy))


def drop_unusable(partitioner: Any, partitions: list[Any], program: ExportedProgram) -> list[Any]:
    """The two clean-ups that stock applies to its partitions."""
    partitions = partitioner._drop_orphaned_parameter_dequants(partitions, program)
    return partitioner._drop_partitions_without_runtime_inputs(partitions, program)
