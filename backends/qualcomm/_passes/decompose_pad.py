"""The pad rules as an ExportPass of their own."""

from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from .engine.driver import apply_rules
from .engine.editor import Context
from .phases import select


class DecomposePad(ExportPass):
    """Rewrites the pads that the HTP lacks, in place and in the dialect of each node (ATen or edge).

        reflection_pad3d(x, [1, 1, 0, 0, 0, 0])  ->  cat([index_select(x, 4, [1]), x, index_select(x, 4, [W - 2])], 4)

    `strategy` is "index_select", "slice", "aligned" (slices that end on the HTP's tile borders) or "auto", which takes
    the cheapest for each node.
    """

    def __init__(self, strategy: str = "index_select") -> None:
        super().__init__()
        self._schedule = select("pad", strategy=strategy)

    def call(self, graph_module: GraphModule) -> PassResult:
        if modified := apply_rules(graph_module, self._schedule, Context(), folds=False):
            graph_module.recompile()
        return PassResult(graph_module, modified)
