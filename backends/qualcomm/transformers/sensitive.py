"""The layers of a language model that keep 8 bits where the others have fewer."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..quantization.sensitivity import random_direction
from ..support import progress
from ..support.host import quietly
from .steps import uncached_logits
from .texts import Text

_TEXTS, _TOKENS = 4, 128  # at most
_MOST_WEIGHTS = 0.05  # of those of all layers
_WORTH_8_BITS = 4.0  # times the mean loss for each weight


def wide_layers(model: Any, texts: Sequence[Text]) -> list[str]:
    """Returns the paths of the head, whose errors no later layer evens out, and of the few layers that would
    lose most.
    """
    head = model.get_output_embeddings()
    paths = {module: path for path, module in model.named_modules()}
    layers = [module for module in paths if _is_layer(module) and module is not head]
    with progress.stage("Measuring how much each layer matters"), quietly():
        losses = _losses(model, layers, texts[:_TEXTS])
    total, chosen = sum(layer.weight.numel() for layer in layers), [head] * (head is not None)
    room = _MOST_WEIGHTS * total
    for layer in sorted(losses, key=lambda layer: -losses[layer] / layer.weight.numel()):
        if (size := layer.weight.numel()) <= room and losses[layer] / size > _WORTH_8_BITS * losses.total() / total:
            chosen, room = [*chosen, layer], room - size
    return [paths[layer] for layer in chosen]


def _is_layer(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def _losses(model: Any, layers: list[Any], texts: Sequence[Text]) -> collections.Counter[Any]:
    """The KL that each layer adds, up to one factor, if its weights err by a share of their own size.

    The first token does not count: its large inputs are few enough for GPTQ to make up for.
    """
    losses, seen = collections.Counter[Any](), list[tuple[Any, Tensor, Tensor]]()

    def note(layer: Any, inputs: tuple[Tensor, ...], result: Tensor) -> Tensor:
        result = result if result.requires_grad else result.clone().requires_grad_()
        seen.append((layer, inputs[0].detach().square().sum(-1).flatten(), result))
        return result

    hooks, random = [layer.register_forward_hook(note) for layer in layers], torch.Generator().manual_seed(0)
    for text in texts:
        with torch.inference_mode(False), torch.enable_grad():
            tokens = text.tokens if text.source else text.tokens[:_TOKENS]  # an image needs all of its own
            logits = uncached_logits(model, tokens, text.source)
            pull = (logits * random_direction(logits.detach(), "kl", random)).sum()
            gradients = (
                torch.autograd.grad(pull, [result for *_, result in seen], materialize_grads=True) if seen else ()
            )
        for (layer, energy, _), gradient in zip(seen, gradients, strict=True):
            spread = (energy * gradient.square().sum(-1).flatten())[1:].sum()
            losses[layer] += float(spread * layer.weight.detach().square().mean())  # type: ignore[assignment]
        seen.clear()
    for hook in hooks:
        hook.remove()
    return losses
