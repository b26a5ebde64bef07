"""Every private name of the stock backend that lowering uses. tests/test_internals.py exercises them."""

from typing import Any

from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict as BUILDERS
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table as SOC_INFO
from executorch.exir._serialize._program import deserialize_pte_binary
from torch.export import ExportedProgram

__all__ = ["BUILDERS", "SOC_INFO", "deserialize_pte_binary", "get_qnn_pass_manager_cls"]


def drop_unusable(partitioner: Any, partitions: list[Any], program: ExportedProgram) -> list[Any]:
    """The two clean-ups that stock applies to its partitions."""
    partitions = partitioner._drop_orphaned_parameter_dequants(partitions, program)
    return partitioner._drop_partitions_without_runtime_inputs(partitions, program)
