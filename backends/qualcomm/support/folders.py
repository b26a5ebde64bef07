"""The files in a folder of samples."""

import os
import re
from pathlib import Path
from typing import Any

_LEFT_BY_WINDOWS = ("thumbs.db", "desktop.ini")  # which it hides


def sample_files(folder: Path) -> list[Path]:
    """Returns the files in and below a folder that are not hidden, in natural order: frame2 before frame10."""

    def order(file: Path) -> tuple[list[Any], str]:
        name = str(file.relative_to(folder).with_suffix("")).lower()
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], file.name

    files, seen = list[Path](), {folder.resolve()}
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name[0] != "." and Path(root, name).resolve() not in seen]
        seen |= {Path(root, name).resolve() for name in folders}
        files += [Path(root, name) for name in names if name[0] != "." and name.lower() not in _LEFT_BY_WINDOWS]
    return sorted(files, key=order)
