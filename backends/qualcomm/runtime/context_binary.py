"""A delegate's QNN context binary on its own, and how its tensors map to the program's."""

from dataclasses import dataclass

import torch
from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor
from executorch.exir import schema

from .._passes.precision import A8W8
from ..core.chips import Chips
from ..errors import DeviceError
from ..support.isolation import isolated
from .pte import Pte

Tensors = dict[str, tuple[int, ...]]  # shapes by name, in the binary's order


@dataclass(frozen=True)
class ContextBinary:
    """`inputs` has the program's input and the shape for each name. One that the model does not read has none.

    `outputs` has the name of each of the program's outputs.
    """

    data: bytes
    inputs: dict[str, tuple[int, tuple[int, ...]]]
    outputs: list[str]
    output_order: list[str]


def _check(pte: Pte) -> None:
    if pte.has_state:
        raise DeviceError("AI Hub cannot run mutable buffers. Pass the state in and out as tensors, or use adb.")
    if pte.cpu_kernels or len(pte.plan.delegates) != 1 or not pte.socs:
        kernels, delegates = ", ".join(pte.cpu_kernels), len(pte.plan.delegates)
        cause = f"leaves {kernels} on the CPU" if kernels else f"has {delegates} delegates"
        raise DeviceError(f"AI Hub runs one QNN context binary, and this program {cause}. See its report, or use adb.")
    if pte.shares_weights:
        raise DeviceError("For AI Hub each method and chip needs its own weights. Lower it with share_weights=False.")


def extract(pte: Pte, soc: str) -> ContextBinary:
    """That chip's. Refuses a method that is more than one call of one delegate."""
    _check(pte)
    plan, data = pte.plan, pte.context_for(pte.contexts[0], soc)
    (inputs, outputs), _ = isolated(lambda: tensors_of(data, soc, pte.method), "Reading the context binary", 600)
    steps = (instruction.instr_args for instruction in plan.chains[0].instructions)
    call = next(step for step in steps if isinstance(step, schema.DelegateCall))
    # The runtime binds inputs by the position in their names, and outputs in the binary's order.
    by_position = sorted(inputs, key=lambda name: int(name.split("_")[1]))
    places = dict(zip([*by_position, *outputs], (_place(plan, index) for index in call.args), strict=True))
    program_inputs, program_outputs = ([_place(plan, index) for index in side] for side in (plan.inputs, plan.outputs))
    by_place = {places[name]: name for name in outputs}
    if any(places[name] not in program_inputs for name in inputs) or not by_place.keys() >= set(program_outputs):
        raise DeviceError("AI Hub runs only the delegate, and this program returns an input or a constant. Use adb.")
    mapped = {name: (program_inputs.index(places[name]), shape) for name, shape in inputs.items()}
    if wide := [index for index, _ in mapped.values() if getattr(pte.inputs[index], "dtype", None) == torch.int64]:
        raise DeviceError(
            f"Input {wide[0]} is int64, which AI Hub is not known to pass to a context binary. Use `lowered.run`, "
            "which sends a build with int32, or lower the model with `ids.int()`."
        )
    return ContextBinary(data, mapped, [by_place[place] for place in program_outputs], list(outputs))


def _place(plan: schema.ExecutionPlan, index: int) -> object:
    """A view of a tensor is another value in the same memory."""
    memory = getattr(plan.values[index].val, "allocation_info", None)
    return (memory.memory_id, memory.memory_offset) if memory else index


def tensors_of(data: bytes, soc: str, graph: str) -> tuple[Tensors, Tensors]:
    option = generate_qnn_executorch_option(Chips((soc,)).specs(A8W8, is_from_context_binary=True))
    wrapped = bytes(PyQnnManagerAdaptor.QnnManager(option).MakeBinaryInfo(data))  # the manager keeps only a pointer
    manager = PyQnnManagerAdaptor.QnnManager(option, wrapped)
    if manager.Init().value:
        raise DeviceError("QNN cannot open the program's context binary. It may come from a later QNN version.")
    manager.AllocateTensor(graph)
    sides = manager.GetGraphInputs(graph), manager.GetGraphOutputs(graph)
    inputs, outputs = ({tensor.GetName(): tuple(tensor.GetDims()) for tensor in side} for side in sides)
    return inputs, outputs
