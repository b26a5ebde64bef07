"""The compiler's cycle estimate for a case, through stock or through our rules."""

import torch

from qnn_passes.cost.estimate import delegate_graphs, estimate_graphs

from . import routes
from .outcome import instantiate


def cycles(make, route, precision, chips=("QCS9100",), **choice):
    """The outcome is ok, cpu, or uncosted where the compiler has no figure for some operator."""
    module, inputs = instantiate(make)
    program = torch.export.export(module, inputs)
    if route == "stock":
        edge = routes.stock_edge(program, inputs, precision, online_prepare=True)
    else:
        edge = routes.our_edge(program, inputs, precision, choice, online_prepare=True)
    calls = [node.target.__name__ for node in edge.exported_program().graph.nodes if node.op == "call_function"]
    if [name for name in calls if name != "getitem"] != ["executorch_call_delegate"]:
        return {"outcome": "cpu"}
    graphs = delegate_graphs(edge)
    figures = [estimate_graphs(graphs, [], chip, precision == "fp16", 600) for chip in chips]
    outcome = "uncosted" if any(estimate.uncosted_ops for estimate in figures) else "ok"
    return {"outcome": outcome, "transposes": figures[0].transposes} | {
        estimate.soc: estimate.cycles for estimate in figures
    }
