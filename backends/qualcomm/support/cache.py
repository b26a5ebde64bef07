"""Files kept by a key, up to a size. An entry is a zip file, whose checksums turn damage into a miss."""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ..errors import QnnPassesError
from .files import write_atomically

_SUFFIX = ".qnn_passes"  # nothing else in the folder is ever deleted


@functools.cache
def source_digest() -> str:
    """Returns a hash of this package's source, and of the versions of the packages that it compiles with."""
    package = Path(__file__).parents[1]
    found = hashlib.sha256(" ".join(map(importlib.metadata.version, ("executorch", "torch", "torchao"))).encode())
    for file in sorted(package.rglob("*.py")):
        if "tests" not in file.relative_to(package).parts:
            found.update(file.read_bytes())
    return found.hexdigest()


class Cache:
    """A folder of entries, which holds at most `megabytes`."""

    def __init__(self, folder: str, megabytes: float) -> None:
        self._folder, self._limit = Path(folder).expanduser(), megabytes * 1e6
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QnnPassesError(f"Cannot keep a cache in {folder}: {error.strerror}. Name another folder.") from None

    def load(self, key: str) -> dict[str, bytes]:
        """Returns the parts of an entry by name, or nothing on a miss."""
        path = self._folder / (key + _SUFFIX)
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:  # damage raises errors of many kinds
            parts = {name.removeprefix(key): archive.read(name) for name in archive.namelist()}
            with contextlib.suppress(OSError):
                path.touch()
            return parts
        return {}

    def store(self, key: str, parts: Mapping[str, bytes]) -> None:
        """Adds an entry, and evicts the least recently used. A failure only warns."""
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, part in parts.items():
                archive.writestr(key + name, part)
        try:
            if data.tell() <= self._limit:
                write_atomically(self._folder / (key + _SUFFIX), data.getvalue())
            entries, size = {path: path.stat() for path in self._folder.glob("*" + _SUFFIX)}, 0
            for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
                if (size := size + entries[path].st_size) > self._limit:
                    path.unlink(missing_ok=True)
        except (OSError, QnnPassesError) as error:
            warnings.warn(f"The cache was not updated: {error}", stacklevel=2)
