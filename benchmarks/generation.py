"""SmolLM2-135M-Instruct in each precision. Writes docs/generation.md."""

import argparse
import functools
import time

import torch
import transformers

from qnn_passes.transformers import lower_for_generation
from qnn_passes.verification.metrics import named_loss

from . import pages, sweep

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = ["fp16", "16a8w", "16a4w_block"]
MAX_LENGTH, CHUNK, NEW_TOKENS, SIMULATED = 160, 32, 128, 16
QUESTIONS = [
    "Which river runs through Paris?",
    "Write a poem about the sea.",
    "How do vaccines work?",
    "What is a hash table?",
]
TOPICS = ["gravity", "baking bread", "sorting in Python", "the Roman Empire", "the number 17", "sleep", "jazz", "tides"]


def answered(model, tokenizer, question):
    """The end of the prompt, and then a sampled answer."""
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    count = dict.fromkeys(["min_new_tokens", "max_new_tokens"], NEW_TOKENS)
    return model.generate(prompt[:, NEW_TOKENS - MAX_LENGTH :], do_sample=True, **count)


def followed(generator, text, count, target):
    """The logits before each of the first `count` tokens of the answer."""

    def next_of_text(seen, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, text[0, seen.shape[1]], 0)

    wanted = {"max_new_tokens": count, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    return torch.cat(
        generator.generate(text[:, :-NEW_TOKENS], target=target, logits_processor=[next_of_text], **wanted).logits
    )


@torch.no_grad()
def measure(precision):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    answer = functools.partial(answered, model, transformers.AutoTokenizer.from_pretrained(NAME))
    texts = list(map(answer, QUESTIONS))
    calibration = [answer(f"Tell me about {topic}.") for topic in TOPICS] if precision != "fp16" else None
    options, started = {"prefill_length": CHUNK, "precision": precision, "calibration": calibration}, time.monotonic()
    generator = lower_for_generation(model, MAX_LENGTH, verify=False, cache="", **options)
    lowered, seconds = generator.lowered, time.monotonic() - started
    want = torch.cat([model(text).logits[0, -NEW_TOKENS - 1 : -1] for text in texts])
    got = torch.cat([followed(generator, text, NEW_TOKENS, "reference") for text in texts])
    first = followed(generator, texts[0], SIMULATED, "simulator"), got[:SIMULATED]
    return {
        "KL": f"{named_loss('kl', got, want):.2g}",
        "Same token": f"{(got.argmax(1) == want.argmax(1)).float().mean():.0%}",
        "KL of 16: simulator, CPU": ", ".join(f"{named_loss('kl', logits, want[:SIMULATED]):.2g}" for logits in first),
        "Prefill": f"{lowered.estimate('QCS9100', method='prefill').cycles / CHUNK / 1e6:.2f}",
        "Decode": f"{lowered.estimate('QCS9100', method='decode').cycles / 1e6:.2f}",
        "File, MB": round(len(lowered.buffer) / 1e6),
        "Lowering, s": round(seconds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PRECISIONS)
    only = parser.parse_args().only
    works = {precision: functools.partial(measure, precision) for precision in ([only] if only else PRECISIONS)}
    results = sweep.run(works, sweep.journal("generation", "ours"), jobs=1, seconds=3600)
    if not only:
        rows = [[name, *(figures.get(key, "") for key in results["fp16"])] for name, figures in results.items()]
        pages.update("generation.md", figures=pages.table(["Precision", *results["fp16"]], rows))


if __name__ == "__main__":
    main()
