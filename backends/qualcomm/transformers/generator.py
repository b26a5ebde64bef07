"""Runs transformers' own `generate` with the compiled methods in place of the model's `forward`."""

import copy
import functools
import inspect
import os
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput, Seq2SeqLMOutput

from ..capture.private_copy import with_forward
from ..core.language import ENCODE
from ..errors import QnnPassesError
from ..lowered import Lowered
from ..runtime import is_reference, resolve
from ..runtime.session import Session
from ..runtime.target import Target
from ..support import progress
from .embedding import image_features
from .token_schedule import TokenSchedule

_TEXT = {"input_ids", "attention_mask"}
_DECODER_TEXT = {"decoder_input_ids", "decoder_attention_mask"}
_NEEDS_MORE = {"output_attentions", "output_hidden_states", "assistant_model", "prompt_lookup_num_tokens"}
_NEEDS_MORE |= {"return_token_timestamps"}


class Generator:
    """A compiled language model. Its `lowered` has the methods, with their report, verdict and estimates."""

    def __init__(self, model: Any, lowered: Lowered, source: dict[str, Tensor], schedule: TokenSchedule) -> None:
        self.lowered, self.max_length, self.prefill_length = lowered, schedule.max_length, schedule.chunk
        self._model, self._source, self._schedule = model, source, schedule
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._image_tokens = len(image_features(model, source)) if source and not self._has_encoder else 0

    @property
    def buffer(self) -> bytes:
        """The bytes of the .pte."""
        return self.lowered.buffer

    @property
    def report(self) -> Any:
        """Where each operator runs, for each method."""
        return self.lowered.report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the .pte.

        Args:
            path: The file.
        """
        self.lowered.save(path)

    def generate(self, inputs: Any = None, *, target: str | Target = "simulator", **arguments: Any) -> Any:
        """Generates as `model.generate` does. The rows of a batch, and beams, take turns in the one cache.

        Args:
            inputs: The prompt's token ids, an encoder's inputs, or all that a tokenizer returns.
            target: Where the model runs.
            arguments: The other arguments of transformers' `generate`.
        """
        if isinstance(inputs, Mapping):
            inputs, arguments = None, {**inputs, **arguments}
        arguments |= {"use_cache": False, "cache_implementation": None}
        if inputs is not None:
            arguments[self._model.main_input_name] = inputs
        self._refuse_unused(arguments)
        self._limit(arguments)
        image = {} if self._has_encoder else self._take_image(arguments)
        # The runner on a phone calls one method, so there single steps read the prompt too.
        chunk = self.prefill_length if is_reference(target) or resolve(target).shares_state else 1
        # A spinner would erase the streamed line.
        shown = progress.stage("Generating") if arguments.get("streamer") is None else progress.hidden()
        with shown, self.lowered.session(target) as session:
            reader = _Reader(session, self._source, replace(self._schedule, chunk=chunk))
            return self._stand_in(reader, image).generate(**arguments)

    def _refuse_unused(self, arguments: dict[str, Any]) -> None:
        """Refuses inputs that the compiled methods would ignore."""
        model, config = self._model, arguments.get("generation_config")
        read = {*self._source, *(_DECODER_TEXT if self._has_encoder else _TEXT)}
        settings = {*inspect.signature(model.generate).parameters, *vars(model.generation_config), "tokenizer"}
        asked = {name: getattr(config, name, None) for name in _NEEDS_MORE} | arguments
        refuse_dropped(model, asked, (read | settings) - _NEEDS_MORE)

    def _take_image(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        """Removes the image from `arguments` and returns it, with a row for each prompt."""
        image = {name: value for name in self._source if (value := arguments.pop(name, None)) is not None}
        if (token := getattr(self._model.config, "image_token_id", None)) is None or "input_ids" not in arguments:
            return image
        counts = (arguments["input_ids"] == token).sum(1).tolist()
        has_one_each = all(len(rows) == len(counts) for rows in image.values())
        if set(counts) != {self._image_tokens if image else 0} or not has_one_each:
            raise QnnPassesError(
                f"The prompts have {', '.join(map(str, counts))} image tokens. The model was compiled for one image of "
                f"{self._image_tokens} tokens in each, with its pixel_values, or for none. `source` gives it an image."
            )
        return image

    def _limit(self, arguments: dict[str, Any]) -> None:
        """Refuses a request that cannot fit in the cache. With no limit in `arguments`, it sets the cache's size."""
        config = arguments.get("generation_config")
        new, total = (arguments.get(name, getattr(config, name, None)) for name in ("max_new_tokens", "max_length"))
        prompt = arguments.get("decoder_input_ids" if self._has_encoder else "input_ids")
        if prompt is not None and (not isinstance(prompt, Tensor) or prompt.dim() != 2 or not prompt.numel()):
            raise QnnPassesError("The prompt must be token ids of shape (batch, length), from return_tensors='pt'.")
        length = 1 if prompt is None else prompt.shape[1]
        if max(length + (new or 1), 0 if new else total or 0) > self.max_length:
            wanted = f"{length} tokens and {new or 1} new ones" if new or not total else f"max_length={total}"
            raise QnnPassesError(
                f"The cache has max_length={self.max_length}, and this asks for {wanted}. Ask for fewer, or lower the "
                "model with a greater max_length."
            )
        if new is None and total is None:
            arguments |= {"max_length": self.max_length, "max_new_tokens": None}

    def _stand_in(self, reader: "_Reader", image: dict[str, Tensor]) -> Any:
        main = self._model.main_input_name

        @functools.wraps(type(self._model).forward)
        def forward(_: Any, **inputs: Any) -> Any:
            if not self._has_encoder:
                return CausalLMOutput(logits=reader.logits(inputs["input_ids"], inputs.get("attention_mask"), image))
            source = {main: inputs[main] if inputs.get("encoder_outputs") is None else inputs["encoder_outputs"][0]}
            if "attention_mask" in self._source:
                mask = inputs.get("attention_mask")
                source["attention_mask"] = torch.ones_like(source[main]) if mask is None else mask
            logits: Any = reader.logits(inputs["decoder_input_ids"], inputs.get("decoder_attention_mask"), source)
            return Seq2SeqLMOutput(logits=logits)

        stand_in = with_forward(self._model, forward)
        stand_in.generation_config = copy.deepcopy(stand_in.generation_config)
        if self._has_encoder:  # it hands the source on to `forward`, which encodes a row when its turn comes
            encoder = with_forward(torch.nn.Module(), lambda _, **inputs: BaseModelOutput(inputs[main]))
            stand_in.get_encoder = lambda *_, **__: encoder
        return stand_in


