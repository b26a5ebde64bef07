"""The pad rules as an ExportPass of their own."""

from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from .editor import Journal
from .engine import apply_rules
from .rule import select
from .rules.pad import with_strategy


class DecomposePad(ExportPass):
    """Rewrites the pads that the HTP lacks, in place and in the dialect of each node (ATen or edge).

        reflection_pad3d(x, [1, 1, 0, 0, 0, 0])  ->  cat([index_select(x, 4, [1]), x, index_select(x, 4, [W - 2])], 4)

    `strategy` is "index_select", "slice", "aligned" (slices that end on the HTP's tile borders) or "auto", which takes
    the cheapest for each node.
    """

    def __init__(self, strategy: str = "index_select") -> None:
        super().__init__()
        self._rules = with_strategy(select("pad"), strategy)

    def call(self, graph_module: GraphModule) -> PassResult:
        editor = apply_rules(graph_module, self._rules, Journal(), folds=False)
        if editor.modified:
            graph_module.recompile()
        return PassResult(graph_module, editor.modified)
