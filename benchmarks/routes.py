"""The two things compared. Each takes (program, inputs, precision) and returns the bytes of a .pte for SM8650."""

import qnn_passes  # isort: skip (first, so that ExecuTorch finds the SDK)
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import (
    generate_htp_compiler_spec,
    generate_qnn_executorch_compiler_spec,
    to_edge_transform_and_lower_to_qnn,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def ours(program, inputs, precision):
    return qnn_passes.lower(program, inputs, precision=precision).buffer


def stock(program, inputs, precision, **options):
    if precision != "fp16":
        quantizer = QnnQuantizer(soc_model=QcomChipset.SM8650)
        quantizer.set_default_quant_config(QuantDtype[f"use_{precision}"])
        module = prepare_pt2e(program.module(), quantizer)
        module(*inputs)
        program = convert_pt2e(module)
    htp = generate_htp_compiler_spec(use_fp16=precision == "fp16")
    specs = generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, htp, **options)
    return to_edge_transform_and_lower_to_qnn(program, inputs, specs).to_executorch().buffer


ROUTES = {"stock": stock, "qnn_passes": ours}
