"""Where the cycles go. The compiler gives only a total, so it is asked about parts of the program.

A part alone would spend most of its cycles on its inputs and outputs. So each is estimated behind the end of the part
before, and that end alone is subtracted.
"""

import collections
import itertools
from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node
from torch.fx.node import map_arg

from .._passes import origin
from .._passes.plan import modules_around
from ..backend.job import Job
from ..capture.inputs import describe
from ..capture.method import FORWARD, Method
from ..core.formats import FileFormats
from ..errors import NativeError
from ..support import progress
from ..verification.regions import Regions
from .estimate import Estimate, Part, estimate
from .rough import floor_cycles

_PARTS = 24  # of different kinds, about
_SMALL = 4  # operators, which are not worth two compiles of their own
_BEFORE = 3  # operators of the part before


def profiled(prepared: Method, job: Job, whole: Estimate) -> Estimate:
    """Returns the estimate with its cycles split by module."""
    regions, job = Regions(prepared), replace(job, contexts=1, formats=FileFormats())
    known: dict[str, tuple[int, int, int]] = {}

    def figures(steps: list[Node]) -> tuple[int, int, int]:
        if (kind := _kind(steps)) not in known:
            found = estimate(replace(job, programs={FORWARD: regions.cut(steps)[0].exported}), FORWARD, whole.soc)
            known[kind] = found.cycles, found.spill_bytes, found.transposes
        return known[kind]

    groups, parts = _groups(regions.steps), []
    with progress.stage("Profiling", len(groups), "part") as advance:
        for path, steps in groups:
            before = sorted([step for step in regions.ancestors(steps[:1], _BEFORE) if step < steps[0]])
            cycles, spill, transposes = _added(figures, before, steps)
            heaviest = origin.origin_of(max(steps, key=lambda step: floor_cycles([step])))
            parts.append(Part(path, heaviest, len(steps), cycles, floor_cycles(steps), spill, transposes))
            advance()
    share = whole.cycles / (sum(part.cycles for part in parts) or 1)
    return replace(whole, parts=[replace(part, cycles=round(part.cycles * share)) for part in parts])


def _added(figures: Callable[[list[Node]], tuple[int, ...]], before: list[Node], steps: list[Node]) -> list[int]:
    try:
        pairs = zip(figures([*before, *steps]), figures(before) if before else (0, 0, 0), strict=True)
        return [max(both - alone, 0) for both, alone in pairs]
    except NativeError:  # some parts compile only inside the whole
        return [floor_cycles(steps), 0, 0]


def _kind(steps: list[Node]) -> str:
    """The same for the layers of a stack."""
    places = {node: index for index, node in enumerate(steps)}
    rows = [(step.target, describe(step.meta.get("val")), map_arg(step.args, places.get)) for step in steps]
    inputs = [describe(operand.meta.get("val")) for step in steps for operand in step.all_input_nodes]
    return repr((rows, inputs, [origin.record(step).precision for step in steps]))


def _groups(steps: list[Node]) -> list[tuple[str, list[Node]]]:
    """Runs of operators by module. The largest kind is opened into its submodules, until there are enough."""
    groups, closed = [("", 0, steps)] * bool(steps), set[str]()
    while True:
        kinds = collections.defaultdict(list)
        for index, (_, depth, members) in enumerate(groups):
            kinds[f"{depth}{_kind(members)}"].append(index)
        sizes = {kind: len(groups[places[0]][2]) for kind, places in kinds.items() if kind not in closed}
        if len(kinds) >= _PARTS or max(sizes.values(), default=0) <= (_SMALL if len(kinds) > _SMALL else 1):
            return [(path, members) for path, _, members in groups]
        closed.add(largest := max(sizes, key=sizes.__getitem__))
        opened = (_opened(*group) if index in kinds[largest] else [group] for index, group in enumerate(groups))
        groups = list(itertools.chain.from_iterable(opened))


def _opened(path: str, depth: int, steps: list[Node]) -> list[tuple[str, int, list[Node]]]:
    def inner(node: Node) -> str:
        return next(iter(modules_around(node)[depth:]), path)

    return [(name, depth + (name != path), list(members)) for name, members in itertools.groupby(steps, inner)]
