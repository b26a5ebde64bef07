"""Writing a file so that nobody ever sees part of it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import QnnPassesError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes a temporary file and renames it. It follows links, and keeps the mode of a file that it replaces."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # a pipe or a device is written to, as a rename would replace it
            target.write_bytes(data)
            return
        target = target.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".qnn_passes-") as folder:
            temporary = Path(folder, "draft")
            temporary.write_bytes(data)
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        way_out = "Name a file in a folder that exists and is writable."
        raise QnnPassesError(f"Cannot write {path}: {error.strerror}. {way_out}") from None


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary folder, which is renamed to `path` once it is filled. It replaces nothing."""
    final = Path(path).expanduser().resolve()
    if final.exists() and not (final.is_dir() and not any(final.iterdir())):
        raise QnnPassesError(f"{path} is there already. Name a new or an empty folder.")
    try:
        with tempfile.TemporaryDirectory(prefix=".qnn_passes-", dir=final.parent) as scratch:
            (temporary := Path(scratch, "draft")).mkdir()
            yield temporary
            temporary.replace(final)
    except OSError as error:
        raise QnnPassesError(f"Cannot write {path}: {error.strerror}.") from None
