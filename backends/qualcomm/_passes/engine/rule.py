"""What a rule is, and a fault that it avoids."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import QnnPassesError
from ..hardware import ARCHITECTURES, KNOWN_QNN_VERSIONS, Hardware
from ..internals import OpOverload
from ..ops import Operators, overloads
from ..precision import EVERY_PRECISION
from .call import Call

Check = Callable[[Call], object]


class Decline(Exception):
    """Raised by a rule or its check where the node needs a rewrite that this rule cannot give.

    The message goes into the report.
    """


class RuleFailed(Decline):
    """The rule's function raised. That is a defect of the rule, so it is reported whatever the rule's kind."""


class Kind(enum.StrEnum):
    """What a rule is for. Each value but USER is a folder of rules/."""

    CANONICAL = "canonical"
    DECOMPOSE = "decompose"
    LEGALIZE = "legalize"
    WORKAROUND = "workarounds"
    TUNING = "tuning"
    USER = "user"
    REPAIR = "repair"

    @property
    def is_optional(self) -> bool:
        """Whether nothing is lost when such a rule declines."""
        return self in (Kind.CANONICAL, Kind.TUNING, Kind.REPAIR)


@dataclass(frozen=True)
class Fault:
    """A form that stock or QNN's compiler accepts and then gets wrong.

    `reproducer` fails in the first of `precisions`. Its assignments make the inputs, and its last expression is the
    model. `when` picks the calls that have the fault, if its rule matches others too.
    """

    description: str
    reproducer: str
    precisions: tuple[str, ...] = EVERY_PRECISION
    architectures: tuple[int, ...] = ARCHITECTURES
    qnn_versions: tuple[str, ...] = KNOWN_QNN_VERSIONS
    when: Check | None = None

    def is_on(self, hardware: Hardware) -> bool:
        """Whether that hardware has the fault. Hardware that we have not tested is taken to have all."""
        listed = not hardware.architectures.isdisjoint(self.architectures) and hardware.qnn_version in self.qnn_versions
        return listed or not hardware.is_known

    def affects(self, call: Call) -> bool:
        """Whether the call has the fault, in its precision and on its hardware."""
        in_scope = call.precision.is_among(self.precisions) and self.is_on(call.hardware)
        return in_scope and (self.when is None or bool(self.when(call)))


@dataclass(frozen=True, eq=False)
class Rule:
    """A plain PyTorch function that stands in for an operator. docs/development.md describes the fields."""

    name: str
    family: str
    kind: Kind
    function: Callable[..., Any]
    ops: frozenset[OpOverload] = frozenset()
    when: Check | None = None
    moves_data: bool = False
    operands: Callable[[Call], tuple[Any, ...]] | None = None
    symbolic: bool = False
    faults: Sequence[Fault] = ()
    cost: Callable[[Call], str] | None = None
    once: bool = False
    measure: Callable[[Call], int] | None = None
    last_resort: bool = False
    whole_graph: bool = False

    @property
    def summary(self) -> str:
        """The first paragraph of its docstring."""
        return " ".join((self.function.__doc__ or "").split("\n\n")[0].split())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def rule(*ops: Operators, when: Check | None = None, moves_data: bool = False) -> Callable[[Callable[..., Any]], Rule]:
    """Decorates a function as a rule of your own, to pass in `extra_rules`. Nothing is registered.

    The function takes the operator's arguments and returns the same result.

    Args:
        ops: The operators that it replaces. A packet such as `aten.std` stands for all its overloads.
        when: A function of the call that says whether the rule applies. None means always.
        moves_data: Set it if the rule only copies values. It may then also run on a graph that is already quantized.
    """

    def make(function: Callable[..., Any]) -> Rule:
        if not ops:
            raise QnnPassesError(f"Rule {function.__name__} names no operator. Write @rule(torch.ops.aten.<name>).")
        return Rule(function.__name__, "user", Kind.USER, function, overloads(ops), when, moves_data)

    return make


def builtin(*ops: Operators, **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    """Decorates a rule of the package. Its kind is its folder, and its family its file. With no operator it sees every
    call.
    """

    def make(function: Callable[..., Any]) -> Rule:
        *_, folder, file = function.__module__.split(".")
        return Rule(function.__name__, file, Kind(folder), function, overloads(ops), **options)

    return make


def graph_rule(function: Callable[..., None]) -> Rule:
    """Decorates a rewrite that takes the Editor, as it needs the whole graph. It has a name and a switch like
    any rule.
    """
    return builtin(whole_graph=True)(function)


def fault(*args: Any, **kwargs: Any) -> Callable[[Rule], Rule]:
    """Names a Fault that the rule below it avoids. A work-around applies only where one of its faults does."""
    return lambda rule: replace(rule, faults=(Fault(*args, **kwargs), *rule.faults))
