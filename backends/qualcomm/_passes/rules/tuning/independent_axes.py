"""Follows an axis, such as that of heads or of tokens, through the operators that treat each place on it alone."""

from torch.fx import Node

from ...engine import Call
from ...ops import ELEMENTWISE, NORMS, RESHAPES, aten
from ..shapes import axis_before_reshape

ALONG_AN_AXIS = aten.softmax.int, aten.slice.Tensor, aten.cat.default  # the axis is their second argument

Axes = dict[Node, int]  # that axis in each value, counted from the end


def operand_axes(call: Call, axis: int) -> Axes | None:
    """Maps each operand that differs along `axis` of the result to its own axis. None if the call may mix the
    places.
    """
    rank = call.out.dim()
    if call.op in RESHAPES:
        return (
            {call.operand(0): before} if (before := axis_before_reshape(call.x.shape, call.out.shape, axis)) else None
        )
    if call.op is aten.permute.default:
        return {call.operand(0): call[1][axis] % rank - rank}
    is_product = call.op is aten.matmul.default and min(value.dim() for value in call.inputs) > 1
    if (is_product and axis == -2) or (call.op is aten.linear.default and axis < -1):
        is_shared = call.operand(0) not in call.node.args[1:] and all(value.dim() < 2 for value in call.inputs[2:])
        return {call.operand(0): axis} if is_shared and call[1].dim() > 1 else None
    keeps_places_apart = (
        call.op in ELEMENTWISE
        or (is_product and axis < -2)
        or (call.op in ALONG_AN_AXIS and call[1] % rank != axis % rank)
        or (call.op in NORMS and len(call[1]) < -axis)
    )
    if not keeps_places_apart:
        return None
    shapes = {node: call.value_of(node).shape for node in call.node.all_input_nodes}
    return {node: axis for node, shape in shapes.items() if len(shape) >= -axis and shape[axis] > 1}
