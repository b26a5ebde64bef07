"""Milliseconds from the compiler's cycles, by a line that benchmarks/latency.py fits to times measured on devices."""

import functools
import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

FITTED_SOC = "QCS9100"  # whose cycles the lines take
FITS = Path(__file__).with_name("latency.json")
_UNCOSTED = 2  # on the high bound, where the compiler has no cost for some operators


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The predicted time of one call, without operators on the CPU. All fields are None for a chip with no data.

    Args:
        latency_soc: The chip.
        latency_ms: The prediction.
        latency_low_ms: Its lower bound.
        latency_high_ms: Its upper bound.
        tokens_per_second: The same for a language model.
    """

    latency_soc: str | None = None
    latency_ms: float | None = None
    latency_low_ms: float | None = None
    latency_high_ms: float | None = None
    tokens_per_second: float | None = None

    def predicted(self) -> dict[str, Any]:
        """Returns these fields alone, for another document that has them."""
        return {field.name: getattr(self, field.name) for field in fields(Prediction)}

    def describe_latency(self, has_cpu_operators: bool = False) -> str:
        """Returns the prediction as a sentence, or "" if there is none."""
        if not (self.latency_ms and self.latency_low_ms and self.latency_high_ms):
            return ""
        ms, low, high = map(rounded, (self.latency_ms, self.latency_low_ms, self.latency_high_ms))
        tokens = f", or {rounded(self.tokens_per_second)} tokens a second" if self.tokens_per_second else ""
        without = " It leaves out the operators on the CPU." * has_cpu_operators
        return (
            f"Predicted time on {self.latency_soc}: {ms} ms (from {low} to {high}){tokens}, not a measurement.{without}"
        )


def rounded(value: float) -> str:
    """Formats a value to two digits, as a prediction has no more."""
    return f"{float(f'{value:.2g}'):,g}"


@dataclass(frozen=True)
class Fit:
    """The line from cycles to milliseconds for one chip. `low` and `high` are the factors that give its bounds."""

    ms_per_million_cycles: float
    ms_per_call: float
    low: float = 1.0
    high: float = 1.0

    def predict(self, cycles: int, delegates: int = 1, uncosted: int = 0) -> tuple[float, float, float]:
        """Returns the time, its low bound and its high bound."""
        ms = self.ms_per_million_cycles * cycles / 1e6 + self.ms_per_call * delegates
        return ms, ms * self.low, ms * self.high * (_UNCOSTED if uncosted else 1)


@functools.cache
def fits() -> dict[str, Fit]:
    """Returns the line of each chip that has one."""
    return {soc: Fit(**fit) for soc, fit in json.loads(FITS.read_text()).items()}


def predict(soc: str, cycles: int, delegates: int, uncosted: int, tokens: int) -> Prediction:
    """Predicts the time on a chip that has a line. `tokens` are those of a language model's call, and else 0."""
    ms, low, high = fits()[soc].predict(cycles, delegates, uncosted)
    speed = 1000 * tokens / ms if tokens else None
    return Prediction(latency_soc=soc, latency_ms=ms, latency_low_ms=low, latency_high_ms=high, tokens_per_second=speed)
