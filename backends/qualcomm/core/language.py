"""The names in the file of a language model."""

from collections.abc import Sequence

from torch import Tensor

# ExecuTorch's runner would take methods named "prefill" and "decode", and share no state between them.
STEP, CHUNK, ENCODE = "forward", "forward_chunk", "encode"
MAX_LENGTH = "get_max_seq_len"  # a constant that the runner needs
TAKES_PROMPTS = "enable_dynamic_shape"  # one that tells it to pass a whole prompt in one call


def without_padding(inputs: Sequence[Tensor]) -> list[Tensor]:
    """From the inputs of CHUNK, those of a STEP that takes prompts."""
    tokens, start, *last = inputs
    return [tokens[:, : int(last[0]) + 1].contiguous() if last else tokens, start]
