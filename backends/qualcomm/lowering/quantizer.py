"""The stock quantizer, with our rules before it and data movement that keeps its encoding."""

import operator
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from .. import progress
from .._passes import origin
from .._passes.internals import mkldnn, tree_map_only, tree_unflatten
from .._passes.pipeline import Pipeline
from .._passes.rule import Names, Rule
from .._passes.shapes import FP16_MAX
from ..errors import QnnPassesError, first_line
from ..native_log import quiet_python
from .capture import checked_inputs, export
from .encodings import share_encodings
from .options import Options
from .state import replace_buffer, written_buffers


class Quantizer(QnnQuantizer):
    """A QnnQuantizer that applies the rules before it annotates. It takes the stock arguments, and those of `rewrite`.

    Unless you name an observer, activations use the least and greatest value seen. Stock's moving average would shrink
    a range that several tensors share.
    """

    def __init__(
        self,
        *args: Any,
        rules: Names = None,
        skip: Names = None,
        strategy: str = "auto",
        extra_rules: Iterable[Rule] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._pipeline = Pipeline.choose(rules, skip, strategy, extra_rules)
        self.set_default_quant_config(QuantDtype.use_8a8w)

    def set_default_quant_config(
        self, quant_dtype: QuantDtype, is_qat: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        if self._pipeline.rules and not is_qat and len(args) < 4 and not kwargs.get("act_observer"):
            kwargs["act_observer"] = MinMaxObserver
        self._has_8_bits = quant_dtype.name.startswith("use_8a")
        super().set_default_quant_config(quant_dtype, is_qat, *args, **kwargs)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        only_8_bits = self._has_8_bits and not (
            self.submodule_qconfig_list or self.custom_quant_annotations or self.recipe
        )
        model = (self._pipeline.for_8_bits() if only_8_bits else self._pipeline).before_annotation(model)
        _detach_infinities(model)
        return super().transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        self.discard_nodes |= {node.name for node in model.graph.nodes if origin.is_kept_on_cpu(node)}
        model = super().annotate(model)
        if self._pipeline.rules:
            share_encodings(model)
        return model


def _detach_infinities(model: GraphModule) -> None:
    """Stock overwrites huge constants in place, and they are the caller's tensors."""
    for node in model.graph.find_nodes(op="get_attr"):
        data = operator.attrgetter(node.target)(model)
        if (
            isinstance(data, Tensor)
            and data.is_floating_point()
            and data.numel()
            and max(abs(float(each)) for each in data.detach().aminmax()) >= FP16_MAX
        ):
            path, _, name = node.target.rpartition(".")
            copy = data.detach().clone()
            setattr(
                model.get_submodule(path),
                name,
                torch.nn.Parameter(copy) if isinstance(data, torch.nn.Parameter) else copy,
            )


def quantize(program: ExportedProgram, inputs: list[Any], options: Options) -> ExportedProgram:
    """Calibrates a program that the rules have been through, and exports it with Q and DQ nodes."""
    initial = written_buffers(program)
    for name, data in initial.items():  # calibration must not move the caller's state
        replace_buffer(program, name, data.clone())
    try:
        with (
            progress.stage(f"Calibrating for {options.precision}"),
            quiet_python(),
            warnings.catch_warnings(),
            torch.no_grad(),
        ):
            warnings.simplefilter("ignore")
            with mkldnn():
                module = prepare_pt2e(program.module(check_guards=False), _configured(options))
                for sample in options.calibration:
                    flat = tree_map_only(Tensor, torch.clone, checked_inputs(program, sample))
                    args, kwargs = tree_unflatten(flat, program.call_spec.in_spec)
                    module(*args, **kwargs)
                    progress.refresh()
                for name, data in written_buffers(program).items():
                    data.copy_(initial[name])
                module = convert_pt2e(module)
            result = export(module, *tree_unflatten(inputs, program.call_spec.in_spec))
            return result.run_decompositions({}) if initial else result  # so that its signature names the state again
    except QnnPassesError:
        raise
    except Exception as error:
        raise QnnPassesError(
            f"Quantizing to {options.precision} failed ({first_line(error)}). Check the calibration data "
            "for NaN, or try fp16."
        ) from error


def _configured(options: Options) -> Quantizer:
    quantizer = Quantizer(soc_model=QcomChipset[options.soc], rules=[], extra_rules=options.rules)
    per_channel = bool(options.rules)
    quantizer.set_default_quant_config(
        QuantDtype[f"use_{options.precision}"], is_conv_per_channel=per_channel, is_linear_per_channel=per_channel
    )
    return quantizer
