"""Tiny models of transformers write on the simulator what they write in PyTorch."""

import logging
import sys
from unittest.mock import Mock

import pytest
import torch
import transformers
from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from tiny_models import SIZES, prompt, same_text, tiny
from transformers.exporters import AutoHfExporter, ExportedModel

from benchmarks.outcome import error_of
from qnn_passes import QnnPassesError
from qnn_passes.runtime.pte import Pte
from qnn_passes.transformers import QnnConfig, QnnExporter, generation, lower_for_generation
from qnn_passes.transformers.token_schedule import TokenSchedule

# Of rows, from the tables and to the cache.
COPIES = {"aten::index_select.out", "dim_order_ops::_to_dim_order_copy.out", "aten::index_put_"}


@pytest.fixture(scope="module")
def llama():
    model = tiny("llama")
    return lower_for_generation(model, max_length=20, prefill_length=8, share_weights=True), model


@pytest.mark.xdist_group("llama")
def test_usual_arguments(llama):
    generator, model = llama
    assert generator.report.fully_delegated and set(Pte(generator.buffer).of("forward").cpu_kernels) == COPIES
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
    generator = lower_for_generation(model, 16, prefill_length=8, precision=precision, repair=False)
    assert generator.report.fully_delegated
    assert generator.lowered.verify(
        samples=TokenSchedule(8, 16).calls(ids[0, :9].tolist()), metric="kl", tolerance=0.003
    ).ok


@pytest.mark.sweep
def test_large_model_is_split_by_layers(monkeypatch):
    monkeypatch.setattr(generation, "_LARGE", 1000)
    model = tiny("llama", num_hidden_layers=1)
    generator = lower_for_generation(model, 12, prefill_length=4, share_weights=True, verify=False)
    decode = Pte(generator.buffer).of("forward")
    assert len(decode.plan.delegates) > 4
    assert set(decode.cpu_kernels) == COPIES
    same_text(generator, model, prompt(1, 6), max_new_tokens=4)


def test_encoder_decoder():
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    model = tiny("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0, **sizes)
    generator = lower_for_generation(model, 8, prefill_length=1, source=prompt(1, 12), share_weights=False)
    assert generator.lowered.methods == ["encode", "forward"]
    same_text(generator, model, prompt(1, 7), max_new_tokens=5)
    with pytest.raises(QnnPassesError, match="need `calibration`"):
        lower_for_generation(model, 8, prefill_length=1, source=prompt(1, 12), precision="16a8w")


def test_model_that_outgrows_a_context_is_refused_at_once():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig()).eval()
    with pytest.raises(QnnPassesError, match=r"12\.3 GiB.*at most 4 GiB"):
        lower_for_generation(model)


def test_exporter(tmp_path):
    model = tiny("bert", transformers.AutoModel, **SIZES | {"num_hidden_layers": 1})
    inputs = {"input_ids": prompt(2, 6), "attention_mask": torch.ones(2, 6, dtype=torch.long)}
    exporter = AutoHfExporter.from_config(config := QnnConfig(soc="sm8550"))
    assert isinstance(exporter, QnnExporter)
    exported = exporter.export(model, inputs, config)
    assert exported.program.report.soc == "SM8550"
    exported.save_pretrained(tmp_path)
    for candidate in (exported, ExportedModel.from_pretrained(tmp_path)):
        got = candidate(**dict(reversed(inputs.items())))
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
    assert (generator.lowered.verdict.ok, generator.lowered.verdict.methods) == (True, ["forward_chunk", "forward"])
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


def test_cache_counts_towards_a_context():
    model = tiny("llama", max_position_embeddings=1 << 26)
    with pytest.raises(QnnPassesError, match=r"and the cache take 8\.0 GiB.*lower max_length"):
        lower_for_generation(model, 1 << 26)


@pytest.mark.xdist_group("llama")
def test_estimate_counts_what_moves(llama):
    """Two layers have 2 heads of 8 channels, for keys and for values, in fp16. The cache is rounded up to 32 slots."""
    estimate, row = llama[0].lowered.estimate(method="decode"), 2 * 2 * 8 * 2 * 2
    tables = 4 * (32 + 2 * 8)
    assert (estimate.method, estimate.cpu_copy_bytes) == ("forward", tables + row)
    assert 0 <= estimate.io_bytes - (tables + 33 * row + 4 * 96) <= 16  # the position, and perhaps the token
    assert llama[0].lowered.estimate(method="prefill").cpu_copy_bytes == 8 * (tables + row)


def test_contexts_share_their_spill_buffer():
    generator = lower_for_generation(tiny("llama", num_hidden_layers=1), 8, prefill_length=1, contexts=2, verify=False)
    delegates = Pte(generator.buffer).plan.delegates
    options = [flatbuffer_to_option(generate_qnn_executorch_option(delegate.compile_specs)) for delegate in delegates]
    assert [option.backend_options.htp_options.use_multi_contexts for option in options] == [True, True]


def test_model_is_left_as_it_was():
    model = tiny("llama", num_hidden_layers=1, tie_word_embeddings=True).bfloat16()
    before = repr(model), model.config.to_json_string(), model.config._attn_implementation
    weights = {name: data.clone() for name, data in model.state_dict().items()}
    lower_for_generation(model, 8, prefill_length=1, precision="16a8w", verify=False)
    assert (repr(model), model.config.to_json_string(), model.config._attn_implementation) == before
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
