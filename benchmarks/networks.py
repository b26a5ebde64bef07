"""Whole networks at their real widths, with random weights: cycles and compile time beside stock."""

import functools
import statistics
import time

import torch
import transformers
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from matplotlib.figure import Figure

from qnn_passes.cost.estimate import delegate_graphs, estimate_graphs
from qnn_passes.runtime.pte import Pte

from . import pages, routes, sweep
from .pretrained import quantized_by_stock

PRECISIONS = ("fp16", "16a8w")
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


def ours(name, precision):
    model, started = Network(*NETWORKS[name]), time.monotonic()
    lowered = routes.compiled(model, model.inputs, precision)
    seconds, found = time.monotonic() - started, lowered.estimate("QCS9100")
    return {"seconds": seconds, "cycles": found.cycles, "floor": found.floor_cycles, "uncosted": found.uncosted_ops}


def stock(name, precision):
    model, started = Network(*NETWORKS[name]), time.monotonic()
    module = quantized_by_stock(model, [model.inputs], precision)
    buffer = to_edge_transform_and_lower_to_qnn(module, model.inputs, routes.specs(precision)).to_executorch().buffer
    if Pte(buffer).cpu_kernels:
        return {"outcome": "cpu"}
    seconds, specs = time.monotonic() - started, routes.specs(precision, online_prepare=True)
    graphs = delegate_graphs(to_edge_transform_and_lower_to_qnn(module, model.inputs, specs))
    found = estimate_graphs(graphs, [], "QCS9100", precision == "fp16", 900)
    return {"seconds": seconds, "cycles": found.cycles, "uncosted": found.uncosted_ops}


def results_of(route):
    works = {f"{name}, {each}": functools.partial(route, name, each) for name in NETWORKS for each in PRECISIONS}
    return sweep.run(works, sweep.journal("networks", route.__name__), seconds=1800)


def millions(result):
    if "cycles" not in result:
        return "partly on the CPU" if result["outcome"] == "cpu" else "fails"
    return f"{result['cycles'] / 1e6:.2f}" + " or more" * bool(result["uncosted"])


def tables():
    theirs, own = results_of(stock), results_of(ours)
    both = [name for name in own if "cycles" in own[name] and "cycles" in theirs[name]]
    times = {name: own[name]["seconds"] / theirs[name]["seconds"] for name in both}
    costed = [name for name in both if not own[name]["uncosted"] and not theirs[name]["uncosted"]]
    ratios = {name: own[name]["cycles"] / theirs[name]["cycles"] for name in costed}
    columns = ratios, times
    rows = [
        [name, millions(theirs[name]), millions(each), f"{each.get('floor', 0) / 1e6:.2f}"]
        + [f"{column[name]:.2f}" if name in column else "" for column in columns]
        for name, each in own.items()
    ]
    rows.append(
        ["Geometric mean", "", "", "", *(f"{statistics.geometric_mean(each.values()):.2f}" for each in columns)]
    )
    chart(ratios)
    return {"networks": pages.table(["Network", "Stock", "qnn_passes", "Floor", "Ratio", "Compile time, ratio"], rows)}


def chart(ratios):
    figure = Figure(figsize=(7, 3.4), layout="constrained", facecolor="white")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2f6fc4"), fmt="%.2f", padding=3)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.set(xlabel="cycles over stock's, by the compiler's estimate for QCS9100", xlim=(0, 1.12))
    axes.invert_yaxis()
    pages.save_chart(figure, "networks.svg")
