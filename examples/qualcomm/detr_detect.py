"""Finds the objects in a photograph with DETR and its own post-processing, on the HTP and in PyTorch.

It downloads facebook/detr-resnet-50 from huggingface.co, and runs on Qualcomm's simulator.
"""

import sys

import torch
from PIL import Image
from skimage import data
from transformers import AutoImageProcessor, DetrForObjectDetection

import qnn_passes

NAME, SIDE = "facebook/detr-resnet-50", 384


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.processor = (
            DetrForObjectDetection.from_pretrained(NAME),
            AutoImageProcessor.from_pretrained(NAME),
        )

    def forward(self, pixel_values):
        return self.processor.post_process_object_detection(self.model(pixel_values), 0.7, [(SIDE, SIDE)])[0]


def make_model(photograph=None):
    detector = Detector().eval()
    image = Image.open(photograph) if photograph else Image.fromarray(data.coffee())
    inputs = detector.processor(image.convert("RGB"), size={"height": SIDE, "width": SIDE}, return_tensors="pt")
    return detector, (inputs["pixel_values"],)


if __name__ == "__main__":
    detector, inputs = make_model(*sys.argv[1:2])
    lowered = qnn_passes.lower(detector, inputs, metric="boxes")
    print(lowered.report, lowered.verdict, sep="\n\n")
    with torch.no_grad():
        results = {"HTP": lowered(*inputs), "PyTorch": detector(*inputs)}
    for place, found in results.items():
        print(f"\n{place}")
        for score, label, box in zip(found["scores"], found["labels"], found["boxes"], strict=True):
            print(f"  {score:.3f}  {detector.model.config.id2label[int(label)]:<14}{box.round().int().tolist()}")
