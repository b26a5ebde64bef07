"""Gives a program's inputs and outputs the app's formats, so that the delegate neither transposes nor
quantizes there.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_QUANTIZED_IO
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from .._passes.engine.editor import Editor
from .._passes.exported_programs import copy_program, finish, results_of
from .._passes.ops import CONVERT, aten
from .._passes.qdq import DEQUANTIZE, QUANTIZE, Encoding, encoding_of, is_dequantize, is_quantize, unquantized
from ..core.formats import DTYPES, TO_NCHW, TO_NHWC, Format, Formats
from ..errors import QnnPassesError
from ..quantization.observed import Observed
from ..quantization.observers import ActivationRange
from ..support.host import quietly


def with_formats(
    program: ExportedProgram, formats: Formats, calibration: Callable[[], Iterator[tuple[list[Any], list[Any]]]]
) -> tuple[ExportedProgram, Formats]:
    """Returns a copy in those formats, and the formats with their scales filled in.

    The copy still takes and gives floats, with Q and DQ nodes beside them, and `tag_integers` does the rest.
    `calibration` yields the inputs and the float outputs of each sample.
    """
    if not formats:
        return program, formats
    program, inputs, outputs = copy_program(program), {}, {}
    editor, graph = Editor(program.graph_module), program.graph

    def ranges(side: int, index: int) -> Iterator[Any]:
        yield from (sample[side][index].aminmax() for sample in calibration())

    with quietly():
        for index, wanted in formats.inputs.items():
            node = _inputs(graph, program.graph_signature)[index]
            present = {encoding_of(user) if is_quantize(user) else None for user in node.users}
            encoding = present.pop() if len(present) == 1 else None
            inputs[index] = _settled(wanted, encoding, ranges(0, index))
            _enter(editor, node, inputs[index], encoding)
        for index, wanted in formats.outputs.items():
            results, place = results_of(graph), _output_places(program.graph_signature)[index]
            encoding = encoding_of(results[place]) if is_dequantize(results[place]) else None
            outputs[index] = _settled(wanted, encoding, ranges(1, index))
            results[place] = _leave(editor, results[place], outputs[index], encoding)
            graph.output_node().args = (tuple(results),)
        return finish(program), Formats(inputs, outputs)


def with_int32_inputs(program: ExportedProgram) -> ExportedProgram:
    """Returns a copy that takes int32 in place of int64, which the HTP narrows to that anyway."""
    program = copy_program(program)
    editor = Editor(program.graph_module)
    for node in _inputs(program.graph, program.graph_signature):
        if isinstance(value := node.meta.get("val"), torch.Tensor) and value.dtype == torch.int64:
            node.meta["val"], users = editor.fake_like(value.to(torch.int32)), list(node.users)
            if users:
                editor.reroute(node, users, _cast(editor, node, torch.int64, min(users), min(users)))
    return finish(program)


def pin_inputs(observed: Observed, formats: Formats) -> None:
    """Gives each calibrated input the encoding that the user named, if its values fit. That spares a conversion."""
    for index, wanted in formats.inputs.items():
        node = observed.module.graph.find_nodes(op="placeholder")[index]
        for observer in map(observed.observer, node.users) if wanted.scale else ():
            if isinstance(observer, ActivationRange) and (observer.quant_min, observer.quant_max) == (
                0,
                wanted.greatest,
            ):
                observer.pin(wanted.scale or 1, wanted.zero_point)


def _inputs(graph: Graph, signature: ExportGraphSignature) -> list[Node]:
    pairs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def _output_places(signature: ExportGraphSignature) -> list[int]:
    return [place for place, spec in enumerate(signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT]


def _settled(wanted: Format, existing: Encoding | None, ranges: Iterator[Any]) -> Format:
    """Returns the format with a scale: that which the tensor has anyway, or else one that covers the samples."""
    if wanted.dtype and existing and existing[2:4] == (0, wanted.greatest):
        is_named = (
            wanted.scale and math.isclose(wanted.scale, existing[0], rel_tol=1e-6) and wanted.zero_point == existing[1]
        )
        if is_named or not wanted.scale:
            return replace(wanted, scale=existing[0], zero_point=existing[1])
    if not wanted.dtype or wanted.scale:
        return wanted
    low, high = 0.0, 0.0
    for least, greatest in ranges:
        low, high = min(low, float(least)), max(high, float(greatest))
    if not math.isfinite(high - low):
        raise QnnPassesError(f"A tensor with infinite values has no encoding in {wanted.dtype}. Name its scale.")
    return wanted.covering(low, high)


def _encoding(wanted: Format) -> Encoding:
    return wanted.scale, wanted.zero_point, 0, wanted.greatest, torch.uint8 if wanted.dtype == "uint8" else torch.int32


def _rounded(encoding: Encoding | None) -> list[tuple[Any, ...]]:
    return [(QUANTIZE, *encoding), (DEQUANTIZE, *encoding)] if encoding else []


def _enter(editor: Editor, node: Node, wanted: Format, existing: Encoding | None) -> None:
    """Makes an input take that format. If it has an `existing` encoding, its readers are Q nodes."""
    users, encoding = list(node.users), _encoding(wanted) if wanted.dtype else existing
    steps = [*_rounded(encoding), (aten.permute.default, TO_NCHW)] * wanted.nhwc
    steps += [*_rounded(encoding), (CONVERT,)] * (encoding != existing)
    if wanted.nhwc:
        node.meta["val"] = editor.fake_like(node.meta["val"].permute(TO_NHWC))
    source = node
    if wanted.is_mask:
        node.meta["val"], steps = editor.fake_like(node.meta["val"].byte()), [*steps, (aten.ne.Scalar, 0)]
        source = _cast(editor, node, torch.int32, min(users), min(users)) if users else node
    if users:
        editor.reroute(node, users, editor.chain(source, steps, min(users), min(users)))


def _cast(editor: Editor, node: Node, dtype: torch.dtype, before: Node, like: Node) -> Node:
    return editor.add_call(aten._to_copy.default, (node,), {"dtype": dtype}, before, like)


def _leave(editor: Editor, node: Node, wanted: Format, existing: Encoding | None) -> Node:
    encoding = _encoding(wanted) if wanted.dtype else existing
    steps = [(CONVERT,), *_rounded(encoding)] * (encoding != existing)
    steps += [(aten.permute.default, TO_NHWC), *_rounded(encoding)] * wanted.nhwc
    end, like = editor.graph.output_node(), unquantized(node)
    last = editor.chain(_cast(editor, node, torch.int32, end, like) if wanted.is_mask else node, steps, end, like)
    last = _cast(editor, last, torch.uint8, end, like) if wanted.is_mask else last
    last.meta["val"] = editor.fake_like(last.meta["val"])
    return last


def _integers(formats: Formats, graph: Graph, signature: ExportGraphSignature) -> Iterator[tuple[str, int, Node, Any]]:
    for noun, side in (("Input", formats.inputs), ("Output", formats.outputs)):
        for index, dtype in ((index, DTYPES[wanted.dtype]) for index, wanted in side.items() if wanted.dtype):
            is_input = noun == "Input"
            node = _inputs(graph, signature)[index] if is_input else results_of(graph)[_output_places(signature)[index]]
            yield noun, index, node, dtype


def tag_integers(formats: Formats, program: ExportedProgram) -> ExportedProgram:
    """Tags integer inputs and outputs after stock's edge passes, so that the backend adds no Quantize or Dequantize."""
    for _, _, node, dtype in _integers(formats, program.graph, program.graph_signature):
        node.meta[QCOM_QUANTIZED_IO] = dtype
    return program


def check_integers(formats: Formats, program: ExportedProgram) -> None:
    """Raises if an integer input or output of the delegated program passes through the CPU."""
    for noun, index, node, _ in _integers(formats, program.graph, program.graph_signature):
        is_result = node.target is operator.getitem and len(node.users) == 1
        neighbours = list(node.users) if noun == "Input" else node.all_input_nodes if is_result else [node]
        if any(neighbour.target is not torch.ops.higher_order.executorch_call_delegate for neighbour in neighbours):
            raise QnnPassesError(f"{noun} {index} passes through the CPU, which needs floats. Give it no type.")


def retype_integers(formats: Formats, graph: Graph, signature: ExportGraphSignature) -> None:
    """Gives integer inputs and outputs their dtypes in the delegated graph, before its memory is planned."""
    for _, _, node, dtype in _integers(formats, graph, signature):
        retype_result(node, dtype)


def retype_result(node: Node, dtype: torch.dtype) -> None:
    """Sets the dtype that the .pte records for an input, or for one result of a delegate."""
    node.meta["spec"].scalar_type = dtype
    for delegate in node.all_input_nodes if node.target is operator.getitem else ():
        delegate.meta["spec"][node.args[1]].scalar_type = dtype
