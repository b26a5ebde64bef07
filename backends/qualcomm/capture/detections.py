"""Gives a detector's results a static shape. The number of boxes depends on the data, which the HTP cannot have.

A tensor with such an axis keeps all its rows, beside a mask of those that count. A filter only changes the mask.
`nms` takes the best candidates, and an output has the rows that count first, and then zeros, or -1 for integers.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import SymBool, SymInt, Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from .._passes.engine.call import Call
from .._passes.engine.editor import Editor, is_alive
from .._passes.engine.inline import inline
from .._passes.engine.record import record
from .._passes.exported_programs import copy_program, finish, results_of
from .._passes.internals import tree_leaves
from .._passes.ops import aten
from .._passes.origin import op_name, origin_of
from .._passes.rules.shapes import FP16_EXACT, along
from .._passes.suppression import SUPPRESS
from ..errors import QnnPassesError

_NMS = "torchvision.nms.default"
# From `boxes + (classes * (boxes.max() + 1))[:, None]` down to the boxes: each operator, and the operand to follow.
_OFFSETS = (
    (aten.add.Tensor, 1),
    (aten.unsqueeze.default, 0),
    (aten.mul.Tensor, 1),
    (aten.add.Tensor, 0),
    (aten.max.default, 0),
)
_READS_NO_ROWS = aten.new_ones.default, aten.new_zeros.default, aten.new_full.default
_FINDS_ROWS = aten.where.default, aten.nonzero_numpy.default


class BatchedNmsAsOneCall(TorchFunctionMode):
    """Makes `batched_nms` traceable, by telling it that there is a single box.

    It counts its boxes to choose between one call of `nms` and a loop over the classes. Both give the same result, and
    only the first can be traced.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.numel:
            frame: Any = sys._getframe(1)
            while frame.f_code.co_name == "__torch_function__":  # of the tracer's own modes
                frame = frame.f_back
            if frame.f_globals.get("__name__") == "torchvision.ops.boxes" and "batched_nms" in frame.f_code.co_name:
                return 4
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def tracing_detectors() -> Iterator[None]:
    """The context in which to trace a model that may use torchvision's operators."""
    with BatchedNmsAsOneCall() if "torchvision" in sys.modules else contextlib.nullcontext():
        yield


@dataclass(frozen=True)
class _FilteredAxis:
    """An axis whose length depends on the data. If it `is_packed`, the rows that count come first."""

    valid: Node
    is_packed: bool = False


def with_static_detections(program: torch.export.ExportedProgram, candidates: int) -> torch.export.ExportedProgram:
    """Returns the program with a fixed number of boxes, or the program itself if it calls no `nms`."""
    if not any(op_name(node) == _NMS for node in program.graph.nodes):
        return program
    program = copy_program(program)
    _Padder(Editor(program.graph_module), candidates).run()
    program.range_constraints.clear()
    return finish(program)


