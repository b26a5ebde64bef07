"""Top-1 accuracy of timm's classifiers on a folder of labelled images, beside stock. Writes docs/quantization.md.

    python -m benchmarks.top1 FOLDER [--only REGEX]

An image's class is the number that its name starts with (`207_dog.jpg`), or else the place of its folder among the
sorted subfolders, as in ImageNet's validation set.
"""

import argparse
import functools
import re
import time
import zlib
from pathlib import Path

import timm
import torch
from PIL import Image

import qnn_passes
from qnn_passes.verification.metrics import named_loss

from . import pages, sweep
from .pretrained import quantized_by_stock

MODELS = {
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "ViT-S": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "MobileNetV3-Large": "mobilenetv3_large_100.ra_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "ResNet-18": "resnet18.a1_in1k",
}
CALIBRATION, SIMULATED = 64, 8  # images


def labelled(folder):
    paths = sorted(file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < 2 * CALIBRATION:
        raise SystemExit(f"{folder} has {len(paths)} images. Name a folder with {2 * CALIBRATION} or more.")
    if len(folders := sorted({path.parent for path in paths})) > 1:
        return {path: folders.index(path.parent) for path in paths}
    if unnamed := [path.name for path in paths if not re.match("[0-9]", path.name)]:
        raise SystemExit(f"{unnamed[0]} has no class. Start each name with its number, or give each class a folder.")
    return {path: int(re.match("[0-9]+", path.name)[0]) for path in paths}


def split(paths):
    """Calibration, spread over the classes, and the test."""
    step = len(paths) // CALIBRATION
    calibration = paths[step // 2 :: step][:CALIBRATION]
    return calibration, sorted(set(paths) - set(calibration))


def ours(model, calibration, first, precision):
    """What gives the scores on the CPU, and more figures. `first` go through the simulator too."""
    goal, started = (
        {"metric": "top1", "tolerance": 0.05} if precision == "auto" else {"verify": False},
        time.monotonic(),
    )
    lowered = qnn_passes.lower(model, calibration[0], precision=precision, calibration=calibration, cache="", **goal)
    figures = {"seconds": round(time.monotonic() - started), "precisions": lowered.report.precisions}
    reference, want = lowered.session(target="reference"), torch.cat([model(*sample) for sample in first])
    with lowered.session() as simulator:
        for name, session in (("simulator", simulator), ("reference", reference)):
            figures[name] = named_loss("kl", torch.cat([session.run(*sample)[0] for sample in first]), want)
    return lambda x: reference.run(x)[0], figures | {"cycles": lowered.estimate("QCS9100").cycles}


def stock(model, calibration, _first, precision):
    return quantized_by_stock(model, calibration, precision), {}


def in_floats(model, *_):
    return model, {}


COLUMNS = {"floats": (in_floats, ""), "stock": (stock, "8a8w"), "8a8w": (ours, "8a8w")}


def classifier(name):
    """The model, and what reads images as its samples."""
    model = timm.create_model(MODELS[name], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 0.875})

    def read(paths):
        return ((transform(Image.open(path).convert("RGB"))[None],) for path in paths)

    return model, read


def sweep_name(name, labels):
    """A journal resumes only for the same images."""
    return f"{name}-{zlib.crc32(repr(labels).encode()):x}"


@torch.no_grad()
def measure(name, labels, route, precision):
    (model, read), (calibration, test) = classifier(name), split(list(labels))
    scores, figures = route(model, list(read(calibration)), list(read(test[:SIMULATED])), precision)
    right = sum(int(scores(*x).argmax()) == labels[path] for path, x in zip(test, read(test), strict=True))
    return figures | {"outcome": "ok", "top1": 100 * right / len(test)}


def table(results, count):
    def row(name):
        floats, by_stock, by_us = (results[f"{name}, {column}"] for column in COLUMNS)
        top1 = [f"{result['top1']:.1f}" if "top1" in result else "fails" for result in (floats, by_stock, by_us)]
        if "top1" not in by_us:
            return [name, *top1, *[""] * 4]
        losses = f"{by_us['simulator']:.3f}, {by_us['reference']:.3f}"
        wide = f"{by_us['precisions'].get('16a8w', 0)} of {sum(by_us['precisions'].values())}"
        return [name, *top1, wide, f"{by_us['cycles'] / 1e6:.2f}", losses, by_us["seconds"]]

    head = [
        "Model",
        "Floats",
        "Stock, 8a8w",
        "qnn_passes, 8a8w",
        "Operators in 16 bits",
        "M cycles",
        "KL: simulator, reference",
        "Seconds",
    ]
    return f"Top-1 in percent, on {count} images.\n\n" + pages.table(head, list(map(row, MODELS)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help='a pattern for names such as "ViT-S, 8a8w"')
    args = parser.parse_args()
    labels, results = labelled(args.folder), {}
    for label, columns in (("ours", ["8a8w"]), ("stock", ["stock", "floats"])):
        works = {
            f"{name}, {column}": functools.partial(measure, name, labels, *COLUMNS[column])
            for name in MODELS
            for column in columns
        }
        works = {key: work for key, work in works.items() if re.search(args.only, key)}
        results |= sweep.run(works, sweep.journal(sweep_name("top1", labels), label), seconds=3600)
    if not args.only:
        pages.update("quantization.md", top1=table(results, len(labels) - CALIBRATION))


if __name__ == "__main__":
    main()
