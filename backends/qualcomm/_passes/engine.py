"""Applies rules to a graph until nothing changes."""

import collections
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..errors import QnnPassesError
from . import origin, qdq
from .call import Call
from .editor import Editor, Journal, is_alive
from .fold import fold
from .inline import inline
from .internals import OpOverload, is_edge, schema, tree_leaves
from .rule import REGISTRY, Decline, Rule
from .trace import Tracer

aten = torch.ops.aten
MAX_DEPTH = 48  # of rules applied to the output of rules
MAX_ROUNDS = 16
_ORDER = ("first", "main", "late", "fallback")


def apply_rules(
    module: GraphModule,
    rules: Sequence[Rule],
    journal: Journal,
    *,
    lifted: Mapping[str, Tensor | None] | None = None,
    quantized: bool = False,
    folds: bool = True,
) -> Editor:
    """Rewrites `module` and its control-flow subgraphs in place, and leaves recompiling `module` to the caller.

    `folds` evaluates the constants that rules compute.
    """
    editor = Editor(module, lifted or {}, quantized, journal)
    Engine(editor, rules, folds).run()
    for child in module.children():
        if isinstance(child, GraphModule) and child.graph.find_nodes(op="placeholder"):
            # A subgraph cannot own tensors, so its constants stay as the operators that compute them.
            inner = apply_rules(
                child, [each for each in rules if each.stage != "graph"], journal, quantized=quantized, folds=False
            )
            editor.modified |= inner.modified
            editor.mended |= inner.mended
            if inner.modified:
                child.recompile()
    return editor


class Engine:
    def __init__(self, editor: Editor, rules: Sequence[Rule], folds: bool) -> None:
        self._editor, self._tracer, self._folds = editor, Tracer(editor), folds
        self._graph_rules = [each for each in rules if each.stage == "graph"]
        self._node_rules = sorted(
            (each for each in rules if each.stage != "graph"), key=lambda each: _ORDER.index(each.stage)
        )
        self._by_op: dict[tuple[OpOverload, str], list[Rule]] = {}
        chosen = {each.name for each in rules}
        self._left_to_stock = {
            op for each in REGISTRY.values() if each.name not in chosen and not each.tidy for op in each.ops
        }
        self._sizes: dict[str, Node] = {}
        self._restrided: set[Node] = set()
        self._changes: collections.Counter[str] = collections.Counter()

    def run(self) -> None:
        editor = self._editor
        for each in self._graph_rules:
            if each.name == "fold_constants":
                each(editor)
        # First rules see the graph as it was written; late ones see chains of operators already merged.
        self._sweep("first")
        self._sweep("main")
        for _ in range(MAX_ROUNDS):
            before = self._changes.copy()
            self._sweep("fallback")
            if self._changes == before:
                break
        else:
            raise _endless(next(iter(self._changes - before)))
        for each in self._graph_rules:
            each(editor)
        self._relax_views()

    def _sweep(self, stage: str) -> None:
        """Applies the rules of this stage and the earlier ones."""
        self._sizes.clear()
        for node in list(self._editor.graph.nodes):
            if isinstance(value := node.meta.get("val"), torch.SymInt) and is_alive(node):
                self._sizes.setdefault(str(value), node)
            self._visit(node, stage, 0)

    def _visit(self, node: Node, stage: str, depth: int) -> None:
        call = self._editor.call(node) if is_alive(node) else None
        if (
            call is None
            or schema(call.op).is_mutable
            or origin.is_kept_on_cpu(node)
            or (call.out is not None and not node.users)
        ):
            return
        declined = False
        for rule in self._rules_for(call.op, stage):
            if rule.stage == "fallback" and (declined or call.op in self._left_to_stock):
                continue
            try:
                if not self._applies(rule, call):
                    continue
                traced, inputs = self._tracer.trace(rule, call)
            except Decline as reason:
                if not rule.tidy:
                    declined = True
                    self._editor.declined(rule.name, node, str(reason))
                continue
            if depth == MAX_DEPTH:
                raise _endless(rule.name)
            for each in self._splice(rule, call, traced, inputs):
                self._visit(each, stage, depth + 1)
            return

    def _rules_for(self, op: OpOverload, stage: str) -> list[Rule]:
        if (op, stage) not in self._by_op:
            rules = [each for each in self._node_rules if op in each.ops or not each.ops]
            # The fallback need only wait for an operator that a late rule is after.
            reach = "fallback" if stage == "main" and not any(each.stage == "late" for each in rules) else stage
            self._by_op[op, stage] = [each for each in rules if _ORDER.index(each.stage) <= _ORDER.index(reach)]
        return self._by_op[op, stage]

    def _applies(self, rule: Rule, call: Call) -> bool:
        if call.symbolic and not rule.symbolic:
            # Even a check may not look at a symbolic size: that would fix it in the user's program.
            if rule.when is None and rule.ops:
                raise Decline("it needs static shapes")
            return False
        if rule.when and not rule.when(call):
            return False
        if encodings := qdq.input_encodings(call.node):
            if not rule.moves_data:
                raise Decline(
                    "the graph is already quantized and the rewrite needs new ranges: quantize with "
                    "qnn_passes.Quantizer"
                )
            if None in encodings:
                raise Decline("its input is not quantized per tensor")
        return True

    def _splice(self, rule: Rule, call: Call, traced: Graph, inputs: list[Node]) -> list[Node]:
        editor, old = self._editor, call.node
        self._sizes = {size: node for size, node in self._sizes.items() if is_alive(node)}
        new, result = inline(editor, old, None if rule.tidy else rule.name, traced, inputs, self._sizes)
        results = [each for each in tree_leaves(result) if each is not None]
        if qdq.input_encodings(old):
            qdq.encode_moved_data(editor, old, new, results)
        if not rule.tidy:
            editor.fired(rule.name, old)
        self._changes[rule.name] += 1
        on_constants = all(editor.constant(each) is not None for each in inputs)
        editor.replace(old, result)
        self._restrided.update(results)
        if self._folds and not is_edge(old.target):
            fold(editor, new, limited=on_constants)
        return new

    def _relax_views(self) -> None:
        """A rule's result may have other strides than the node it replaced, and `view` insists on the old ones."""
        for node in self._editor.graph.nodes:
            if any(each in self._restrided for each in node.all_input_nodes):
                self._restrided.add(node)
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default


def _endless(rule: str) -> QnnPassesError:
    return QnnPassesError(
        f"Rule {rule} keeps matching its own output. Give it a `when` check that its output fails, or skip it."
    )
