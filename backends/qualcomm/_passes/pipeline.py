"""The rules as one step over a program or a module."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..errors import QnnPassesError
from .editor import Journal
from .engine import apply_rules
from .functional import functional_module, functional_program
from .internals import is_edge
from .program import copy_program, finish, lifted_constants
from .rule import Names, Rule, select
from .rules.activation import silu_in_16_bits
from .rules.pad import with_strategy


@dataclass
class Pipeline:
    """A choice of rules, and the journal of what they have done."""

    rules: list[Rule]
    journal: Journal = field(default_factory=Journal)

    @classmethod
    def choose(
        cls, rules: Names = None, skip: Names = None, strategy: str = "auto", extra_rules: Iterable[Rule] = ()
    ) -> "Pipeline":
        return cls(with_strategy(select(rules, skip, extra_rules), strategy))

    def for_8_bits(self) -> "Pipeline":
        """Without the rule that only 16-bit activations need."""
        return Pipeline([each for each in self.rules if each is not silu_in_16_bits], self.journal)

    def on_program(
        self, program: ExportedProgram, *, quantized: bool = False, keep_tidying: bool = True
    ) -> ExportedProgram:
        """A rewritten copy. Without `keep_tidying`, a program that needed nothing but tidying is copied as it is."""
        work = copy_program(program)
        if not self.rules:
            return work
        if any(is_edge(node.target) for node in work.graph.nodes):
            rules = [each for each in self.rules if each.family in ("pad", "user")]
        else:
            rules, work = self.rules, functional_program(work)
        editor = apply_rules(work.graph_module, rules, self.journal, lifted=lifted_constants(work), quantized=quantized)
        return finish(work) if editor.mended or keep_tidying else copy_program(program)

    def before_annotation(self, module: GraphModule) -> GraphModule:
        if self.rules:
            module = functional_module(module)
            apply_rules(module, self.rules, self.journal, quantized=True)
            module.recompile()
        return module


def rewrite(
    program: ExportedProgram,
    *,
    rules: Names = None,
    skip: Names = None,
    strategy: str = "auto",
    extra_rules: Iterable[Rule] = (),
    for_quantization: bool = False,
) -> ExportedProgram:
    """A new program that computes the same with operators that the HTP runs right. It shares the weights of `program`.

    `rules` and `skip` choose rules by name or family, and `extra_rules` adds your own. `strategy` is how pads are
    built: "auto", "index_select", "slice" or "aligned". Set `for_quantization` if you quantize the result.
    """
    if not isinstance(program, ExportedProgram):
        raise QnnPassesError(
            f"rewrite takes an ExportedProgram, not {type(program).__name__}. Call torch.export.export first."
        )
    pipeline = Pipeline.choose(rules, skip, strategy, extra_rules)
    return pipeline.on_program(program, quantized=for_quantization, keep_tidying=False)
