"""Time and peak memory of a lowering, and of our passes alone."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from executorch.backends.qualcomm._passes import DecomposePad as StockDecomposePad
from torch import nn

import qnn_passes

from .outcome import instantiate
from .routes import ROUTES

CLASSIFIERS = "resnet18", "mobilenetv2_100", "efficientnet_b0", "vit_small_patch16_224"
# Sums the proportional set size of a process and its children, so that pages shared after a fork count once.
# A reading of gigabytes is slow, so the pause grows with it.
WATCHER = """
import contextlib, os, select, sys, time, psutil
root, peak, pause = psutil.Process(int(sys.argv[1])), 0, 0
print(flush=True)
while not select.select([sys.stdin], [], [], max(pause, 0.1))[0]:
    started = time.process_time()
    with contextlib.suppress(psutil.Error):
        family = [each for each in [root, *root.children(recursive=True)] if each.pid != os.getpid()]
        peak = max(peak, sum(each.memory_full_info().pss for each in family))
    pause = 10 * (time.process_time() - started)
print(peak)
"""


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def lowering_time(make, route):
    module, inputs = instantiate(make)
    program = torch.export.export(module, inputs)
    result = {"nodes": len(program.graph.nodes), "lowering": seconds(ROUTES[route], program, inputs, "fp16")}
    return result if route == "stock" else result | {"passes": seconds(qnn_passes.rewrite, program)}


def with_peak(work):
    """Its result, and the most bytes that this process and its children held meanwhile."""
    with subprocess.Popen(
        [sys.executable, "-c", WATCHER, str(os.getpid())], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as watcher:
        watcher.stdout.readline()
        return work(), int(watcher.communicate()[0])


def peak_memory(make, route):
    module, inputs = instantiate(make)
    program = torch.export.export(module, inputs)
    return {"peak": with_peak(lambda: ROUTES[route](program, inputs, "fp16"))[1]}


def deep(nodes):
    """Blocks of pad, convolution, norm and activation: eight nodes each, with their weights."""
    layers = [
        layer
        for _ in range(nodes // 8)
        for layer in (nn.ReflectionPad3d(1), nn.Conv3d(4, 4, 3), nn.GroupNorm(2, 4), nn.Tanh())
    ]
    return nn.Sequential(*layers).eval(), (torch.randn(1, 4, 4, 8, 8),)


def heavy():
    """200 MB of weights."""
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(2048, 2048), nn.GELU()))).eval(), (
        torch.randn(8, 2048),
    )


def pass_time(nodes):
    return {"passes": seconds(qnn_passes.rewrite, torch.export.export(*deep(nodes)))}


def hundred_pads(route):
    class Pads(nn.Module):
        def forward(self, x):
            return [nn.functional.pad(x + index, [1] * 6, "reflect") for index in range(100)]

    module = torch.export.export(Pads(), (torch.randn(1, 4, 4, 8, 8),)).graph_module
    return {"passes": seconds(StockDecomposePad() if route == "stock" else qnn_passes.DecomposePad(), module)}


def reference_and_cache(name):
    """The median time of a call in floats and on the reference target, and of two lowerings with one cache."""
    import timm

    model, (x, *samples) = timm.create_model(name).eval(), torch.randn(5, 1, 3, 224, 224)
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        lower = functools.partial(
            qnn_passes.lower, model, x, precision="8a8w", calibration=samples, verify=False, cache=cache
        )
        result = {"first": seconds(lower), "second": seconds(lower)}
        for key, call in (("float", model), ("reference", functools.partial(lower().run, target="reference"))):
            result[key] = 1000 * statistics.median(seconds(call, x) for _ in range(21))
    return result
