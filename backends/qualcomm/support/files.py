"""Writing a file so that nobody ever sees part of it."""

import os
import shutil
import tempfile
from pathlib import Path

from ..errors import QnnPassesError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # a pipe or a device is written to, as a rename would replace it
            target.write_bytes(data)
            return
        target = target.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".qnn_passes-") as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        way_out = "Name a file in a folder that exists and is writable."
        raise QnnPassesError(f"Cannot write {path}: {error.strerror}. {way_out}") from None
