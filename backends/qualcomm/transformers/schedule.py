"""Which calls bring the cache from the tokens that it holds to those that are asked for."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

PREFILL, DECODE, ENCODE = "prefill", "decode", "encode"
Step = tuple[Tensor, Tensor, Tensor]  # the tokens, the position of the first, and the index of the last


def step_inputs(tokens: Sequence[int], start: int, width: int) -> Step:
    """What pads the tokens lands behind them in the cache, where the causal mask hides it."""
    padded = [*tokens, *[tokens[-1]] * (width - len(tokens))]
    return torch.tensor([padded]), torch.tensor([start]), torch.tensor([len(tokens) - 1])


def calls_for(tokens: Sequence[int], held: Sequence[int], chunk: int, max_length: int) -> Iterator[tuple[str, Step]]:
    """The last of them gives the logits after `tokens`."""
    done = next((index for index, pair in enumerate(zip(tokens, held, strict=False)) if pair[0] != pair[1]), len(held))
    done = min(done, len(tokens) - 1)
    while done < len(tokens):
        width = chunk if len(tokens) - done > 1 else 1
        start = min(done, max_length - width)  # a chunk at the end of the cache reads some tokens again
        yield PREFILL if width > 1 else DECODE, step_inputs(tokens[start : start + width], start, width)
        done = start + width
