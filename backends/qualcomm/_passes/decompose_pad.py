"""The pad rules as an ExportPass of their own."""

from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from .engine.driver import apply_rules
from .engine.editor import Context
from .phases import select


class DecomposePad(ExportPass):
    """A pass that rewrites the pads that the HTP lacks, in place and in the dialect of each node (ATen or edge).

    Before: reflection_pad3d(x, [1, 1, 0, 0, 0, 0])
    After:  cat([index_select(x, 4, [1]), x, index_select(x, 4, [W - 2])], 4)

    Args:
        strategy: "index_select", "slice", "aligned" (slices that end where the HTP's tiles do), or "auto", which takes
            the cheapest for each node.
    """

    def __init__(self, strategy: str = "index_select") -> None:
        super().__init__()
        self._schedule = select("pad", strategy=strategy)

    def call(self, graph_module: GraphModule) -> PassResult:
        """Rewrites the module in place, and says whether it changed.

        Args:
            graph_module: A graph in ATen or edge dialect.
        """
        if modified := apply_rules(graph_module, self._schedule, Context(), folds=False):
            graph_module.recompile()
        return PassResult(graph_module, modified)
