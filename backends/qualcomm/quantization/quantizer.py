"""The stock quantizer, with our rules before it and data movement that keeps its encoding."""

import functools
import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from .._passes import origin
from .._passes.engine import Context, Rule
from .._passes.functional import functional_module, updates_statistics
from .._passes.hardware import Hardware
from .._passes.ops import CONVERT, LAYERS, aten, is_float
from .._passes.phases import RuleNames, select
from .._passes.plan import Plan
from .._passes.precision import ANY_QUANTIZED, Precision, block_of, planned_precision
from .._passes.rewriting import rewrite_module
from .._passes.rules.shapes import FP16_MAX
from ..core.chips import hardware_of
from ..internals import module_config, recipe_is_for_training
from ..support.host import TORCH_LOCK, root_logger_kept
from .caches import annotate_caches
from .conversions import insert_conversions
from .encodings import narrow_second_operands, share_encodings
from .mask_ranges import Masks
from .observers import ActivationRange
from .ranges import Observers, refine

_VOCABULARY = 1 << 23  # elements


class Annotator(QnnQuantizer):
    """Annotates a graph that the rules have been through. With `as_stock` it chooses the encodings that stock would."""

    def __init__(self, *args: Any, as_stock: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._as_stock = as_stock
        self._has_16_bit_weights = Hardware(arch=self.soc_info.htp_info.htp_arch).has_16_bit_weights
        self._masks: Masks | None = None
        self.set_default_quant_config(QuantDtype.use_8a8w)

    def set_default_quant_config(self, quant_dtype: Any, is_qat: bool = False, *args: Any, **kwargs: Any) -> None:
        """Sets the default configuration as stock does, with our observer unless the caller names one."""
        if not self._as_stock and not is_qat and len(args) < 4 and not kwargs.get("act_observer"):
            kwargs["act_observer"] = ActivationRange
        super().set_default_quant_config(quant_dtype, is_qat, *args, **kwargs)

    def follow_plan(self) -> None:
        """Gives each node the precision that its plan wrote on it, with a scale for each channel of the weights."""
        ours = not self._as_stock
        if ours:
            self.set_default_quant_config(QuantDtype.use_16a8w, is_embedding_per_channel=True)
            self.submodule_qconfig_list.append((_is_narrow_table, self.default_quant_config))
        for dtype in QuantDtype:
            self.set_default_quant_config(dtype, is_conv_per_channel=ours, is_linear_per_channel=ours)
            is_in = functools.partial(self._is_in, dtype.name.removeprefix("use_"))
            self.submodule_qconfig_list.append((is_in, self.default_quant_config))
        self.set_default_quant_config(QuantDtype.use_8a8w)

    def _is_in(self, precision: str, node: Node) -> bool:
        planned = planned_precision(node)
        return precision == (planned if self._as_stock else _configuration(node, planned, self._has_16_bit_weights))

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Runs stock's passes before annotation, on copies of the constants that they overwrite."""
        _detach_infinities(model)
        return super().transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        """Annotates as stock does, and then adds conversions and shared encodings."""
        _plan_stock_pieces(model)
        insert_conversions(model)
        self._masks = None if self._as_stock else Masks(model)
        for node in model.graph.nodes:
            if self._stays_float(node):
                self.discard_nodes.add(node.name)
            elif node.target is CONVERT:
                spec = module_config(self, node).quant_config.output_activation
                node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(output_qspec=spec, _annotated=True)
                self.discard_nodes.add(node.name)
            elif planned_precision(node).has_blocks and (block := block_shape(node)):
                self.block_size_map.setdefault(node.name, block)
        with root_logger_kept():
            model = super().annotate(model)
        if not self._as_stock:
            share_encodings(model)
            if not self._has_16_bit_weights:
                narrow_second_operands(model)
        annotate_caches(model)
        return model

    def prepare_obs_or_fq_callback(self, model: GraphModule, edge_or_node_to_obs_or_fq: Observers) -> None:
        """Tells each observer what its tensor is for, once PT2E has made them."""
        if self._masks:
            refine(model, edge_or_node_to_obs_or_fq, self._masks, has_short_factors=not self._has_16_bit_weights)

    def _stays_float(self, node: Node) -> bool:
        """With fp16 activations the HTP takes integer weights in few layers, and stock raises on some others."""
        is_fp16 = node.op == "call_function" and module_config(self, node).quant_dtype is QuantDtype.use_fp16a8w
        stays = origin.is_kept_on_cpu(node) or planned_precision(node) == "fp16"
        return stays or (is_fp16 and not self._as_stock and not _takes_integer_weights_in_fp16(node))


class Quantizer(Annotator):
    """A QnnQuantizer that applies the rules before it annotates.

    Unless you name an observer, activations use the least and greatest value seen. Stock's moving average would shrink
    a range that several tensors share.

    Args:
        args: The arguments of QnnQuantizer.
        rules: As in `rewrite`.
        skip: As in `rewrite`.
        strategy: As in `rewrite`.
        extra_rules: As in `rewrite`.
        kwargs: The keywords of QnnQuantizer.
    """

    def __init__(
        self,
        *args: Any,
        rules: RuleNames = None,
        skip: RuleNames = None,
        strategy: str = "auto",
        extra_rules: Iterable[Rule] = (),
        **kwargs: Any,
    ) -> None:
        self._schedule = select(rules, skip, strategy, extra_rules)
        super().__init__(*args, as_stock=not self._schedule.rules, **kwargs)
        names_one_chip = (len(args) > 1 or "soc_model" in kwargs) and len(self.soc_models) == 1
        self._hardware = hardware_of(self.soc_models[0].name if names_one_chip else None)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Applies the rules, and then stock's passes before annotation."""
        with TORCH_LOCK:
            if self._schedule.rules:
                model = functional_module(model)
                plan = Plan(precisions={origin.record(node).node: self._precision(node) for node in model.graph.nodes})
                is_ours = not self.recipe and all(config.act_observer is ActivationRange for config in self._configs)
                context = Context(self._hardware, self._is_for_training(model), masks_saturate=is_ours)
                rewrite_module(model, self._schedule, plan, context)
                model.recompile()
            return super().transform_for_annotation(model)

    def _precision(self, node: Node) -> Precision:
        if node.op != "call_function" or self.recipe:
            return ANY_QUANTIZED
        precision = Precision.parse(module_config(self, node).quant_dtype)
        return ANY_QUANTIZED if self.custom_quant_annotations and precision.is_quantized else precision

    @property
    def _configs(self) -> list[ModuleQConfig]:
        return [self.default_quant_config, *(config for _, config in self.submodule_qconfig_list)]

    def _is_for_training(self, model: GraphModule) -> bool:
        asked = any(config.is_qat for config in self._configs) or (self.recipe and recipe_is_for_training(self.recipe))
        return bool(asked) or any(map(updates_statistics, model.graph.nodes))


def _configuration(node: Node, planned: Precision, has_16_bit_weights: bool) -> str:
    """Norms, PReLU, depthwise and 3-D layers keep 8 bits or more. Only some layers have blocks."""
    if node.target is aten.group_norm.default and planned.activation_bits == 16 and has_16_bit_weights:
        return "16a16w"
    has_narrow_kernel = node.target in LAYERS - {aten.conv3d.default, aten.conv_transpose3d.input}
    if not has_narrow_kernel or node.all_input_nodes[1].meta["val"].shape[1:2] == (1,):
        return re.sub(r"a[24]w(_block)?$", "a8w", planned)
    return planned if block_shape(node) else planned.removesuffix("_block")


def _is_narrow_table(node: Node) -> bool:
    """Whether an embedding has 8 bits and a scale for each row, which the HTP reads wrongly for a batch of sequences.

    In 16 bits it would be much of a file of blocks, and a quarter of the cycles of a language model's step.
    """
    if node.target is not aten.embedding.default or (table := node.all_input_nodes[0]).op != "get_attr":
        return False
    planned, indices = planned_precision(node), node.all_input_nodes[1].meta["val"]
    has_state = bool(node.graph.find_nodes(op="call_function", target=aten.copy_.default))
    is_vocabulary = planned == "16a8w" and has_state and table.meta["val"].numel() >= _VOCABULARY
    return (is_vocabulary or planned.has_blocks) and tuple(indices.shape[:-1]) in ((), (1,))


def _plan_stock_pieces(model: GraphModule) -> None:
    """What a pass of stock's makes may have lost its plan. It takes that of a reader."""
    for node in reversed(model.graph.nodes):
        if node.op == "call_function" and not planned_precision(node):
            origin.stamp(node, precision=next(filter(None, map(planned_precision, node.users)), ""))


def block_shape(layer: Node) -> tuple[int, ...] | None:
    """Returns the shape of the weights that share a scale, or None if the HTP has no blocks for this layer."""
    if not _is_pointwise_layer(layer):
        return None
    _, inputs, *kernel = layer.all_input_nodes[1].meta["val"].shape
    return (1, size, *kernel) if (size := block_of(inputs)) else None


def _takes_integer_weights_in_fp16(node: Node) -> bool:
    """With other numbers of inputs a convolution is refused, and a linear layer can be wrong."""
    return _is_pointwise_layer(node) and node.all_input_nodes[1].meta["val"].shape[1] % 4 == 0


def _is_pointwise_layer(node: Node) -> bool:
    if node.target not in (aten.conv1d.default, aten.conv2d.default):
        return node.target is aten.linear.default
    x, weight = (source.meta["val"] for source in node.all_input_nodes[:2])
    is_spread = any(step > 1 for steps in node.args[3:6:2] for step in steps)  # type: ignore[operator, union-attr]
    return weight.shape[1] == x.shape[1] and weight.shape[2:].numel() == 1 and not is_spread


def _detach_infinities(model: GraphModule) -> None:
    """Stock overwrites huge constants in place, and they are the caller's tensors."""
    for node in model.graph.find_nodes(op="get_attr"):
        data = operator.attrgetter(node.target)(model)
        if is_float(data) and data.numel() and max(abs(float(end)) for end in data.detach().aminmax()) >= FP16_MAX:
            path, _, name = node.target.rpartition(".")
            copy = data.detach().clone()
            copy = torch.nn.Parameter(copy) if isinstance(data, torch.nn.Parameter) else copy
            setattr(model.get_submodule(path), name, copy)
