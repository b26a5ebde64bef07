"""What rules must leave alone in a graph that will be trained."""

from torch.fx import Graph, Node

from ..ops import TAKE_STORED_WEIGHTS, aten
from .call import Call
from .editor import Editor


def depends_on_mode(call: Call) -> bool:
    """Whether it is a batch norm or a dropout, which PT2E finds by its form to switch between training and
    evaluation.
    """
    return "train" in call.operands or call.op is aten.batch_norm.default


def computes_weights(editor: Editor, traced: Graph, inputs: list[Node]) -> bool:
    """Whether a rewrite hands a layer something computed from a parameter. Only folding would make that a weight."""
    pairs = zip(traced.find_nodes(op="placeholder"), inputs, strict=True)
    trained = {inner for inner, outer in pairs if editor.is_static(outer) and editor.constant(outer) is None}
    for node in traced.nodes:
        if node.target not in TAKE_STORED_WEIGHTS:
            trained.update([node] if trained.intersection(node.all_input_nodes) else [])
        elif any(source in trained and source.op != "placeholder" for source in node.all_input_nodes[1:]):
            return True
    return False
