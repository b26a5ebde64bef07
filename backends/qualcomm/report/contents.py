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
        mean, std = (" ".join(f"{value:.4g}" for value in own) for own in (self.mean, self.std))
        notes = f", normalized inside by mean {mean} and std {std}" * bool(mean)
        notes += ", which Kotlin lacks: give it the format uint8" * self.type.startswith("bool")
        return f"{self.name}: " * bool(self.name) + self.type + ", NHWC" * self.nhwc + encoding + notes


@dataclass(frozen=True)
class Method:
    inputs: list[End]
    outputs: list[End]
    delegates: int
    cpu_kernels: list[str]
    has_state: bool
    memory_bytes: int
    planned_bytes: int


@dataclass(frozen=True)
class Contents(Document):
    """`runtime` is the oldest version of QNN that loads it.

    `memory_bytes` is all that a method needs on a device, and `planned_bytes` the part that ExecuTorch plans.
    """

    socs: list[str]
    runtime: str | None
    file_bytes: int
    context_bytes: int
    shares_weights: bool
    methods: dict[str, Method]

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"Chips        {', '.join(self.socs) or 'any: nothing in it runs on the HTP'}"
        if self.runtime:
            yield f"QNN runtime  {self.runtime} or later"
        shared = ", with shared weights" * self.shares_weights
        yield f"Size         {self.file_bytes:,} bytes, of which {self.context_bytes:,} for the HTP{shared}"
        for name, each in self.methods.items():
            state = ", keeps state" * each.has_state
            delegates = f"{each.delegates} delegate{'s' * (each.delegates != 1)}"
            yield f"\nMethod {name}: {delegates}, {megabytes(each.memory_bytes)} of memory{state}"
            yield from (f"  input {index}     {end}" for index, end in enumerate(each.inputs))
            yield from (f"  output {index}    {end}" for index, end in enumerate(each.outputs))
            yield f"  CPU kernels {', '.join(each.cpu_kernels) or 'none'}"


def contents(pte: Pte) -> Contents:
    methods = list(map(pte.of, pte.methods))
    version = max(filter(None, (each.qnn_version for each in methods)), default=None)
    return Contents(
        list(dict.fromkeys(soc for each in methods for soc in each.socs)),
        version and f"{version[0]}.{version[1]}",
        len(pte.buffer),
        pte.context_bytes,
        any(each.shares_weights for each in methods),
        {each.method: _method(each) for each in methods},
    )


def _method(pte: Pte) -> Method:
    ends = [*_ends(pte.inputs, pte.formats.inputs, pte.input_names)], [*_ends(pte.outputs, pte.formats.outputs, [])]
    memory = memory_bytes(pte), sum(pte.plan.non_const_buffer_sizes)
    return Method(*ends, len(pte.plan.delegates), pte.cpu_kernels, pte.has_state, *memory)


def _ends(slots: Sequence[Slot | None], formats: Mapping[int, Format], names: Sequence[str]) -> Iterator[End]:
    for index, slot in enumerate(slots):
        name, own = names[index] if names else None, formats.get(index, Format())
        scale, zero_point = (own.scale, own.zero_point) if own.dtype else (None, None)
        yield End(name, str(slot or "no tensor"), own.nhwc, scale, zero_point, own.mean, own.std)
