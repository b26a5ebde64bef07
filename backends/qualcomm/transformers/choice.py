"""Finds the fastest steps that give the model's own logits, by running both in PyTorch."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.language import ENCODE
from ..errors import QnnPassesError, first_line
from ..support import progress
from ..support.host import quietly
from ..verification.metrics import named_loss
from .embedding import image_features
from .steps import Probe, Steps, uncached_logits
from .token_schedule import TokenSchedule

_TOLERANCE = 5e-4  # of the largest logit
_STEPPED = 3  # tokens after the prompt


def choose_steps(model: Any, probe: Probe, source: Mapping[str, Tensor], max_length: int, chunk: int) -> Steps:
    """Tries our attention and chunked reading first, as not every model is right with them."""
    with progress.stage("Checking the cache in PyTorch"), quietly(), torch.no_grad():
        ids = _text(model, source, max_length, chunk)
        want, problem = uncached_logits(model, ids, source)[0, -_STEPPED:], ""
        # A window that jumps would show only in a text that is longer than it.
        slides = not getattr(model.config.get_text_config(decoder=True), "attention_chunk_size", None)
        for own_attention, width in itertools.product([True] * slides + [False], [chunk] + [1] * probe.is_recurrent):
            try:
                steps = Steps(model, probe, source, max_length, width, own_attention)
                # A recurrence forgets, so a state that a chunk ignores shows best after a short one.
                schedules = {
                    steps.schedule,
                    replace(steps.schedule, chunk=min(width, 2) if probe.is_recurrent else width),
                }
                error = max(
                    named_loss("max_error", _stepped(steps, schedule, ids, source), want) for schedule in schedules
                )
                if error <= _TOLERANCE:
                    return steps
                problem = f"its logits are off by {error:.1%}"
            except Exception as failure:
                problem = first_line(failure)
    raise QnnPassesError(
        f"{type(model).__name__} does not work with a cache of a fixed size ({problem}). Give its step to "
        "qnn_passes.lower, with its state in buffers."
    )


def _text(model: Any, source: Mapping[str, Tensor], max_length: int, chunk: int) -> list[int]:
    """Returns random tokens for two chunks and a few steps, after those of any image."""
    image: Any = getattr(model.config, "image_token_id", None)
    count = len(image_features(model, source)) if source and not model.config.is_encoder_decoder else 0
    if count + 2 > max_length:
        raise QnnPassesError(f"The image takes {count} tokens, and max_length is {max_length}. Raise it.")
    vocabulary = model.get_input_embeddings().num_embeddings
    drawn = torch.randint(vocabulary, [2 * chunk + 2 + _STEPPED], generator=torch.Generator().manual_seed(0)).tolist()
    first, *others = (token for token in drawn if token not in (image, getattr(model.config, "pad_token_id", None)))
    return [first, *[image] * count, *others][:max_length]


def _stepped(steps: Steps, schedule: TokenSchedule, ids: list[int], source: Mapping[str, Tensor]) -> Tensor:
    found, held = [], list[int]()
    if source:
        steps.run(ENCODE, source)
    for tokens in (ids[:end] for end in range(1, len(ids) + 1)[-_STEPPED:]):
        found.append([steps.run(*call) for call in schedule.calls(tokens, held)][-1])
        held = tokens
    steps.reset()
    return torch.cat(found)
