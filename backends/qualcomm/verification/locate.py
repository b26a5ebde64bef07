"""Finds the smallest region that is wrong, by bisection. Each trial lowers only a part of the model.

A part comes with the operators just before it, so that the compiler fuses as it does in the whole.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from .._passes.origin import Origin
from ..backend.placement import placement
from ..support import progress
from .regions import Region, Regions, name_of

NEAR = 5  # operators before a part that are lowered with it
ProblemOf = Callable[[Region], str]
_PRUNED = 12  # in a region of up to this many steps, each is tried without


@dataclass(frozen=True)
class FaultyOperator:
    """The first operator whose result is wrong. `region` names the operators that are wrong together."""

    origin: Origin
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    problem: str
    compilations: int
    region: tuple[str, ...] = ()

    @property
    def keep_on_cpu(self) -> str:
        """The name that keeps this operator on the CPU, for `lower(keep_on_cpu=[...])`."""
        return f"node:{self.origin.node}"

    def __str__(self) -> str:
        code = f"\n  {self.origin.code}" if self.origin.code else ""
        return (
            f"The first operator at fault is {self.origin}{code}\n  {', '.join(self.inputs)} -> "
            f"{', '.join(self.outputs)}: {self.problem}\n"
            f"  To run it on the CPU, lower with keep_on_cpu=[{self.keep_on_cpu!r}] (--keep-on-cpu {self.keep_on_cpu})."
        )


def locate(regions: Regions, problem_of: ProblemOf, in_fp16: bool, reaches: Iterable[float]) -> FaultyOperator | None:
    """Bisects to the first wrong operator. An overflow is blamed on the operator that makes it, not on its reader."""
    known = functools.cache(problem_of)
    for reach in reaches if regions.steps else ():
        if region := _bisect(regions, lambda part: known(tuple(sorted(part))), reach):
            node, problem = region[-1], known(tuple(region))
            if in_fp16 and (overflow := regions.overflowing(region)):
                node, size = overflow
                problem = f"fp16 overflow: PyTorch's values reach {size:.3g}, and then {problem}"
            where, names = placement(node, None), tuple(map(name_of, region))
            return FaultyOperator(where.origin, where.inputs, where.outputs, problem, known.cache_info().misses, names)
    return None


def _bisect(regions: Regions, problem: ProblemOf, reach: float) -> Region:
    """Returns the smallest wrong region. With an infinite `reach` each part begins at the inputs, so that errors add
    up.
    """

    def widened(part: Region) -> list[Node]:
        if math.isinf(reach):
            return [node for node in regions.steps if node <= part[-1]]
        return sorted(regions.ancestors(part, reach))

    steps = regions.steps
    with progress.stage("Looking for the operators at fault", math.ceil(math.log2(len(steps))) + 1) as advance:
        while len(steps) > 1:
            first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
            steps = first if problem(widened(first)) else second
            advance()
        if not problem(whole := widened(steps)):
            return []
        nearest = regions.ancestors(steps, reach)
        return sorted(_smallest([*nearest, *sorted(set(whole) - set(nearest), reverse=True)], problem))


def _smallest(nodes: Sequence[Node], problem: ProblemOf) -> Sequence[Node]:
    """Shrinks `nodes`, which are wrong together and ordered by importance. The first always stays."""
    right, wrong = 0, 1
    while wrong < len(nodes) and not problem(nodes[:wrong]):
        right, wrong = wrong, min(2 * wrong, len(nodes))
    while wrong - right > 1 and right <= 4 * _PRUNED:
        middle = (right + wrong) // 2
        right, wrong = (right, middle) if problem(nodes[:middle]) else (middle, wrong)
    kept = list(nodes[:wrong])
    for node in kept[-2:0:-1] if len(kept) <= _PRUNED else ():
        fewer = [other for other in kept if other is not node]
        if not any(operand in kept for operand in node.all_input_nodes) and problem(fewer):
            kept = fewer
    return kept
