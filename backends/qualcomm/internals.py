"""Every private name of torch and the stock backend that the stages use. tests/test_internals.py exercises them."""

import copy
from typing import Any

from executorch.backends.qualcomm._passes import LayoutTransform
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as BUILDERS
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table as SOC_INFO
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.exir.program._program import lift_constant_tensor_pass
from torch._export.verifier import SpecViolationError
from torch.ao.quantization.fx.utils import assert_and_get_unique_device
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torchao.utils import _assert_and_get_unique_device

ANY_LAYOUT = LayoutTransform.layout_agnostic_ops  # where an operator of our own is registered, beside its builder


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
    """Gives the program a lazy module, in place. `program` must be the caller's own copy."""
    program._graph_module = lazy_module(program.graph_module)
    return program


def _cached_table(name: str) -> Any:
    """A table of the signature, until its list of inputs is replaced or changes in length."""

    def read(self: Any) -> Any:
        specs, length, table = self.tables.get(name, (None, 0, None))
        if specs is not self.input_specs or length != len(specs):
            table = getattr(ExportGraphSignature, name).fget(self)
            self.tables[name] = self.input_specs, len(self.input_specs), table
        return table

    return property(read)


class _IndexedSignature(ExportGraphSignature):
    """PyTorch builds these tables anew for each look-up, and ExecuTorch looks up each tensor several times."""

    user_inputs = _cached_table("user_inputs")
    inputs_to_parameters = _cached_table("inputs_to_parameters")
    inputs_to_buffers = _cached_table("inputs_to_buffers")
    inputs_to_lifted_tensor_constants = _cached_table("inputs_to_lifted_tensor_constants")
    non_persistent_buffers = _cached_table("non_persistent_buffers")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tables: dict[str, Any] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> ExportGraphSignature:
        """A copy is made to be changed, so it is a plain one."""
        return ExportGraphSignature(*copy.deepcopy((self.input_specs, self.output_specs), memo))


def index_signature(program: ExportedProgram) -> ExportedProgram:
    """Keeps lowering linear in the number of weights. `program` must be a copy, whose inputs are not renamed."""
    signature = program.graph_signature
    program._graph_signature = _IndexedSignature(signature.input_specs, signature.output_specs)
    return program


def forget_quantized_modules() -> None:
    """torch and torchao cache the device of each module that they see, and so keep all their weights alive."""
    assert_and_get_unique_device.cache_clear()
    _assert_and_get_unique_device.cache_clear()


def module_config(quantizer: Any, node: Node) -> Any:
    """The ModuleQConfig that a QnnQuantizer has for a node."""
    return quantizer._get_submodule_qconfig(node)


def recipe_is_for_training(recipe: Any) -> bool:
    """Whether any part of a stock quantization recipe is quantization-aware training."""
    return any(strategy.is_qat for strategy in (*recipe._strategies, recipe._default_strategy))


def drop_unusable(partitioner: Any, partitions: list[Any], program: ExportedProgram) -> list[Any]:
    """Drops the partitions that stock drops: those with no runtime input, and orphaned dequantizations."""
    partitions = partitioner._drop_orphaned_parameter_dequants(partitions, program)
    return partitioner._drop_partitions_without_runtime_inputs(partitions, program)
