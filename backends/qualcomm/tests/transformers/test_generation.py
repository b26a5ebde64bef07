"""Tiny models of transformers write on the simulator what they write in PyTorch."""

import logging
import sys
from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers.exporters import AutoHfExporter, ExportedModel

from benchmarks.outcome import error_of
from qnn_passes import QnnPassesError
from qnn_passes.runtime.pte import Pte
from qnn_passes.transformers import QnnConfig, QnnExporter, generation, lower_for_generation
from qnn_passes.transformers.schedule import calls_for

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
GROUPED = {**SIZES, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "gemma3_text": GROUPED
    | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": GROUPED,
    "gpt2": {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4},
}


def tiny(kind, auto=transformers.AutoModelForCausalLM, **settings):
    """With weights large enough that the next token depends on the earlier ones."""
    torch.manual_seed(0)
    settings = {"initializer_range": 0.15, "tie_word_embeddings": False, **TOKENS, **CONFIGS.get(kind, {}), **settings}
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def prompt(*shape):
    return torch.randint(2, 96, shape, generator=torch.Generator().manual_seed(1))


def same_text(generator, model, *inputs, **arguments):
    arguments |= {"return_dict_in_generate": True, "output_logits": True}
    got, want = (each.generate(*inputs, **arguments) for each in (generator, model))
    assert got.sequences.tolist() == want.sequences.tolist()
    assert error_of(list(got.logits), list(want.logits)) < 0.02


@pytest.mark.parametrize("kind", [each for each in CONFIGS if each != "llama"])
@pytest.mark.sweep
def test_greedy_tokens(kind):
    model = tiny(kind)
    generator = lower_for_generation(model, max_length=20, prefill_length=8, share_weights=False, verify=False)
    assert generator.report.fully_delegated
    same_text(generator, model, prompt(1, 11), max_new_tokens=8)


@pytest.fixture(scope="module")
def llama():
    model = tiny("llama")
    return lower_for_generation(model, max_length=20, prefill_length=8), model


@pytest.mark.xdist_group("llama")
def test_usual_arguments(llama):
    generator, model = llama
    assert not Pte(generator.buffer).of("decode").cpu_kernels
    same_text(generator, model, prompt(1, 11), max_new_tokens=8)
    same_text(generator, model, prompt(1, 18), max_new_tokens=2, repetition_penalty=1.5)
    same_text(generator, model, prompt(1, 3), max_new_tokens=3, num_beams=2)
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    same_text(generator, model, input_ids=prompt(2, 4) * mask, attention_mask=mask, max_new_tokens=2)


@pytest.mark.xdist_group("llama")
def test_streams_until_the_cache_is_full(llama):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    tokens = llama[0].generate(prompt(1, 17), streamer=(seen := Streamer()), do_sample=True, top_k=5)
    assert [*map(int, seen[1:-1]), seen[-1]] == [*tokens[0, 17:].tolist(), "end"]
    assert tokens.shape == (1, 20)


@pytest.mark.xdist_group("llama")
@pytest.mark.parametrize(("length", "arguments"), [(20, {}), (15, {"max_new_tokens": 6}), (3, {"max_length": 21})])
def test_past_max_length_is_refused(llama, length, arguments):
    with pytest.raises(QnnPassesError, match="max_length=20"):
        llama[0].generate(prompt(1, length), **arguments)


def test_quantized_by_the_models_own_paths():
    model, ids = tiny("llama", num_hidden_layers=1), prompt(1, 10)
    precision = {"": "16a8w", "lm_head": "fp16"}
    generator = lower_for_generation(
        model, 16, prefill_length=8, precision=precision, share_weights=False, repair=False
    )
    assert generator.report.fully_delegated
    assert generator.lowered.verify(samples=calls_for(ids[0, :9].tolist(), [], 8, 16), metric="kl", tolerance=0.003).ok


@pytest.mark.sweep
def test_large_model_is_split_by_layers(monkeypatch):
    monkeypatch.setattr(generation, "_LARGE", 1000)
    model = tiny("llama", num_hidden_layers=1)
    generator = lower_for_generation(model, 12, prefill_length=4, verify=False)
    decode = Pte(generator.buffer).of("decode")
    assert len(decode.plan.delegates) > 4
    assert not decode.cpu_kernels
    same_text(generator, model, prompt(1, 6), max_new_tokens=4)


def test_encoder_decoder():
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    model = tiny("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0, **sizes)
    generator = lower_for_generation(model, 8, prefill_length=1, source=prompt(1, 12), share_weights=False)
    assert generator.lowered.methods == ["encode", "decode"]
    same_text(generator, model, prompt(1, 7), max_new_tokens=5)
    with pytest.raises(QnnPassesError, match="need `calibration`"):
        lower_for_generation(model, 8, prefill_length=1, source=prompt(1, 12), precision="16a8w")


def test_model_that_outgrows_a_context_is_refused_at_once():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig()).eval()
    with pytest.raises(QnnPassesError, match=r"12\.6 GiB.*at most 4 GiB"):
        lower_for_generation(model)


def test_exporter(tmp_path):
    model = tiny("bert", transformers.AutoModel, **SIZES | {"num_hidden_layers": 1})
    inputs = {"input_ids": prompt(2, 6), "attention_mask": torch.ones(2, 6, dtype=torch.long)}
    exporter = AutoHfExporter.from_config(config := QnnConfig(soc="sm8550"))
    assert isinstance(exporter, QnnExporter)
    exported = exporter.export(model, inputs, config)
    assert exported.program.report.soc == "SM8550"
    exported.save_pretrained(tmp_path)
    for each in (exported, ExportedModel.from_pretrained(tmp_path)):
        got = each(**dict(reversed(inputs.items())))
        assert error_of([got.pooler_output], [model(**inputs).pooler_output.detach()]) < 0.02


@pytest.mark.xdist_group("llama")
@pytest.mark.parametrize("name", ["pixel_values", "position_ids", "token_type_ids", "inputs_embeds", "encoder_outputs"])
def test_input_that_generation_would_drop_is_refused(llama, name):
    generator, model = llama
    inputs = {"input_ids": prompt(1, 3), name: torch.ones(1, 3)}
    for call in (lambda: generator.generate(**inputs), lambda: generator.generate(inputs)):
        with pytest.raises(QnnPassesError, match=f"{name} would be ignored"):
            call()
    if name != "token_type_ids":
        with pytest.raises(QnnPassesError, match=f"{name} would be ignored"):
            lower_for_generation(model, 8, precision="16a8w", calibration=[inputs])


@pytest.mark.xdist_group("llama")
def test_file_is_verified_and_the_reference_writes_the_same(llama):
    generator, model = llama
    assert (generator.lowered.verdict.ok, generator.lowered.verdict.methods) == (True, ["prefill", "decode"])
    got = generator.generate(prompt(1, 11), max_new_tokens=8, target="reference")
    assert got.tolist() == model.generate(prompt(1, 11), max_new_tokens=8).tolist()


@pytest.mark.xdist_group("llama")
def test_progress_never_writes_into_streamed_text(llama, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logging.getLogger("qnn_passes"), "debug", lambda _, line: print(line, file=sys.stderr))
    llama[0].generate(prompt(1, 4), max_new_tokens=2)
    assert "Generating" in capsys.readouterr().err
    llama[0].generate(prompt(1, 4), max_new_tokens=2, streamer=Mock())
    assert capsys.readouterr().err == ""
