"""Turns the text of a fault's reproducer into a model and its inputs."""

import ast

import torch
import torch.nn.functional as F
from torch import nn


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def randn(*shape):
    """Values that fp16 holds exactly."""
    return torch.randn(shape).half().float()


NAMES = {"torch": torch, "nn": nn, "F": F, "tensor": torch.tensor, "ramp": ramp, "randn": randn}


class Reproducer(nn.Module):
    """From text such as "x = randn(2, 4); nn.Linear(4, 3)(x) + randn(3)".

    The assignments make the inputs, and the last expression is the result. Each layer and each `randn`, `ramp` or
    `tensor` in it is made once, and stored.
    """

    def __init__(self, text):
        super().__init__()
        torch.manual_seed(0)
        *assignments, result = ast.parse(text).body
        given = {}
        exec(ast.unparse(assignments), dict(NAMES), given)
        self.inputs, self.layers = tuple(given.values()), nn.ModuleList()
        body = ast.unparse(_Store(self).visit(result))
        self.function = eval(f"lambda self, {', '.join(given)}: {body}", dict(NAMES))
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class _Store(ast.NodeTransformer):
    def __init__(self, model):
        self.model = model

    def visit_Call(self, node):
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
