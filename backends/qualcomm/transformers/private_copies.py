"""A copy of a model of transformers whose modules and configuration may be changed."""

import copy
import itertools
from typing import Any

import torch

from ..capture.widened import Widened

_LARGE = 1 << 16  # values of a weight that is worth keeping in 16 bits


def private_model(model: Any) -> Any:
    """Returns a copy that computes in float32, and shares all its large weights with the model."""
    tensors = {id(tensor): _in_float32(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}
    copied = copy.deepcopy(model, tensors)
    if (head := copied.get_output_embeddings()) is not None and head.weight is copied.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach(), False)  # the CPU has the one, and the HTP the other
    return copied


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.dtype == torch.float32:
        return tensor
    if not isinstance(tensor, torch.nn.Parameter):
        return tensor.float()
    return torch.nn.Parameter(
        Widened(tensor) if tensor.numel() >= _LARGE and tensor.itemsize == 2 else tensor.float(), False
    )
