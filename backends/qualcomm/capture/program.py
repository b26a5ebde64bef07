"""All the methods or shapes that go into one file, with one store of weights and state."""

import re
import weakref
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from .._passes.internals import tree_leaves, tree_map_only
from .._passes.qdq import has_encodings
from ..config import NMS_CANDIDATES
from ..core.language import CHUNK, MAX_LENGTH, STEP
from ..errors import QnnPassesError
from ..support import progress
from .calls import Methods, signature_of
from .inputs import describe, own_copy, parameters_of
from .method import FORWARD, Method, capture_method
from .samples import digest
from .state import share_state, written_buffers

_WORTH_SHARING = 1 << 10  # elements


@dataclass(frozen=True)
class Program:
    """The methods of one file.

    With `shares_weights`, two methods read the same tensor. With `by_shape`, all are one model at several shapes.
    `constants` are further methods of the file, which return that value.
    """

    methods: Methods
    shares_weights: bool = False
    by_shape: bool = False
    constants: Mapping[str, Any] = field(default_factory=dict)
    _store: Any = field(default_factory=weakref.WeakValueDictionary)

    @property
    def exported(self) -> dict[str, ExportedProgram]:
        """The exported program of each method."""
        return {name: method.exported for name, method in self.methods.items()}

    @property
    def has_state(self) -> bool:
        """Whether any method writes to a buffer."""
        return any(map(written_buffers, self.exported.values()))

    @property
    def has_chunks(self) -> bool:
        """Whether it is a language model for ExecuTorch's runner, with a chunk beside its step."""
        return MAX_LENGTH in self.constants and {STEP, CHUNK} <= self.methods.keys()

    @property
    def is_quantized(self) -> bool:
        """Whether the user's own flow has put Q and DQ nodes in it."""
        return all(has_encodings(exported.graph) for exported in self.exported.values())

    def share_weights(self, derived: ExportedProgram) -> None:
        """Makes `derived` share the tensors that a stage has computed for other methods too, such as folded weights."""
        if len(self.methods) > 1:
            original = {data.data_ptr() for exported in self.exported.values() for data in exported.state_dict.values()}
            state = written_buffers(derived)
            for name, data in derived.state_dict.items():
                if data.numel() > _WORTH_SHARING and data.data_ptr() not in original and name not in state:
                    derived.state_dict[name] = self._store.setdefault((type(data), digest([data])), data)


def capture(
    model: Any, inputs: Any, shapes: Iterable[Any] | None = None, nms_candidates: int = NMS_CANDIDATES
) -> Program:
    """Exports a model, each method of a mapping, or the model at each of `shapes`."""
    constants = (
        {name: value for name, value in model.items() if _is_constant(value)} if isinstance(model, Mapping) else {}
    )
    calls = _methods_of(
        {name: model[name] for name in model if name not in constants} if constants else model, inputs, shapes
    )
    methods, identities = dict[str, Method](), dict[str, Mapping[str, Hashable]]()
    with progress.stage("Exporting", len(calls), "method") as advance:
        for name, call in calls.items():
            try:
                methods[name], identities[name] = capture_method(name, *call, nms_candidates)
            except QnnPassesError as error:
                error.args = (f"{error}" + f" That is in method {name}." * (len(calls) > 1),)
                raise
            advance()
    written = {identities[name].get(path) for name in methods for path in written_buffers(methods[name].exported)}
    weights = [set(table.values()) - written for table in identities.values()]
    program = Program(methods, len(set().union(*weights)) < sum(map(len, weights)), shapes is not None, constants)
    share_state(program.exported, identities)
    return program


def _is_constant(value: Any) -> bool:
    return isinstance(value, int) or (
        isinstance(value, list) and bool(value) and all(type(item) is int for item in value)
    )


def _methods_of(model: Any, inputs: Any, shapes: Iterable[Any] | None) -> dict[str, tuple[Any, Any]]:
    """The model and the example inputs of each."""
    if not isinstance(model, Mapping):
        return {FORWARD: (model, inputs)} if shapes is None else _by_shape(model, inputs, shapes)
    if shapes is not None:
        raise QnnPassesError("`shapes` is for one model. With several methods, give each shape a method of its own.")
    if not model or not all(isinstance(name, str) and name.isascii() and name.isidentifier() for name in model):
        raise QnnPassesError(f"A method's name has letters, digits and '_', as 'decode' does, not {[*model]}.")
    inputs = dict.fromkeys(model) if inputs is None else inputs
    if not isinstance(inputs, Mapping) or set(inputs) != set(model):
        raise QnnPassesError(f"With several methods, `inputs` maps each of them to its inputs: {', '.join(model)}.")
    return {name: (module, inputs[name]) for name, module in model.items()}


def _by_shape(model: Any, inputs: Any, shapes: Any) -> dict[str, tuple[Any, Any]]:
    if isinstance(model, ExportedProgram):
        args, kwargs = model.example_inputs or ((), {})
        example = dict(zip(parameters_of(model), args, strict=False)) | kwargs if kwargs else args or None
        model, inputs = model.module(), example if inputs is None else inputs
    if inputs is None:
        raise QnnPassesError("Example inputs are needed: call lower(model, (x,), shapes=[...]).")
    if not isinstance(shapes, Iterable) or isinstance(shapes, Tensor | Mapping) or as_shape(shapes):
        shapes = [shapes]
    examples = [own_copy(inputs), *(_example(own_copy(inputs), own_copy(shape)) for shape in shapes)]
    distinct: dict[str, Any] = {}
    for call_inputs in examples:
        distinct.setdefault(signature_of(call_inputs), call_inputs)
    return {FORWARD + f"_{index}" * bool(index): (model, example) for index, example in enumerate(distinct.values())}


def as_shape(value: Any) -> list[int] | None:
    """Reads a shape from a sequence of integers or from text such as "1x3x8x8". Returns None for any other value."""
    if isinstance(value, str):
        if not re.fullmatch(r"[(\[]?\s*[1-9]\d*(\s*[xX,*]\s*[1-9]\d*)*[\s,]*[)\]]?", value.strip()):
            raise QnnPassesError(f"{value!r} is not a shape. Write it as 1x3x8x8.")
        return list(map(int, re.findall(r"\d+", value)))
    return list(value) if isinstance(value, list | tuple) and value and all(type(n) is int for n in value) else None


def _example(inputs: Any, given: Any) -> Any:
    """`given`, if it holds inputs. A shape stands for the example, tiled or cut to it."""
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    if (shape := as_shape(given)) and tensors:
        return resized(inputs, [shape if tensor.shape == tensors[0].shape else tensor.shape for tensor in tensors])
    if not isinstance(given, list | tuple) or any(isinstance(leaf, Tensor) for leaf in tree_leaves(given)):
        return given
    if not all(shapes := list(map(as_shape, given))) or len(shapes) != len(tensors):
        raise QnnPassesError(f"Each of `shapes` is inputs, a shape, or a shape for each of the {len(tensors)} tensors.")
    return resized(inputs, shapes)


def resized(inputs: Any, shapes: Iterable[Any]) -> Any:
    """Returns the inputs with each tensor tiled or cut to its shape."""
    supply = iter(shapes)

    def resize(tensor: Tensor) -> Tensor:
        if len(shape := next(supply, tensor.shape)) != tensor.dim() or (min(shape, default=1) < 1 and tensor.numel()):
            raise QnnPassesError(f"The shape {list(shape)} does not fit the example input, {describe(tensor)}.")
        for axis, length in enumerate(shape):
            tensor = tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])
        return tensor

    return tree_map_only(Tensor, resize, inputs)
