"""Samples, kept on disk: they are read several times, and the user's iterable may allow only once."""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from .widened import as_stored

Sample = list[Any]  # flat inputs


class _Place(NamedTuple):
    method: str
    start: int
    size: int
    digest: bytes


class Samples:
    """Calls of a program's methods, in order. Memory holds a few bytes for each."""

    def __init__(self, file: IO[bytes], places: Sequence[_Place]) -> None:
        self._file, self._places = file, places

    @classmethod
    def of(cls, calls: Iterable[tuple[str, Sample]]) -> "Samples":
        """Writes the calls to a temporary file."""
        file, places = tempfile.TemporaryFile(), []  # noqa: SIM115 (lives as long as the samples)
        for method, sample in calls:
            places.append(_Place(method, file.tell(), file.write(pickle.dumps(sample)), digest(sample)))
        file.flush()
        return cls(file, places)

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Sample]:
        return (pickle.loads(os.pread(self._file.fileno(), place.size, place.start)) for place in self._places)

    def calls(self) -> Iterator[tuple[str, Sample]]:
        """Yields each sample with its method."""
        return zip(self.methods, self, strict=True)

    @property
    def methods(self) -> list[str]:
        """The method of each sample."""
        return [place.method for place in self._places]

    @property
    def digest(self) -> bytes:
        """A hash of all the samples and their methods."""
        return digest((place.method, place.digest) for place in self._places)

    def bytes_of(self, method: str) -> int:
        """Returns the size of that method's samples."""
        return sum(place.size for place in self._places if place.method == method)

    def of_method(self, method: str) -> "Samples":
        """Returns the samples of that method."""
        return Samples(self._file, [place for place in self._places if place.method == method])

    def __contains__(self, sample: Sample) -> bool:
        return digest(sample) in (place.digest for place in self._places)

    def at(self, positions: Iterable[int]) -> "Samples":
        """Returns the samples at those positions."""
        return Samples(self._file, [self._places[position] for position in positions])

    def without(self, positions: Iterable[int]) -> "Samples":
        """Returns all samples but those at these positions."""
        return self.at(sorted(set(range(len(self))) - set(positions)))

    def spread(self, count: int) -> "Samples":
        """Returns up to that many samples, evenly spaced."""
        count = min(count, len(self))
        return self.at(index * len(self) // count for index in range(count))


def digest(sample: Iterable[Any]) -> bytes:
    """Returns a hash of tensors and plain values, by their content."""
    found = hashlib.sha256()
    for value in sample:
        if isinstance(value, Tensor):
            value = as_stored(value)
            found.update(f"{value.dtype}{value.shape}".encode())
            found.update(value.detach().resolve_conj().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            found.update(repr(value).encode())
    return found.digest()
