"""Loads a model of transformers, timm or sentence-transformers, with its processor and the metric of its task.

No code from the model's repository or folder runs.
"""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..capture.private_copy import with_forward
from ..errors import QnnPassesError, first_line
from ..support.host import quietly
from .processors import Images, Processor, Recordings, Texts

NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False}
# By the end of the model's class name. Any other task has the default checks.
_METRICS = {
    "TokenClassification": "kl",
    "Classification": "top1",
    "ClassificationWithTeacher": "top1",
    "SemanticSegmentation": "masks",
    "ObjectDetection": "boxes",
    **dict.fromkeys(("CTC", "LM", "LMHeadModel", "QuestionAnswering"), "kl"),
    "Model": "cosine",
}
_NO_CHOICE = "regression", "multi_label_classification"


@dataclass(frozen=True)
class Pretrained:
    """A loaded model. It takes what `processor` gives by keyword, and returns the task's tensors."""

    model: torch.nn.Module
    processor: Processor
    metric: str | None


def location(name: str | os.PathLike[str]) -> str:
    """Returns a folder's path or a model's name, as the libraries take it."""
    return str(folder) if (folder := Path(name).expanduser()).is_dir() else str(name).strip()


def load(name: str | os.PathLike[str]) -> Pretrained:
    """Loads a model by its name on Hugging Face, or from a folder."""
    place = location(name)
    try:
        with quietly():
            config = transformers.AutoConfig.from_pretrained(place, **NO_REMOTE_CODE)
            if config.model_type == "timm_wrapper":
                return _of_timm(place)
            is_headless = "For" not in (config.architectures or [""])[0] or config.architectures[0].endswith("LM")
            embeds = is_headless and transformers.utils.has_file(place, "modules.json")
            return _of_sentence_transformers(place) if embeds else _of_transformers(place, config)
    except QnnPassesError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            way_out = "Load it yourself, and give the module to qnn_passes.lower, or as file.py:function."
            raise QnnPassesError(f"{name} needs code of its own, which is never run here. {way_out}") from None
        raise QnnPassesError(
            f"Cannot load {name} as a model of transformers, timm or sentence-transformers ({first_line(error)}). "
            "Give its name on Hugging Face, or the folder with its config.json."
        ) from None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise QnnPassesError(f"This model needs {name}: pip install 'executorch-qnn-passes[transformers]'.") from None


def _calling(model: torch.nn.Module, call: Callable[..., Any]) -> torch.nn.Module:
    """Returns a copy whose `forward` is `call`, which gets the original and the inputs. Its modules keep
    their paths.
    """
    return with_forward(model.eval(), lambda self, **inputs: call(type(model).forward.__get__(self), inputs))


def _of_timm(place: str) -> Pretrained:
    timm = _library("timm")
    model = timm.create_model(f"{'local-dir' if Path(place).is_dir() else 'hf-hub'}:{place}", pretrained=True)
    settings = timm.data.resolve_data_config(model=model)
    channels = settings["input_size"][0]

    def transform(image: Any, height: int, width: int) -> Tensor:
        steps = timm.data.create_transform(**settings | {"input_size": (channels, height, width)})
        return steps(image.convert("L") if channels == 1 else image)

    processor, metric = Images([1, *settings["input_size"]], transform), "top1" if model.num_classes else "cosine"
    model = _calling(model, lambda forward, inputs: forward(inputs["pixel_values"]))
    return Pretrained(model, processor, metric)


def _of_sentence_transformers(place: str) -> Pretrained:
    model = _library("sentence_transformers").SentenceTransformer(place, device="cpu", **NO_REMOTE_CODE).float()
    prompt = model.prompts.get(model.default_prompt_name) or None

    def features(line: str, **options: Any) -> dict[str, Any]:
        return model.preprocess([line], prompt, processing_kwargs={"text": options})

    def encode(line: str, length: int) -> dict[str, Tensor]:
        padded = features(line, padding="max_length", max_length=length, truncation=True)
        return {name: value for name, value in padded.items() if name not in fixed}

    fixed = {name: value for name, value in features("").items() if not isinstance(value, Tensor)}
    texts = Texts(model.max_seq_length, encode, lambda line: features(line, truncation=False)["input_ids"].numel())
    return Pretrained(
        _calling(model, lambda forward, inputs: forward(inputs | fixed)["sentence_embedding"]), texts, "cosine"
    )


