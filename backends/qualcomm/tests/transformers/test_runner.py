"""The saved file in ExecuTorch's TextLLMRunner, which is the class behind Android's LlmModule."""

import pytest
import tokenizers
import torch
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from tiny_models import tiny

from qnn_passes.support.isolation import isolated
from qnn_passes.transformers import lower_for_generation


@pytest.mark.parametrize("kind", ["llama", pytest.param("lfm2", marks=pytest.mark.sweep)])
def test_writes_pytorchs_text(tmp_path, kind):
    letters = {chr(33 + index): index for index in range(94)} | {"Ġ": 94, "Ċ": 95}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model, prompts = tiny(kind), ["hello world", "again", "a text of 3 chunks."]
    lower_for_generation(model, 32, prefill_length=8, share_weights=False, verify=False).save(tmp_path / "model.pte")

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
