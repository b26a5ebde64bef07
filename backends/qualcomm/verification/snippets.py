"""Turns the text of a fault's reproducer into a model and its inputs. Only the package's own texts come here."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._passes.internals import tree_leaves


def ramp(*shape: int) -> Tensor:
    """Returns 0, 1, 2 and so on in that shape."""
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def randn(*shape: int) -> Tensor:
    """Returns normal values that fp16 holds exactly."""
    return torch.randn(shape).half().float()


NAMES = {"torch": torch, "nn": nn, "F": F, "tensor": torch.tensor, "ramp": ramp, "randn": randn}


class Reproducer(nn.Module):
    """A model from text such as "x = randn(2, 4); nn.Linear(4, 3)(x) + randn(3)".

    The assignments make the inputs, and the last expression is the result. Each layer and each `randn`, `ramp` or
    `tensor` in it is made once, and stored.
    """

    def __init__(self, text: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        *assignments, result = ast.parse(text).body
        given: dict[str, Any] = {}
        exec(ast.unparse(ast.Module(assignments, [])), dict(NAMES), given)
        self.inputs, self.layers = tuple(given.values()), nn.ModuleList()
        body = ast.unparse(_Store(self).visit(result))
        self.function = eval(f"lambda self, {', '.join(given)}: {body}", dict(NAMES))
        self.eval()

    def forward(self, *inputs: Any) -> Any:
        """Evaluates the last expression."""
        return self.function(self, *inputs)


class _Store(ast.NodeTransformer):
    def __init__(self, model: Reproducer) -> None:
        self.model = model

    def visit_Call(self, node: ast.Call) -> Any:
        called = ast.unparse(node.func)
        if isinstance(node.func, ast.Attribute) and called == f"nn.{node.func.attr}":
            self.model.layers.append(eval(ast.unparse(node), dict(NAMES)))
            name = f"layers[{len(self.model.layers) - 1}]"
        elif called in ("randn", "ramp", "tensor"):
            name = f"stored{len(list(self.model.buffers()))}"
            self.model.register_buffer(name, eval(ast.unparse(node), dict(NAMES)))
        else:
            return self.generic_visit(node)
        return ast.parse(f"self.{name}", mode="eval").body


class Reproducers(nn.Module):
    """Several reproducers side by side in one model, which needs only one lowering."""

    def __init__(self, texts: Iterable[str]) -> None:
        super().__init__()
        parts: Any = nn.ModuleList(map(Reproducer, texts))
        self.parts = parts
        self.inputs = tuple(value for part in parts for value in part.inputs)
        self.owners = [index for index, part in enumerate(parts) for _ in tree_leaves(part(*part.inputs))]
        self.eval()

    def forward(self, *inputs: Any) -> list[Any]:
        """Gives each part its inputs, and returns all results as a flat list."""
        supply = iter(inputs)
        return tree_leaves([part(*(next(supply) for _ in part.inputs)) for part in self.parts])


def error_of(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest error over the largest expected value. Integers must be equal."""
    if [(o.shape, o.dtype) for o in outputs] != [(e.shape, e.dtype) for e in expected]:
        return float("inf")
    worst = 0.0
    for got, want in zip(outputs, expected, strict=True):
        if not want.is_floating_point():
            worst = max(worst, 0.0 if torch.equal(got.long(), want.long()) else float("inf"))
        elif (finite := want.abs() < 65504).any():
            gap = (got.double() - want.double())[finite].abs().nan_to_num(float("inf"))
            worst = max(worst, float(gap.max()) / max(float(want[finite].abs().max()), 1e-3))
    return worst
