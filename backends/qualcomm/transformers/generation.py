"""`lower_for_generation`: from a model of transformers to prefill and decode in one .pte."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._passes.precision import A16W8, FLOAT, Precision
from ..api import lower
from ..core.language import ENCODE, MAX_LENGTH
from ..core.plans import precision_map, read_plan
from ..errors import QnnPassesError
from .choice import choose_steps
from .generator import Generator
from .private_copies import private_model
from .sensitive import wide_layers
from .steps import Probe
from .texts import at_all_positions, by_name, image_of, read_texts, sampled_texts
from .token_schedule import ALIASES

CONTEXT_BYTES = 4 << 30  # that the HTP can address
_LARGE, _PARTS = 1 << 26, 8  # weights. The compiler's time and memory grow faster than a context does.
_MOST_STORED_TWICE = 512 << 20  # bytes of weights. Past that, a phone's memory matters more than a prompt's speed.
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
    """Compiles a language model of transformers, with its cache, to one file for text generation.

    The model is not changed.

    Args:
        model: A causal, encoder-decoder or vision-language model in eval mode.
        max_length: The size of the cache, in tokens: the prompt and the new ones.
        prefill_length: The tokens that one call reads of a prompt.
        source: The longest inputs of an encoder, or the pixel values of a vision-language model's image.
        calibration: Token ids, or the sources of an encoder-decoder model. With None, a causal model writes its own
            texts.
        options: Any other arguments of `qnn_passes.lower`. A causal model with up to 512 MiB of weights has
            `share_weights=False` by default, so that an app reads its prompts in chunks.
    """
    default, modules = precision_map(options.get("precision"))
    plan, contexts = options.get("plan") and read_plan(options["plan"]), options.get("contexts") or 1
    _check(model, max_length, prefill_length)
    _check_size(model, 0, default or A16W8, contexts)  # before anything runs
    source, exact = _source(model, source), private_model(model)
    probe = Probe.of(exact, source)
    _check_size(model, probe.cached_values(max_length), default or A16W8, contexts)
    steps = choose_steps(exact, probe, source, max_length, min(prefill_length, max_length))
    inputs: dict[str, Any] = ({ENCODE: source} if source else {}) | steps.schedule.examples
    is_quantized = (plan.used if plan else {default, *modules.values()}) != {FLOAT}
    if calibration is None and is_quantized and not source:
        calibration = sampled_texts(exact, max_length)
    texts = [] if calibration is None else list(read_texts(exact, calibration, source, max_length))
    if calibration is not None:
        calls = [call for text in texts for call in text.calls(steps.schedule)]
        lacking = [call for call in inputs.items() if all(call[0] != name for name, _ in calls)]  # after short texts
        options["calibration"] = calls and calls + lacking
        options.setdefault("samples", calls[:_JUDGED] or None)
    if is_quantized:
        steps.fit_caches(at_all_positions(texts, steps.schedule))
    if not plan and default and (default.weight_bits or 8) < 8:
        paths = [
            path
            for path in wide_layers(exact, texts)
            if not any(f"{path}.".startswith(f"{module}.") for module in modules)
        ]
        options["precision"] = {"": default, **dict.fromkeys(paths, f"{default.activation_bits}a8w"), **modules}
    if not plan and options.get("contexts") is None and model.num_parameters() > _LARGE:
        options["contexts"] = _PARTS
    # ExecuTorch's runner calls one method, which reads a prompt in chunks only if each graph has its own weights.
    is_small = _weight_bytes(model, default or A16W8) <= _MOST_STORED_TWICE
    if not plan and options.get("share_weights") is None and is_small and not source:
        options["share_weights"] = False
    lowered = lower(steps.methods | _for_the_runner(model, max_length), inputs, **options)
    lowered.aliases = {alias: name for alias, name in ALIASES.items() if name in inputs}
    return Generator(exact, lowered, source, steps.schedule)


def _for_the_runner(model: Any, max_length: int) -> dict[str, Any]:
    """Returns the constants that ExecuTorch's TextLLMRunner reads. It cannot run an encoder, so such a model
    has none.
    """
    if model.config.is_encoder_decoder:
        return {}
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or [-1])  # with none, it would stop at token 0
    return {MAX_LENGTH: max_length, "get_max_context_len": max_length, "get_eos_ids": ends}


def _source(model: Any, source: Any) -> dict[str, Tensor]:
    if model.config.is_encoder_decoder and source is not None:
        return by_name(model, source)
    if source is not None and hasattr(model, "get_image_features"):
        return image_of(source)
    if model.config.is_encoder_decoder or source is not None:
        raise QnnPassesError(
            "An encoder-decoder model needs `source`: its encoder's longest inputs. A vision-language model may take "
            "an image there, and no other model takes it."
        )
    return {}


def _check(model: Any, max_length: int, prefill_length: int) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise QnnPassesError(f"{type(model).__name__} cannot generate. Load it with AutoModelForCausalLM.")
    if model.training:
        raise QnnPassesError("The model is in training mode. Call model.eval() first.")
    if not all(type(length) is int for length in (max_length, prefill_length)) or max_length < 2 or prefill_length < 1:
        raise QnnPassesError("max_length must be a whole number from 2 up, and prefill_length one from 1 up.")
    config = model.config.get_text_config(decoder=True)
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if positions and max_length > positions:
        raise QnnPassesError(f"The model knows {positions} positions, and max_length is {max_length}. Lower it.")


def _weight_bytes(model: Any, precision: Precision) -> int:
    """Returns the size of the weights on the HTP, which are all but the CPU's embedding table."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings().weight
    count = model.num_parameters() - table.numel() * (getattr(head, "weight", None) is not table)
    return count * (precision.weight_bits or 16) // 8


def _check_size(model: Any, cached_values: int, precision: Precision, contexts: int) -> None:
    """Refuses a model that is too large for its contexts, with its cache."""
    cache_bytes = cached_values * (1 if precision.is_quantized and precision.weight_bits != 16 else 2)
    if (size := _weight_bytes(model, precision) + cache_bytes) > CONTEXT_BYTES * contexts:
        raise QnnPassesError(
            f"In {precision} the weights{' and the cache' * bool(cached_values)} take {size / 2**30:.1f} GiB, and one "
            f"context of the HTP holds at most {CONTEXT_BYTES >> 30} GiB. Split it by layers with "
            f"contexts={size // CONTEXT_BYTES + 1} or more, use fewer bits, as in precision='16a4w_block'"
            + (", or lower max_length." if cached_values else ".")
        )
