"""All that the compiler gets for one file."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from .._passes.precision import Precision
from ..core.chips import Chips
from ..core.formats import FileFormats
from .memory import Overwritten
from .row_reads import RowRead, without_reads
from .row_writes import RowWrite, Storage, storage_of, without_writes

_WORTH_COLLECTING = 1 << 26  # bytes of weights, as a collection takes half a second


@dataclass(frozen=True)
class Detached:
    """A program as the delegates get it, and the rows that the CPU copies before and after them."""

    program: ExportedProgram
    reads: list[RowRead]
    writes: list[RowWrite]

    @classmethod
    def of(cls, program: ExportedProgram, storage: Storage) -> "Detached":
        """Takes the look-ups in tables and the writes to caches out of a program."""
        program, reads = without_reads(program)
        program, writes = without_writes(program, storage)
        return cls(program, reads, writes)


@dataclass(frozen=True)
class Job:
    """The programs of one .pte by method, with the compiler's options. `precision` is the widest that they have.

    With `may_take_prompts`, a language model's step and chunk become one method, unless they share their weights.
    """

    programs: Mapping[str, ExportedProgram]
    chips: Chips
    precision: Precision
    timeout: float
    verbose: bool = False
    contexts: int = 1
    shares_weights: bool = False
    overwritten: Overwritten = field(default_factory=dict)
    input_names: Mapping[str, list[str]] = field(default_factory=dict)
    formats: FileFormats = field(default_factory=FileFormats)
    constants: Mapping[str, Any] = field(default_factory=dict)
    may_take_prompts: bool = False

    @functools.cached_property
    def storage(self) -> Storage:
        """The type in which each cache of attention is stored."""
        return storage_of(self.programs.values(), not self.precision.is_quantized)

    @functools.cached_property
    def detached(self) -> dict[str, Detached]:
        """Each method as its delegates get it."""
        return {name: Detached.of(program, self.storage) for name, program in self.programs.items()}

    @property
    def shares_spill(self) -> bool:
        """Whether the contexts take turns in one spill-fill buffer. Its size cannot be read for several chips."""
        return self.contexts > 1 and len(self.chips.names) == 1

    @property
    def is_large(self) -> bool:
        """Whether its weights are large enough that freeing memory early is worth the time."""
        weights = (data for program in self.programs.values() for data in program.state_dict.values())
        return sum(data.nbytes for data in weights) > _WORTH_COLLECTING
