"""The names in the file of a language model."""

from collections.abc import Sequence

from torch import Tensor
from torch.export import ExportedProgram

from ..capture.inputs import input_names, input_values

# ExecuTorch's runner would take methods named "prefill" and "decode", and share no state between them.
STEP, CHUNK, ENCODE = "forward", "forward_chunk", "encode"
MAX_LENGTH = "get_max_seq_len"  # a constant that the runner needs
TAKES_PROMPTS = "enable_dynamic_shape"  # one that tells it to pass a whole prompt in one call


def without_padding(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Converts the inputs of a chunk to those of a step that takes prompts."""
    tokens, start, *last = inputs
    return [tokens[:, : int(last[0]) + 1].contiguous() if last else tokens, start]


def tokens_of(program: ExportedProgram) -> int:
    """Returns how many tokens a step or a chunk reads, and 0 for any other program."""
    is_ours = input_names(program)[:2] == ["input_ids", "start"]
    return next(iter(input_values(program).values())).numel() if is_ours else 0
