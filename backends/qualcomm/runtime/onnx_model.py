"""A method as an ONNX model. Each delegate is one EPContext node, which holds its binary as it is."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..errors import DeviceError
from .context_binary import calls_of, place_of, require_only_delegates
from .pte import Pte, Slot

_LARGEST = 2**31 - 2**20  # bytes that protobuf can write
_OPSETS, _IR_VERSION = {"": 21, "com.microsoft": 1}, 10


def onnx_model(pte: Pte, soc: str) -> bytes:
    """Returns the serialized model. Its inputs and outputs have the names, shapes and formats of the .pte."""
    from onnx import helper  # slow to import, and few runs need it

    require_only_delegates(pte, "ONNX Runtime")
    nodes, inner, plan, numbers = list[Any](), dict[str, Any](), pte.plan, itertools.count()

    def typed(name: str, index: int, shape: Sequence[int] | None = None) -> Any:
        slot: Slot = pte.slot(index)  # type: ignore[assignment]
        kind = helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=slot.dtype).numpy().dtype)
        return helper.make_tensor_value_info(name, kind, slot.shape if shape is None else shape)

    def reshape(index: int, name: str, shape: Sequence[int]) -> None:
        """QNN has no scalars, and the program has views that no delegate makes. Reshaping costs nothing."""
        if place_of(plan, index) not in written:
            raise DeviceError("ONNX Runtime runs only the delegates, and this program returns or passes a constant.")
        sizes = helper.make_tensor(constant := f"qnn_shape_{next(numbers)}", 7, [len(shape)], shape)  # int64
        nodes.append(helper.make_node("Constant", [], [constant], value=sizes))
        nodes.append(helper.make_node("Reshape", [written[place_of(plan, index)], constant], [name], allowzero=1))

    names = pte.input_names or [f"input_{number}" for number in range(len(plan.inputs))]
    written: dict[Hashable, str] = {place_of(plan, index): name for index, name in zip(plan.inputs, names, strict=True)}
    for number, (graph, values) in enumerate(calls_of(pte, soc)):
        for name in [name for name in graph.inputs if name not in inner]:  # two delegates may read one input
            reshape(values[name], name, graph.inputs[name])
        inner |= {name: typed(name, values[name], shape) for name, shape in {**graph.inputs, **graph.outputs}.items()}
        attributes: Any = {"source": "QNN", "embed_mode": 1, "ep_cache_context": graph.data, "domain": "com.microsoft"}
        nodes.append(
            helper.make_node("EPContext", [*graph.inputs], [*graph.outputs], f"delegate_{number}", **attributes)
        )
        written |= {place_of(plan, values[name]): name for name in graph.outputs}
    outputs = [typed(f"output_{number}", index) for number, index in enumerate(plan.outputs)]
    for index, output, slot in zip(plan.outputs, outputs, pte.outputs, strict=True):
        reshape(index, output.name, slot.shape)  # type: ignore[union-attr]
    if (size := sum(len(pte.context_for(context, soc)) for context in pte.contexts)) > _LARGEST:
        raise DeviceError(f"An ONNX file holds 2 GiB, and the binaries have {size:,} bytes. Use fewer bits, or a .pte.")
    whole = helper.make_graph(
        nodes, pte.method, list(map(typed, names, plan.inputs)), outputs, value_info=[*inner.values()]
    )
    opsets = list(itertools.starmap(helper.make_opsetid, _OPSETS.items()))
    model = helper.make_model(whole, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="qnn_passes")
    helper.set_model_props(model, {"soc": soc, "formats": pte.file_formats.to_json()})
    return model.SerializeToString()
