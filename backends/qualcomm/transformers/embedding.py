"""From token ids to the vectors that the first layer reads."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._passes.rows import READ_ROWS
from ..errors import QnnPassesError, first_line
from .positions import Positions


class TableOnCpu(TorchFunctionMode):
    """While it is active, the CPU looks up `ids` in the model's vocabulary, whatever module does so."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        super().__init__()
        self._table, self._ids = model.get_input_embeddings().weight, ids

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.embedding and args[1] is self._table and args[0].shape == self._ids.shape:
            return READ_ROWS(self._table, None, self._ids.flatten())[None]
        return function(*args, **kwargs or {})


class ImageFeatures(torch.nn.Module):
    """The features of a vision-language model's image, and for each position whether it holds one of them."""

    features: Tensor
    is_image: Tensor

    def __init__(self, model: Any, source: Mapping[str, Tensor], max_length: int) -> None:
        super().__init__()
        self._token = model.config.image_token_id
        self.register_buffer("features", torch.zeros(image_features(model, source).shape))
        self.register_buffer("is_image", torch.zeros(max_length, dtype=torch.int32))

    def encode(self, model: Any, source: Mapping[str, Tensor]) -> Tensor:
        """Stores the image's features, and returns the first, as a method needs an output."""
        self.features.copy_(features := _features(model, source))
        return features[:1]

    def among(self, embedded: Tensor, ids: Tensor, positions: Positions) -> Tensor:
        """Puts the features among the embedded tokens. The nth image token of the text gets the nth feature."""
        is_image, places = ids[0] == self._token, torch.arange(len(self.is_image))
        earlier = torch.where(places < positions.start, self.is_image, 0).sum()
        self.is_image.index_copy_(0, positions.of_tokens, is_image.int())
        rows = (earlier + is_image.int().cumsum(0) - 1).clamp(0, len(self.features) - 1)
        return torch.where(is_image[:, None], self.features.index_select(0, rows), embedded)


def _features(model: Any, source: Mapping[str, Tensor]) -> Tensor:
    found = model.get_image_features(**source, return_dict=True).pooler_output
    return (found if isinstance(found, Tensor) else torch.cat(list(found))).flatten(0, -2)


@torch.no_grad()
def image_features(model: Any, source: Mapping[str, Tensor]) -> Tensor:
    """Returns the features of an image, with a row for each image token."""
    try:
        return _features(model, source)
    except Exception as error:
        raise QnnPassesError(
            f"The model fails on `source` ({first_line(error)}). Give its processor's pixel_values."
        ) from error
