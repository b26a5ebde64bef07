"""A cache of attention has one encoding, from its new rows to the products that read it."""

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FixedQParamsObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from .._passes.engine.editor import Editor
from .._passes.ops import CONVERT, PRODUCTS
from .._passes.precision import planned_precision
from .._passes.rows import WRITE_ROWS
from .observers import GREATEST_FACTOR


def annotate_caches(module: GraphModule) -> None:
    """Amends stock's annotations of each cache. A cache that anything but a quantized product reads stays in floats."""
    editor = Editor(module)
    for write in module.graph.find_nodes(op="call_function", target=WRITE_ROWS):
        (cache, _, rows), stores = write.all_input_nodes, list(write.users)
        for node in (cache, *stores):
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(_annotated=True)
        readers = [user for user in cache.users if user not in (write, *stores)]
        if not write.args[4] or not all(_multiplies_by(reader, cache) for reader in readers):
            continue
        spec, products = _encoding(write), [user for user in rows.users if _multiplies_by(user, rows)]
        stored = editor.reroute(rows, [write, *products], editor.add_call(CONVERT, (rows,), {}, rows.next, write))
        stored.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(output_qspec=spec, _annotated=True)
        for product in (*readers, *products):
            specs = product.meta[Q_ANNOTATION_KEY].input_qspec_map
            specs.pop(rows, None)
            specs[product.args[1]] = spec


def _encoding(write: Node) -> QuantizationSpec:
    """Of 8 bits, unless the weights have 16."""
    is_wide = planned_precision(write).weight_bits == 16
    dtype, least, greatest = (torch.int16, -GREATEST_FACTOR, GREATEST_FACTOR) if is_wide else (torch.uint8, 0, 255)
    zero_point = 0 if is_wide else 128
    observer = FixedQParamsObserver.with_args(scale=write.args[4] / (greatest - zero_point), zero_point=zero_point)  # type: ignore[operator]
    return QuantizationSpec(dtype, observer, least, greatest, torch.per_tensor_affine)


def _multiplies_by(node: Node, second: Node) -> bool:
    annotation = node.meta.get(Q_ANNOTATION_KEY)
    return node.target in PRODUCTS and node.args[1] is second and bool(annotation and annotation.input_qspec_map)
