"""The files that a command reads and writes. They are checked before torch is loaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

TENSORS = (".npy", ".npz")
_READ = "model program pte files inputs shapes calibration samples plan extra_rules metric".split()
_PROGRAMS = ".pte", ".onnx"  # an earlier result may lie among the inputs
_WRITTEN = "output", "html", "save_plan", "reproducer"


def problem_with_outputs(given: dict[str, Any]) -> str:
    """Says why an output cannot be written, or returns "". No output may be an input or another output."""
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
                else:
                    results = _PROGRAMS if name == "model" else (*_PROGRAMS, ".html", ".json", ".py")
                    yield from (file for file in path.rglob("*") if file.suffix.lower() not in results)


def _identity(path: Path) -> object:
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
