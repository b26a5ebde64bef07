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
    **{each.name: each.summary for each in (barrier, *FORMS)},
    ALL_RULES: "the rules that were switched off",
    **{str(each): f"the precision {each}" for each in WIDER},
    ON_CPU: "the CPU",
}


def with_repairs(schedule: Schedule, plan: Plan) -> Schedule:
    """Forms go before the rules, which then legalize their pieces. Barriers go last, where nothing moves them."""
    if any(each.action == ALL_RULES for each in plan.repairs):
        schedule = _with_all_rules(schedule)
    forms = {"operators": FORMS}
    phases = [replace(phase, rules=[*forms.get(phase.name, ()), *phase.rules]) for phase in schedule.phases]
    return replace(schedule, phases=[*phases, Phase("barriers", [barrier], alone=True)])


def _with_all_rules(schedule: Schedule) -> Schedule:
    """Those that are off see only the nodes that ask for them, unless they need the whole graph."""

    def on_request(rule: Rule) -> Rule:
        return replace(rule, when=lambda call: asks_for(call, ALL_RULES) and (rule.when is None or rule.when(call)))

    phases = []
    for own, whole in zip(schedule.phases, select().phases, strict=True):
        chosen = {each.name: each for each in own.rules if each.kind is not Kind.USER}
        users = [each for each in own.rules if each.kind is Kind.USER]
        ours = [chosen.get(rule.name) or on_request(rule) for rule in whole.rules]
        phases.append(replace(own, rules=users + ours))
    return Schedule(phases, schedule.left_to_stock if any(each.last_resort for each in schedule.rules) else frozenset())
