"""The saved file in ExecuTorch's TextLLMRunner, which is the class behind Android's LlmModule."""

import pytest
import tokenizers
import torch
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from tiny_models import tiny

from qnn_passes.runtime.pte import Pte
from qnn_passes.support.isolation import isolated
from qnn_passes.transformers import generation, lower_for_generation


def check_writes_pytorchs_text(buffer, model, tmp_path):
    letters = {chr(33 + index): index for index in range(94)} | {"Ġ": 94, "Ċ": 95}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "model.pte").write_bytes(buffer)
    prompts = ["hello world", "again", "a text of 3 chunks."]

    def written():
        runner, texts = TextLLMRunner(str(tmp_path / "model.pte"), str(tmp_path / "tokenizer.json")), []
        for text in prompts:
            runner.generate(
                text, GenerationConfig(echo=False, max_new_tokens=12, temperature=0.0), (pieces := []).append
            )
            runner.reset()
            texts.append("".join(pieces))
        return texts

    def expected(text):
        ids = torch.tensor([tokenizer.encode(text).ids])
        return tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :].tolist())

    assert isolated(written, "The runner", 120)[0] == list(map(expected, prompts))


@pytest.mark.parametrize("kind", ["llama", pytest.param("lfm2", marks=pytest.mark.sweep)])
def test_default_file_reads_prompts_in_chunks(tmp_path, kind):
    generator = lower_for_generation(model := tiny(kind), 32, prefill_length=8, verify=False)
    assert Pte(generator.buffer).takes_prompts
    check_writes_pytorchs_text(generator.buffer, model, tmp_path)


def test_large_model_shares_its_weights(tmp_path, monkeypatch):
    """Only a device loads that file, so the runner gets the same methods and constants in an unshared build."""
    monkeypatch.setattr(generation, "_MOST_STORED_TWICE", 1000)
    model = tiny("llama", num_hidden_layers=1)
    lowered = lower_for_generation(model, 32, prefill_length=8, verify=False).lowered
    shared, unshared = Pte(lowered.buffer), lowered._evaluator.executable(lowered.plan, "simulator").pte
    assert (shared.shares_weights, unshared.shares_weights) == (True, False)
    assert shared.methods == unshared.methods and not unshared.takes_prompts
    assert "one token a call" in str(lowered.report)
    check_writes_pytorchs_text(unshared.buffer, model, tmp_path)
