"""The networks whose cycles are measured, on the simulator. With trained weights where published."""

import functools

import timm
import torch

import qnn_passes

from . import catalogue, networks, pages, sweep
from .pretrained_models import Reading, clips, logits, photographs, spectrograms, texts

JUDGED = 2  # samples, which calibration does not see
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def trained_classifier(name):
    model = catalogue.Classifier(functools.partial(timm.create_model, name, pretrained=True), 224, is_trained=True)
    return model, pictures(model, 224)


def untrained_classifier(build, side):
    """Its batch norms have the statistics of the photographs that calibrate it."""
    samples = pictures(model := catalogue.Classifier(build, side), side)
    model.make_ordinary(torch.cat([x for (x,) in samples[:-JUDGED]]))
    return model.eval(), samples


def pictures(model, side):
    return [((x * model.deviation + model.mean).permute(0, 2, 3, 1).contiguous(),) for (x,) in photographs(side)]


def segformer():
    return networks.Network(*networks.NETWORKS["SegFormer B0"]), photographs(512)


def hidden(outputs, *_):
    return outputs[0]


def whisper_encoder(layers):
    model = Reading("AutoModel", "openai/whisper-tiny", hidden)
    model.model = model.model.encoder
    del model.model.layers[layers:]
    return model, spectrograms("openai/whisper-tiny")


def trained(name):
    return "trained", functools.partial(trained_classifier, name)


def random(name):
    return "random", functools.partial(untrained_classifier, *catalogue.NETWORKS[name])


BOTH, ALL = ("fp16", "16a8w"), ("fp16", "16a8w", "8a8w")
# name: (its weights, what gives the model and samples), precisions
CASES = {
    "Whisper tiny's encoder": (("trained", lambda: whisper_encoder(4)), BOTH),
    "Its first two layers": (("trained", lambda: whisper_encoder(2)), ("16a8w",)),
    "SmolLM2, 32 tokens": (
        ("trained", lambda: (Reading("AutoModel", LLAMA, hidden), texts(LLAMA, 1, 32, 130))),
        BOTH,
    ),
    "wav2vec2 base": (
        ("trained", lambda: (Reading("AutoModelForCTC", "facebook/wav2vec2-base-960h", logits), clips(16000))),
        BOTH,
    ),
    "Swin-T": (trained("swin_tiny_patch4_window7_224.ms_in1k"), BOTH),
    "ConvNeXt-T": (trained("convnext_tiny.fb_in1k"), BOTH),
    "ViT-S": (trained("vit_small_patch16_224.augreg_in21k_ft_in1k"), BOTH),
    "SegFormer B0": (("random", segformer), BOTH),
    "MobileViT-S": (random("MobileViT-S"), ("fp16",)),
    "MiniLM": (("trained", lambda: (Reading("AutoModel", MINILM, hidden), texts(MINILM, 1, 128, 130))), BOTH),
    "EfficientNet-B0": (trained("efficientnet_b0.ra_in1k"), BOTH),
    "MobileNetV3-Large": (trained("mobilenetv3_large_100.ra_in1k"), ALL),
    "ResNet-18": (trained("resnet18.a1_in1k"), ALL),
    "GoogLeNet": (random("GoogLeNet"), ALL),
    "ShuffleNetV2 x0.5": (random("ShuffleNetV2 x0.5"), ALL),
}


@torch.no_grad()
def judge(make, precision):
    model, samples = make()
    seen, unseen = samples[:-JUDGED], samples[-JUDGED:]
    lowered = qnn_passes.lower(model, seen[0], precision=precision, calibration=seen, verify=False, cache="")
    verdict = lowered.verify(samples=unseen, locate_fault=False)
    outcome = "ok" if verdict.ok else "quantization" if verdict.blames_quantization else "wrong"
    (output,) = verdict.outputs
    figures = {"sqnr": output.sqnr_db, "htp": output.htp_error, "why": output.problem or verdict.decided_by}
    if not verdict.ok:
        repaired = qnn_passes.lower(model, seen[0], precision=precision, calibration=seen, cache="")
        again, cycles = repaired.verify(samples=unseen, locate_fault=False), repaired.estimate("QCS9100").cycles
        figures["repaired"] = again.ok and (again.outputs[0].sqnr_db, cycles / lowered.estimate("QCS9100").cycles)
    return figures | {"outcome": outcome if lowered.report.fully_delegated else "cpu"}


def cell(result):
    if "sqnr" not in result:
        return "fails" if result else ""
    words = {"ok": "{}", "quantization": "{}, too coarse", "wrong": "**wrong: {}**", "cpu": "{}, partly on the CPU"}
    repaired = (
        "; repaired: {:.0f}, at {:.2f} of the cycles".format(*result["repaired"]) if result.get("repaired") else ""
    )
    return words[result["outcome"]].format(f"{result['sqnr']:.0f}") + repaired


def tables():
    works = {
        f"{name}, {precision}": functools.partial(judge, make, precision)
        for name, ((_, make), precisions) in CASES.items()
        for precision in precisions
    }
    results = sweep.run(works, sweep.journal("verdicts", "qnn_passes"), seconds=1800)
    rows = [
        [name, weights, *(cell(results.get(f"{name}, {precision}", {})) for precision in ALL)]
        for name, ((weights, _), _) in CASES.items()
    ]
    return {"verdicts": pages.table(["Network", "Weights", *ALL], rows)}
