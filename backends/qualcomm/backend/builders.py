"""Builders of our own, in stock's registry."""

from typing import Any

import torch
from executorch.backends.qualcomm.builders import qnn_constants as names
from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
from executorch.backends.qualcomm.builders.node_visitor_manager import register_node_visitor
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS, QCOM_SCALE
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from .._passes import origin
from .._passes.ops import CONVERT, DIVIDE_INTEGERS, ROUNDED_RMS_NORM, aten
from ..internals import ANY_LAYOUT, BUILDERS, index_signature

_Divide: Any = BUILDERS["aten.div.Tensor"]
_RmsNorm: Any = BUILDERS["aten.rms_norm.default"]
_HALF_STEP = 7 / 16  # the kernel has four bits under the step, and has rounded to those
_CONVERSIONS: dict[tuple[bool, ...], Any] = {
    (False, True): names.OpQuantize,
    (True, False): names.OpDequantize,
    (True, True): names.OpConvert,
    (False, False): names.OpReshape,
}


class DivideIntegers(_Divide):
    """Builds our integer division as an ElementWiseDivide, which is exact on int32."""

    target = [str(DIVIDE_INTEGERS)]

    def __init__(self, external_ids: Any, program: ExportedProgram, *args: Any) -> None:
        super().__init__(external_ids, program, *args)
        # The backend builds from a copy of the delegate's program, and shows that copy to builders alone.
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        if any(origin.record(node).delegated for node in calls):
            index_signature(program)


class Convert(NodeVisitor):
    """Builds a conversion as a Quantize, a Dequantize or a Convert, by which of its ends hold integers."""

    target = [str(CONVERT)]

    def define_node(self, node: Node, wrappers: Any) -> Any:
        """Returns the QNN operator for the node."""
        ends = self.get_node(node.args[0]), node
        native = qnn.Qnn_TensorType_t.QNN_TENSOR_TYPE_NATIVE
        source, result = (self.define_tensor(end, node, self.get_tensor(end, node), native, wrappers) for end in ends)
        kind = _CONVERSIONS[tuple(bool(end.meta.get(QCOM_QUANT_ATTRS)) for end in ends)]
        built = qnn.PyQnnOpWrapper(node.name, names.QNN_OP_PACKAGE_NAME_QTI_AISW, kind.op_name)
        built.AddInputTensors([source])
        built.AddOutputTensors([result])
        return built


class RoundedRmsNorm(_RmsNorm):
    """Builds an RmsNorm as stock does, but with a bias of half a step where stock makes one of zeros."""

    target = [str(ROUNDED_RMS_NORM)]

    def define_tensor(self, source: Node, user: Node, tensor: Tensor, *args: Any) -> Any:
        """Defines a tensor as stock does, except for that bias."""
        if source.name.endswith("_runtime_bias"):
            source.meta[QCOM_QUANT_ATTRS][QCOM_SCALE] *= _HALF_STEP
            tensor = torch.ones_like(tensor)
        return super().define_tensor(source, user, tensor, *args)


def round_rms_norms(program: ExportedProgram) -> ExportedProgram:
    """Swaps our operator in for the marked RMS norms, once QNN has taken them. Until then stock must see ATen's."""
    for node in program.graph.find_nodes(op="call_function", target=aten_to_edge(aten.rms_norm.default)):
        is_quantized = len(node.args) == 4 and node.args[2] is not None and node.meta.get(QCOM_QUANT_ATTRS)
        if is_quantized and origin.record(node).adds_half_step:
            node.target = aten_to_edge(ROUNDED_RMS_NORM)
    return program


register_node_visitor(DivideIntegers)
register_node_visitor(RoundedRmsNorm)
register_node_visitor(Convert)
# Or else stock puts a Transpose on both sides of it, which costs a third of a convolutional network's cycles.
ANY_LAYOUT.add(aten_to_edge(CONVERT))
