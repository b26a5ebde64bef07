"""SmolLM2-135M-Instruct on the simulator in each precision. Writes docs/generation.md."""

import argparse
import functools
import time

import psutil
import torch
import transformers

from qnn_passes.runtime.pte import Pte
from qnn_passes.transformers import lower_for_generation
from qnn_passes.transformers.schedule import calls_for
from qnn_passes.verification.metrics import named_loss

from . import pages, sweep
from .resources import with_peak

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = {each: (each, None) for each in ("fp16", "16a8w", "16a4w_block")} | {"fp16, `contexts=1`": ("fp16", 1)}
MAX_LENGTH, CHUNK, NEW_TOKENS = 128, 32, 8
QUESTIONS = ["What is the capital of France, and which river runs through it?", "Write a short poem about the sea."]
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


def followed(lowered, answers):
    """The logits at each new token, after PyTorch's tokens up to it."""
    found, held = [], []
    with lowered.session() as session:
        for tokens in (each.sequences[0].tolist() for each in answers):
            for end in range(len(tokens) - NEW_TOKENS, len(tokens)):
                for method, inputs in calls_for(tokens[:end], held, CHUNK, MAX_LENGTH):
                    (logits,) = session.run(*inputs, method=method)
                found, held = [*found, logits], tokens[:end]
    return torch.cat(found)


@torch.no_grad()
def measure(precision, contexts):
    before = psutil.Process().memory_full_info().pss
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    weights = sum(each.nbytes for each in model.parameters())
    prompts = [chat(tokenizer, f"Tell me about {each}.") for each in TOPICS] if precision != "fp16" else []
    texts, started = [model.generate(each, max_length=MAX_LENGTH) for each in prompts], time.monotonic()
    options = {"prefill_length": CHUNK, "precision": precision, "calibration": texts or None, "contexts": contexts}
    generator, peak = with_peak(lambda: lower_for_generation(model, MAX_LENGTH, verify=False, cache="", **options))
    lowered, seconds = generator.lowered, time.monotonic() - started
    cost = {"File, MB": round(len(lowered.buffer) / 1e6), "Lowering, s": round(seconds)}
    cost["Memory"] = f"{(peak - before) / weights:.2f}"
    if contexts:
        return cost
    wanted = {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    answers = [model.generate(chat(tokenizer, each), **wanted) for each in QUESTIONS]
    got, pte = followed(lowered, answers), Pte(lowered.buffer)
    want = torch.cat([logits for each in answers for logits in each.logits])
    kernels = sum(len(pte.of(each).cpu_kernels) for each in pte.methods)
    return {
        "KL": f"{named_loss('kl', got, want):.2g}",
        "Same token": f"{int((got.argmax(1) == want.argmax(1)).sum())} of {len(want)}",
        "Prefill": f"{lowered.estimate('QCS9100', method='prefill').cycles / CHUNK / 1e6:.2f}",
        "Decode": f"{lowered.estimate('QCS9100', method='decode').cycles / 1e6:.2f}",
        "On the CPU": f"{1 - lowered.report.htp_share:.0%}, {kernels} kernels",
    } | cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ROWS)
    only = parser.parse_args().only
    works = {each: functools.partial(measure, *ROWS[each]) for each in ([only] if only else ROWS)}
    results = sweep.run(works, sweep.journal("generation", "ours"), jobs=1, seconds=3600)
    if not only:
        rows = [[name, *(each.get(key, "") for key in results["fp16"])] for name, each in results.items()]
        pages.update("generation.md", figures=pages.table(["Precision", *results["fp16"]], rows))


if __name__ == "__main__":
    main()
