"""The memory and the time that lowering takes at the size of Llama 3.2 1B, with random weights in bf16.

Writes docs/generation.md.
"""

import argparse
import time

import torch
import transformers

from qnn_passes.transformers import lower_for_generation

from . import pages
from .resources import with_peak

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES |= {"vocab_size": 128256, "tie_word_embeddings": True}
LAYERS, MAX_LENGTH, CALIBRATION = 16, 1024, (2, 66)


@torch.no_grad()
def measure(precision, layers):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=layers, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    options = {"precision": precision, "calibration": torch.randint(config.vocab_size, CALIBRATION)}
    started = time.monotonic()
    generator, peak = with_peak(lambda: lower_for_generation(model, MAX_LENGTH, verify=False, cache="", **options))
    return {
        "Weights, GB": f"{2 * model.num_parameters() / 1e9:.1f}",
        "File, GB": f"{len(generator.buffer) / 1e9:.2f}",
        "Peak, GB": f"{peak / 1e9:.1f}",
        "Lowering, minutes": round((time.monotonic() - started) / 60),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="16a4w_block")
    parser.add_argument("--layers", type=int, default=LAYERS, help="With fewer, it writes no table.")
    given = parser.parse_args()
    print(figures := {"Precision": given.precision} | measure(given.precision, given.layers))
    if given.layers == LAYERS:
        pages.update("generation.md", large=pages.table(list(figures), [list(figures.values())]))


if __name__ == "__main__":
    main()
