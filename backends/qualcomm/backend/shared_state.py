"""Makes a method fail where it would not share its state with the others, as in Kotlin's `Module`.

Methods that have memory of their own cannot see what another did. So one of them, the main one, runs anywhere. Loading
it sets a flag in the state, and each of the others first divides by that flag, which is 0 in memory of its own.
"""

import collections
from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Graph

from .._passes.engine.editor import Editor
from .._passes.ops import aten
from ..capture.state import hold_state, state_ends
from ..core.formats import LEAST_FLAG

_FLAG = "b_state_is_shared"
_MAIN = "forward", "decode"  # or else the last


def dependent_methods(programs: Mapping[str, ExportedProgram]) -> tuple[str, list[str]]:
    """Returns the main method, and the others that have state in common with any."""
    used = {method: _used_state(program) for method, program in programs.items()}
    counts = collections.Counter(name for names in used.values() for name in names)
    sharing = [method for method, names in used.items() if any(counts[name] > 1 for name in names)]
    main = next((method for method in (*_MAIN, *sharing[::-1]) if method in sharing), "")
    return main, [method for method in sharing if method != main]


def _used_state(program: ExportedProgram) -> list[str]:
    ends = state_ends(program).items()
    return [name for name, (old, new) in ends if old is not new or any(user.op != "output" for user in old.users)]


def add_flag(program: ExportedProgram) -> None:
    """Adds the flag to the state of a delegated program, in place."""
    data, graph = torch.ones(1, dtype=torch.int64), program.graph
    value = Editor(program.graph_module).fake_like(data)
    with graph.inserting_before(next(iter(graph.nodes))):
        graph.placeholder(_FLAG).meta["val"] = value
    program.graph_signature.input_specs.insert(
        0, InputSpec(InputKind.BUFFER, TensorArgument(_FLAG), _FLAG, persistent=True)
    )
    program.state_dict[_FLAG] = data
    hold_state(program, {_FLAG})


def check_flag(graph: Graph) -> None:
    """Makes the graph of a dependent method divide by the flag first. It runs before memory is planned."""
    (flag,) = graph.find_nodes(op="placeholder", target=_FLAG)
    flag.meta["et_init_buffer"] = False
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for op, operand in ((aten.clamp.out, LEAST_FLAG), (aten.floor_divide.out, flag)):
            check = graph.call_function(op, (flag, operand), {"out": flag})
            check.meta.update({key: flag.meta[key] for key in ("val", "spec")})
