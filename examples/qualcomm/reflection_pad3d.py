"""reflection_pad3d through ExecuTorch's own to_edge_transform_and_lower, in fp16 and quantized."""

import qnn_passes  # isort: skip (first: it tells ExecuTorch where the SDK is)
import torch
from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def quantize(program, inputs, dtype):
    quantizer = qnn_passes.Quantizer(soc_model=QcomChipset.SM8650)
    quantizer.set_default_quant_config(dtype)
    module = prepare_pt2e(program.module(), quantizer)
    module(*inputs)  # calibration
    return torch.export.export(convert_pt2e(module), inputs)


def compile_and_run(program, inputs, fp16):
    specs = generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, generate_htp_compiler_spec(use_fp16=fp16))
    partitioner = qnn_passes.Partitioner(specs)
    edge = to_edge_transform_and_lower(program, transform_passes=partitioner.edge_passes(), partitioner=[partitioner])
    return Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward").execute(inputs)[0]


def main():
    torch.manual_seed(0)
    model, inputs = torch.nn.ReflectionPad3d(2), (torch.randn(1, 3, 6, 8, 9),)
    for name, dtype, tolerance in [
        ("fp16", None, 0.002),
        ("8a8w", QuantDtype.use_8a8w, 0.03),
        ("16a8w", QuantDtype.use_16a8w, 0.002),
    ]:
        with qnn_passes.capture_logs():
            program = torch.export.export(model, inputs)
            output = compile_and_run(
                program if dtype is None else quantize(program, inputs, dtype), inputs, fp16=dtype is None
            )
        torch.testing.assert_close(output, model(*inputs), atol=tolerance, rtol=0)
        print(f"{name}: largest error {(output - model(*inputs)).abs().max():.2g} on the simulator")


if __name__ == "__main__":
    main()
