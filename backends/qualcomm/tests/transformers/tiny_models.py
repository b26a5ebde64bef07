"""Tiny models of transformers, with weights large enough that the next token depends on the earlier ones."""

import torch
import transformers

from benchmarks.outcome import error_of

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
GROUPED = {**SIZES, "num_key_value_heads": 2}
SLIDING = {**GROUPED, "head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
IMAGE_TOKEN = 95
CONFIGS = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "gemma3_text": SLIDING,
    "gemma2": SLIDING | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gpt_oss": SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "phi3": GROUPED,
    "gpt2": {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "bloom": SIZES,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": SIZES | {"state_size": 4},
}
_T5 = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
_WHISPER = {"vocab_size": 96, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 16, "init_std": 0.15}
_WHISPER |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 48)]
}
KINDS = [*CONFIGS, "llava", "t5", "whisper"]


def tiny(kind, auto=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    settings = {"initializer_range": 0.15, "tie_word_embeddings": False, **TOKENS, **CONFIGS.get(kind, {}), **settings}
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def prompt(*shape):
    return torch.randint(2, IMAGE_TOKEN, shape, generator=torch.Generator().manual_seed(1))


def case(kind, length):
    """A model, its source, and the arguments of `generate` with a prompt of that length."""
    ids = prompt(1, length)
    if kind == "llava":
        vision = transformers.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8)
        text = transformers.LlamaConfig(**GROUPED, **TOKENS, initializer_range=0.15)
        parts = {"vision_config": vision, "text_config": text, "image_token_index": IMAGE_TOKEN, "image_seq_length": 4}
        model = tiny(kind, transformers.AutoModelForImageTextToText, **parts)
        source, ids[0, 6:10] = {"pixel_values": torch.randn(1, 3, 16, 16)}, IMAGE_TOKEN
    elif kind == "t5":
        model = tiny(kind, transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0, **_T5)
        source = {"input_ids": prompt(1, 9)}
    elif kind == "whisper":
        tokens = {"eos_token_id": 2, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
        model = tiny(kind, transformers.AutoModelForSpeechSeq2Seq, **tokens, **_WHISPER)
        source = {"input_features": torch.randn(1, 8, 32)}
    else:
        model, source = tiny(kind), {}
    return model, source, source | {"decoder_input_ids" if model.config.is_encoder_decoder else "input_ids": ids}


def same_text(generator, model, *inputs, **arguments):
    arguments |= {"return_dict_in_generate": True, "output_logits": True}
    got, want = (writer.generate(*inputs, **arguments) for writer in (generator, model))
    assert got.sequences.tolist() == want.sequences.tolist()
    assert error_of(list(got.logits), list(want.logits)) < 0.02