class _Padder:
    def __init__(self, editor: Editor, candidates: int) -> None:
        self._editor, self._candidates = editor, candidates
        self._traced = {node: node.meta.get("val") for node in editor.graph.nodes}  # with the symbolic lengths
        self._rows: dict[str, _FilteredAxis] = {}  # by the length's expression
        self._indices: dict[Node, str] = {}  # that count the rows of this axis, with those that are masked

    def run(self) -> None:
        graph = self._editor.graph
        for node in list(filter(lambda node: op_name(node) == _NMS, graph.nodes)):
            _take_classes_apart(node)
        for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            graph.erase_node(node)
        graph.eliminate_dead_code()
        for node in [node for node in graph.nodes if node.op == "call_function"]:
            if is_alive(node) and any(map(self._axes, [node, *node.all_input_nodes])):
                self._pad(node)
        graph.output_node().args = (tuple(map(self._packed_result, results_of(graph))),)
        graph.eliminate_dead_code()

    def _axes(self, node: Any) -> list[tuple[int, str]]:
        """The axes of its value that depend on the data, with their lengths. A length itself has the axis -1."""
        values = tree_leaves(self._traced.get(node)) if isinstance(node, Node) else []
        sizes = (enumerate(value.shape) if isinstance(value, Tensor) else [(-1, value)] for value in values)
        pairs = ((axis, size) for shape in sizes for axis, size in shape if isinstance(size, SymInt | SymBool))
        return list(dict.fromkeys((axis, str(size)) for axis, size in pairs if size.node.expr.free_symbols))

    def _rows_of(self, node: Node) -> _FilteredAxis | None:
        return next((self._rows[length] for _, length in self._axes(node)), None)

    def _pad(self, node: Node) -> None:
        call = Call.of(node, self._editor)
        self._check_indices(node)
        if op_name(node) == _NMS:
            self._suppress(node)
        elif node.target is aten.sym_size.int:
            self._length(node)
        elif node.target in _FINDS_ROWS and call and call.x.dim() == 1:
            self._find(node, call.operand(0))
        elif node.target is aten.index.Tensor and call and call[1][0] is not None and call[1][0].dtype == torch.bool:
            self._filter(node, call.operand(0), call.operand(1))
        elif node.target is aten.slice.Tensor and call and self._is_along_rows(call):
            self._first_rows(node, call)
        else:
            self._row_by_row(node, call)

    def _check_indices(self, node: Node) -> None:
        """Indices into filtered rows count the masked ones too, so they fit only a tensor with those same rows."""
        is_lookup = node.target in (aten.index.Tensor, aten.index_select.default)
        for index in filter(self._indices.__contains__, node.all_input_nodes):
            if node.target in (aten.slice.Tensor, aten.index.Tensor) and node.args[0] is index:
                self._indices[node] = self._indices[index]
            elif node.target is not aten.sym_size.int and not (
                is_lookup and [length for _, length in self._axes(node.args[0])] == [self._indices[index]]
            ):
                _refuse(node, "it computes with the indices of filtered boxes")

    def _replace(self, node: Node, new: Node, rows: _FilteredAxis, source: Node | None = None) -> None:
        """`new` has indices of the rows of `source`, if there is one."""
        ((_, length),) = self._axes(node)
        self._rows[length], self._traced[new] = rows, self._traced[node]
        counted = self._axes(source)[0][1] if source and self._axes(source) else self._indices.get(node)
        self._indices |= {new: counted} if counted else {}
        node.replace_all_uses_with(new)

    def _emit(self, function: Callable[..., Any], before: Node, *operands: Node) -> Any:
        editor = self._editor
        values = [editor.fake_like(editor.value(operand)) for operand in operands]
        with editor.fake_mode:
            traced = record(function, values, symbolic=False, whole_composites=True)
        return inline(editor, before, None, traced, list(operands), {})[1]

    def _valid(self, mask: Node, before: Node) -> Node:
        rows = self._rows_of(mask)
        return self._emit(operator.and_, before, mask, rows.valid) if rows else mask

    def _filter(self, node: Node, source: Node, masks: list[Node]) -> None:
        if len(masks) > 1 or self._editor.value(masks[0]).dim() > 1:
            _refuse(node, "its mask has more than one axis")
        rows = self._rows.get(self._axes(node)[0][1]) or _FilteredAxis(self._valid(masks[0], node))
        self._replace(node, self._emit(torch.clone, node, source), rows)

    def _find(self, node: Node, mask: Node) -> None:
        rows, places = _FilteredAxis(self._valid(mask, node)), torch.arange(len(self._editor.value(mask)))
        for item in list(node.users):
            self._replace(item, self._editor.add_constant(places, node), rows, mask)
            self._editor.graph.erase_node(item)

    def _suppress(self, node: Node) -> None:
        boxes, scores, threshold, *classes = node.args
        rows = self._rows_of(scores)  # type: ignore[arg-type]

        def kept(boxes: Tensor, scores: Tensor, *others: Tensor) -> list[Tensor]:
            valid = others[-1] if rows else torch.ones(len(scores), dtype=torch.bool)
            ranked = torch.where(valid, scores, scores.amin(0, keepdim=True) - 1) if rows else scores
            best = ranked.topk(min(len(scores), self._candidates))[1]
            groups = others[0][best] if classes else torch.zeros(len(best), dtype=torch.int32)
            order, valid = _packing(SUPPRESS(boxes[best], groups, valid[best], threshold))
            return [best[order], valid]

        indices, valid = self._emit(kept, node, boxes, scores, *classes, *[rows.valid] if rows else ())  # type: ignore[arg-type]
        self._replace(node, indices, _FilteredAxis(valid, is_packed=True), scores)  # type: ignore[arg-type]

    def _length(self, node: Node) -> None:
        """It may stand in a shape, where the padded length does as well."""
        length = self._editor.value(node.args[0]).shape[node.args[1]]  # type: ignore[arg-type]
        for user in list(node.users):
            if any(argument is node for argument in (*user.args, *user.kwargs.values())):
                _refuse(user, "it computes with the number of boxes")
            user.args = map_arg(user.args, lambda operand: length if operand is node else operand)

    def _is_along_rows(self, call: Call) -> bool:
        axes, rank = [axis for axis, _ in self._axes(call.operand(0))], call.x.dim()
        along_which = tree_leaves([call.get(name) for name in ("dim", "dims", "dimension")])
        return any(isinstance(dim, int) and dim % max(rank, 1) in axes for dim in along_which)

    def _first_rows(self, node: Node, call: Call) -> None:
        if call["start"] or call["step"] != 1 or (call["end"] or 0) < 0:
            _refuse(node, "of the boxes only the first ones can be taken")
        if (axes := self._axes(node)) == self._axes(call.operand(0)):  # it takes them all
            return self._replace(node, call.operand(0), self._rows[axes[0][1]])
        source, valid = self._packed(call.operand(0), node)
        dim, end = call["dim"], call["end"]
        first, valid = self._emit(
            lambda x, valid: [aten.slice(x, dim, 0, end).clone(), valid[:end].clone()], node, source, valid
        )
        self._replace(node, first, _FilteredAxis(valid, is_packed=True))

    def _row_by_row(self, node: Node, call: Call | None) -> None:
        lengths = [length for _, length in self._axes(node)]
        if node.target is aten._assert_tensor_metadata.default:
            return self._editor.graph.erase_node(node)
        if not lengths and node.target in _READS_NO_ROWS:
            return None
        moves_axes = node.target in (aten.unsqueeze.default, aten.permute.default, aten.stack.default)
        mixes = call and not moves_axes and isinstance(call.x, Tensor) and self._is_along_rows(call)
        if (
            len(lengths) != 1
            or lengths[0] not in self._rows
            or (mixes and node.target is not aten.index_select.default)
        ):
            _refuse(node, "it works across the boxes")
        self._editor.refresh(node)

    def _packed(self, node: Node, before: Node) -> list[Node]:
        """With the rows that count first, and their mask."""
        ((axis, length),) = self._axes(node)
        if (rows := self._rows[length]).is_packed:
            return [node, rows.valid]
        if len(self._editor.value(rows.valid)) > FP16_EXACT:
            _refuse(node, f"more than {FP16_EXACT:,} filtered rows cannot be put in order")

        def packed(x: Tensor, valid: Tensor) -> list[Tensor]:
            order, valid = _packing(valid)
            return [x.index_select(axis, order), valid]

        return self._emit(packed, before, node, rows.valid)

    def _packed_result(self, node: Any) -> Any:
        if not (axes := self._axes(node)):
            return node
        if node in self._indices or axes[0][0] < 0:
            _refuse(node, "it returns the indices of filtered boxes, or their number")

        def filled(x: Tensor, valid: Tensor) -> Tensor:
            fill = 0 if x.is_floating_point() or not x.dtype.is_signed else -1
            return torch.where(along(valid, axes[0][0], x.dim()), x, torch.full((), fill, dtype=x.dtype))

        with self._editor.graph.inserting_before(self._editor.graph.output_node()):
            end = self._editor.graph.call_function(aten.clone.default, (node,))  # it lends the new nodes their origin
        end.meta = dict(node.meta)
        return self._emit(filled, end, *self._packed(node, end))


def _packing(valid: Tensor) -> tuple[Tensor, Tensor]:
    """The order that brings the valid rows first, and the mask after it."""
    keys, order = (valid.float() * torch.arange(float(len(valid)), 0, -1)).topk(len(valid))
    return order, keys > 0.5


def _take_classes_apart(nms: Node) -> None:
    """`batched_nms` moves each class's boxes aside by a multiple of the image's size, which fp16 cannot hold.

    The classes become a fourth argument.
    """
    path: list[Any] = [nms.args[0]]
    for op, operand in _OFFSETS:
        if getattr(path[-1], "target", None) is not op:
            return
        path.append(path[-1].args[operand])
    if path[0].args[0] is path[-1]:
        nms.args = path[-1], *nms.args[1:], path[2].args[0]


def _refuse(node: Node, why: str) -> NoReturn:
    raise QnnPassesError(
        f"The number of boxes depends on the data, and {origin_of(node)} cannot work on a fixed number of them: {why}. "
        "Do that step in the app, or before the boxes are filtered."
    )
