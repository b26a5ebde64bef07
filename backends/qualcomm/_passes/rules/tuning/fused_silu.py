"""The SiLU that the compiler fuses into a convolution is free, and off by up to 0.02. Some layers can bear that."""

import contextlib
import itertools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ... import origin
from ...engine import Call, Editor, graph_rule
from ...exported_programs import run_watched
from ...ops import LAYERS, aten
from ..checks import calls_in_fp16

_BUDGET = 0.002  # of relative error, for all layers together: a tenth of the verdict's tolerance
_LARGE = 1 << 18  # values, whose SiLU takes some 30,000 cycles by itself
_MOST_TRIALS, _MOST_SAMPLES = 8, 2  # each trial runs the graph on each sample


def coarse_silu(x: Tensor) -> Tensor:
    """The fused kernel as the simulator computes it, but for rounding: its sigmoid is a line and a quartic."""
    size = x.abs().clamp(max=6.0)
    quartic = 0.4999 - size * (0.2767 - size * (0.046278 - size * (6.92e-4 + size * 2.83e-4)))
    return x.relu() - size * torch.maximum(quartic, 0.4999 - 0.2385 * size).clamp(min=0.0)


def _could_be_fused(silu: Call) -> bool:
    clamp = silu.producer(0, [aten.clamp.default])
    if clamp is None or clamp.symbolic or "activation_after_layer" not in origin.rules_of(clamp.node):
        return False
    return clamp.has_one_consumer and clamp.producer(0, [aten.conv2d.default]) is not None and clamp.x.numel() >= _LARGE


def _judged(editor: Editor) -> set[Node]:
    """The outputs and the last layers. A sigmoid, an `argmax` or a `cat` with larger values would hide their error."""
    before_a_layer = set[Node]()
    for node in reversed(editor.graph.nodes):
        if node.target in LAYERS or node in before_a_layer:
            before_a_layer.update(node.all_input_nodes)
    last_layers = {node for node in editor.graph.nodes if node.target in LAYERS} - before_a_layer
    return last_layers | set(editor.graph.output_node().all_input_nodes)


def _run(editor: Editor, judged: Container[Node], fused: Container[Node]) -> list[Tensor]:
    """The judged values on the first samples. None of them, if the model refuses a sample."""
    values, arguments_of = list[Tensor](), dict[Node, Tensor]()

    def see(node: Node, value: Any) -> Any:
        arguments_of.update({user: value for user in node.users if user in fused})
        value = coarse_silu(arguments_of.pop(node)) if node in fused else value
        if node in judged and isinstance(value, Tensor) and value.is_floating_point():
            values.append(value)
        return value

    with torch.no_grad(), torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
        for arguments in itertools.islice(editor.context.samples(), _MOST_SAMPLES):
            run_watched(editor.module, arguments, see)
        return values
    return []


def _is_near(values: list[Tensor], exact: list[Tensor]) -> bool:
    """Zeros show nothing of an error, and so are not near."""
    if [value.shape for value in values] != [result.shape for result in exact]:
        return False
    return all((got - want).norm() < _BUDGET * want.norm() for got, want in zip(values, exact, strict=True))


@graph_rule
def fuse_silu(editor: Editor) -> None:
    """The largest fp16 convolutions keep their SiLU fused, while the samples' results move by under 0.2 %.

    Before: silu(idle_clamp(conv2d(x)))
    After:  silu(conv2d(x))
    """
    candidates = filter(_could_be_fused, calls_in_fp16(editor, aten.silu.default))
    largest = sorted(candidates, key=lambda call: -call.out.numel())[:_MOST_TRIALS]
    if not largest or editor.context.training or not editor.context.hardware.fuses_activations:
        return
    judged, fused = _judged(editor), list[Node]()
    exact = _run(editor, judged, fused)
    for silu in largest:
        if exact and _is_near(_run(editor, judged, [*fused, silu.node]), exact):
            fused.append(silu.node)
    for node in fused:
        editor.fired("fuse_silu", node)
        [clamp] = node.all_input_nodes
        editor.replace(clamp, clamp.args[0])
