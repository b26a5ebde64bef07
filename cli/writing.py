"""`qnn-passes generate`."""

import sys
from pathlib import Path
from typing import Any

import torch

from qnn_passes import QnnPassesError
from qnn_passes.errors import first_line
from qnn_passes.support.files import write_atomically
from qnn_passes.transformers import lower_for_generation
from qnn_passes.transformers.libraries import NO_REMOTE_CODE, location
from qnn_passes.transformers.media import read_lines

from .arguments import options_of, target_of, written
from .loading import existing
from .options import document


def generate(given: dict[str, Any]) -> None:
    """Compiles a language model and streams its answer to standard output, unless JSON is wanted."""
    import transformers  # after the import that says how to install it

    name = location(given["model"])
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **NO_REMOTE_CODE)
        has_encoder = transformers.AutoConfig.from_pretrained(name, **NO_REMOTE_CODE).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(name, dtype=torch.float32, **NO_REMOTE_CODE)
    except Exception as error:
        raise QnnPassesError(f"Cannot load {name} as a model from text to text ({first_line(error)}).") from None

    def tokens(text: str) -> Any:
        if not (given["chat"] and tokenizer.chat_template):
            return tokenizer(text, return_tensors="pt")["input_ids"]
        messages = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    prompt, new, options = tokens(given["prompt"]), given["max_new_tokens"], options_of(given)
    first_new = 1 if has_encoder else prompt.shape[1]  # a decoder of its own starts with one token
    if not prompt.numel() or max(prompt.shape[1], first_new + new) > given["max_length"]:
        raise QnnPassesError(
            f"The prompt has {prompt.shape[1]} tokens. It needs at least one, and with {new} new ones it must fit in "
            f"--max-length {given['max_length']}."
        )
    options["calibration"] = (
        list(map(tokens, read_lines(existing(given["calibration"])))) if given["calibration"] else None
    )
    if has_encoder:  # the file takes any source up to that length
        options["source"] = prompt[:, torch.arange(given["max_length"]) % prompt.shape[1]]
    generator = lower_for_generation(model, given["max_length"], prefill_length=given["prefill_length"], **options)
    if given["output"]:
        generator.save(given["output"])
        print(written(given["output"], generator), file=sys.stderr)
        if tokenizer.is_fast:
            print(f"Wrote its tokenizer to {_save_tokenizer(tokenizer, given['output'])}.", file=sys.stderr)
    for name, report in (generator.report.methods or {"forward": generator.report}).items():
        if report.tokens_per_second:
            print(f"{name}: {report.describe_latency(bool(report.cpu_ops))}", file=sys.stderr)
    streamer = None if given["as_json"] else transformers.TextStreamer(tokenizer, True, skip_special_tokens=True)
    arguments = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new, "do_sample": False, "num_beams": 1}
    ids = generator.generate(prompt, streamer=streamer, target=target_of(given), **arguments)[0, first_new:]
    if given["as_json"]:
        print(document(text=tokenizer.decode(ids, skip_special_tokens=True), tokens=ids.tolist()))


def _save_tokenizer(tokenizer: Any, pte: Path) -> Path:
    """Writes tokenizer.json beside the file, or under the file's own name where that would replace another."""
    data, path = tokenizer.backend_tokenizer.to_str().encode(), pte.expanduser().with_name("tokenizer.json")
    if path.exists() and not (path.is_file() and path.read_bytes() == data):
        path = path.with_name(f"{pte.name}.tokenizer.json")
    write_atomically(path, data)
    return path
