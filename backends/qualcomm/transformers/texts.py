"""The texts and sources that calibrate a language model, as calls of its methods."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..capture.inputs import own_copy
from ..core.language import ENCODE
from ..errors import QnnPassesError
from .generator import fitted_source, refuse_dropped
from .token_schedule import TokenSchedule

_DECODED = 2  # tokens at the end of each text
_OWN_TEXTS, _OWN_LENGTH = 8, 256
_PASSES = 8  # over texts, at as many positions


@dataclass(frozen=True)
class Text:
    """One calibration text. `source` is the input of `encode`, or empty."""

    tokens: list[int]
    source: dict[str, Tensor]

    def calls(self, schedule: TokenSchedule, decoded: int = _DECODED) -> Iterator[tuple[str, Any]]:
        """Yields chunks, and single steps for the last tokens. The first token is a step too, as it has the largest
        values.
        """
        yield from [(ENCODE, self.source)] if self.source else []
        yield from schedule.calls(self.tokens[:1]) if decoded and schedule.chunk > 1 else ()
        ends = range(max(len(self.tokens) - decoded, 1), len(self.tokens) + 1)
        for end in ends:
            yield from schedule.calls(self.tokens[:end], self.tokens[: end - 1] if end > ends[0] else [])


def at_all_positions(texts: Sequence[Text], schedule: TokenSchedule) -> Iterator[tuple[int, Iterator[tuple[str, Any]]]]:
    """Yields each text's calls with an offset. Together the offsets span the whole cache."""
    count = max(len(texts), _PASSES)
    for number, text in zip(range(count), itertools.cycle(texts)):
        room = max(schedule.max_length - len(text.tokens) - schedule.chunk, 0)
        yield room * number // (count - 1), text.calls(schedule, 0)


def by_name(model: Any, inputs: Any) -> dict[str, Tensor]:
    """Returns the model's main input by its name. Text also gets a mask, so that it can be padded."""
    inputs = own_copy(inputs)
    named = dict(inputs) if isinstance(inputs, Mapping) else {model.main_input_name: inputs}
    if not isinstance(main := named.get(model.main_input_name), Tensor):
        raise QnnPassesError(f"Expected a tensor of {model.main_input_name}, or a mapping that has one.")
    # A tokenizer of BERT's kind adds token types, which say nothing of one text.
    used = {model.main_input_name, *["attention_mask", "token_type_ids"] * (not main.is_floating_point())}
    refuse_dropped(model, named, used)
    if main.is_floating_point():
        return {model.main_input_name: main.float()}
    ids = main.long().reshape(-1, main.shape[-1])
    return {"input_ids": ids, "attention_mask": named.get("attention_mask", torch.ones_like(ids)).reshape(ids.shape)}


def image_of(inputs: Any) -> dict[str, Tensor]:
    """Returns one image, from pixel values or from all that a processor gives."""
    inputs = own_copy(inputs)
    pixels = inputs.get("pixel_values") if isinstance(inputs, Mapping) else inputs
    if not isinstance(pixels, Tensor) or not pixels.is_floating_point() or len(pixels) != 1:
        raise QnnPassesError("Expected the pixel_values of one image, from processor(..., return_tensors='pt').")
    return {"pixel_values": pixels.float()}


def read_texts(model: Any, samples: Iterable[Any], source: dict[str, Tensor], max_length: int) -> Iterator[Text]:
    """Yields a Text for each row of each sample. An encoder-decoder model writes the text for each source itself."""
    for sample in samples:
        if isinstance(sample, str):
            raise QnnPassesError("calibration takes token ids: tokenizer(text, return_tensors='pt') for each text.")
        image = {}
        if source and not model.config.is_encoder_decoder and isinstance(sample, Mapping) and "pixel_values" in sample:
            image, sample = image_of(sample), {name: value for name, value in sample.items() if name != "pixel_values"}
        named = by_name(model, torch.tensor(sample) if isinstance(sample, list) else sample)
        for row in range(len(next(iter(named.values())))):
            one = {name: value[row : row + 1] for name, value in named.items()}
            if model.config.is_encoder_decoder:
                yield Text(_written(model, one, max_length).tolist(), fitted_source(one, source))
            elif tokens := one["input_ids"][one["attention_mask"].bool()][:max_length].tolist():
                yield Text(tokens, image)


def _written(model: Any, inputs: dict[str, Tensor], max_length: int) -> Tensor:
    result = model.generate(**inputs, max_length=max_length, return_dict_in_generate=True, num_beams=1)
    return result["sequences"][0, :max_length]


def sampled_texts(model: Any, max_length: int) -> Tensor:
    """Returns texts that the model samples by itself, which resemble those that it was trained on."""
    first = getattr(model.generation_config, "bos_token_id", None) or 0
    ids = torch.full([_OWN_TEXTS, 1], first if first < model.get_input_embeddings().num_embeddings else 0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        count = dict.fromkeys(["max_new_tokens", "min_new_tokens"], min(max_length, _OWN_LENGTH) - 1)
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, pad_token_id=0, **count)
