"""Amends stock's annotations so that moving data never requantizes it, and around faults that encodings trigger."""

import dataclasses
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FixedQParamsFakeQuantize, FixedQParamsObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from .._passes import origin
from .._passes.ops import MERGES, MOVES, PRODUCTS, aten, is_barrier, is_float
from .observers import ActivationRange

# Their result is a choice among the input's values, or lies between them.
_KEEP_ENCODING = MOVES | {
    aten.max_pool2d.default,
    aten.amax.default,
    aten.amin.default,
    aten.upsample_nearest2d.vec,
    aten.upsample_bilinear2d.vec,  # in 8 bits it gives zeros if its result has a far finer step
}
_WEIGHT_POSITIONS = dict.fromkeys(PRODUCTS, 1) | {aten.layer_norm.default: 2}
_SIGNED_BYTE = {"dtype": torch.int8, "quant_min": -127, "quant_max": 127}
_UNSIGNED_BYTE = {"dtype": torch.uint8, "quant_min": 0, "quant_max": 255, "qscheme": torch.per_tensor_affine}
# Log needs its own step, below. An 8-bit Softmax ignores the zero point of its output.
_OWN_RANGE = (aten.log.default, aten.softmax.int)
# A 16-bit Log returns a constant when its output's step is under about 2 ** -14.
_FINEST_LOG_STEP = 2.0**-12
_NEUTRAL_OPERANDS = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}
_ROUNDS_AWAY = 1e-6  # a smaller term may be stored as zero


def share_encodings(model: GraphModule) -> None:
    """Makes operators that only move data keep the encoding of their input.

    Stock gives each slice, flip and pad a range of its own, and a scatter the range of only one of its inputs.
    """
    roots: dict[Node, Node] = {}  # the node that owns each shared encoding
    for node in model.graph.nodes:
        _give_one_encoding(node)
        annotation = _annotation(node)
        if annotation is None or not is_float(node.meta.get("val")) or origin.is_kept_on_cpu(node):
            continue
        sources = [source for source in node.all_input_nodes if is_float(source.meta.get("val"))]
        is_log = node.target is aten.log.default and _is_adjustable(annotation.output_qspec)
        has_fill = node.target is aten.pad.default and any(node.args[3:])
        has_one_root = len(set(map(roots.get, sources, sources))) == 1
        if is_log and annotation.output_qspec.dtype == torch.int32:
            made = annotation.output_qspec.observer_or_fake_quant_ctr.p
            observer = made.func.with_args(**made.keywords | {"eps": _FINEST_LOG_STEP})
            annotation.output_qspec = dataclasses.replace(annotation.output_qspec, observer_or_fake_quant_ctr=observer)
        elif is_barrier(node) or (node.target in _KEEP_ENCODING and not has_fill):
            _follow(node, sources[0], annotation, roots)
        elif _changes_nothing(node, model):
            constant = {
                operand: spec for operand, spec in annotation.input_qspec_map.items() if operand is not sources[0]
            }
            _follow(node, sources[0], annotation, roots)
            annotation.input_qspec_map.update(constant)
        elif node.target in MERGES and all(map(_output_spec, sources)) and has_one_root:
            _follow(node, sources[0], annotation, roots)
            annotation.input_qspec_map.update({source: SharedQuantizationSpec(source) for source in sources})
        elif node.target in MERGES:
            _merge(node, sources, annotation)


def narrow_second_operands(model: GraphModule) -> None:
    """Gives 8 bits to the second operand of a 16-bit matrix product, and to a layer norm's weight, as needed before
    v73.
    """
    for node in model.graph.nodes:
        if (annotation := _annotation(node)) and node.target in _WEIGHT_POSITIONS:
            operand = node.args[_WEIGHT_POSITIONS[node.target]]
            if getattr(spec := annotation.input_qspec_map.get(operand), "dtype", None) == torch.int16:
                bits = _UNSIGNED_BYTE if node.target is aten.layer_norm.default else _SIGNED_BYTE
                annotation.input_qspec_map[operand] = dataclasses.replace(spec, **bits | _whole_steps(operand))


def _whole_steps(operand: Node) -> dict[str, Any]:
    """The high byte of `product_by_bytes` is exact only with a step of one."""
    if operand.target is not aten.round.default or "product_by_bytes" not in origin.rules_of(operand):
        return {}
    return {"observer_or_fake_quant_ctr": FixedQParamsObserver.with_args(scale=1.0, zero_point=0)}


