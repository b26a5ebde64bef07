"""The two things compared. Each takes (program, inputs, precision) and returns the bytes of a .pte for SM8650."""

import qnn_passes  # isort: skip (first, so that ExecuTorch finds the SDK)
import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import (
    generate_htp_compiler_spec,
    generate_qnn_executorch_compiler_spec,
    to_edge_transform_and_lower_to_qnn,
)
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def compiled(model, inputs, precision, **options):
    """What the rules give, with no repair behind them, calibrated on the one example as stock's route is."""
    options = {"calibration": [inputs], "verify": False, "cache": "", **options}
    return qnn_passes.lower(model, inputs, precision=precision, **options)


def ours(program, inputs, precision):
    return compiled(program, inputs, precision).buffer


def stock(program, inputs, precision):
    return stock_edge(program, inputs, precision).to_executorch().buffer


def stock_edge(program, inputs, precision, **options):
    program = quantized(program, inputs, precision, QnnQuantizer)
    return to_edge_transform_and_lower_to_qnn(program, None, specs(precision, **options))


def our_edge(program, inputs, precision, choice=None, **options):
    """Through ExecuTorch's standard call. `choice` holds rules=, skip= or strategy=."""
    program = quantized(program, inputs, precision, qnn_passes.Quantizer, **choice or {})
    partitioner = qnn_passes.Partitioner(specs(precision, **options), **choice or {})
    return to_edge_transform_and_lower(program, transform_passes=partitioner.edge_passes(), partitioner=[partitioner])


def quantized(program, inputs, precision, quantizer_class, **options):
    if precision == "fp16":
        return program
    quantizer = quantizer_class(soc_model=QcomChipset.SM8650, **options)
    quantizer.set_default_quant_config(QuantDtype[f"use_{precision}"])
    module = prepare_pt2e(program.module(), quantizer)
    module(*inputs)
    return torch.export.export(
        convert_pt2e(module), inputs, strict=quantizer_class is QnnQuantizer
    )  # stock's own call is strict


def specs(precision, **options):
    htp = generate_htp_compiler_spec(use_fp16=precision == "fp16")
    return generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, htp, **options)


ROUTES = {"stock": stock, "qnn_passes": ours}
