"""The last Transpose of a feature map that the model returns."""

from ...engine import Call, Editor, graph_rule
from ...ops import aten, is_float
from ...origin import is_kept_on_cpu
from ...qdq import has_encodings
from ..checks import is_to_channels_first, wants_channels_last

_WIDEST, _FEWEST_CHANNELS = 16, 256


def _is_feature_map(call: Call) -> bool:
    if call.symbolic or not is_float(call.out) or call.out.dim() != 4 or is_kept_on_cpu(call.node):
        return False
    return min(call.out.shape[1:]) > 1 and (wants_channels_last(call) or is_to_channels_first(call))


def _usually_pays(call: Call) -> bool:
    batch, channels, _, width = call.out.shape
    return batch == 1 and channels >= _FEWEST_CHANNELS and width <= _WIDEST


@graph_rule
def narrow_output(editor: Editor) -> None:
    """Channels first, a few columns leave most of each tile empty: transposes all pixels as one row.

    Before: return image
    After:  return image.permute(0, 2, 3, 1).flatten(1, 2).transpose(1, 2).reshape(image.shape)
    """
    output = editor.graph.output_node()
    for node in [] if has_encodings(editor.graph) else output.all_input_nodes:
        call = Call.of(node, editor)
        if call and _is_feature_map(call) and call.pays("narrow_output", _usually_pays(call)):
            shape, permute, reshape = list(call.out.shape), aten.permute.default, aten.reshape.default
            pixels = (permute, [0, 2, 3, 1]), (reshape, [shape[0], -1, shape[1]])
            output.replace_input_with(
                node, editor.chain(node, [*pixels, (permute, [0, 2, 1]), (reshape, shape)], output, node)
            )
            editor.fired("narrow_output", node)
