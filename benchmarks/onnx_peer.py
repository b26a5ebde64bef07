"""The second peer: ONNX Runtime's QNN provider, whose graph goes through the same estimate as ours."""

import contextlib
import tempfile
from pathlib import Path

import onnxruntime
import onnxruntime_qnn
import torch
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from qnn_passes.cost.estimate import estimate_graphs

_ACTIVATIONS = {"16a8w": quantization.QuantType.QUInt16, "8a8w": quantization.QuantType.QUInt8}


class _OneSample(quantization.CalibrationDataReader):
    def __init__(self, sample):
        self._left = [sample]

    def get_next(self):
        return self._left.pop() if self._left else None


def _exported(model, x, precision):
    torch.onnx.export(model, (x,), "float.onnx", input_names=["x"], external_data=False, verbose=False)
    if precision == "fp16":
        return "float.onnx"
    types = {"activation_type": _ACTIVATIONS[precision], "weight_type": quantization.QuantType.QInt8}
    config = get_qnn_qdq_config("float.onnx", _OneSample({"x": x.numpy()}), per_channel=True, **types)
    quantization.quantize("float.onnx", "quantized.onnx", config)
    return "quantized.onnx"


def estimate(model, x, precision):
    """None if a node stays on the CPU. Call it once in a process."""
    onnxruntime.register_execution_provider_library(onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.get_ep_name()]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        htp = Path(onnxruntime_qnn.get_qnn_htp_path())
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(
            devices,
            {
                "backend_path": str(htp),
                "offload_graph_io_quantization": "0",
                "dump_qnn_ir_dlc": "1",
                "dump_qnn_ir_dlc_dir": folder,
                "qnn_ir_backend_path": str(htp.with_name("libQnnIr.so")),
            },
        )
        file = _exported(model, x, precision)
        try:
            onnxruntime.InferenceSession(file, options)
        except onnxruntime.capi.onnxruntime_pybind11_state.Fail as error:
            if "fallback to CPU EP" not in str(error):
                raise
            return None
        (graph,) = Path(folder).glob("*.dlc")
        return estimate_graphs([(graph.read_bytes(), 0)], [], "QCS9100", precision == "fp16", 900)