def _of_transformers(place: str, config: Any) -> Pretrained:
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    loader: Any = kind if is_model else transformers.AutoModel
    model, found = loader.from_pretrained(place, dtype=torch.float32, output_loading_info=True, **NO_REMOTE_CODE)
    task = type(model).__name__
    if missing := [key for key in found["missing_keys"] if not key.endswith("masked_spec_embed")]:  # only for training
        raise QnnPassesError(f"{place} lacks weights of {task}, such as {missing[0]}, which would be random.")
    if config.is_encoder_decoder and model.can_generate():
        way_out = "Use `qnn-passes generate`, or lower_for_generation."
        raise QnnPassesError(f"{place} has an encoder and a decoder, and so is more than one call. {way_out}")
    model.config.use_cache, is_bgr = False, False
    if model.main_input_name == "input_ids":
        processor: Processor = _texts(place, model)
    elif model.main_input_name == "pixel_values":
        processor, is_bgr = _images(place)
    else:
        processor = Recordings(transformers.AutoFeatureExtractor.from_pretrained(place, **NO_REMOTE_CODE))

    def call(forward: Any, inputs: dict[str, Tensor]) -> Any:
        result = forward(**{"pixel_values": inputs["pixel_values"].flip(1)} if is_bgr else inputs, return_dict=True)
        return _detections(result, config.num_labels) if task.endswith("ObjectDetection") else _answers(result)

    metric = next((metric for ending, metric in _METRICS.items() if task.endswith(ending)), None)
    has_one_score = task.endswith("Classification") and (config.num_labels == 1 or config.problem_type in _NO_CHOICE)
    return Pretrained(_calling(model, call), processor, None if has_one_score else metric)


def _answers(result: Any) -> Any:
    """Returns a head's logits or predictions, without the hidden states. A single tensor is not wrapped."""
    tensors = {name: value for name, value in result.items() if isinstance(value, Tensor)}
    answers = {name: value for name, value in tensors.items() if "logits" in name or "pred" in name} or tensors
    return answers if len(answers) > 1 else next(iter(answers.values()))


def _detections(result: Any, classes: int) -> dict[str, Tensor]:
    """Returns each query's corners, from 0 to 1, and its best class. An extra last class means no object."""
    logits, (centres, sizes) = result.logits, result.pred_boxes.split(2, -1)
    scores, labels = (logits.softmax(-1)[..., :-1] if logits.shape[-1] > classes else logits.sigmoid()).max(-1)
    return {"boxes": torch.cat([centres - sizes / 2, centres + sizes / 2], -1), "scores": scores, "labels": labels}


def _texts(place: str, model: Any) -> Texts:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(place, **NO_REMOTE_CODE)
    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    takes_pairs = type(model).__name__.endswith(("SequenceClassification", "QuestionAnswering"))

    def tokens(line: str, **options: Any) -> dict[str, Tensor]:
        return dict(tokenizer(*line.split("\t", int(takes_pairs)), return_tensors="pt", **options))

    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None) or 1 << 20)
    return Texts(
        longest,
        lambda line, length: tokens(line, padding="max_length", max_length=length, truncation=True),
        lambda line: tokens(line, verbose=False)["input_ids"].numel(),
    )


def _images(place: str) -> tuple[Images, bool]:
    """Returns the processor, and whether the model takes BGR. Images are resized to one shape, whatever their
    aspect.
    """
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(place, **NO_REMOTE_CODE)
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))

    def pixels(image: Any, **options: Any) -> Tensor:
        return processor(image, return_tensors="pt", **options)["pixel_values"]

    def transform(image: Any, height: int, width: int) -> Tensor:
        if (values := pixels(image)).shape[2:] != (height, width):
            steps = [step for step in ("do_resize", "do_center_crop", "do_pad") if getattr(processor, step, None)]
            values = pixels(image.resize((width, height)), **dict.fromkeys(steps, False))
        return values.flip(1) if is_bgr else values

    return Images(list(pixels(Image.new("RGB", (512, 512))).shape), transform), is_bgr
