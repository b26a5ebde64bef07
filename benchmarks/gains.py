"""What each algorithm for 8 bits adds to those before it, on a folder of images. Writes docs/quantization.md.

python -m benchmarks.gains FOLDER
"""

import argparse
import functools
from pathlib import Path
from unittest import mock

import torch

import qnn_passes
from qnn_passes import pipeline
from qnn_passes.quantization.algorithms import NAMES
from qnn_passes.verification.metrics import named_loss

from . import pages, sweep
from .top1 import classifier, labelled, split, sweep_name

MODELS = ("MobileNetV3-Large", "EfficientNet-B0", "ViT-S")
STEPS = ("none", *NAMES)
IMAGES = 300  # at most


@torch.no_grad()
def measure(name, paths, algorithms):
    (model, read), (calibration, test) = classifier(name), split(paths)
    samples = list(read(calibration))
    with mock.patch.object(pipeline, "NAMES", algorithms):  # a user has no reason to leave one out
        lowered = qnn_passes.lower(model, samples[0], precision="8a8w", calibration=samples, verify=False, cache="")
    images = read(test[:: max(len(test) // IMAGES, 1)][:IMAGES])
    losses = [named_loss("kl", lowered.run(*image, target="reference")[0], model(*image)) for image in images]
    return {"outcome": "ok", "kl": sum(losses) / len(losses), "images": len(losses)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    labels = labelled(args.folder)
    works = {
        f"{name}, {step}": functools.partial(measure, name, list(labels), NAMES[:count])
        for name in MODELS
        for count, step in enumerate(STEPS)
    }
    results = sweep.run(works, sweep.journal(sweep_name("gains", labels), "ours"), args.jobs, seconds=3600)
    cells = {key: f"{result['kl']:.3f}" if "kl" in result else "fails" for key, result in results.items()}
    rows = [[name, *(cells[f"{name}, {step}"] for step in STEPS)] for name in MODELS]
    count = max(result.get("images", 0) for result in results.values())
    caption = f"The KL of the Q/DQ model from the float one, on {count} images. Each column adds an algorithm."
    pages.update("quantization.md", gains=f"{caption}\n\n" + pages.table(["Model", *map(str.capitalize, STEPS)], rows))


if __name__ == "__main__":
    main()