def _changes_nothing(node: Node, model: GraphModule) -> bool:
    """The compiler drops `x + 0` and `x / 1`, and a reshape after them then reads `x` in the wrong encoding."""
    if node.target not in _NEUTRAL_OPERANDS or len(node.all_input_nodes) != 2:
        return False
    x, operand = node.all_input_nodes
    if not is_float(x.meta.get("val")) or x.op == "get_attr" or operand.op != "get_attr":
        return False
    distance = operator.attrgetter(str(operand.target))(model).double() - _NEUTRAL_OPERANDS[node.target]
    return bool((distance.abs() < _ROUNDS_AWAY).all())


def _give_one_encoding(node: Node) -> None:
    """An input that two operators want in different encodings gets one of its own; stock keeps only the last."""
    if node.op != "placeholder" or _output_spec(node):
        return
    wanted = [
        _resolve(annotation.input_qspec_map.get(node)) for annotation in map(_annotation, node.users) if annotation
    ]
    specs = {(spec.dtype, spec.qscheme): spec for spec in wanted if spec}
    if len(specs) > 1:
        node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(output_qspec=next(iter(specs.values())), _annotated=True)


def _follow(node: Node, source: Node, annotation: QuantizationAnnotation, roots: dict[Node, Node]) -> None:
    roots[node] = roots.get(source, source)
    if (spec := _output_spec(source)) and _same_width(annotation.input_qspec_map.get(source, spec), spec):
        annotation.input_qspec_map = {source: SharedQuantizationSpec(source)}
        annotation.output_qspec = SharedQuantizationSpec(source)
    elif source in annotation.input_qspec_map:
        annotation.output_qspec = SharedQuantizationSpec((source, node))


def _merge(node: Node, sources: list[Node], annotation: QuantizationAnnotation) -> None:
    plain = next(filter(None, (_resolve(spec) for spec in annotation.input_qspec_map.values())), None)
    if plain is None:
        return
    observed = _observed_like(plain)
    # A scatter needs one encoding throughout. So does a cat with a constant, which the compiler may take for a Pad.
    is_cat, computed = node.target is aten.cat.default, [source for source in sources if source.op != "get_attr"]
    if not is_cat or (computed != sources and not all(_is_private(source, observed) for source in computed)):
        first = SharedQuantizationSpec((sources[0], node))
        annotation.input_qspec_map = {source: observed if source is sources[0] else first for source in sources}
        annotation.output_qspec, annotation.allow_implicit_sharing = first, not is_cat
        return
    annotation.output_qspec = observed
    annotation.input_qspec_map.update(
        {source: SharedQuantizationSpec(source) for source in sources if _output_spec(source)}
    )
    # What only the cat reads may as well be written in the cat's encoding. The earliest such value owns it.
    private = sorted(source for source in sources if _is_private(source, observed))
    for member in [*private[1:], node] if private else []:
        member.meta[Q_ANNOTATION_KEY].output_qspec = SharedQuantizationSpec(private[0])


def _is_private(source: Node, wanted: QuantizationSpec) -> bool:
    spec = _output_spec(source)
    alone = len(source.users) == 1 and source.target not in _OWN_RANGE
    return alone and _is_adjustable(spec) and _same_width(spec, wanted)


def _is_adjustable(spec: Any) -> bool:
    return isinstance(spec, QuantizationSpec) and not _is_fixed(spec)


def _observed_like(spec: QuantizationSpec) -> QuantizationSpec:
    observer, ends = ActivationRange.with_args(eps=2**-20), (spec.quant_min, spec.quant_max)
    return QuantizationSpec(spec.dtype, observer, *ends, torch.per_tensor_affine) if _is_fixed(spec) else spec


def _resolve(spec: Any) -> QuantizationSpec | None:
    while isinstance(spec, SharedQuantizationSpec):
        other = spec.edge_or_node
        is_result = isinstance(other, Node)
        spec = _output_spec(other) if is_result else other[1].meta[Q_ANNOTATION_KEY].input_qspec_map[other[0]]
    return spec if isinstance(spec, QuantizationSpec) else None


def _same_width(first: Any, second: Any) -> bool:
    """They differ where the user quantizes one module more finely than the next."""
    return getattr(_resolve(first), "dtype", None) == getattr(_resolve(second), "dtype", None)


def _is_fixed(spec: QuantizationSpec) -> bool:
    make = spec.observer_or_fake_quant_ctr
    while hasattr(make, "p"):  # a class with arguments
        make = make.p.func
    return make in (FixedQParamsObserver, FixedQParamsFakeQuantize)


def _annotation(node: Node) -> QuantizationAnnotation | None:
    return node.meta.get(Q_ANNOTATION_KEY)


def _output_spec(node: Node) -> Any:
    return getattr(_annotation(node), "output_qspec", None)
