"""The files that a command reads and writes. They are checked before torch is loaded."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TENSORS = (".npy", ".npz")
_READ = "model program pte files inputs shapes calibration samples plan extra_rules metric".split()
_WRITTEN = "output", "html", "save_plan", "reproducer"


def sample_files(folder: Path) -> list[Path]:
    """As a person would sort them, so that frame2 comes before frame10. Hidden files are no samples."""

    def order(file: Path) -> tuple[list[Any], str]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", file.stem.lower())], file.name

    return sorted((file for file in folder.glob("[!.]*") if file.suffix.lower() in TENSORS), key=order)


def problem_with_outputs(given: dict[str, Any]) -> str:
    """No output may be an input or another output."""
    taken = dict.fromkeys(map(_identity, _inputs(given)), "an input")
    for name in filter(given.get, _WRITTEN):
        path, flag = Path(given[name]).expanduser(), "--" + name.replace("_", "-")
        if path.is_dir() or not path.absolute().parent.is_dir():
            return f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
        if (key := _identity(path)) in taken and (path.is_file() or not path.exists()):
            return f"{flag} would overwrite {path}, which is {taken[key]}. Name another file."
        taken[key] = f"also {flag}"
    return ""


def _inputs(given: dict[str, Any]) -> Iterator[Path]:
    for name in filter(given.get, _READ):
        for typed in map(str, given[name] if isinstance(given[name], list) else [given[name]]):
            for path in (Path(text).expanduser() for text in (typed, typed.rpartition(":")[0]) if text):
                if not path.is_dir():
                    yield from [path] * path.exists()
                elif name == "model":
                    yield from (file for file in path.iterdir() if file.suffix.lower() != ".pte")
                else:
                    yield from sample_files(path)


def _identity(path: Path) -> object:
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
