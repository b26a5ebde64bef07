"""Applies phases of rules to a graph.

The loop ends by construction. Each node knows, for every rule among those that made it, the measure that it had then.
A rule applies again only at a smaller one, so a node is always replaced by nodes that are nearer to the end.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, GraphModule, Node

from .. import origin
from ..internals import OpOverload, is_edge, schema, tree_leaves
from ..ops import LAYERS, for_any_strides
from ..precision import planned_precision
from ..refusal import KNOWN_FAULT, NO_HTP_FORM, Refusal
from . import encode, training
from .call import Call
from .editor import Context, Editor, Lifted, is_alive
from .fold import fold
from .inline import inline
from .rule import Decline, Kind, Rule, RuleFailed
from .trace import Tracer

REVISITS = 8  # a rule that states no measure counts down from here
ENDLESS = "it keeps matching its own output: give it a `when` check that its output fails"


@dataclass(frozen=True)
class Phase:
    """A step of the schedule: one sweep over the graph with these rules and those of the phases before.

    With `repeats` it sweeps until nothing changes. A phase that is `alone` shares no rules with the others. One that
    goes `backward` meets the longest pattern first, and visits neither its own results nor a graph that has been
    through it. Rules for the whole graph run after the sweeps, and with `repeats` their output is swept too.
    """

    name: str
    rules: Sequence[Rule]
    repeats: bool = False
    alone: bool = False
    backward: bool = False


@dataclass(frozen=True)
class Schedule:
    """The phases in their order.

    `left_to_stock` holds the operators whose rules are switched off, which no last resort may take either.
    """

    phases: Sequence[Phase]
    left_to_stock: Set[OpOverload] = frozenset()

    @property
    def rules(self) -> list[Rule]:
        """The rules of all phases, in order."""
        return [rule for phase in self.phases for rule in phase.rules]

    def only(self, rules: Iterable[Rule]) -> "Schedule":
        """Returns the same phases with only those rules."""
        kept = set(rules)
        phases = [replace(phase, rules=[rule for rule in phase.rules if rule in kept]) for phase in self.phases]
        return replace(self, phases=phases)


class _Unfit(Decline):
    """The rule suits the call, but not this graph. Stock gets the node, unless it is known to get it wrong."""


def apply_rules(
    module: GraphModule, schedule: Schedule, context: Context, lifted: Lifted | None = None, folds: bool = True
) -> bool:
    """Rewrites `module` and its control-flow subgraphs in place. Returns whether anything changed.

    `folds` evaluates the constants that rules compute. Recompiling `module` is left to the caller.
    """
    editor = Editor(module, lifted, context)
    _Driver(editor, schedule, folds).run()
    for child in module.children():
        if isinstance(child, GraphModule) and child.graph.find_nodes(op="placeholder"):
            # A subgraph cannot own tensors, so its constants stay as the operators that compute them.
            on_calls = schedule.only(rule for rule in schedule.rules if not rule.whole_graph)
            if apply_rules(child, on_calls, replace(context, samples=tuple), folds=False):
                editor.modified = True
                child.recompile()
    return editor.modified


class _Driver:
    def __init__(self, editor: Editor, schedule: Schedule, folds: bool) -> None:
        self._editor, self._schedule, self._tracer, self._folds = editor, schedule, Tracer(editor), folds
        self._active: list[Rule] = []
        shared = [rule for phase in schedule.phases if not phase.alone for rule in phase.rules]
        self._waiting = [rule for rule in shared if not rule.whole_graph]
        self._by_op: dict[OpOverload, list[Rule]] = {}
        self._sizes: dict[str, Node] = {}
        self._restrided: set[Node] = set()
        self._refusals: dict[Node, Refusal] = {}
        self._measures: dict[Node, Mapping[Rule, int]] = {}

    def run(self) -> None:
        shared: list[Rule] = []
        for phase in self._schedule.phases:
            shared += [rule for rule in self._waiting if rule in phase.rules]
            self._active = [rule for rule in phase.rules if not rule.whole_graph] if phase.alone else shared
            self._waiting = [rule for rule in self._waiting if rule not in phase.rules]
            self._by_op.clear()
            if not all(rule.whole_graph for rule in phase.rules):
                self._sweep(phase)
            if self._apply_graph_rules(phase) and phase.repeats:
                self._sweep(phase)
        self._relax_views()
        if any(phase.backward and phase.rules for phase in self._schedule.phases):
            for node in (node for node in self._editor.graph.nodes if node.op == "call_function"):
                origin.stamp(node, searched=True)

    def _apply_graph_rules(self, phase: Phase) -> bool:
        """Returns whether they changed anything."""
        editor = self._editor
        before, editor.modified = editor.modified, False
        for rule in phase.rules:
            has_fault = any(fault.is_on(editor.context.hardware) for fault in rule.faults)
            if rule.whole_graph and (has_fault or rule.kind is not Kind.WORKAROUND):
                editor.forget_layouts()
                rule(editor)
        changed, editor.modified = editor.modified, editor.modified or before
        return changed

    def _sweep(self, phase: Phase) -> None:
        while self._sweep_once(phase) and phase.repeats:
            pass
        if not self._waiting and not phase.alone:  # until then, a later rule may still take the node
            for node, reason in self._refusals.items():
                origin.stamp(node, cpu=True, refusal=reason)

    def _sweep_once(self, phase: Phase) -> bool:
        """What a rule makes is visited at once. Returns whether any rule fired."""
        self._sizes.clear()
        self._refusals.clear()
        self._editor.forget_layouts()
        fired = False
        for node in list(self._editor.graph.nodes)[:: -1 if phase.backward else 1]:
            if isinstance(value := node.meta.get("val"), torch.SymInt) and is_alive(node):
                self._sizes.setdefault(str(value), node)
            waiting = [] if phase.backward and origin.record(node).searched else [node]
            while waiting:
                if (new := self._visit(waiting.pop())) is not None:
                    fired = True
                    waiting += [] if phase.backward else new[::-1]
        return fired

    def _visit(self, node: Node) -> list[Node] | None:
        """The nodes that replace it, if a rule applies."""
        call = Call.of(node, self._editor) if is_alive(node) else None
        if call is None or schema(call.op).is_mutable or origin.is_kept_on_cpu(node):
            return None
        is_unused = call.out is not None and not node.users
        if is_unused or (self._editor.context.training and training.depends_on_mode(call)):
            return None
        declined = False
        for rule in self._rules_for(call.op):
            if rule.last_resort and declined:
                continue
            # A fault is the same with Q and DQ nodes between its operators.
            seen = call.without_encodings if rule.kind is Kind.WORKAROUND else call
            try:
                if not self._applies(rule, seen):
                    continue
                measures = self._descend(rule, seen)
                traced, inputs = self._trace(rule, seen)
            except Decline as reason:
                declined |= self._decline(rule, seen, reason)
                continue
            if rule.cost:
                self._editor.context.journal.costs[origin.origin_of(node)] = rule.cost(seen)
            new = self._splice(rule, node, traced, inputs)
            self._measures.update(dict.fromkeys(new, measures))
            return new
        return None

    def _descend(self, rule: Rule, call: Call) -> Mapping[Rule, int]:
        """Returns the measures of the nodes that the rule would make, or raises if its own measure has not fallen."""
        measures = self._measures.get(call.node, {})
        last = measures.get(rule)
        now = rule.measure(call) if rule.measure else REVISITS if last is None else last - 1
        if last is not None and not 0 <= now < last:
            raise RuleFailed(ENDLESS)
        # Where a stated measure falls, the others may count down anew.
        return {other: size for other, size in measures.items() if other.measure or not rule.measure} | {rule: now}

    def _rules_for(self, op: OpOverload) -> list[Rule]:
        if op not in self._by_op:
            rules = [rule for rule in self._active if op in rule.ops or not rule.ops]
            spared = op in self._schedule.left_to_stock or any(op in rule.ops for rule in self._waiting)
            last = [rule for rule in rules if rule.last_resort and not spared]
            self._by_op[op] = [rule for rule in rules if not rule.last_resort] + last
        return self._by_op[op]

    def _applies(self, rule: Rule, call: Call) -> bool:
        if call.symbolic and not rule.symbolic:
            # Even a check may not look at a symbolic size: that would fix it in the user's program.
            if rule.when is None and rule.ops:
                raise _Unfit("it needs static shapes")
            return False
        if rule.kind is Kind.WORKAROUND and not any(fault.affects(call) for fault in rule.faults):
            return False
        if rule.once and rule.name in origin.rules_of(call.node):
            return False
        return rule.when is None or bool(rule.when(call))

    def _trace(self, rule: Rule, call: Call) -> tuple[Graph, list[Node]]:
        encoded = encode.reads_encoded(call.node)
        if encoded and not rule.moves_data and not rule.faults and rule.kind is not Kind.REPAIR:
            raise _Unfit(encode.NEEDS_RANGES)
        traced, inputs = self._tracer.trace(rule, call)
        if encoded and (problem := encode.obstacle(rule, call, traced, inputs)):
            raise _Unfit(problem)
        if self._editor.context.training and training.computes_weights(self._editor, traced, inputs):
            raise _Unfit("it would turn a parameter in training into a constant")
        return traced, inputs

    def _decline(self, rule: Rule, call: Call, reason: Decline) -> bool:
        """Records it, and whether the node must go to the CPU. Returns whether the rule was needed."""
        if not rule.kind.is_optional or isinstance(reason, RuleFailed):
            self._editor.declined(rule.name, call.node, str(reason))
        if rule.kind.is_optional:
            return isinstance(reason, _Unfit)
        if rule.kind is Kind.USER or rule.last_resort or call.symbolic or self._editor.context.training:
            return True
        if any(fault.affects(call) for fault in rule.faults):
            self._refusals[call.node] = KNOWN_FAULT
        elif not isinstance(reason, _Unfit):
            self._refusals.setdefault(call.node, NO_HTP_FORM)
        return True

    def _splice(self, rule: Rule, old: Node, traced: Graph, inputs: list[Node]) -> list[Node]:
        editor, reported = self._editor, rule.kind is not Kind.CANONICAL
        new, result = inline(editor, old, rule.name if reported else None, traced, inputs, self._sizes)
        results = [leaf for leaf in tree_leaves(result) if leaf is not None]
        if layer := _absorbed_layer(old, inputs):
            for added in new:
                origin.stamp(added, precision=planned_precision(layer))
        if encode.reads_encoded(old):
            encode.insert_encodings(editor, old, new, results)
        if reported:
            editor.fired(rule.name, old)
        on_constants = all(editor.constant(value) is not None for value in inputs)
        editor.replace(old, result)
        self._restrided.update(results)
        if self._folds and not is_edge(old.target):
            fold(editor, new, limited=on_constants)
        return new

    def _relax_views(self) -> None:
        """A rule's result may have other strides than the node it replaced."""
        for node in self._editor.graph.nodes:
            if any(source in self._restrided for source in node.all_input_nodes):
                self._restrided.add(node)
                node.target = for_any_strides(node.target)


def _absorbed_layer(old: Node, inputs: list[Node]) -> Node | None:
    """A layer into which a rule folds `old`, such as a batch norm. The layer's precision is the one that was meant."""
    layers = (node for node in old.all_input_nodes if node.target in LAYERS and node not in inputs)
    return next((layer for layer in layers if set(layer.all_input_nodes[:1]) <= set(inputs)), None)
