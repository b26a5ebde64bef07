"""What a rule is, and the registry of the package's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..errors import QnnPassesError, unknown_name
from .call import Call
from .internals import OpOverload, OpOverloadPacket, schema

if TYPE_CHECKING:
    from .editor import Editor

Check = Callable[[Call], object]
Operators = OpOverload | OpOverloadPacket | Iterable["Operators"]


class Decline(Exception):
    """Raised by a rule or its check: the node needs help that this rule cannot give.

    The message goes into the report.
    """


@dataclass(frozen=True)
class Rule:
    """A plain PyTorch function that stands in for an operator. `rule` and docs/rules.md describe the fields."""

    name: str
    family: str
    function: Callable[..., Any]
    ops: frozenset[OpOverload] = frozenset()
    when: Check | None = None
    moves_data: bool = False
    operands: Callable[[Call], tuple[Any, ...]] | None = None
    symbolic: bool = False
    tidy: bool = False
    stage: Literal["first", "main", "late", "fallback", "graph"] = "main"

    @property
    def summary(self) -> str:
        return " ".join((self.function.__doc__ or "").split("\n\n")[0].split())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def rule(*ops: Operators, when: Check | None = None, moves_data: bool = False) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a rule of your own, to pass as `extra_rules=[...]`. Nothing is registered.

    The function takes the operator's arguments and returns the same result. `when` picks the calls that need it.
    `moves_data` says that it only copies values, so that it may also run on a quantized graph.
    """

    def make(function: Callable[..., Any]) -> Rule:
        if not ops:
            raise QnnPassesError(f"Rule {function.__name__} names no operator. Write @rule(torch.ops.aten.<name>).")
        return Rule(function.__name__, "user", function, overloads(ops), when, moves_data, stage="first")

    return make


REGISTRY: dict[str, Rule] = {}


def builtin(*ops: Operators, **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    """Registers a rule of the package. Its family is the name of its file; with no operator it sees every call."""

    def register(function: Callable[..., Any]) -> Rule:
        name, family = function.__name__, function.__module__.rsplit(".", 1)[-1]
        assert name not in REGISTRY, name
        REGISTRY[name] = Rule(name, family, function, overloads(ops), **options)
        return REGISTRY[name]

    return register


def graph_rule(function: Callable[[Editor], None]) -> Rule:
    """Registers a rewrite that needs the whole graph. It has a name and a switch like any other rule."""
    return builtin(stage="graph")(function)


def overloads(*ops: Operators) -> frozenset[OpOverload]:
    """A packet such as `aten.std` stands for its overloads that compute tensors and write to no argument."""
    found: set[OpOverload] = set()
    for op in ops:
        if isinstance(op, OpOverload):
            found.add(op)
        elif isinstance(op, OpOverloadPacket):
            found.update(each for each in op.op_overloads() if _is_functional(each))
        elif isinstance(op, list | tuple | set | frozenset | dict):
            found.update(overloads(*op))
        else:
            raise QnnPassesError(f"{op!r} is not an operator. Name one from torch.ops, such as torch.ops.aten.elu.")
    return frozenset(found)


def _is_functional(op: OpOverload) -> bool:
    signature = schema(op)
    return not signature.is_mutable and any("Tensor" in str(each.type) for each in signature.returns)


Names = str | Iterable[str] | None


def select(rules: Names = None, skip: Names = None, extra: Iterable[Rule] = ()) -> list[Rule]:
    """The rules that `rules` and `skip` choose by name or family, after the caller's own."""
    extra = list(extra)
    if wrong := [each for each in extra if not isinstance(each, Rule)]:
        raise QnnPassesError(
            f"extra_rules holds {wrong[0]!r}, which is not a rule. Decorate it with @qnn_passes.rule(...)."
        )
    chosen = set(REGISTRY) if rules is None else _expand(rules)
    chosen -= _expand(skip or ())
    return extra + [each for name, each in REGISTRY.items() if name in chosen]


def _expand(names: str | Iterable[str]) -> set[str]:
    found: set[str] = set()
    for typed in names.split(",") if isinstance(names, str) else names:
        if name := str(typed).strip().lower().replace("-", "_"):
            matches = {each.name for each in REGISTRY.values() if name in (each.name, each.family)}
            if not matches:
                known = [*REGISTRY, *(each.family for each in REGISTRY.values())]
                raise unknown_name("rule", typed, known, "`qnn-passes rules` lists the rules and their families.")
            found |= matches
    return found
