"""The model as methods over a static cache. Its own code runs, and only the cache and its attention are ours."""

import collections
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ..capture.private_copy import with_forward
from ..core.language import CHUNK, ENCODE, STEP
from ..errors import QnnPassesError, first_line
from . import cached_attention
from .cache_buffers import ChannelStatistics, Recurrence, RowCache, WholeCache
from .cache_layers import AttentionLayer, layer_of
from .embedding import ImageFeatures, TableOnCpu
from .positions import Positions, RotaryTable
from .private_copies import private_model
from .token_schedule import TokenSchedule


@dataclass(frozen=True)
class Probe:
    """What one eager call shows: the layers of the cache, those of cross-attention, and the encoder's result."""

    layers: list[Any]
    crossed: list[Any]
    encoded: Any

    @classmethod
    def of(cls, model: Any, source: Mapping[str, Tensor]) -> "Probe":
        """Runs the model on two tokens, and keeps what its cache looks like."""
        source = source if model.config.is_encoder_decoder else {}
        try:
            with torch.no_grad():
                result = model(**_tokens(model, torch.zeros(1, 2, dtype=torch.long)), **source)
        except Exception as error:
            raise QnnPassesError(f"The model fails on two tokens ({first_line(error)}).") from error
        cache = next((value for value in result.values() if isinstance(value, Cache)), None)
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
        if not layers or not all(_attends(layer) or hasattr(layer, "conv_states") for layer in layers):
            raise QnnPassesError(
                f"{type(model).__name__} keeps other state than keys, values and the states of convolutions and "
                "recurrences. Give its step to qnn_passes.lower, with that state in buffers."
            )
        crossed = getattr(cache, "cross_attention_cache", Cache([])).layers
        return cls(layers, crossed, getattr(result.get("encoder_last_hidden_state"), "shape", None))

    def cached_values(self, max_length: int) -> int:
        """Counts the keys and values of all layers at that length."""
        return sum(
            (layer.keys[:, :, 0].numel() + layer.values[:, :, 0].numel())
            * min(getattr(layer, "sliding_window", None) or max_length, max_length)
            for layer in filter(_attends, self.layers)
        )

    @property
    def is_recurrent(self) -> bool:
        """Whether a layer keeps the state of a convolution or a recurrence."""
        return any(hasattr(layer, "conv_states") for layer in self.layers)


