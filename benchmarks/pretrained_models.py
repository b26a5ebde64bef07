"""Pretrained models at their real size, with real text, photographs and speech.

The text is from Python's reference manual, the photographs are scikit-image's, and the speech is LibriVox's, from
Debian's pocketsphinx-testdata. The last samples of each are for the test.
"""

import re
import wave
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage
import torch
import transformers
from PIL import Image

PHOTOGRAPHS = (
    "astronaut.png rocket.jpg motorcycle_left.png ihc.png camera.png retina.jpg chelsea.png coffee.png".split()
)
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")


@dataclass
class Task:
    model: torch.nn.Module
    samples: list
    tested: int
    metric: str


class Reading(torch.nn.Module):
    """A model of transformers with one output."""

    def __init__(self, kind, name, read):
        super().__init__()
        self.model, self.read = getattr(transformers, kind).from_pretrained(name).float(), read
        self.eval()

    def forward(self, *inputs):
        mask = {"attention_mask": inputs[1]} if len(inputs) > 1 else {}
        return self.read(self.model(inputs[0], **mask), *inputs[1:])


def mean_of_tokens(outputs, mask):
    return (outputs[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def logits(outputs, *_):
    return outputs.logits


def texts(name, batch, length, shortest):
    manual = " ".join(" ".join(topics[key].split()) for key in sorted(topics))
    found = [
        sentence
        for sentence in dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,]+\.", manual))
        if len(sentence) >= shortest
    ]
    tokenizer, lines = (
        transformers.AutoTokenizer.from_pretrained(name),
        found[:: len(found) // (20 * batch)][: 20 * batch],
    )
    padding = "max_length" if tokenizer.pad_token else False
    encoded = tokenizer(lines, padding=padding, max_length=length, truncation=True, return_tensors="pt")
    return list(zip(encoded.input_ids.split(batch), encoded.attention_mask.split(batch), strict=True))


def photographs(side=224):
    """Each whole, and its middle."""
    found = []
    for name in PHOTOGRAPHS:
        image = Image.open(Path(skimage.__file__).parent / "data" / name).convert("RGB")
        for share in (0, 0.2):
            box = [size * fraction for fraction in (share, 1 - share) for size in image.size]
            x = torch.tensor(np.array(image.resize((side, side), box=box))) / 255
            x = (x - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
            found.append((x.permute(2, 0, 1)[None].contiguous(),))
    return found


def clips(length=24000):
    if not SPEECH.is_dir():
        raise FileNotFoundError(f"{SPEECH} is missing: install Debian's pocketsphinx-testdata.")
    found = []
    for path in sorted(SPEECH.glob("*.wav")):
        with wave.open(str(path)) as file:
            x = torch.tensor(np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768).float()
        found += [((window - window.mean())[None] / window.std(),) for window in x.unfold(0, length, length)]
    return found


def spectrograms(name):
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    sounds = (0.1 * clip[0].numpy() for (clip,) in clips(40000))
    return [(features(sound, sampling_rate=16000, return_tensors="pt").input_features,) for sound in sounds]


def embedder(kind, name):
    return Task(Reading(kind, name, mean_of_tokens), texts(name, 2, 32, 20), 4, "cosine")


TASKS = {
    "wav2vec2 base": lambda: Task(Reading("AutoModelForCTC", "facebook/wav2vec2-base-960h", logits), clips(), 1, "kl"),
    "DINOv2 small": lambda: Task(
        Reading("AutoModel", "facebook/dinov2-small", lambda outputs: outputs.pooler_output), photographs(), 2, "cosine"
    ),
    "DistilGPT2": lambda: Task(
        Reading("AutoModelForCausalLM", "distilbert/distilgpt2", logits),
        texts("distilbert/distilgpt2", 1, 20, 130),
        4,
        "kl",
    ),
    "ResNet-50": lambda: Task(
        Reading("AutoModelForImageClassification", "microsoft/resnet-50", logits), photographs(), 3, "kl"
    ),
    "Flan-T5 small's encoder": lambda: embedder("T5EncoderModel", "google/flan-t5-small"),
    "MiniLM-L6": lambda: embedder("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
}
