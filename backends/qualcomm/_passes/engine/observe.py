"""What the samples put in each tensor, from running the graph on them.

Other inputs may differ. So a rule takes from here only the reason to apply, and gives a form that holds for any input.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..exported_programs import run_watched
from ..internals import aten_op
from ..ops import aten, overloads

INFINITE = 1e30  # beyond this a value stands for infinity, as torch.finfo().min does in an attention mask
_GLANCE = 64  # elements, in which most tensors show a fraction
_LOOK_NEAR_ZERO = overloads(aten.div, aten.true_divide, aten.divide, aten.reciprocal, aten.copysign, aten.signbit)
# Norms, and the first steps of one that is written out.
_LOOK_AT_ROWS = overloads(aten.rms_norm, aten.layer_norm, aten.linalg_vector_norm, aten.pow, aten.square, aten.mean)
_LOOK_AT_GROUPS = overloads(aten.group_norm, aten.instance_norm)


@dataclass(frozen=True)
class Observation:
    """What the samples put in a tensor. It is false if no sample reached the tensor.

    `low` and `high` bound the finite values. `tiniest` is the least absolute value other than zero, and `faintest_row`
    the least nonzero peak of a row. Those two, `has_negative_zero` and `has_blank_row` are known only where a reader of
    the tensor cares.
    """

    low: float = math.inf
    high: float = -math.inf
    is_whole: bool = True
    has_nan: bool = False
    has_infinity: bool = False
    has_plus_infinity: bool = False
    tiniest: float = math.inf
    has_negative_zero: bool = False
    faintest_row: float = math.inf
    has_blank_row: bool = False

    @property
    def size(self) -> float:
        """The greatest finite absolute value."""
        return max(-self.low, self.high, 0.0)

    @property
    def span(self) -> float:
        """The width of the range that an encoding needs, which always holds zero."""
        return max(self.high, 0) - min(self.low, 0)

    def __bool__(self) -> bool:
        return self.low <= self.high

    def __or__(self, other: "Observation") -> "Observation":
        return Observation(
            min(self.low, other.low),
            max(self.high, other.high),
            self.is_whole and other.is_whole,
            self.has_nan or other.has_nan,
            self.has_infinity or other.has_infinity,
            self.has_plus_infinity or other.has_plus_infinity,
            min(self.tiniest, other.tiniest),
            self.has_negative_zero or other.has_negative_zero,
            min(self.faintest_row, other.faintest_row),
            self.has_blank_row or other.has_blank_row,
        )


class Observations:
    """Gives the Observation of any node. The graph runs on the samples when a rule first asks."""

    def __init__(self, module: GraphModule, samples: Callable[[], Iterable[list[Any]]]) -> None:
        self._module, self._samples = module, samples
        self._known: dict[Node, Observation] | None = None

    def __call__(self, operand: Any) -> Observation:
        if not isinstance(operand, Node):
            return _of_tensor(torch.tensor(operand, dtype=torch.float64), near_zero=True)
        if self._known is None:
            self._known = self._run()
        return self._known.get(operand, Observation())

    def hand_on(self, old: Node, new: Node) -> None:
        """Passes what is known of a node to its replacement, which has the same values."""
        if self._known is not None and old in self._known:
            self._known[new] = self._known[old] | self._known.get(new, Observation())

    def forget(self) -> None:
        """Makes the next question run the graph again, so that it covers the nodes that rules have made since."""
        self._known = None

    def _run(self) -> dict[Node, Observation]:
        known: dict[Node, Observation] = {}

        def see(node: Node, value: Any) -> Any:
            is_known_weight = isinstance(value, torch.nn.Parameter) and node in known
            if isinstance(value, Tensor) and value.numel() and not value.is_complex() and not is_known_weight:
                readers = {aten_op(user.target) for user in node.users}
                known[node] = known.get(node, Observation()) | _of_tensor(value, bool(readers & _LOOK_NEAR_ZERO))
                if readers & _LOOK_AT_ROWS and value.is_floating_point():
                    known[node] |= _of_rows(value)
                for norm in (user for user in node.users if aten_op(user.target) in _LOOK_AT_GROUPS):
                    if norm.args[0] is node:
                        known[node] |= _of_rows(_by_groups(value, norm))
            return value

        for arguments in self._samples():
            # A sample that the model refuses, or an operator with no CPU kernel, is for the verdict to report.
            with torch.no_grad(), torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
                run_watched(self._module, arguments, see)
        return known


def _of_tensor(x: Tensor, near_zero: bool) -> Observation:
    if not x.is_floating_point():
        return Observation(float(x.long().min()), float(x.long().max()))
    low, high = map(float, x.aminmax())
    if not -INFINITE < low <= high < INFINITE:
        sizes = x.abs()
        nan, infinity, plus = (bool(flags.any()) for flags in (x.isnan(), sizes >= INFINITE, x >= INFINITE))
        unusual = Observation(has_nan=nan, has_infinity=infinity, has_plus_infinity=plus)
        return unusual | _of_tensor(finite, near_zero) if (finite := x[sizes < INFINITE]).numel() else unusual
    corner = x[(0,) * (x.dim() - 1)][:_GLANCE] if x.dim() else x
    is_whole = not (low % 1 or high % 1 or corner.frac().any() or x.frac().any())
    if not near_zero:
        return Observation(low, high, is_whole)
    is_zero = x == 0
    tiniest = float(x.abs().masked_fill(is_zero, math.inf).min())
    return Observation(low, high, is_whole, tiniest=tiniest, has_negative_zero=bool((is_zero & x.signbit()).any()))


def _by_groups(x: Tensor, norm: Node) -> Tensor:
    groups: Any = norm.args[1] if aten_op(norm.target) is aten.group_norm.default else x.shape[1]
    return x.reshape(len(x) * groups, -1)


def _of_rows(x: Tensor) -> Observation:
    sizes = x.abs().amax(-1)
    faintest = float(sizes.where(sizes > 0, math.inf).min())
    return Observation(faintest_row=faintest, has_blank_row=bool((sizes == 0).any()))
