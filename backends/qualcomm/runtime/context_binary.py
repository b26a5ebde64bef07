"""The QNN context binaries of a method on their own, and how their tensors map to the program's."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor
from executorch.exir import schema

from .._passes.precision import A8W8
from ..core.chips import Chips
from ..errors import DeviceError
from ..support.isolation import isolated
from .pte import Pte

Shapes = Mapping[str, tuple[int, ...]]  # by the tensor's name, in the binary's order


@dataclass(frozen=True)
class ContextBinary:
    """The context binary of one delegate for one chip, with the shapes of its tensors."""

    data: bytes
    inputs: Shapes
    outputs: Shapes
    spill_bytes: int


def binaries_of(pte: Pte, soc: str) -> list[ContextBinary]:
    """Returns the binaries of the method's delegates, in order."""
    binaries = [pte.context_for(context, soc) for context in pte.contexts]
    found, _ = isolated(
        lambda: [read_graph(data, soc, pte.method) for data in binaries], "Reading the context binary", 600
    )
    return [ContextBinary(data, *parts) for data, parts in zip(binaries, found, strict=True)]


def read_graph(data: bytes, soc: str, graph: str) -> tuple[Shapes, Shapes, int]:
    """Asks QNN for a binary's inputs, outputs and spill bytes. It may crash, so it runs in a child process."""
    option = generate_qnn_executorch_option(Chips((soc,)).specs(A8W8, is_from_context_binary=True))
    wrapped = bytes(PyQnnManagerAdaptor.QnnManager(option).MakeBinaryInfo(data))  # the manager keeps only a pointer
    manager = PyQnnManagerAdaptor.QnnManager(option, wrapped)
    if manager.InitBackend().value or manager.InitContextCache().value:
        raise DeviceError("QNN cannot open the program's context binary. It may come from a later QNN version.")
    manager.AllocateTensor(graph)
    sides = manager.GetGraphInputs(graph), manager.GetGraphOutputs(graph)
    inputs, outputs = ({tensor.GetName(): tuple(map(int, tensor.GetDims())) for tensor in side} for side in sides)
    return inputs, outputs, manager.GetSpillFillBufferSize()


def require_only_delegates(pte: Pte, runtime: str) -> None:
    """Raises unless the binaries alone are the whole method, for a runtime other than ExecuTorch."""
    if pte.has_state:
        raise DeviceError(f"{runtime} cannot run mutable buffers. Pass the state in and out as tensors, or use adb.")
    if pte.cpu_kernels or not pte.socs:
        cause = f"leaves {', '.join(pte.cpu_kernels)} on the CPU" if pte.cpu_kernels else "has no delegate"
        raise DeviceError(f"{runtime} runs only QNN's binaries, and this program {cause}. See its report, or use adb.")
    if pte.shares_weights:
        raise DeviceError(
            f"For {runtime} each method and chip needs its own weights. Lower it with share_weights=False."
        )
    pte.tensor_slots(runtime)


def calls_of(pte: Pte, soc: str) -> Iterator[tuple[ContextBinary, dict[str, int]]]:
    """Yields each delegate in running order, with the index of the program's value for each of its tensors."""
    graphs = binaries_of(pte, soc)
    for call in (instruction.instr_args for instruction in pte.plan.chains[0].instructions):
        graph = graphs[call.delegate_index]
        # The runtime binds inputs by the position in their names, and outputs in the binary's order.
        by_position = sorted(graph.inputs, key=lambda name: int(name.split("_")[1]))
        yield graph, dict(zip([*by_position, *graph.outputs], call.args, strict=True))


def place_of(plan: schema.ExecutionPlan, index: int) -> Hashable:
    """Returns where a value lies in memory, which a view shares with its tensor."""
    memory = getattr(plan.values[index].val, "allocation_info", None)
    return (memory.memory_id, memory.memory_offset) if memory else index
