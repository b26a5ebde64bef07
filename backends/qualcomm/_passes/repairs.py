"""The actions that a plan's repairs may name, and their place among the rules."""

from dataclasses import replace

from .engine import Rule
from .engine.driver import Phase, Schedule
from .engine.rule import Kind
from .phases import select
from .plan import ON_CPU, WIDER, Plan
from .rules.repair.forms import asks_for, barrier, formula, halves, rows

ALL_RULES = "rules"
FORMS = (rows, halves, formula)
# In the order in which they are tried.
ACTIONS: dict[str, str] = {
    **{rule.name: rule.summary for rule in (barrier, *FORMS)},
    ALL_RULES: "the rules that were switched off",
    **{str(precision): f"the precision {precision}" for precision in WIDER},
    ON_CPU: "the CPU",
}


def with_repairs(schedule: Schedule, plan: Plan) -> Schedule:
    """Adds the plan's repairs to the schedule.

    Other forms go before the rules, which then legalize their pieces. Barriers go last, where nothing moves them.
    """
    if any(repair.action == ALL_RULES for repair in plan.repairs):
        schedule = _with_all_rules(schedule)
    forms = {"operators": FORMS}
    phases = [replace(phase, rules=[*forms.get(phase.name, ()), *phase.rules]) for phase in schedule.phases]
    return replace(schedule, phases=[*phases, Phase("barriers", [barrier], alone=True)])


def _with_all_rules(schedule: Schedule) -> Schedule:
    """Switches all rules on for the nodes that ask for it. A rule for the whole graph then sees all nodes."""

    def on_request(rule: Rule) -> Rule:
        return replace(rule, when=lambda call: asks_for(call, ALL_RULES) and (rule.when is None or rule.when(call)))

    phases = []
    for phase, whole in zip(schedule.phases, select().phases, strict=True):
        chosen = {rule.name: rule for rule in phase.rules if rule.kind is not Kind.USER}
        users = [rule for rule in phase.rules if rule.kind is Kind.USER]
        ours = [chosen.get(rule.name) or on_request(rule) for rule in whole.rules]
        phases.append(replace(phase, rules=users + ours))
    return Schedule(phases, schedule.left_to_stock if any(rule.last_resort for rule in schedule.rules) else frozenset())
