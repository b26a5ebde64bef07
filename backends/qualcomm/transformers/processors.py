"""From files to a model's inputs of a static shape, by the model's own processor."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..errors import QnnPassesError
from . import media

Inputs = dict[str, Tensor]
Shape = Sequence[int]


class Processor(abc.ABC):
    """Turns files into inputs. An item is an image, a text or a stretch of sound. `shape` is the model's usual one."""

    suffixes: ClassVar[Sequence[str]]
    axes: ClassVar[str]
    shape: Shape

    @abc.abstractmethod
    def read(self, file: Path, shape: Shape) -> Iterator[Any]:
        """Yields the items in a file."""

    @abc.abstractmethod
    def made_up(self, shape: Shape) -> Any:
        """Returns an item to trace the model with, for a user who has given none."""

    @abc.abstractmethod
    def prepare(self, item: Any, shape: Shape) -> Inputs:
        """Returns the inputs for one item, as a batch of one."""

    def notes(self, files: Sequence[Path], shapes: Sequence[Shape]) -> list[str]:
        """Returns what the user should know about these files."""
        return []

    def check(self, shape: Shape) -> None:
        """Raises unless the model can take that shape."""
        if len(shape) != len(self.shape):
            raise QnnPassesError(f"This model's shape is {self.axes}, as in {'x'.join(map(str, self.shape))}.")

    def samples(self, files: Sequence[Path], shape: Shape) -> Iterator[Inputs]:
        """Yields batches, and fills the last with its own items. With no files there is one made-up sample."""
        items = (item for file in files for item in self.read(file, shape)) if files else [self.made_up(shape)]
        rows = []
        for item in items:
            rows.append(self.prepare(item, shape))
            if len(rows) == shape[0]:
                yield _batch(rows, shape[0])
                rows = []
        if rows:
            yield _batch(rows, shape[0])


def _batch(rows: Sequence[Inputs], size: int) -> Inputs:
    return {name: torch.cat([rows[index % len(rows)][name] for index in range(size)]) for name in rows[0]}


@dataclass
class Images(Processor):
    """The processor of images. `transform` gives the pixel values of one, in RGB order, at a height and a width."""

    shape: Shape
    transform: Callable[[Any, int, int], Tensor]
    suffixes, axes = media.IMAGES, "batch x channels x height x width"

    def read(self, file: Path, shape: Shape) -> Iterator[Any]:
        """Yields the image."""
        yield media.read_image(file)

    def made_up(self, shape: Shape) -> Any:
        """Returns smooth patches of random colours."""
        from PIL import Image

        patches = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
        return Image.fromarray(patches).resize((shape[3], shape[2]))

    def prepare(self, item: Any, shape: Shape) -> Inputs:
        """Resizes and normalizes the image."""
        return {"pixel_values": self.transform(item, shape[2], shape[3]).float().reshape(1, -1, *shape[2:])}

    def check(self, shape: Shape) -> None:
        """Also refuses another number of channels."""
        super().check(shape if shape[1:2] == self.shape[1:2] else ())

    def statistics(self) -> tuple[list[float], list[float]]:
        """Returns the mean and std for pixels from 0 to 1, by what the processor makes of black and of white."""
        from PIL import Image

        plain = (Image.new("RGB", (self.shape[3], self.shape[2]), colour) for colour in ("black", "white"))
        black, white = (self.prepare(image, self.shape)["pixel_values"].flatten(2)[0].median(1)[0] for image in plain)
        return (-black / (white - black)).tolist(), (1 / (white - black)).tolist()


@dataclass
class Texts(Processor):
    """The processor of text. `encode` pads or cuts a line, `count` counts its tokens, and `longest` is the model's
    limit.
    """

    longest: int
    encode: Callable[[str, int], Inputs]
    count: Callable[[str], int]
    suffixes, axes = media.TEXTS, "batch x tokens"

    def __post_init__(self) -> None:
        self.shape = [1, min(self.longest, 128)]

    def read(self, file: Path, shape: Shape) -> Iterator[Any]:
        """Yields each line."""
        if not (lines := media.read_lines(file)):
            raise QnnPassesError(f"{file} has no text. Write one sample on each line.")
        yield from lines

    def made_up(self, shape: Shape) -> Any:
        """Returns an ordinary sentence."""
        return "The train left the station at noon, and reached the coast before dark."

    def prepare(self, item: Any, shape: Shape) -> Inputs:
        """Tokenizes the line, and pads or cuts it."""
        return self.encode(item, shape[1])

    def check(self, shape: Shape) -> None:
        """Also refuses a length that the model has no positions for."""
        super().check(shape)
        if not (least := self.count("") + 1) <= shape[1] <= self.longest:
            raise QnnPassesError(f"This model takes from {least} to {self.longest} tokens, not {shape[1]}.")

    def notes(self, files: Sequence[Path], shapes: Sequence[Shape]) -> list[str]:
        """Counts the lines that are cut."""
        length = max(shape[1] for shape in shapes)
        counts = [self.count(line) for file in files for line in media.read_lines(file)]
        cut = sum(count > length for count in counts)
        return (
            [f"{cut} of {len(counts)} lines were cut to {length} tokens. The longest has {max(counts)}."] if cut else []
        )


@dataclass
class Recordings(Processor):
    """The processor of sound. A recording is cut into equal parts that fit the shape, and silence fills each."""

    extractor: Any
    suffixes, axes = media.RECORDINGS, "batch x samples"
    SECONDS: ClassVar = 4

    def __post_init__(self) -> None:
        self.shape = [1, getattr(self.extractor, "n_samples", self.SECONDS * self.extractor.sampling_rate)]

    def read(self, file: Path, shape: Shape) -> Iterator[Any]:
        """Yields the parts of a recording."""
        sound = media.read_audio(file, self.extractor.sampling_rate)
        yield from np.array_split(sound, math.ceil(len(sound) / shape[1]) or 1)

    def made_up(self, shape: Shape) -> Any:
        """Returns noise."""
        return np.random.default_rng(0).normal(0, 0.1, shape[1]).astype(np.float32)

    def prepare(self, item: Any, shape: Shape) -> Inputs:
        """Pads the part with silence, and extracts its features."""
        window, rate = np.pad(item, (0, shape[1] - len(item))), self.extractor.sampling_rate
        return dict(self.extractor(window, sampling_rate=rate, return_tensors="pt"))