def refuse_dropped(model: Any, inputs: Mapping[str, Any], used: Set[str]) -> None:
    """Refuses inputs that are not `used`. A mask that hides nothing passes, as does one that `generate`
    itself takes.
    """
    parameters = inspect.signature(model.generate).parameters
    for name, value in inputs.items():
        is_idle_mask = name == "attention_mask" and (name in parameters or (isinstance(value, Tensor) and value.all()))
        if name not in used and value is not None and value is not False and not is_idle_mask:
            raise QnnPassesError(
                f"The compiled model takes tokens and gives logits, so {name} would be ignored. Leave it out, or give "
                "the model's step to qnn_passes.lower."
            )


def fitted_source(source: Mapping[str, Tensor], example: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pads a text to the length for which the encoder was compiled."""
    if "attention_mask" not in example:
        return dict(source)
    shown, length = source["attention_mask"].bool(), example["attention_mask"].shape[1]
    if (spare := length - int(shown.sum())) < 0:
        raise QnnPassesError(f"The source has {length - spare} tokens, and the encoder was compiled for {length}.")
    return {name: torch.nn.functional.pad(source[name][shown][None].long(), (0, spare)) for name in example}


class _Reader:
    """Gets whole sequences, and feeds the session only what its cache does not hold yet."""

    def __init__(self, session: Session, example: dict[str, Tensor], schedule: TokenSchedule) -> None:
        self._session, self._example, self._schedule = session, example, schedule
        self._tokens, self._source = list[int](), dict[str, Tensor]()

    def logits(self, ids: Tensor, mask: Tensor | None, source: dict[str, Tensor]) -> Tensor:
        rows = []
        for index, row in enumerate(ids):
            # Beams are rows too, and share their source.
            self._encode({name: value[index * len(value) // len(ids)][None] for name, value in source.items()})
            rows.append(self._after((row if mask is None else row[mask[index].bool()]).tolist()))
        return torch.stack(rows)

    def _encode(self, source: dict[str, Tensor]) -> None:
        if any(name not in self._source or not tensor.equal(self._source[name]) for name, tensor in source.items()):
            self._session.run(method=ENCODE, **fitted_source(source, self._example))
            self._tokens, self._source = [], source

    def _after(self, tokens: list[int]) -> Tensor:
        if not 0 < len(tokens) <= (most := self._schedule.max_length):
            raise QnnPassesError(f"A sequence has {len(tokens)} tokens, and the cache max_length={most}.")
        for method, inputs in self._schedule.calls(tokens, self._tokens):
            (logits,) = self._session.run(*inputs, method=method)
        self._tokens = tokens
        return logits
