"""A signal that is folded into the rows of an image. The last row may end in surplus steps, which mean nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...engine import Call
from ...ops import UNFOLD_ROWS
from ..shapes import channels_first, channels_last, pad_axis

ROWS = 8
_FILL_THEIR_TILES = 8, 16, 15, 14, 7, 24, 23, 22, 21, 32, 31, 30, 29, 28  # to seven eighths or more


def exact_rows(steps: int, unit: int = 1) -> int | None:
    """How many rows of whole units hold the steps with no surplus. A pad or a crop of one long row is slow."""
    return next((rows for rows in _FILL_THEIR_TILES if steps % (rows * unit) == 0), None)


def rows_of(call: Call, operand: object) -> Node | None:
    """Returns the image that holds a folded signal, or None if the operand is not folded."""
    found = call.call_of(operand)
    return found.operand(0) if found and found.op is UNFOLD_ROWS else None


def is_step(image: Tensor, length: int) -> Tensor:
    """Returns the mask of the pixels that are real steps, and not surplus."""
    return torch.arange(image[0, 0].numel()).reshape(1, 1, *image.shape[2:]) < length


def in_rows(x: Tensor, rows: int, width: int, length: int | None) -> Tensor:
    """Folds a signal. Rows stay as they are, with zeros past `length` if that is given."""
    if x.dim() == 4:
        return x if length is None else x * is_step(x, length).to(x.dtype)
    steps = pad_axis(channels_last(x), 1, 0, rows * width - x.shape[2])
    return channels_first(steps.reshape(len(x), rows, width, -1))


def input_in_rows(x: Tensor, rows: int, width: int) -> Tensor:
    """Folds a signal that lies channels first. Quantized, the Transpose is cheaper after the fold."""
    return pad_axis(x, 2, 0, rows * width - x.shape[2]).unflatten(2, (rows, width))


def _spans(steps: int, width: int) -> list[tuple[int, int]]:
    """How far away each row lies that holds some of the next steps, and how many it holds."""
    return list(enumerate((min(width, left) for left in range(steps, 0, -width)), 1))


def _steps_before(image: Tensor, steps: int, mode: str) -> list[Tensor]:
    width = image.shape[3]
    if mode == "constant" or steps <= 0:
        spans = reversed(_spans(steps, width))
        return [F.pad(image[:, :, :-away, width - span :], (0, 0, away, 0)) for away, span in spans]
    border = F.pad(image[:, :, :1, : steps + 1], (steps, 0, 0, 0), mode)[..., :steps]
    return [torch.cat([border, image[:, :, :-1, width - steps :]], 2)]


def _steps_after(image: Tensor, steps: int, mode: str) -> list[Tensor]:
    if mode == "constant" or steps <= 0:
        return [F.pad(image[:, :, away:, :span], (0, 0, 0, away)) for away, span in _spans(steps, image.shape[3])]
    border = F.pad(image[:, :, -1:, -steps - 1 :], (0, steps, 0, 0), mode)[..., -steps:]
    return [torch.cat([image[:, :, 1:, :steps], border], 2)]


def with_neighbours(image: Tensor, before: int, after: int, modes: tuple[str, str]) -> Tensor:
    """Extends each row by the steps before and after it. `modes` pad the two ends, and only zeros reach past
    one row.
    """
    pieces = [*_steps_before(image, before, modes[0]), image, *_steps_after(image, after, modes[1])]
    return torch.cat(pieces, 3) if len(pieces) > 1 else image
