"""A program with PT2E's observers in it, which computes in floats."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torchao.quantization.pt2e.constant_fold import replace_node_with_constant
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from .._passes.engine import Call, Editor
from .._passes.exported_programs import run_watched
from .._passes.functional import functional_program
from .._passes.internals import tree_unflatten
from .._passes.ops import CONVOLUTIONS, aten
from .._passes.qdq import is_dequantize, is_quantize
from ..capture.export import export
from ..capture.samples import Sample
from ..capture.state import State, hold_state, only_read, put_state, with_state, written_buffers
from ..support import progress
from .conversions import convert_signs
from .lift import can_lift, lift
from .observers import LayerWeights
from .quantizer import Annotator


class Observed:
    """One method with observers. `program` must have been through the rules, with a precision on each node.

    A run advances `state`, which it shares with the other `methods`. `module` replaces the program's, if that was
    transformed.
    """

    def __init__(
        self,
        program: ExportedProgram,
        soc: str,
        as_stock: bool,
        state: State,
        methods: dict[str, "Observed"],
        module: GraphModule | None = None,
    ) -> None:
        self.state, self._methods, self._initial = state, methods, written_buffers(program)
        program = with_state(program, state)
        annotator = Annotator(soc_model=QcomChipset[soc], as_stock=as_stock)
        annotator.follow_plan()
        module = program.module(check_guards=False) if module is None else module
        self._program, self.module = program, prepare_pt2e(module, annotator)
        self.integers: dict[str, Tensor] = {}  # chosen for the weights of these layers
        self.editor = Editor(self.module)
        concats = self.module.graph.find_nodes(op="call_function", target=aten.cat.default)
        self.sizes = {source: 0.0 for concat in concats for source in concat.all_input_nodes}

    def calibrate(self, calls: Iterable[tuple[str, Sample]], advance: Callable[[], None] = lambda: None) -> None:
        """Runs the calls through the observers, each in its own method."""
        for method, sample in calls:
            run_watched((observed := self._methods[method]).module, sample, observed._note_concats)
            advance()
            progress.refresh()
        self._reset()

    def _note_concats(self, node: Node, value: Any) -> Any:
        """Keeps in `sizes` the largest value of each input of a cat, which may share its observer with the others."""
        if node in self.sizes and value.is_floating_point() and value.numel():
            size = float(value.abs().max())
            self.sizes[node] = max(self.sizes[node], size)
        return value

    def source(self, node: Node) -> Node:
        """Returns the node behind any observers."""
        return self.source(node.all_input_nodes[0]) if self.observer(node) else node

    def readers(self, node: Node) -> list[Node]:
        """Returns the users behind any observers."""
        return [reader for user in node.users for reader in (self.readers(user) if self.observer(user) else [user])]

    def observer(self, node: Any) -> Any:
        """Returns the observer that the node calls, or None if it is no observer."""
        return self.module.get_submodule(node.target) if getattr(node, "op", "") == "call_module" else None

    def is_stored(self, node: Any) -> bool:
        """Whether it is the observer of a stored tensor."""
        return bool(self.observer(node)) and node.args[0].op == "get_attr"

    def stored(self, observer: Node) -> Tensor:
        """Returns the stored tensor that an observer's node reads."""
        return self.attribute(observer.all_input_nodes[0])

    def attribute(self, node: Node) -> Any:
        """Returns the value of a `get_attr` node."""
        return operator.attrgetter(str(node.target))(self.module)

    def store(self, observer: Node, data: Tensor) -> None:
        """Gives an observer's node a new stored tensor. The old one may be the caller's, so it stays as it is."""
        old = observer.all_input_nodes[0]
        observer.replace_input_with(old, self.editor.add_constant(data, observer))
        self.editor.erase_unused([old])

    def layers(self) -> Iterator[Call]:
        """The linear layers and convolutions whose stored weights have scales of our choosing."""
        for node in self.module.graph.nodes:
            is_layer = node.target in CONVOLUTIONS or node.target is aten.linear.default
            if is_layer and isinstance(self.observer(weight := node.args[1]), LayerWeights) and self.is_stored(weight):
                yield Call(node, node.target, self.editor)

    def runs(self, calls: Iterable[tuple[str, Sample]], see: Callable[[Node, Any], Any]) -> Iterator[Any]:
        """Yields the outputs of each call of this method, from the first state. Calls of other methods only advance the
        state.
        """
        for method, sample in calls:
            if (observed := self._methods[method]) is self:
                yield run_watched(self.module, sample, see, observers=False)
            elif self.state:
                run_watched(observed.module, sample, lambda _, value: value, observers=False)
            progress.refresh()
        self._reset()

    def _reset(self) -> None:
        for observed in self._methods.values():
            for name, data in observed._initial.items():
                self.state[name].detach().copy_(data)

    def converted(self, sample: Sample) -> ExportedProgram:
        """Returns the program with Q and DQ nodes and integer weights. `sample` is for tracing, if that is needed."""
        self.module.recompile()
        self.module = module = convert_pt2e(self.module, fold_quantize=False)  # other methods may still run it
        for layer in [node for node in module.graph.nodes if node.name in self.integers]:
            if (source := layer.args[1].args[0]).op != "get_attr":
                replace_node_with_constant(module, source, self.integers[layer.name])
        for packet in (torch.ops.torchao.quantize_affine, torch.ops.torchao.dequantize_affine):
            for node in module.graph.find_nodes(op="call_function", target=packet):
                node.target = packet.default  # as tracing would make it
        _store_integers(module)
        convert_signs(module)
        if can_lift(module, self._program):
            program = lift(module, self._program)
        else:
            program = functional_program(export(module, *tree_unflatten(sample, self._program.call_spec.in_spec)))
        hold_state(program, only_read(self._program))
        put_state(program, self._initial)
        return program


def _store_integers(module: GraphModule) -> None:
    """Folds each Q of a constant. torchao's `constant_fold` would also dequantize every weight, only to drop it."""
    editor, constants = Editor(module), set[Node]()

    def value(node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(module)
        args, kwargs = map_arg((node.args, node.kwargs), value)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    for node in list(module.graph.nodes):
        is_pure = node.op == "call_function" and not is_dequantize(node) and not node.is_impure()
        if (node.op == "get_attr" and not editor.is_mutable(node)) or (
            is_pure and constants.issuperset(node.all_input_nodes)
        ):
            constants.add(node)
    quantized = [node for node in module.graph.nodes if node in constants and is_quantize(node)]
    for node, integers in [(node, value(node)) for node in quantized]:
        replace_node_with_constant(module, node, integers)
    module.graph.eliminate_dead_code()
    module.recompile()
