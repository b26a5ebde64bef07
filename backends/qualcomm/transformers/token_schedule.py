"""Which calls bring the cache from the tokens that it holds to those that are asked for."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.language import CHUNK, STEP

ALIASES = {"decode": STEP, "prefill": CHUNK}
TokenCall = tuple[str, tuple[Tensor, ...]]


@dataclass(frozen=True)
class TokenSchedule:
    """Splits a text into chunks and single steps.

    `pads` says that a short chunk may be padded, which a recurrent state does not allow. `rewinds` says that a call may
    start at an earlier position, which neither a recurrent state nor a sliding window allows.
    """

    chunk: int
    max_length: int
    pads: bool = True
    rewinds: bool = True

    @property
    def examples(self) -> dict[str, tuple[Tensor, ...]]:
        """The inputs of a chunk, and of a step after it."""
        after = min(self.chunk, self.max_length - 1)
        return dict([self.call([1] * self.chunk, 0, self.chunk), self.call([1], after, 1)])

    def call(self, tokens: Sequence[int], start: int, width: int) -> TokenCall:
        """Returns the call that reads `width` tokens from `start`.

        Padding lands behind the text in the cache, where the causal mask hides it. It repeats the text, as calibration
        would overrate a single repeated token.
        """
        padded = itertools.islice(itertools.cycle(tokens), start, start + width)
        inputs = torch.tensor([list(padded)]), torch.tensor([start])
        if width == 1:
            return STEP, inputs
        return CHUNK, (*inputs, torch.tensor([min(len(tokens) - start, width) - 1])) if self.pads else inputs

    def calls(self, tokens: Sequence[int], held: Sequence[int] = ()) -> Iterator[TokenCall]:
        """Yields the calls that take the cache from `held` to `tokens`. The last gives the logits after `tokens`."""
        pairs = enumerate(zip(tokens, held, strict=False))
        done = min(next((index for index, (new, old) in pairs if new != old), len(held)), len(tokens) - 1)
        done = done if self.rewinds or done == len(held) else 0
        while left := max(len(tokens) - done, 0):
            width = self.chunk if left >= (2 if self.pads else self.chunk) else 1
            start = min(done, self.max_length - width)  # a chunk at the end of the cache reads some tokens again
            yield self.call(tokens, start, width)
            done = start + width
