"""What a graph is rewritten for."""

from dataclasses import dataclass

ARCHITECTURES = (68, 69, 73, 75, 79, 81)
KNOWN_QNN_VERSIONS = ("2.51",)  # those that the reproducers have been run with
# For SM8350 the validator takes fp16, and the compiler then fails on most operators.
WITHOUT_FP16 = ("QCM6490", "SAR2230P", "SM7675", "SM8350", "SM8635", "SSG2115P", "SSG2125P", "SW6100", "SXR1230P")


@dataclass(frozen=True)
class Hardware:
    """A chip, its HTP architecture and the version of QNN's compiler. None stands for any.

    A file for several chips is rewritten for the oldest, and for the faults of the `newer` architectures too.
    """

    soc: str | None = None
    arch: int | None = None
    qnn_version: str | None = None
    vtcm_mb: int = 8  # the fast memory beside the vector units
    newer: frozenset[int] = frozenset()

    @property
    def has_fp16(self) -> bool:
        """Whether the chip computes in fp16. False where no chip is named."""
        return self.soc is not None and self.soc not in WITHOUT_FP16

    @property
    def has_16_bit_weights(self) -> bool:
        """Whether both operands of a product may have 16 bits."""
        return (self.arch or 0) >= 73

    @property
    def fuses_activations(self) -> bool:
        """Whether an fp16 convolution computes SiLU or `hardswish` in its last step."""
        return (self.arch or 0) >= 73

    @property
    def architectures(self) -> frozenset[int]:
        """The HTP architectures that the graph must be right on."""
        return frozenset(ARCHITECTURES) if self.arch is None else self.newer | {self.arch}

    @property
    def is_known(self) -> bool:
        """Whether we know which faults it has."""
        return self.architectures <= set(ARCHITECTURES) and self.qnn_version in KNOWN_QNN_VERSIONS
