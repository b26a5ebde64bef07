"""Builders of our own, in stock's registry."""

from typing import Any

from executorch.backends.qualcomm.builders.node_visitor_manager import register_node_visitor
from torch.export import ExportedProgram

from .._passes import origin
from .._passes.ops import DIVIDE_INTEGERS
from ..internals import BUILDERS, index_signature

_Divide: Any = BUILDERS["aten.div.Tensor"]


class DivideIntegers(_Divide):
    """ElementWiseDivide, which is exact on int32."""

    target = [str(DIVIDE_INTEGERS)]

    def __init__(self, external_ids: Any, program: ExportedProgram, *args: Any) -> None:
        super().__init__(external_ids, program, *args)
        # The backend builds from a copy of the delegate's program, and shows that copy to builders alone.
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        if any(origin.record(node).get("delegated") for node in calls):
            index_signature(program)


register_node_visitor(DivideIntegers)
