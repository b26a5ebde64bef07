"""What `verify` returns."""

from dataclasses import dataclass, field

from pydantic import computed_field

from ..support.documents import Document, Real
from .compare import Comparison
from .locate import FaultyOperator
from .metrics import percent


@dataclass(frozen=True)
class Verification(Document):
    """The verdict on a file. It is true when no output has a problem, and `loss` is within `tolerance`.

    Args:
        target: Where the file ran.
        precision: The precisions of the build.
        tolerance: The greatest loss that passes.
        loss: The metric over all samples. For the default checks, the worst figure over its limit.
        decided_by: The check that came nearest to its limit, or went furthest past it.
        outputs: A Comparison for each output of the worst sample.
        fault: The first operator that diverges, where one was found.
        latency_ms: The time of one run, from a device only.
        metric: The metric's name, or None for the default checks.
        losses: The loss of each sample.
        worst_sample: Its index, from 0.
        notes: What limits the verdict, such as samples that calibration has seen.
        method: The worst method, in a file with several.
        methods: The methods that ran.
        soc: The worst chip, where several ran.
        socs: The chips that ran.
        obstacle: A cause that no change of the graph can remove.
    """

    target: str
    precision: str
    tolerance: Real
    loss: Real
    decided_by: str
    outputs: list[Comparison] = field(default_factory=list)
    fault: FaultyOperator | None = None
    latency_ms: float | None = None
    metric: str | None = None
    losses: list[Real] = field(default_factory=list)
    worst_sample: int = 0
    notes: list[str] = field(default_factory=list)
    method: str | None = None
    methods: list[str] = field(default_factory=list)
    soc: str | None = None
    socs: list[str] = field(default_factory=list)
    obstacle: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Whether the file meets the goal."""
        return bool(self.losses) and all(output.ok for output in self.outputs) and self.loss <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    @property
    def blames_quantization(self) -> bool:
        """Whether the verdict fails, and quantization explains each wrong output."""
        wrong = [output for output in self.outputs if not output.ok] or self.outputs
        return not self.ok and all(output.is_off_by_rounding for output in wrong)

    @property
    def scope(self) -> str:
        """Such as "fp16, SM8650, 4 samples"."""
        parts = [self.precision, *self.socs, *[f"{len(self.losses)} samples"] * (len(self.losses) > 1)]
        parts += [f"methods {' and '.join(self.methods)}"] * bool(self.method)
        return ", ".join([*parts, *[f"{self.latency_ms or 0:.3g} ms"] * bool(self.latency_ms)])

    @property
    def worst(self) -> str:
        """Such as "sample 2 (counted from 0), method decode", or nothing if only one call ran."""
        parts = [f"sample {self.worst_sample} (counted from 0)"] * (len(self.losses) > 1)
        return ", ".join([*parts, *[f"method {self.method}"] * bool(self.method), *filter(None, [self.soc])])

    def __str__(self) -> str:
        lines = [f"{'Verified' if self.ok else 'WRONG'} on {self.target} ({self.scope}): {self.decided_by}."]
        lines += [f"  The worst is {self.worst}:"] * bool(self.worst)
        for output in self.outputs:
            lines += _describe(output)
            lines += [f"    {output.problem}"] * (output.problem not in self.decided_by)
        lines += [f"  Cause: {self.obstacle}."] * (self.obstacle not in self.decided_by)
        if self.outputs and self.blames_quantization and not self.obstacle:
            lines += ["  Cause: mostly quantization. precision='auto' finds where the model needs more bits."]
        lines += [f"  Note: {note}" for note in self.notes]
        return "\n".join([*lines, *([str(self.fault)] if self.fault else [])])


def _describe(output: Comparison) -> list[str]:
    figures = f"{percent(output.error)} of its elements differ"
    if output.type.startswith(("float", "bfloat", "complex")):
        figures = f"largest error {output.max_abs_error:.2g} ({percent(output.error)} of the largest value), "
        figures += f"SQNR {output.sqnr_db:.1f} dB"
    if output.top1_agreement is not None:
        figures += f", top-1 agreement {percent(output.top1_agreement)}"
    lines = [f"  {output.name}, {output.type}: {figures}"]
    if (rounding := output.quantization_error) is not None and (added := output.htp_error) is not None:
        lines += [f"    the quantized model in PyTorch is off by {percent(rounding)}, and the HTP differs from it by "]
        lines[-1] += percent(added) + ", partly in the other direction" * (1.1 * output.error < max(rounding, added))
    return lines
