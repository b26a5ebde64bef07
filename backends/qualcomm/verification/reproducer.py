"""Writes a region as a script for a bug report. Each tensor in it is random, with only the size of the real one."""

import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .._passes.exported_programs import graph_arguments
from .._passes.internals import aten_op
from ..capture.method import Method
from ..errors import QnnPassesError

_SCRIPT = '''"""Lowers a few operators for the HTP and compares them with PyTorch. Exits with 1 if they are wrong."""

import sys
from math import inf, nan

import qnn_passes
import torch
from torch import device

aten = torch.ops.aten
torch.manual_seed(0)


def normal(shape, dtype, mean, deviation, peak):
    values = torch.randn(shape) * deviation + mean
    values.view(-1)[:1] = peak
    return values.to(dtype)


def uniform(shape, dtype, low, high):
    values = torch.rand(shape, dtype=torch.float64) * (high - low) + low
    return (values if dtype.is_floating_point else values.round()).to(dtype)


class Region(torch.nn.Module):
    def __init__(self):
        super().__init__()
{stored}
    def forward(self, {parameters}):
{body}

inputs = (
{inputs})

if __name__ == "__main__":
    try:
        options = dict({options})
        lowered = qnn_passes.lower(Region().eval(), inputs, calibration=[inputs], verify=False, **options)
        verdict = lowered.verify(locate_fault=False)
    except qnn_passes.QnnPassesError as error:
        sys.exit(str(error))
    print(verdict)
    sys.exit(not verdict.ok)
'''


class _Code(str):
    __repr__ = str.__str__


def script(part: Method, options: Mapping[str, Any]) -> str:
    """Returns the script's text. `options` are arguments of `lower`. Names are made up, so that none reveals
    the model.
    """
    program, names, stored, inputs, body = part.exported, dict[Node, _Code](), list[str](), list[str](), list[str]()
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, data in zip(placeholders, graph_arguments(program, part.inputs, {}), strict=True):
        if node.name in program.graph_signature.user_inputs:
            names[node] = _Code(f"x{len(inputs)}")
            inputs.append(f"    {_random_like(data)},\n")
        else:
            names[node] = _Code(f"self.w{len(stored)}")
            stored.append(f'        self.register_buffer("w{len(stored)}", {_random_like(data)})\n')
    for node in program.graph.nodes:
        if node.op == "output":
            body.append(f"return {map_arg(node.args[0], names.__getitem__)!r}")
        elif node.op != "placeholder":
            body.append(f"v{len(body)} = {_call(node, names)}")
            names[node] = _Code(f"v{len(body) - 1}")
    return _SCRIPT.format(
        stored="".join(stored),
        parameters=", ".join(f"x{index}" for index in range(len(inputs))),
        body="".join(f"        {line}\n" for line in body),
        inputs="".join(inputs),
        options=", ".join(f"{name}={value!r}" for name, value in options.items() if value is not None),
    )


def _call(node: Node, names: dict[Node, _Code]) -> str:
    op = aten_op(node.target)
    if node.target is not operator.getitem and not (op and op.namespace in ("aten", "prims", "quantized_decomposed")):
        raise QnnPassesError(f"The region calls {node.target}, which a script cannot call without your model's code.")
    args, kwargs = map_arg((node.args, node.kwargs), names.__getitem__)
    if op is None:
        return f"{args[0]}[{args[1]}]"
    listed = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{'' if op.namespace == 'aten' else 'torch.ops.'}{op}({', '.join(listed)})"


def _random_like(data: Tensor) -> str:
    values, head = data.detach().double().nan_to_num(0, 3e38, -3e38), f"{list(data.shape)}, {data.dtype}"
    low, high = (float(extreme) for extreme in values.aminmax()) if data.numel() else (0.0, 0.0)
    if not data.is_floating_point():
        return f"uniform({head}, {low:.0f}, {high:.0f})"
    if low >= 0:
        return f"uniform({head}, {low:.2g}, {high:.2g})"
    return f"normal({head}, {values.mean():.2g}, {values.std(correction=0):.2g}, {max(low, high, key=abs):.2g})"
