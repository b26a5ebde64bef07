"""Language models in integers."""

import pytest
import torch
from tiny_models import prompt, tiny

from qnn_passes import pipeline
from qnn_passes._passes.rows import looked_up
from qnn_passes.quantization import tables
from qnn_passes.runtime.pte import Pte
from qnn_passes.transformers import lower_for_generation
from qnn_passes.transformers.private_copies import private_model
from qnn_passes.transformers.sensitive import wide_layers
from qnn_passes.transformers.texts import Text
from qnn_passes.verification.metrics import named_loss

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE |= {"initializer_range": 0.05, "num_hidden_layers": 1}


def kl_after(generator, model, ids, target="simulator"):
    """Of the logits after a prompt, and after one more token."""
    arguments = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    got = generator.generate(ids, target=target, **arguments)
    with torch.no_grad():
        return named_loss("kl", torch.cat(got.logits), model(got.sequences[:, :-1]).logits[0, -2:])


@pytest.mark.parametrize(
    ("precision", "cache_bytes", "limit"),
    [("16a8w", 1, 0.001), ("16a4w_block", 1, 0.03), pytest.param("16a16w", 2, 1e-4, marks=pytest.mark.sweep)],
)
def test_far_past_the_calibrated_positions(precision, cache_bytes, limit):
    model, options = tiny("llama", **WIDE), {"prefill_length": 16, "verify": False}
    generator = lower_for_generation(model, 256, precision=precision, calibration=prompt(8, 24), **options)
    assert generator.report.fully_delegated and "rotary_in_rows" in generator.report.rewrites
    assert Pte(generator.buffer).plan.non_const_buffer_sizes[-1] // (2 * 64 * 256) == cache_bytes
    assert kl_after(generator, model, prompt(1, 250).flip(1)) < limit


def test_outlier_of_the_first_token_is_spread(monkeypatch):
    model, ids = tiny("llama", **WIDE | {"hidden_size": 512}), prompt(9, 12).index_fill(1, torch.tensor([0]), 1)
    model.model.embed_tokens.weight.data[1, 7] = 3000
    options = {"prefill_length": 1, "precision": "16a8w", "calibration": ids[1:], "verify": False}
    rotated = kl_after(lower_for_generation(model, 16, **options), model, ids[:1], "reference")
    monkeypatch.setattr(pipeline, "NAMES", ())
    assert 10 * rotated < kl_after(lower_for_generation(model, 16, **options), model, ids[:1], "reference")


def test_keys_with_a_large_offset_keep_their_bits():
    model = tiny("llama", **WIDE, attention_bias=True)
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias.data[31] = 200  # the channel that rotates least
    options = {"prefill_length": 1, "precision": "16a8w", "verify": False}
    generator = lower_for_generation(model, 16, calibration=prompt(8, 16), **options)
    assert kl_after(generator, model, prompt(1, 12).flip(1)) < 0.001


@pytest.mark.parametrize(("pack", "error"), [(tables._in_bytes, 0.01), (tables._in_nibbles, 0.09)])
def test_packed_table(pack, error):
    table = torch.randn(50, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 50)[:, None]
    table[3] = 0
    got = looked_up(*pack(table), torch.arange(50))
    assert ((got - table).norm(dim=1) <= 1.2 * error * table.norm(dim=1)).all()


@pytest.mark.sweep
def test_auto():
    model = tiny("llama", **WIDE)
    generator = lower_for_generation(model, 32, prefill_length=8, precision="auto", metric="kl", tolerance=0.01)
    assert generator.lowered.verdict.ok and generator.lowered.plan.narrowest.is_quantized
    assert kl_after(generator, model, prompt(1, 20)) < 0.01


def test_head_and_sensitive_layers_keep_8_bits():
    model = tiny("llama", **WIDE | {"num_hidden_layers": 4}).bfloat16()
    texts = [Text(tokens, {}) for tokens in prompt(4, 16).tolist()]
    # Large weights that meet only zeros change no result, but they set the step of the others.
    layer = model.model.layers[2].mlp
    layer.gate_proj.weight.data[:2], layer.up_proj.weight.data[:2], layer.down_proj.weight.data[:, :2] = 0, 0, 8
    assert wide_layers(private_model(model), texts) == ["lm_head", "model.layers.2.mlp.down_proj"]


def test_weights_in_16_bits_are_not_copied():
    model = tiny("llama", **WIDE | {"hidden_size": 256, "vocab_size": 256, "tie_word_embeddings": True}).bfloat16()
    generator = lower_for_generation(model, 8, prefill_length=1, precision="16a8w", metric="kl", tolerance=0.001)
    held = generator.lowered._evaluator.program.exported["forward"].state_dict
    for path in ("lm_head.weight", "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight"):
        assert held[path].data_ptr() == model.get_parameter(path).data_ptr()
    assert kl_after(generator, model.float(), prompt(1, 5)) < 0.001


@pytest.mark.parametrize("precision", ["fp16", "16a8w"])
@pytest.mark.sweep
def test_plan_builds_the_same_again(precision):
    model, options = tiny("llama", **WIDE), {"prefill_length": 1, "verify": False}
    first = lower_for_generation(model, 8, precision=precision, **options)
    assert lower_for_generation(model, 8, plan=first.lowered.plan, **options).lowered.plan == first.lowered.plan
