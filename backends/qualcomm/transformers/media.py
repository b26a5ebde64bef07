"""Samples as people have them: images, lines of text and recordings, in files or in folders."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import QnnPassesError, first_line
from ..support.folders import sample_files

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
IMAGES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"
RECORDINGS = ".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"
TEXTS = (".txt",)


def files_of(paths: Paths, suffixes: Collection[str]) -> tuple[list[Path], list[Path]]:
    """Returns the files to read, and the files of other kinds that the folders hold."""
    files, others = list[Path](), list[Path]()
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not isinstance(given, str | os.PathLike):
            raise QnnPassesError(f"Samples must be the names of files or folders here, not {type(given).__name__}.")
        if not (path := Path(given).expanduser()).exists():
            raise QnnPassesError(f"There is no file or folder {given}.")
        inside = sample_files(path) if path.is_dir() else []
        if not (found := [file for file in inside if file.suffix.lower() in suffixes] if path.is_dir() else [path]):
            holds = f"only other files, such as {inside[0].name}" if inside else "no files"
            raise QnnPassesError(f"This model takes {', '.join(suffixes)} files, and the folder {path} has {holds}.")
        files += found
        others += [file for file in inside if file.suffix.lower() not in suffixes]
    return files, others


@contextlib.contextmanager
def _reading(file: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise QnnPassesError(f"Cannot read {file} as {kind} ({first_line(error)}). Convert or remove it.") from None


def read_image(file: Path) -> Any:
    """Reads an image in RGB, upright as a gallery shows it."""
    from PIL import Image, ImageOps

    with _reading(file, "an image"), Image.open(file) as image:
        upright = ImageOps.exif_transpose(image)
        has_16_bits = upright.mode.startswith("I;16")  # which a conversion would cut off at 255
        return (upright.convert("I").point(lambda value: value / 257) if has_16_bits else upright).convert("RGB")


def read_lines(file: Path) -> list[str]:
    """Reads the lines that are not blank."""
    with _reading(file, "UTF-8 text"):
        if "\0" in (text := file.read_text("utf-8-sig")):
            raise UnicodeError("it holds zero bytes")
    return [line.strip() for line in text.split("\n") if line.strip()]


def read_audio(file: Path, rate: int) -> Any:
    """Reads a recording as one channel, at that many samples a second."""
    import soundfile
    import soxr

    with _reading(file, "a recording"):
        channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        if not len(channels):
            raise EOFError("it holds no sound")
        return soxr.resample(channels.mean(1), own_rate, rate)
