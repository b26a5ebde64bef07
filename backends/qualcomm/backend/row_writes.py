"""A cache that the delegate only reads. It returns the new rows, and the CPU copies those into place.

Such a cache is stored as the HTP computes with it, in integers or in fp16, so nothing converts it on the way.
"""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_QUANTIZED_IO
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node

from .._passes.engine.editor import Editor
from .._passes.exported_programs import copy_program, finish, flatten_outputs, results_of
from .._passes.ops import aten
from .._passes.qdq import QUANTIZE, Encoding, encoding_of, is_dequantize, is_quantize, unquantized
from .._passes.rows import WRITE_ROWS
from ..capture.state import put_state, state_ends, written_buffers
from .app_formats import retype_result

Storage = Mapping[str, Encoding | torch.dtype]  # by the name of the buffer


@dataclass(frozen=True)
class RowWrite:
    """A write that the CPU does after the delegate runs.

    `rows` is a position among the outputs, counted from the end. So is `index`, unless it is the name of an input.
    """

    buffer: str
    axis: int
    rows: int
    index: int | str


def writes_of(program: ExportedProgram) -> dict[str, Node]:
    """Returns the node that writes rows to each buffer."""
    ends = {name: unquantized(new) for name, (_, new) in state_ends(program).items()}
    return {name: node for name, node in ends.items() if node.target is WRITE_ROWS}


def storage_of(programs: Iterable[ExportedProgram], has_fp16: bool) -> Storage:
    """Returns how each cache is stored: as integers if all methods use one encoding, and in fp16 if none
    quantizes it.
    """
    found = collections.defaultdict[str, set[Encoding | None]](set)
    for program in programs:
        ends = state_ends(program)
        for name, write in writes_of(program).items():
            cache, rows = ends[name][0], write.all_input_nodes[-1]
            readers = (user for user in cache.users if user is not write)
            found[name] |= {encoding_of(user) if is_quantize(user) else None for user in readers}
            found[name].add(encoding_of(rows) if is_dequantize(rows) else None)
    floats = torch.float16 if has_fp16 else torch.float32
    return {name: (seen.pop() or floats) if len(seen) == 1 else torch.float32 for name, seen in found.items()}


def stored_dtype(stored: Encoding | torch.dtype) -> torch.dtype:
    """Returns the dtype of a cache's memory."""
    if isinstance(stored, torch.dtype):
        return stored
    return torch.uint16 if stored[4] == torch.int32 else stored[4]


def without_writes(program: ExportedProgram, storage: Storage) -> tuple[ExportedProgram, list[RowWrite]]:
    """Returns a copy that gives the new rows and their indices as further outputs, and the writes that it
    leaves out.
    """
    if not writes_of(program):
        return program, []
    program = copy_program(program)
    editor, output, ends = Editor(program.graph_module), program.graph.output_node(), state_ends(program)
    added, pending, state = dict[Node, None](), [], written_buffers(program)
    for name, write in writes_of(program).items():
        (cache, new), (_, index, rows) = ends[name], write.all_input_nodes
        if storage[name] == torch.float16:
            _read_as_halves(editor, cache)
            rows = editor.add_call(aten._to_copy.default, (rows,), {"dtype": torch.float16}, write, write)
            put_state(program, {name: state[name].half()})
        output.replace_input_with(new, cache)
        added |= dict.fromkeys(node for node in (rows, index) if node.op != "placeholder")
        pending.append((name, write.args[3], rows, index))
    output.args = ((*results_of(program.graph), *added),)
    specs = program.graph_signature.output_specs
    specs += [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in added]
    flatten_outputs(program)
    program.graph.eliminate_dead_code()
    places = {node: place for place, node in enumerate(added, -len(added))}
    writes = [RowWrite(name, axis, places[rows], places.get(index, index.name)) for name, axis, rows, index in pending]  # type: ignore[arg-type]
    return finish(program), writes


def _read_as_halves(editor: Editor, cache: Node) -> None:
    cache.meta["val"], users = editor.fake_like(cache.meta["val"].half()), list(cache.users)
    wide = editor.add_call(aten._to_copy.default, (cache,), {"dtype": torch.float32}, min(users), min(users))
    editor.reroute(cache, users, wide)


def _buffers(program: ExportedProgram, graph: Graph) -> dict[Any, Node]:
    """And the inputs, by their own names."""
    names = program.graph_signature.inputs_to_buffers
    return {names.get(str(node.target), node.target): node for node in graph.find_nodes(op="placeholder")}


def tag_caches(writes: list[RowWrite], storage: Storage, program: ExportedProgram) -> ExportedProgram:
    """Tags quantized caches after stock's edge passes, so that the backend adds no Quantize or Dequantize."""
    buffers, results = _buffers(program, program.graph), results_of(program.graph)
    for write in (write for write in writes if not isinstance(storage[write.buffer], torch.dtype)):
        for node in (buffers[write.buffer], results[write.rows]):
            node.meta[QCOM_QUANTIZED_IO] = stored_dtype(storage[write.buffer])
    return program


def add_writes(writes: list[RowWrite], storage: Storage, program: ExportedProgram, graph: Graph) -> None:
    """Puts the writes back, after the delegates. `graph` is that of the delegated `program`, before its memory is
    planned.
    """
    buffers, results, state = _buffers(program, graph), results_of(graph), written_buffers(program)
    for name, stored in ((name, storage[name]) for name in storage.keys() & state.keys()):
        buffers[name].meta["spec"].scalar_type = dtype = stored_dtype(stored)
        put_state(program, {name: (state[name] if stored is dtype else QUANTIZE(state[name], *stored)).to(dtype)})  # type: ignore[misc]
    if not writes:
        return
    for write in writes:
        cache, rows = buffers[write.buffer], results[write.rows]
        retype_result(rows, cache.meta["spec"].scalar_type)
        index = results[write.index] if isinstance(write.index, int) else buffers[write.index]
        with graph.inserting_before(graph.output_node()):
            put = graph.call_function(aten.index_put_.default, (cache, [*[None] * write.axis, index], rows))
        put.meta.update({key: cache.meta[key] for key in ("val", "spec")})
    first_added = min(write.rows for write in writes)
    graph.output_node().args = (tuple(results[:first_added]),)
    graph.output_node().meta["spec"] = graph.output_node().meta["spec"][:first_added]
    del program.graph_signature.output_specs[first_added:]
    flatten_outputs(program)
