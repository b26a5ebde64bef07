"""The model as methods over a static cache. Its own code runs, and only the cache is ours."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ..capture.export import with_forward
from ..errors import QnnPassesError, first_line


class _Slots(torch.nn.Module):
    """The keys and values of one layer."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: Any, length: int | None = None) -> None:
        super().__init__()
        for name in ("keys", "values"):
            batch, heads, seen, width = getattr(layer, name).shape
            self.register_buffer(name, torch.zeros(batch, heads, length or seen, width))


class _Layer(CacheLayerMixin):
    """Writes at `positions`, or everywhere without them. A sliding window is left to the model's mask."""

    is_compileable, is_sliding = True, False

    def __init__(self, slots: Any, seen: Any, positions: Tensor | None = None) -> None:
        super().__init__()
        self.keys: Any = slots.keys
        self.values: Any = slots.values
        self.is_initialized, self._seen, self._positions = True, seen, positions

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pass

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for slots, new in ((self.keys, key_states), (self.values, value_states)):
            slots.copy_(new) if self._positions is None else slots.index_copy_(2, self._positions, new)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._seen

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class Steps:
    """`step` reads tokens and `encode` the source, if the model has an encoder. Both share weights with the model."""

    def __init__(self, model: Any, max_length: int, source: dict[str, Tensor]) -> None:
        self._model, self._has_encoder = model, bool(model.config.is_encoder_decoder)
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = "past_key_values" if "past_key_values" in self._parameters else "cache"
        seen, self._encoded = self._probe(source)
        own, crossed = getattr(seen, "self_attention_cache", seen), getattr(seen, "cross_attention_cache", Cache([]))
        self._own = torch.nn.ModuleList(_Slots(each, max_length) for each in own.layers)
        self._crossed = torch.nn.ModuleList(map(_Slots, crossed.layers))
        state = torch.nn.ModuleDict({"own": self._own, "crossed": self._crossed})
        if "attention_mask" in source:
            state.register_buffer("mask", torch.ones(source["attention_mask"].shape))
        self._state = state
        self.step = self._method(lambda _, input_ids, start, last: self._step(input_ids, start, last))
        self.encode = self._method(lambda _, **inputs: self._encode(inputs))

    def _method(self, forward: Any) -> torch.nn.Module:
        """The model's modules keep their paths, by which users name precisions."""
        module = with_forward(self._model, forward)
        vars(module).update({name: each.copy() for name, each in vars(self._model).items() if type(each) is dict})
        module.add_module("static_cache", self._state)
        return module

    def _tokens(self, ids: Tensor) -> dict[str, Any]:
        return {"decoder_input_ids" if self._has_encoder else "input_ids": ids, "use_cache": True, "return_dict": True}

    def _probe(self, source: dict[str, Tensor]) -> tuple[Any, Any]:
        """One eager call shows the shapes of the cache and of the encoder's result."""
        try:
            with torch.no_grad():
                result = self._model(**self._tokens(torch.zeros(1, 2, dtype=torch.long)), **source)
        except Exception as error:
            raise QnnPassesError(f"The model fails on two tokens ({first_line(error)}).") from error
        cache = next((each for each in result.values() if isinstance(each, Cache)), None)
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
        is_plain = all(isinstance(each, DynamicLayer) and getattr(each.keys, "ndim", 0) == 4 for each in layers)
        if not layers or not is_plain or any(hasattr(each, "conv_states") for each in layers):
            raise QnnPassesError(
                f"{type(self._model).__name__} keeps other state than keys and values in each layer. Give its step to "
                "qnn_passes.lower, with that state in buffers."
            )
        return cache, getattr(result.get("encoder_last_hidden_state"), "shape", None)

    def _call(self, ids: Tensor, start: Tensor, crossed: list[Any], **inputs: Any) -> Tensor:
        positions = torch.arange(ids.shape[1]) + start
        cache = Cache([_Layer(each, start[0], positions) for each in self._own])
        if (name := "decoder_position_ids" if self._has_encoder else "position_ids") in self._parameters:
            inputs[name] = positions[None]
        inputs[self._cache_name] = EncoderDecoderCache(cache, Cache(crossed)) if self._has_encoder else cache
        return self._model(**self._tokens(ids), **inputs).logits

    def _step(self, input_ids: Tensor, start: Tensor, last: Tensor) -> Tensor:
        """Writes the tokens to the cache from position `start` on, and gives the logits after the one at `last`."""
        inputs: dict[str, Any] = {}
        if self._has_encoder:  # its result is in the cache
            inputs["encoder_outputs"] = BaseModelOutput(torch.zeros(self._encoded))
            inputs |= {"attention_mask": self._state.mask > 0.5} if hasattr(self._state, "mask") else {}  # type: ignore[operator]
        if selects := "logits_to_keep" in self._parameters and input_ids.shape[1] > 1:
            inputs["logits_to_keep"] = last
        logits = self._call(input_ids, start, [_Layer(each, 1) for each in self._crossed], **inputs)
        return (logits if selects or input_ids.shape[1] == 1 else logits.index_select(1, last))[:, 0]

    def _encode(self, inputs: dict[str, Tensor]) -> Tensor:
        """Fills the cross-attention cache through one step of the decoder, of which nothing else is kept."""
        encoded = self._model.get_encoder()(**inputs, return_dict=True)
        if "attention_mask" in inputs:
            self._state.mask.copy_(inputs["attention_mask"])  # type: ignore[operator]
        cache = EncoderDecoderCache(DynamicCache(), Cache([_Layer(each, 0) for each in self._crossed]))
        tokens = self._tokens(torch.zeros(1, 1, dtype=torch.long))
        self._model(**tokens, encoder_outputs=encoded, **{self._cache_name: cache})
        return encoded.last_hidden_state[:, 0]
