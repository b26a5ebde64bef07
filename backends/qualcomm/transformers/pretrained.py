"""`lower_pretrained`: from a model's name and the user's files to a .pte."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api import lower
from ..capture.program import as_shape
from ..core.formats import Format
from ..errors import QnnPassesError
from ..lowered import Lowered
from ..report.report import some_of
from ..support import progress
from .libraries import load
from .media import Paths, files_of
from .processors import Images, Processor, Shape


def lower_pretrained(
    name: str | os.PathLike[str],
    *,
    calibration: Paths | None = None,
    samples: Paths | None = None,
    shapes: Any = None,
    **options: Any,
) -> Lowered:
    """Compiles a model of transformers, timm or sentence-transformers, with samples from ordinary files.

    The model's own processor prepares the samples, and its task picks the metric. No code from its repository runs.

    Args:
        name: The model's name on Hugging Face, or its folder.
        calibration: Files or folders of images, of text with one sample on each line, or of recordings.
        samples: The same, to verify on. None means a few calibration samples.
        shapes: One shape or several, in place of the model's usual one.
        options: Any other arguments of `qnn_passes.lower`.
    """
    arguments, notes = arguments_for(name, {"calibration": calibration, "samples": samples}, shapes, options)
    lowered = lower(**arguments)
    lowered.report = replace(lowered.report, notes=[*notes, *lowered.report.notes])
    return lowered


def arguments_for(
    name: str | os.PathLike[str], paths: Mapping[str, Paths | None], shapes: Any, options: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the arguments of `lower`, and notes for the user. `paths` has the files for each kind of sample."""
    with progress.stage(f"Loading {name}"):
        pretrained = load(name)
    processor, arguments = pretrained.processor, dict(options)
    shapes, notes, files = _shapes(processor, shapes), list[str](), dict[str, list[Path]]()
    for key, given in ((key, given) for key, given in paths.items() if given is not None):
        files[key], left_out = files_of(given, processor.suffixes)
        if not files[key]:
            raise QnnPassesError(f"{key} is empty. Name a file or a folder.")
        if left_out:
            notes.append(f"Left out of {key}, as the model takes no such files: {some_of([*map(str, left_out)])}.")
        notes += [f"In {key}, {note}" for note in processor.notes(files[key], shapes)]
        arguments[key] = _samples(processor, files[key], shapes)
    first, *others = (next(processor.samples(next(iter(files.values()), []), shape)) for shape in shapes)
    if files and options.get("metric") is None:  # a made-up input says nothing of the task
        arguments["metric"] = pretrained.metric
    if isinstance(processor, Images) and (typed := options.get("input_format")):
        arguments["input_format"] = _with_statistics(typed, processor)
    return arguments | {"model": pretrained.model, "inputs": first, "shapes": others or None}, notes


def _shapes(processor: Processor, given: Any) -> list[Shape]:
    several = isinstance(given, Iterable) and not as_shape(given)
    shapes = [as_shape(shape) or [] for shape in ([] if given is None else given if several else [given])]
    for shape in shapes:
        processor.check(shape if min(shape, default=0) > 0 else ())
    return [*shapes] or [processor.shape]


def _samples(processor: Processor, files: Sequence[Path], shapes: Sequence[Shape]) -> Iterable[Any]:
    return (sample for shape in shapes for sample in processor.samples(files, shape))


def _with_statistics(typed: Any, processor: Images) -> Any:
    """Adds the model's mean and std to an integer format, unless the user has given a scale."""
    if isinstance(typed, Mapping):
        return {key: _with_statistics(text, processor) for key, text in typed.items()}
    if not (wanted := Format.parse(typed)).dtype or wanted.scale:
        return typed
    mean, std = (",".join(f"{value + 0:.6f}" for value in values) for values in processor.statistics())
    return f"{typed},scale=1/{wanted.greatest},mean={mean},std={std}"
