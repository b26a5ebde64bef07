"""SmolLM2-135M-Instruct on the simulator in each precision. Writes docs/generation.md."""

import argparse
import functools
import time

import psutil
import torch
import transformers

from qnn_passes.analysis.metrics import named_loss
from qnn_passes.targets.pte import Pte
from qnn_passes.transformers import lower_for_generation
from qnn_passes.transformers.schedule import calls_for

from . import pages, sweep
from .resources import with_peak

NAME, PRECISIONS = "HuggingFaceTB/SmolLM2-135M-Instruct", ("fp16", "16a8w", "16a4w_block")
MAX_LENGTH, CHUNK, NEW_TOKENS = 128, 32, 8
QUESTION = "What is the capital of France, and which river runs through it?"
TOPICS = [
    "gravity",
    "baking bread",
    "sorting a list in Python",
    "the Roman Empire",
    "the number 17",
    "sleep",
    "jazz",
    "tides",
]


def chat(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


@torch.no_grad()
def measure(precision):
    before = psutil.Process().memory_full_info().pss
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer, weights = (
        transformers.AutoTokenizer.from_pretrained(NAME),
        sum(each.nbytes for each in model.parameters()),
    )
    prompts = [chat(tokenizer, f"Tell me about {each}.") for each in TOPICS] if precision != "fp16" else []
    texts, started = [model.generate(each, max_length=MAX_LENGTH) for each in prompts], time.monotonic()
    options = {"prefill_length": CHUNK, "precision": precision, "calibration": texts or None}
    generator, peak = with_peak(lambda: lower_for_generation(model, MAX_LENGTH, **options))
    lowered, seconds, prompt = generator.lowered, time.monotonic() - started, chat(tokenizer, QUESTION)
    want = model.generate(prompt, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True, output_logits=True)
    tokens, got, held = want.sequences[0].tolist(), [], []
    with lowered.session() as session:
        for end in range(prompt.shape[1], len(tokens)):
            for method, inputs in calls_for(tokens[:end], held, CHUNK, MAX_LENGTH):
                (logits,) = session.run(*inputs, method=method)
            got, held = [*got, logits], tokens[:end]
    got, want, pte = torch.cat(got), torch.cat(want.logits), Pte(lowered.buffer)
    return {
        "KL": f"{named_loss('kl', got, want):.2g}",
        "Same token": f"{int((got.argmax(1) == want.argmax(1)).sum())} of {len(want)}",
        "File, MB": round(len(lowered.buffer) / 1e6),
        "Prefill": f"{lowered.estimate('QCS9100', method='prefill').cycles / CHUNK / 1e6:.2f}",
        "Decode": f"{lowered.estimate('QCS9100', method='decode').cycles / 1e6:.2f}",
        "On the CPU": f"{1 - lowered.report.htp_share:.0%}, {sum(len(pte.of(each).cpu_kernels) for each in pte.methods)} kernels",
        "Lowering, s": round(seconds),
        "Memory": f"{(peak - before) / weights:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PRECISIONS)
    only = parser.parse_args().only
    works = {each: functools.partial(measure, each) for each in ([only] if only else PRECISIONS)}
    results = sweep.run(works, sweep.journal("generation", "ours"), jobs=1, seconds=3600)
    if not only:
        rows = [[name, *each.values()] for name, each in results.items()]
        pages.update("generation.md", figures=pages.table(["Precision", *results["fp16"]], rows))


if __name__ == "__main__":
    main()
