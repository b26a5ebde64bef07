"""The rewrite stage, which `lower`, `check`, `rewrite`, `Partitioner` and `Quantizer` share."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..errors import QnnPassesError
from ..support.host import TORCH_LOCK
from . import origin
from .engine.driver import Schedule, apply_rules
from .engine.editor import Context, Journal, Lifted
from .engine.rule import Kind, Rule
from .exported_programs import copy_program, finish, graph_arguments, lifted_constants, row_major
from .functional import functional_program
from .hardware import Hardware
from .internals import is_edge, tree_leaves
from .phases import REGISTRY, RuleNames, select
from .plan import Plan
from .precision import ANY_QUANTIZED, FLOAT
from .qdq import has_encodings
from .refusal import KNOWN_FAULT, refusal_of
from .repairs import with_repairs


@dataclass(frozen=True)
class Rewritten:
    """A rewritten program, and what the rules did to it."""

    program: ExportedProgram
    journal: Journal


def rewrite_program(
    program: ExportedProgram, schedule: Schedule, plan: Plan, hardware: Hardware, samples: Sequence[Iterable[Any]] = ()
) -> Rewritten:
    """Returns a rewritten copy, which shares the weights. `samples` has sets of flat inputs, and defaults to the
    example.
    """

    def arguments() -> Iterator[list[Any]]:
        return (graph_arguments(program, inputs, {}) for inputs in itertools.chain(*samples or [example]))

    with TORCH_LOCK:
        example = [tree_leaves(program.example_inputs)] if program.example_inputs else []
        program = copy_program(program)
        context = Context(hardware, masks_saturate=plan.precision != ANY_QUANTIZED, samples=arguments)
        if any(is_edge(node.target) for node in program.graph.nodes):
            schedule = schedule.only(rule for rule in schedule.rules if rule.family in ("pad", "user"))
        elif schedule.rules:
            program = functional_program(row_major(program, inputs_too=False))
        modified = rewrite_module(program.graph_module, schedule, plan, context, lifted_constants(program))
        return Rewritten(finish(program) if modified else program, context.journal)


def rewrite_module(
    module: GraphModule, schedule: Schedule, plan: Plan, context: Context, lifted: Lifted | None = None
) -> bool:
    """Rewrites a functional graph in place. Returns whether it changed."""
    graph, scope = module.graph, context.hardware.architectures
    if has_encodings(graph) and any(scope.issubset(origin.record(node).rewritten_for) for node in graph.nodes):
        # Our Quantizer has been here.
        schedule = schedule.only(rule for rule in schedule.rules if rule.kind is Kind.USER)
    plan.apply(module)
    schedule = with_repairs(schedule, plan) if plan.repairs else schedule
    if not schedule.rules:
        return False
    modified = apply_rules(module, schedule, context, lifted)
    is_complete = not context.training and {rule.name for rule in schedule.rules} >= set(REGISTRY)
    for node in graph.nodes:
        if node.op == "call_function":  # a module with no lifted weights comes from the Quantizer
            origin.stamp(node, rewritten_for=sorted(scope) if is_complete and lifted is None else ())
    return modified


def rewrite(
    program: ExportedProgram,
    *,
    rules: RuleNames = None,
    skip: RuleNames = None,
    strategy: str = "auto",
    extra_rules: Iterable[Rule] = (),
    for_quantization: bool = False,
) -> ExportedProgram:
    """Returns a program that computes the same with operators that the HTP runs right. It needs no SDK.

    Args:
        program: The exported model. It is not changed, and the result shares its weights.
        rules: The only rules, families or kinds to apply. None means all.
        skip: Rules, families or kinds to leave out.
        strategy: How pads are built: "auto", "index_select", "slice" or "aligned".
        extra_rules: Rules of your own, which go first.
        for_quantization: Set it if you quantize the result.
    """
    if not isinstance(program, ExportedProgram):
        given = type(program).__name__
        raise QnnPassesError(f"rewrite takes an ExportedProgram, not {given}. Call torch.export.export first.")
    plan = Plan(ANY_QUANTIZED if for_quantization else FLOAT)
    result = rewrite_program(program, select(rules, skip, strategy, extra_rules), plan, Hardware())
    for node in result.program.graph.nodes:
        if refusal_of(node) == KNOWN_FAULT:
            advice = "Lower with qnn_passes.lower or qnn_passes.Partitioner, which keep it on the CPU."
            problem = f"{origin.origin_of(node)}: {KNOWN_FAULT.reason}, and no rule could change it."
            warnings.warn(f"{problem} {advice}", stacklevel=2)
    return result.program if result.journal.fired else copy_program(program)
