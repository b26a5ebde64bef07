"""`lower_for_generation`: from a model of transformers to prefill and decode in one .pte."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._passes.precision import A16W8, FLOAT, Precision
from ..api import lower
from ..capture.inputs import own_copy
from ..core.plans import precision_map
from ..errors import QnnPassesError
from .generator import Generator, fitted_source, refuse_dropped
from .schedule import DECODE, ENCODE, PREFILL, calls_for, step_inputs
from .steps import Steps

CONTEXT_BYTES = 4 << 30  # that the HTP can address
_LARGE, _PARTS = 1 << 26, 8  # weights. The compiler's time and memory grow faster than a context does.
_DECODED = 4  # tokens at the end of each calibration text
_OWN_TEXTS = 8
_JUDGED = 12  # calls


def lower_for_generation(
    model: Any,
    max_length: int = 128,
    *,
    prefill_length: int = 32,
    source: Any = None,
    calibration: Iterable[Any] | None = None,
    **options: Any,
) -> Generator:
    """Compiles a causal language model, or an encoder-decoder for inputs like `source`. The model is not changed.

    `max_length` counts the prompt and the new tokens, and `prefill_length` is the tokens in one call of prefill.
    `calibration` has token ids, or sources. `options` are those of `qnn_passes.lower`.
    """
    default, modules = precision_map(options.get("precision"))
    _check(model, max_length, prefill_length, default or A16W8, options.get("contexts") or 1)
    if options.get("contexts") is None and not options.get("plan") and model.num_parameters() > _LARGE:
        options["contexts"] = _PARTS
    if any(each.dtype != torch.float32 for each in model.parameters() if each.is_floating_point()):
        model = copy.deepcopy(model).float()
    if model.config.is_encoder_decoder == (source is None):
        raise QnnPassesError("An encoder-decoder model, and no other, needs `source`: its encoder's longest inputs.")
    source = {} if source is None else _by_name(model, source)
    steps, chunk = Steps(model, max_length, source), min(prefill_length, max_length)
    inputs: dict[str, Any] = {ENCODE: source} if source else {}
    inputs |= {PREFILL: step_inputs(range(chunk), 0, chunk)} if chunk > 1 else {}
    inputs[DECODE] = step_inputs([1], min(chunk, max_length - 1), 1)
    is_quantized = {default, *modules.values()} != {FLOAT} or options.get("plan")
    if calibration is None and is_quantized and not source:
        calibration = _own_texts(model, max_length)
    if calibration is not None:
        calls = list(_calibration_calls(model, calibration, source, chunk, max_length))
        lacking = [call for call in inputs.items() if all(call[0] != name for name, _ in calls)]  # after short texts
        options["calibration"] = calls and calls + lacking
        options.setdefault("samples", calls[:_JUDGED] or None)
    methods = {name: steps.encode if name == ENCODE else steps.step for name in inputs}
    return Generator(model, lower(methods, inputs, **options), source, chunk, max_length)


def _check(model: Any, max_length: int, prefill_length: int, precision: Precision, contexts: int) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise QnnPassesError(f"{type(model).__name__} cannot generate. Load it with AutoModelForCausalLM.")
    if model.training:
        raise QnnPassesError("The model is in training mode. Call model.eval() first.")
    if not all(type(each) is int for each in (max_length, prefill_length)) or max_length < 2 or prefill_length < 1:
        raise QnnPassesError("max_length must be a whole number from 2 up, and prefill_length one from 1 up.")
    config = model.config.get_text_config(decoder=True)
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if positions and max_length > positions:
        raise QnnPassesError(f"The model knows {positions} positions, and max_length is {max_length}. Lower it.")
    bits = precision.weight_bits or 16
    if (size := sum(each.numel() for each in model.parameters()) * bits // 8) > CONTEXT_BYTES * contexts:
        raise QnnPassesError(
            f"In {precision} the weights take {size / 2**30:.1f} GiB, and one context of the HTP holds at most "
            f"{CONTEXT_BYTES >> 30} GiB. Split it by layers with contexts={size // CONTEXT_BYTES + 1} or more, or use "
            "fewer bits, as in precision='16a4w_block'."
        )


def _by_name(model: Any, inputs: Any) -> dict[str, Tensor]:
    """Text gets a mask, so that it can be padded."""
    inputs = own_copy(inputs)
    named = dict(inputs) if isinstance(inputs, Mapping) else {model.main_input_name: inputs}
    if not isinstance(main := named.get(model.main_input_name), Tensor):
        raise QnnPassesError(f"Expected a tensor of {model.main_input_name}, or a mapping that has one.")
    # A tokenizer of BERT's kind adds token types, which say nothing of one text.
    used = {model.main_input_name, *["attention_mask", "token_type_ids"] * (not main.is_floating_point())}
    refuse_dropped(model, named, used)
    if main.is_floating_point():
        return {model.main_input_name: main}
    ids = main.long().reshape(-1, main.shape[-1])
    return {"input_ids": ids, "attention_mask": named.get("attention_mask", torch.ones_like(ids)).reshape(ids.shape)}


def _calibration_calls(
    model: Any, samples: Iterable[Any], source: dict[str, Tensor], chunk: int, max_length: int
) -> Iterator[tuple[str, Any]]:
    for sample in samples:
        if isinstance(sample, str):
            raise QnnPassesError("calibration takes token ids: tokenizer(text, return_tensors='pt') for each text.")
        named = _by_name(model, torch.tensor(sample) if isinstance(sample, list) else sample)
        for row in range(len(next(iter(named.values())))):
            one = {name: each[row : row + 1] for name, each in named.items()}
            if source:
                yield ENCODE, fitted_source(one, source)
                tokens = _written(model, one, max_length).tolist()
            else:
                tokens = one["input_ids"][one["attention_mask"].bool()][:max_length].tolist()
            ends = range(max(len(tokens) - _DECODED, 1), len(tokens) + 1)
            for end in ends:
                yield from calls_for(tokens[:end], tokens[: end - 1] if end > ends[0] else [], chunk, max_length)


def _written(model: Any, inputs: dict[str, Tensor], max_length: int) -> Tensor:
    result = model.generate(**inputs, max_length=max_length, return_dict_in_generate=True, num_beams=1)
    return result["sequences"][0, :max_length]


def _own_texts(model: Any, length: int) -> Tensor:
    """What the model samples by itself is like the text that it was trained on."""
    first = getattr(model.generation_config, "bos_token_id", None) or 0
    ids = torch.full([_OWN_TEXTS, 1], first if first < model.get_input_embeddings().num_embeddings else 0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        count = {"max_new_tokens": length - 1, "min_new_tokens": length - 1}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, pad_token_id=0, **count)
