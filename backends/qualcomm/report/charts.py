"""Places points for the page's charts, which its template draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 900, 220
_TICKS = 4


@dataclass(frozen=True)
class Chart:
    """A chart in pixels from the top left. A point is (x, y, what it stands for), and a tick is (position, value)."""

    points: list[tuple[float, float, Any]]
    x_ticks: list[tuple[float, float]]
    y_ticks: list[tuple[float, float]]
    limit: float | None = None


def chart(points: Sequence[tuple[float, float, Any]], limit: float | None = None) -> Chart | None:
    """Places the points, or returns None if none is finite. A `limit` is drawn as a line, on a logarithmic vertical
    axis.
    """
    if not (points := [point for point in points if math.isfinite(point[1])]):
        return None
    heights = [y for _, y, _ in points]
    if limit is not None:
        floor = min((height for height in (*heights, limit) if height > 0), default=1.0)
        heights = [math.log10(max(height, floor)) for height in (*heights, limit)]
    (across, x_ticks), (up, y_ticks) = _axis([0, *(x for x, _, _ in points)], WIDTH), _axis(heights, HEIGHT)
    return Chart(
        [(across(x), HEIGHT - up(y), what) for (x, _, what), y in zip(points, heights, strict=False)],
        [(across(tick), tick) for tick in x_ticks],
        [(HEIGHT - up(tick), tick if limit is None else 10**tick) for tick in y_ticks],
        None if limit is None else HEIGHT - up(heights[-1]),
    )


def _axis(values: Sequence[float], length: int) -> tuple[Callable[[float], float], list[float]]:
    rough = max(max(values) - min(values), 1) / _TICKS
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10 ** math.floor(math.log10(rough))) >= rough)
    first, last = math.floor(min(values) / step), math.floor(max(values) / step) + 1
    ticks = [step * number for number in range(first, last + 1)]
    return lambda value: round((value / step - first) / (last - first) * length, 1), ticks
