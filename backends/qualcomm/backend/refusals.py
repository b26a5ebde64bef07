"""Asks the stock backend whether it takes a node, and keeps the reason when it does not."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnOperatorSupport
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from .._passes import origin
from .._passes.internals import aten_op
from .._passes.ops import is_float, values_at
from .._passes.qdq import unquantized
from .._passes.refusal import Refusal
from ..capture.inputs import describe
from ..errors import first_line
from ..internals import index_signature
from ..support.host import pass_on_warning, quietly, stock_warnings
from ..support.native_log import capture_logs

KEPT = Refusal("kept on the CPU as you asked", "Take it out of keep_on_cpu to move it back.")
NO_BUILDER = Refusal("the HTP backend has no such operator")
CONTROL_FLOW = Refusal(
    "it is control flow or arithmetic on sizes, which runs on the CPU",
    "Compute both branches and select with torch.where, and keep shapes static.",
)
# What QNN's validator logs, in plain words.
_MEANINGS = {
    r"incorrect Rank (\d+)": Refusal(r"the HTP does not take this operator at rank \1", "Reshape to rank 4 around it."),
    r"(?i)data ?type": Refusal("the HTP does not take these element types here", "Use float32, and int32 indices."),
    r"(?i)incorrect value|expected": Refusal("the HTP does not take one of its arguments"),
}
_CASTS = ("_to_copy.default", "_to_dim_order_copy.default")
_PREFIX = re.compile(r"^.*?(QnnDsp <E>|\[Qnn ExecuTorch\]:|Op Builder\]:)\s*(QnnDsp)?\s*(<E>)?\s*(\[4294967295\])?\s*")
_BOILERPLATE = re.compile(r"(?i)validateOpConfig|Failed to validate|Op validation failed|^Qnn Backend op validation")


def refusals(program: ExportedProgram, nodes: Iterable[Node], partitioner: Any, taken: set[str]) -> dict[Node, Refusal]:
    """Returns the reason for each of `nodes` that must stay on the CPU. A builder that raises refuses only its own
    node.

    `taken` gathers the kinds of layer that QNN has taken, as building one only to ask costs as much as its weights.
    """
    found, skip_ids, skip_ops = {}, partitioner.skip_node_id_set, partitioner.skip_node_op_set
    with capture_logs() as log, quietly():
        support = QnnOperatorSupport(index_signature(program), partitioner.compiler_specs_snapshot, skip_ids, skip_ops)
        for node in nodes:
            name = getattr(node.target, "__name__", "")
            if origin.is_kept_on_cpu(node) or node.name in skip_ids or name in skip_ops:
                found[node] = KEPT
            elif node.target is operator.getitem:
                if node.args[0] in found:
                    found[node] = found[node.all_input_nodes[0]]
            elif aten_op(node.target) is None:
                found[node] = CONTROL_FLOW
            elif reason := _known_to_be_wrong(node):
                found[node] = reason
            elif not _multiplies_integers(node) and (kind := _kind_of_layer(node)) not in taken:
                log.read_new()
                with stock_warnings() as said:
                    try:
                        if not support.is_node_supported(None, node):
                            unsaid = NO_BUILDER if name not in support.node_visitors else _silent_refusal(node)
                            found[node] = _summarize(said + log.read_new().splitlines()) or unsaid
                    except Exception as error:
                        support.nodes_to_wrappers.clear()
                        found[node] = Refusal(f"the stock builder raised {first_line(error)}")
                taken.update([kind] if kind and not said and node not in found else [])
                for text in said if node not in found else ():
                    pass_on_warning(f"{text} That is {origin.origin_of(node)}.")
    return found


def _kind_of_layer(node: Node) -> str:
    """All that the validator sees of a linear layer or a convolution, apart from weights and scales."""

    def kind(operand: Node) -> tuple[Any, ...]:
        source, encoding = unquantized(operand), unquantized(operand).meta.get(QCOM_QUANT_ATTRS) or {}
        settings = (item for item in encoding.items() if item[0] not in ("scale", "zero_point"))
        plain = {name: value for name, value in settings if not isinstance(value, Tensor | Node)}
        return source.op, describe(source.meta.get("val")), plain

    is_layer = aten_op(node.target) in (torch.ops.aten.linear.default, torch.ops.aten.convolution.default)
    return repr((node.target, kind(node), map_arg(node.args, kind))) if is_layer else ""


def _summarize(lines: list[str]) -> Refusal | None:
    said = [_PREFIX.sub("", line).strip() for line in lines if _PREFIX.match(line) and "[INFO]" not in line]
    telling = [line for line in dict.fromkeys(said) if line and not _BOILERPLATE.search(line)] or said[:1]
    quote = " ".join(telling[:2])[:400]
    for pattern, meaning in _MEANINGS.items():
        if found := re.search(pattern, quote):
            return Refusal(f'{found.expand(meaning.reason)} (QNN: "{quote}")', meaning.advice)
    return Refusal(f"QNN refused it: {quote}") if quote else None


def _silent_refusal(node: Node) -> Refusal:
    tensors = (value for value in values_at(node) if isinstance(value, Tensor))
    if any(tensor.is_complex() or tensor.dtype == torch.bfloat16 for tensor in tensors):
        advice = "Pass real and imaginary parts in and out (torch.view_as_real), and use float32."
        return Refusal("the HTP has no complex and no bfloat16 type", advice)
    return Refusal("the stock backend refuses it with these arguments")


def _multiplies_integers(node: Node) -> bool:
    """The validator refuses this in one process of four, by memory that stock leaves unset. It always compiles."""
    if aten_op(node.target) is not torch.ops.aten.mul.Tensor or not all(
        isinstance(argument, Node) for argument in node.args
    ):
        return False
    return all(
        isinstance(value, Tensor) and value.dtype == torch.int32 and value.dim() <= 4 for value in values_at(node)
    )


def _known_to_be_wrong(node: Node) -> Refusal | None:
    values = values_at(node)
    if any(getattr(value, "dtype", None) == torch.float64 for value in values):
        return Refusal("the HTP has no float64", "Pass float32 in and out.")
    is_wide_view = aten_op(node.target) is torch.ops.aten.view_copy.default and values[0].dtype == torch.int64
    if is_wide_view and max(value.dim() for value in values[:2]) > 4:
        return Refusal("the compiler crashes on int64 above rank 4")
    is_cast = getattr(node.target, "__name__", "").endswith(_CASTS) and not all(map(is_float, values))
    if is_cast and any(end.meta.get(QCOM_QUANT_ATTRS) for end in (node, *node.all_input_nodes)):
        advice = "Select with torch.where instead of casting, or lower in fp16."
        return Refusal("the HTP casts the stored integers of a quantized tensor, not its values", advice)
    return None
