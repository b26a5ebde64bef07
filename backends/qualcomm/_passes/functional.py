"""Removes mutation from a graph. Rules replace views with copies, which is only sound when nothing writes to them."""

import itertools
import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule, Node

from .exported_programs import example_shape, stored_tensors
from .internals import OpOverload, aten_op, input_spec, is_composite, schema, tree_unflatten
from .ops import aten

_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
# Composites that never return a view of an argument, though nothing in their schema says so.
_FRESH_COMPOSITES = tuple("conv linear matmul batch_norm instance_norm group_norm layer_norm max_pool pad".split())
# Their `inplace=True` saves memory. It is no request to change the caller's tensor, and stock drops some of them too.
_ACTIVATIONS = "celu elu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu silu threshold".split()


def _make_simple_writes_functional(module: GraphModule, nodes: list[Node], stored: Container[str] = ()) -> bool:
    """Turns `y.relu_()` into `y.relu()` where nothing else can see `y`. Returns whether that leaves no mutation.

    This spares most models a retrace. `stored` names the placeholders that are not inputs.
    """
    clean, changed = True, False
    for node in nodes:
        op = aten_op(node.target)
        if op and schema(op).is_mutable:
            if (functional := _functional_form(op)) and (_owns_its_target(node) or _activates_input(node, stored)):
                node.target, changed = functional, True
            else:
                clean = False
        elif getattr(node.target, "__name__", "") in _WRAPPERS or updates_statistics(node):
            clean = False
    if changed:
        module.recompile()
    return clean


def inline_wrappers(module: GraphModule, renamed: Callable[[str, str], None] = lambda old, new: None) -> None:
    """Inlines the subgraphs of `no_grad` and of a disabled `autocast`, which change no value and hide their
    operators.
    """
    graph = module.graph
    for wrapper in list(filter(_changes_no_value, graph.nodes)):
        attribute, *operands = itertools.dropwhile(lambda argument: not isinstance(argument, Node), wrapper.args)
        body = module.get_submodule(name := attribute.target)
        inline_wrappers(body)  # type: ignore[arg-type]
        inner: Any = body.graph
        if not inner.find_nodes(op="get_attr"):
            given = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
            with graph.inserting_before(wrapper):
                results: Any = graph.graph_copy(inner, given)
            for item in list(wrapper.users):
                renamed(item.name, results[item.args[1]].name)
                item.replace_all_uses_with(results[item.args[1]])
                graph.erase_node(item)
            graph.erase_node(wrapper)
            graph.erase_node(attribute)
            delattr(module, name)
            module.recompile()


def _changes_no_value(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    is_idle = name == _WRAPPERS[0] or (name == _WRAPPERS[1] and not node.args[2])
    return is_idle and all(user.target is operator.getitem for user in node.users)


def functional_program(program: ExportedProgram) -> ExportedProgram:
    """Returns the program without mutation. `program` must be the caller's own copy."""
    clean = _make_simple_writes_functional(program.graph_module, list(program.graph.nodes), stored_tensors(program))
    bodies = [body for body in program.graph_module.modules() if isinstance(body, GraphModule)][1:]
    inner = (node for body in bodies for node in body.graph.nodes)
    clean = clean and not any((op := aten_op(node.target)) and schema(op).is_mutable for node in inner)
    return program if clean else program.run_decompositions({})


def functional_module(module: GraphModule) -> GraphModule:
    """Returns the result of `ExportedProgram.module()` without mutation, but for the copies at its end that
    write back.
    """
    nodes = list(module.graph.nodes)[:-1]
    while nodes and nodes[-1].target is aten.copy_.default and nodes[-1].all_input_nodes[0].op != "call_function":
        nodes.pop()
    if _make_simple_writes_functional(module, nodes) or any(map(updates_statistics, module.graph.nodes)):
        return module
    examples, shapes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")], ShapesCollection()
    for index, value in enumerate(examples):
        if isinstance(value, Tensor):
            examples[index] = zeros = torch.zeros(example_shape(value), dtype=value.dtype)
            shapes[zeros] = {axis: Dim.AUTO for axis, size in enumerate(value.shape) if isinstance(size, torch.SymInt)}
    args, kwargs = tree_unflatten(examples, input_spec(module))
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes).run_decompositions({}).module()


def updates_statistics(node: Node) -> bool:
    """Whether it is a batch norm in training mode, which writes to its running statistics though its schema
    says not.
    """
    return node.target is aten.batch_norm.default and node.args[3] is not None and bool(node.args[5])


def _functional_form(op: OpOverload) -> OpOverload | None:
    name, overload = op.__name__.split(".")
    is_in_place = op.namespace == "aten" and name.endswith("_")
    found = getattr(getattr(aten, name[:-1], None), overload, None) if is_in_place else None
    names = [[argument.name for argument in schema(form).arguments] for form in (op, found) if form is not None]
    return found if names[0] == names[-1] else None


def _activates_input(node: Node, stored: Container[str]) -> bool:
    target = node.all_input_nodes[0]
    is_input = target.op == "placeholder" and target.name not in stored
    return is_input and len(target.users) == 1 and str(node.target).split(".")[1].removesuffix("_") in _ACTIVATIONS


def _owns_its_target(node: Node) -> bool:
    target = node.args[0]
    if node.target is aten.detach_.default:
        return True
    op = aten_op(target.target) if isinstance(target, Node) else None
    if op is None or not isinstance(target, Node) or op.is_view or schema(op).is_mutable or len(target.users) > 1:
        return False
    dtypes = {getattr(operand.meta.get("val"), "dtype", None) for operand in node.all_input_nodes}
    return dtypes == {target.meta["val"].dtype} and (not is_composite(op) or op.__name__.startswith(_FRESH_COMPOSITES))
