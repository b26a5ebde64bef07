"""Places points for the page's charts, which its template draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 900, 220
_TICKS = 4


@dataclass(frozen=True)
class Chart:
    """In pixels from the top left. A point is (x, y, what it stands for), and a tick (position, value)."""

    points: list[tuple[float, float, Any]]
    x_ticks: list[tuple[float, float]]
    y_ticks: list[tuple[float, float]]
    limit: float | None = None


def chart(points: Sequence[tuple[float, float, Any]], limit: float | None = None) -> Chart | None:
    """With a `limit`, which is drawn as a line, the vertical axis is logarithmic."""
    if not (points := [each for each in points if math.isfinite(each[1])]):
        return None
    heights = [y for _, y, _ in points]
    if limit is not None:
        floor = min((each for each in (*heights, limit) if each > 0), default=1.0)
        heights = [math.log10(max(each, floor)) for each in (*heights, limit)]
    (across, x_ticks), (up, y_ticks) = _axis([0, *(x for x, _, _ in points)], WIDTH), _axis(heights, HEIGHT)
    return Chart(
        [(across(x), HEIGHT - up(y), what) for (x, _, what), y in zip(points, heights, strict=False)],
        [(across(each), each) for each in x_ticks],
        [(HEIGHT - up(each), each if limit is None else 10**each) for each in y_ticks],
        None if limit is None else HEIGHT - up(heights[-1]),
    )


def _axis(values: Sequence[float], length: int) -> tuple[Callable[[float], float], list[float]]:
    rough = max(max(values) - min(values), 1) / _TICKS
    step = next(step for each in (1, 2, 5, 10) if (step := each * 10 ** math.floor(math.log10(rough))) >= rough)
    first, last = math.floor(min(values) / step), math.floor(max(values) / step) + 1
    ticks = [step * number for number in range(first, last + 1)]
    return lambda value: round((value / step - first) / (last - first) * length, 1), ticks
