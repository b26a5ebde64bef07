"""The verdict of `Lowered.verify`."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from .._passes.internals import tree_map_only
from .compare import Comparison
from .locate import Fault

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Verification:
    """True when every output is within tolerance. `fault` is the first operator that diverges, where one was found."""

    target: str
    precision: str
    tolerance: float
    outputs: list[Comparison]
    fault: Fault | None
    latency_ms: float | None

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so that is written as a string."""
        plain = tree_map_only(float, lambda value: value if math.isfinite(value) else str(value), asdict(self))
        return {"version": FORMAT_VERSION, "ok": self.ok, **plain}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def __str__(self) -> str:
        latency = f", {self.latency_ms:.3g} ms" if self.latency_ms else ""
        lines = [
            f"{'Verified' if self.ok else 'WRONG'} on {self.target} ({self.precision}, tolerance "
            f"{self.tolerance:g}{latency})"
        ]
        for each in self.outputs:
            lines.append(
                f"  {each.name} {each.type}: error {each.error:.2g} (absolute {each.max_abs_error:.2g}), "
                f"SQNR {each.sqnr_db:.1f} dB"
            )
            if each.quantization_error is not None:
                lines.append(
                    f"    quantization causes {each.quantization_error:.2g}, the HTP adds {each.htp_error:.2g}"
                )
            lines += [f"    {each.problem}"] if each.problem else []
        return "\n".join([*lines, *([str(self.fault)] if self.fault else [])])
