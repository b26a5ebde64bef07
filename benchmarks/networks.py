"""Whole networks at their real widths, with random weights: cycles and compile time beside two peers."""

import functools
import statistics
import time

import torch
import transformers
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from matplotlib.figure import Figure

from qnn_passes.cost.estimate import delegate_graphs, estimate_graphs
from qnn_passes.runtime.pte import Pte

from . import catalogue, onnx_peer, pages, routes, sweep
from .pretrained import quantized_by_stock

ENCODER = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 2}
LLAMA = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 1000, "use_cache": False}
NETWORKS = {
    "ViT small": ("vit", (1, 3, 224, 224), ENCODER | {"num_attention_heads": 6}),
    "MiniLM": ("bert", (1, 128), ENCODER | {"num_attention_heads": 12, "vocab_size": 1000}),
    "Whisper tiny's encoder": ("whisper", (1, 80, 3000), {"encoder_layers": 2, "decoder_layers": 1}),
    "Llama, 128 tokens": ("llama", (1, 128), ENCODER | LLAMA),
    "wav2vec2 base": ("wav2vec2", (1, 16000), {"num_hidden_layers": 2}),
    "ConvNeXt tiny": ("convnext", (1, 3, 224, 224), {"depths": [1] * 4}),
    "SegFormer B0": ("segformer", (1, 3, 512, 512), {"depths": [1] * 4}),
}


class Network(torch.nn.Module):
    def __init__(self, family, shape, settings):
        super().__init__()
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings))
        self.model = model.encoder if model.config.is_encoder_decoder else model
        self.inputs = (torch.randint(1000, shape) if model.main_input_name == "input_ids" else torch.randn(shape),)
        self.eval()

    def forward(self, x):
        return self.model(x)[0]


# A table: what builds each network, and its precisions.
TABLES = {
    "catalogue": (catalogue.Classifier, catalogue.NETWORKS, ("fp16",)),
    "networks": (Network, NETWORKS, ("fp16", "16a8w")),
}


def figures(found):
    return {"cycles": found.cycles, "uncosted": found.uncosted_ops}


def ours(make, precision):
    model, started = make(), time.monotonic()
    lowered = routes.compiled(model, model.inputs, precision)
    seconds, found = time.monotonic() - started, lowered.estimate("QCS9100")
    return {"seconds": seconds, "floor": found.floor_cycles} | figures(found)


def stock(make, precision):
    model, started = make(), time.monotonic()
    module = quantized_by_stock(model, [model.inputs], precision)
    buffer = to_edge_transform_and_lower_to_qnn(module, model.inputs, routes.specs(precision)).to_executorch().buffer
    if Pte(buffer).cpu_kernels:
        return {"outcome": "cpu"}
    seconds, specs = time.monotonic() - started, routes.specs(precision, online_prepare=True)
    graphs = delegate_graphs(to_edge_transform_and_lower_to_qnn(module, model.inputs, specs))
    return {"seconds": seconds} | figures(estimate_graphs(graphs, [], "QCS9100", precision == "fp16", 900))


def onnx_runtime(make, precision):
    model = make()
    found = onnx_peer.estimate(model, *model.inputs, precision)
    return figures(found) if found else {"outcome": "cpu"}


def results_of(table, route):
    build, networks, precisions = TABLES[table]
    works = {
        f"{name}, {precision}": functools.partial(route, functools.partial(build, *arguments), precision)
        for name, arguments in networks.items()
        for precision in precisions
    }
    journal = sweep.journal(f"{table}-{route.__name__}", "qnn_passes" if route is ours else "stock")
    return sweep.run(works, journal, seconds=900)


def millions(result):
    if "cycles" not in result:
        return {"cpu": "partly on the CPU", "timeout": "over 15 minutes"}.get(result["outcome"], "fails")
    return f"{result['cycles'] / 1e6:.2f}" + " or more" * bool(result["uncosted"])


def ratios(ours, theirs, key):
    """Cycles compare only where the compiler has a cost for every operator."""
    pairs = {name: (result, theirs[name]) for name, result in ours.items() if key in result and key in theirs[name]}
    return {
        name: first[key] / second[key]
        for name, (first, second) in pairs.items()
        if key != "cycles" or not (first["uncosted"] or second["uncosted"])
    }


def tables(table):
    by_stock, by_onnx, by_us = (results_of(table, route) for route in (stock, onnx_runtime, ours))
    columns = ratios(by_us, by_stock, "cycles"), ratios(by_us, by_onnx, "cycles"), ratios(by_us, by_stock, "seconds")
    rows = [
        [name, *map(millions, (by_stock[name], by_onnx[name], result)), f"{result.get('floor', 0) / 1e6:.2f}"]
        + [f"{column[name]:.2f}" if name in column else "" for column in columns]
        for name, result in by_us.items()
    ]
    means = [f"{statistics.geometric_mean(column.values()):.2f}" for column in columns]
    if table == "catalogue":
        chart(columns[0])
    head = ["Network", "Stock", "ONNX Runtime", "qnn_passes", "Floor", "Over stock", "Over ONNX Runtime"]
    return {table: pages.table([*head, "Compile time over stock"], [*rows, ["Geometric mean", *[""] * 4, *means]])}


def chart(bars):
    figure = Figure(figsize=(7, 4), layout="constrained", facecolor="white")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color="#2f6fc4"), fmt="%.2f", padding=3)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.set(
        xlabel="cycles over stock's, by the compiler's estimate for QCS9100", xlim=(0, 1.12 * max(1, *bars.values()))
    )
    axes.invert_yaxis()
    pages.save_chart(figure, "networks.svg")