def _attends(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and getattr(layer.keys, "ndim", 0) == 4


def _tokens(model: Any, ids: Tensor) -> dict[str, Any]:
    return {_name_of_tokens(model): ids, "use_cache": True, "return_dict": True}


def _name_of_tokens(model: Any) -> str:
    return "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"


def uncached_logits(model: Any, tokens: list[int], source: Mapping[str, Tensor]) -> Tensor:
    """Returns the logits of a whole text, from the model itself with no cache."""
    return model(**{_name_of_tokens(model): torch.tensor([tokens])}, **source, use_cache=False).logits


class Steps:
    """Builds the `methods` that read tokens, and the source if there is one. They share their weights with the model.

    Without `own_attention` the model's attention gets the whole cache, which is slower and suits any model.
    """

    def __init__(
        self, model: Any, probe: Probe, source: Mapping[str, Tensor], max_length: int, chunk: int, own_attention: bool
    ) -> None:
        self._model, self._encoded, self._shift = private_model(model), probe.encoded, 0
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in ("past_key_values", "cache_params") if name in self._parameters), "cache"
        )
        if own_attention:
            self._model.set_attn_implementation(cached_attention.NAME)
        for name, module in list(self._model.named_modules()):
            if type(module).__name__.endswith("RotaryEmbedding"):
                self._model.set_submodule(name, RotaryTable(module, max_length))
        states: list[Any] = [ModuleDict() for _ in probe.layers]
        for state, layer in zip(states, probe.layers, strict=True):
            if _attends(layer):
                state["attention"] = (
                    RowCache(layer, max_length, chunk) if own_attention else WholeCache(layer, max_length)
                )
            if hasattr(layer, "conv_states"):
                state["recurrence"] = Recurrence(layer)
        self._own, self._crossed = ModuleList(states), ModuleList(map(WholeCache, probe.crossed))
        self._state: Any = ModuleDict({"own": self._own, "crossed": self._crossed})
        if "attention_mask" in source:
            self._state.register_buffer("mask", torch.zeros(source["attention_mask"].shape))
        if source and not model.config.is_encoder_decoder:
            self._state["image"] = ImageFeatures(self._model, source, max_length)
        has_ring = any(rows.window for rows in self._state.modules() if isinstance(rows, RowCache))
        self.schedule = TokenSchedule(chunk, max_length, not probe.is_recurrent, not (probe.is_recurrent or has_ring))
        self._layers: list[Any] = []
        self._has_source = bool(source)

    @property
    def methods(self) -> dict[str, Module]:
        """The modules to lower, by name. A chunk that may be padded also takes the index of its last token."""
        forwards: dict[str, Any] = {ENCODE: lambda _, **inputs: self._encode(inputs)} if self._has_source else {}
        step = lambda _, input_ids, start: self._step(input_ids, start)  # noqa: E731
        padded = lambda _, input_ids, start, last: self._step(input_ids, start, last)  # noqa: E731
        forwards |= {CHUNK: padded if self.schedule.pads else step} if self.schedule.chunk > 1 else {}
        return {name: self._method(forward) for name, forward in (forwards | {STEP: step}).items()}

    def _method(self, forward: Any) -> Module:
        """Returns one method as a module. The model's modules keep their paths, by which users name precisions."""
        module = with_forward(self._model, forward)
        vars(module).update({name: table.copy() for name, table in vars(self._model).items() if type(table) is dict})
        module.add_module("static_cache", self._state)
        return module

    @torch.no_grad()
    def run(self, method: str, inputs: Any) -> Tensor:
        """Runs a method in PyTorch, from the state that the last call left."""
        return self._encode(inputs) if method == ENCODE else self._step(*inputs)

    def reset(self) -> None:
        """Empties the caches."""
        for name, buffer in self._state.named_buffers():
            if not name.endswith(("_scale", "_centre")):
                buffer.zero_()

    @torch.no_grad()
    def fit_caches(self, texts: Iterable[tuple[int, Iterable[tuple[str, Any]]]]) -> None:
        """Chooses each cache's ranges. A text is an offset for its positions, and its calls."""
        spreads = collections.defaultdict[RowCache, Any](lambda: (ChannelStatistics(), ChannelStatistics()))
        for self._shift, calls in texts:
            for method, inputs in calls:
                self.run(method, inputs)
                for attended in filter(None, (getattr(layer, "attended", None) for layer in self._layers)):
                    spreads[attended.rows][0].add(attended.keys.mT)
                    spreads[attended.rows][1].add(attended.values)
        may_centre = not any(
            attended.is_shift_sensitive for layer in self._layers if (attended := getattr(layer, "attended", None))
        )
        for rows, (keys, values) in spreads.items():
            rows.fit(keys, values, may_centre)
        self._shift, self._layers = 0, []
        self.reset()

    def _step(self, input_ids: Tensor, start: Tensor, last: Tensor | None = None) -> Tensor:
        """Writes the tokens to the cache from position `start` on, and gives the logits after the one at `last`."""
        positions, inputs = Positions(start, input_ids.shape[1], self._shift), _tokens(self._model, input_ids)
        layers = [layer_of(state, positions) for state in self._own]
        cache, has_encoder = Cache(list(layers)), self._model.config.is_encoder_decoder
        if has_encoder:  # its result is in the cache
            cache = EncoderDecoderCache(cache, Cache([AttentionLayer(slots, seen=1) for slots in self._crossed]))
            inputs["encoder_outputs"] = BaseModelOutput(torch.zeros(self._encoded))
            inputs |= {"attention_mask": self._state.mask > 0.5} if hasattr(self._state, "mask") else {}
        if (name := "decoder_position_ids" if has_encoder else "position_ids") in self._parameters:
            inputs[name] = positions.of_tokens[None]
            inputs[name].of_call = positions
        if selects := "logits_to_keep" in self._parameters and positions.count > 1:
            inputs["logits_to_keep"] = 1 if last is None else last
        with TableOnCpu(self._model.get_decoder() if has_encoder else self._model, input_ids):
            if "image" in self._state:
                embedded = self._model.get_input_embeddings()(inputs.pop("input_ids"))
                inputs["inputs_embeds"] = self._state["image"].among(embedded, input_ids, positions)
            logits = self._model(**inputs, **{self._cache_name: cache}).logits
        for layer in layers:
            if (attended := getattr(layer, "attended", None)) and not attended.is_read:
                raise QnnPassesError("The model does not hand its cache to the attention interface.")
            layer.store()
        self._layers = layers if not torch.compiler.is_exporting() else []
        return (logits if selects or last is None else logits.index_select(1, last))[:, -1]

    def _encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Fills the cross-attention cache through one step of the decoder, of which nothing else is kept."""
        self._layers = []
        if "image" in self._state:
            return self._state["image"].encode(self._model, inputs)
        encoded = self._model.get_encoder()(**inputs, return_dict=True)
        if "attention_mask" in inputs:
            self._state.mask.copy_(inputs["attention_mask"])
        cache = EncoderDecoderCache(DynamicCache(), Cache(list(map(AttentionLayer, self._crossed))))
        tokens = _tokens(self._model, torch.zeros(1, 1, dtype=torch.long))
        self._model(**tokens, encoder_outputs=encoded, **{self._cache_name: cache})
        return encoded.last_hidden_state[:, 0]
