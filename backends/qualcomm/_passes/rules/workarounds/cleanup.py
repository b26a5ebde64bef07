"""Faults of stock with a constant that several operators read."""

from torch.fx import Node

from ...engine import Call, Editor, fault, graph_rule
from ...ops import ELEMENTWISE, LAYERS, aten
from ...precision import QUANTIZED


@fault(
    "A constant that is read in two layouts is wrong in the second",
    "x = randn(1, 4, 4, 4); (lambda c: (nn.Conv2d(4, 4, 1)(x) + c, x.cumsum(1) + c))(randn(1, 4, 4, 4))",
)
@graph_rule
def unshare_constants(editor: Editor) -> None:
    """Stock lays a constant out for its first user, which is wrong for a second one in another layout.

    Before: image + c, x + c
    After:  image + c, x + copy of c
    """
    for node in list(editor.graph.nodes):
        data = editor.constant(node)
        if data is None or data.dim() < 4 or sum(size > 1 for size in data.shape) == 0:
            continue
        for user in [user for user in node.users if user.target in ELEMENTWISE or user.target is aten.cat.default]:
            if len(node.users) > 1:
                user.replace_input_with(node, editor.add_constant(data.clone(), user))
                editor.fired("unshare_constants", user)


@fault(
    "A layer with weights per channel is wrong the second time that it runs",
    "x = randn(3, 8); (lambda layer: (layer(x * 0.2), layer(x * 3)))(nn.Linear(8, 4))",
    QUANTIZED,
)
@graph_rule
def unshare_biases(editor: Editor) -> None:
    """A bias is quantized by its input's scale, so a per-channel layer is wrong the second time that it runs.

    Before: linear(x, weight, bias), linear(y, weight, bias)
    After:  linear(x, weight, bias), linear(y, weight, copy of bias)
    """
    seen: set[Node] = set()
    for node in [node for node in editor.graph.nodes if node.target in LAYERS]:
        call = Call.of(node, editor)
        bias = node.args[2] if len(node.args) > 2 else None
        if call and call.quantized and isinstance(bias, Node) and (data := editor.constant(bias)) is not None:
            if bias in seen:
                node.update_arg(2, editor.add_constant(data.detach().clone(), node))
                editor.fired("unshare_biases", node)
            seen.add(bias)
