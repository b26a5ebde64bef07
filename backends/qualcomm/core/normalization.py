"""Puts an input's mean and deviation into the program, before the rules, which fold them into its first layer."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from .._passes import origin
from .._passes.engine.editor import Editor
from .._passes.exported_programs import copy_program, finish
from .._passes.ops import aten
from ..capture.inputs import input_values
from ..capture.method import Method
from ..capture.program import Program
from .formats import Formats


def with_normalization(program: Program, formats: Mapping[str, Formats]) -> Program:
    """Returns the program with `(x - mean) / std` after each input whose format has those."""
    return replace(
        program, methods={name: _normalizing(method, formats[name]) for name, method in program.methods.items()}
    )


def _normalizing(method: Method, formats: Formats) -> Method:
    if not (wanted := {index: wanted for index, wanted in formats.inputs.items() if wanted.mean}):
        return method
    exported, statistics = copy_program(method.exported), {}
    editor, names = Editor(exported.graph_module), list(input_values(exported))
    inputs = {node.name: node for node in editor.graph.find_nodes(op="placeholder")}
    for index, input_format in wanted.items():
        result = source = inputs[names[index]]
        users, shape = list(source.users), (-1, *[1] * (editor.value(source).dim() - 2))
        statistics[index] = mean, std = (
            torch.tensor(input_format.mean).view(shape),
            torch.tensor(input_format.std).view(shape),
        )
        for op, data in ((aten.sub.Tensor, mean), (aten.div.Tensor, std)) if users else ():
            result = editor.add_call(op, (result, editor.add_constant(data, min(users))), {}, min(users), source)
            origin.stamp(result, node=result.name, op=str(op))
        editor.reroute(source, users, result)
    method = replace(method, exported=finish(exported), normalized=statistics)
    return replace(method, inputs=method.from_model(method.inputs))
