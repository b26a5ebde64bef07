"""What a .pte holds and needs, read from the file alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..core.formats import Format
from ..cost.footprint import megabytes, memory_bytes
from ..runtime.pte import Pte, Slot
from ..support.documents import Document


@dataclass(frozen=True)
class End:
    """An input or an output. An integer stands for (integer - zero_point) * scale."""

    name: str | None
    type: str
    nhwc: bool = False
    scale: float | None = None
    zero_point: int | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def __str__(self) -> str:
        encoding = f", scale {self.scale:.8g}, zero point {self.zero_point}" if self.scale else ""
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        notes = f", normalized inside by mean {mean} and std {std}" * bool(mean)
        notes += ", which Kotlin lacks: give it the format uint8" * self.type.startswith("bool")
        return f"{self.name}: " * bool(self.name) + self.type + ", NHWC" * self.nhwc + encoding + notes


@dataclass(frozen=True)
class MethodContents:
    """The inputs, outputs and needs of one method of a file."""

    inputs: list[End]
    outputs: list[End]
    delegates: int
    cpu_kernels: list[str]
    has_state: bool
    memory_bytes: int
    planned_bytes: int


@dataclass(frozen=True)
class Contents(Document):
    """What `qnn-passes inspect` shows. `runtime` is the oldest version of QNN that loads the file.

    A method's `memory_bytes` is all that it needs on a device, and `planned_bytes` the part that ExecuTorch plans.
    """

    socs: list[str]
    runtime: str | None
    file_bytes: int
    context_bytes: int
    shares_weights: bool
    methods: dict[str, MethodContents]

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"Chips        {', '.join(self.socs) or 'any: nothing in it runs on the HTP'}"
        if self.runtime:
            yield f"QNN runtime  {self.runtime} or later"
        shared = ", with shared weights" * self.shares_weights
        yield f"Size         {self.file_bytes:,} bytes, of which {self.context_bytes:,} for the HTP{shared}"
        for name, method in self.methods.items():
            state = ", keeps state" * method.has_state
            delegates = f"{method.delegates} delegate{'s' * (method.delegates != 1)}"
            yield f"\nMethod {name}: {delegates}, {megabytes(method.memory_bytes)} of memory{state}"
            yield from (f"  input {index}     {end}" for index, end in enumerate(method.inputs))
            yield from (f"  output {index}    {end}" for index, end in enumerate(method.outputs))
            yield f"  CPU kernels {', '.join(method.cpu_kernels) or 'none'}"


def contents(pte: Pte) -> Contents:
    """Reads the contents of a file."""
    methods = list(map(pte.of, pte.methods))
    version = max(filter(None, (method.qnn_version for method in methods)), default=None)
    return Contents(
        list(dict.fromkeys(soc for method in methods for soc in method.socs)),
        version and f"{version[0]}.{version[1]}",
        len(pte.buffer),
        pte.context_bytes,
        any(method.shares_weights for method in methods),
        {method.method: _method(method) for method in methods},
    )


def _method(pte: Pte) -> MethodContents:
    ends = [*_ends(pte.inputs, pte.formats.inputs, pte.input_names)], [*_ends(pte.outputs, pte.formats.outputs, [])]
    memory = memory_bytes(pte), sum(pte.plan.non_const_buffer_sizes)
    return MethodContents(*ends, len(pte.plan.delegates), pte.cpu_kernels, pte.has_state, *memory)


def _ends(slots: Sequence[Slot | None], formats: Mapping[int, Format], names: Sequence[str]) -> Iterator[End]:
    for index, slot in enumerate(slots):
        name, slot_format = names[index] if names else None, formats.get(index, Format())
        scale, zero_point = (slot_format.scale, slot_format.zero_point) if slot_format.dtype else (None, None)
        yield End(
            name, str(slot or "no tensor"), slot_format.nhwc, scale, zero_point, slot_format.mean, slot_format.std
        )
