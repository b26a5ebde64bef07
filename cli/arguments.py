"""From the command line's values to the package's arguments."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qnn_passes import QnnPassesError
from qnn_passes.config import Config
from qnn_passes.runtime import Adb, is_reference, resolve

from .loading import TensorReader, is_pretrained, load_metric, load_model, load_rules, tensor_files
from .options import FLAGS
from .paths import TENSORS

_SAMPLES = "calibration", "samples"
_FROM_FILES: dict[str, Any] = {"metric": load_metric, "extra_rules": load_rules}


def target_of(given: dict[str, Any]) -> Any:
    """Returns the target that the options name, with adb's settings."""
    if is_reference(typed := given.get("target") or "simulator"):
        return typed
    target = resolve(typed, given.get("timeout") or Config().timeout, bool(given["verbose"]))
    if isinstance(target, Adb):
        return Adb(target.serial, given["adb_host"], given["build_folder"], given["device_sdk"])
    return target


def options_of(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of Config that the user has given, and the plan."""
    options = {name: given[name] for name in (*FLAGS, "plan") if given.get(name) is not None}
    if "precision" in options:
        options["precision"] = ",".join(options["precision"]).split(",")
    for name, flag in FLAGS.items():
        if flag.separator and name in options:
            options[name] = dict(_pair(typed, flag.separator) for typed in options[name])
    options |= {name: load(options[name]) for name, load in _FROM_FILES.items() if name in options}
    if "soc" not in options and not is_reference(target := target_of(given)):
        options["soc"] = target.soc()
    return options


def _pair(typed: str, separator: str) -> tuple[str, str]:
    """Splits KEY:VALUE or KEY=VALUE. The key may be missing. It has no "=", so a colon after `mean=` belongs to the
    value.
    """
    head, equals, rest = typed.partition("=") if separator != "=" else (typed, "", "")
    key, _, value = head.rpartition(separator)
    return key.strip(), value + equals + rest


def model_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Loads the model and its samples, and returns all arguments for `lower` or `check`."""
    if is_pretrained(given["model"]):
        return _pretrained_arguments(given)
    arguments, (model, inputs) = options_of(given), load_model(given["model"])
    reader = TensorReader.for_model(model, inputs)
    if given["inputs"]:
        if isinstance(model, Mapping) and given["method"] not in model:
            raise QnnPassesError(f"--input needs --method here, to say which it is for: {', '.join(model)}.")
        examples = reader.inputs(given["inputs"])
        inputs = {**inputs, given["method"]: examples} if isinstance(model, Mapping) else examples
    if given["shapes"]:
        arguments["shapes"] = [
            reader.inputs([Path(typed)]) if typed.lower().endswith(TENSORS) else typed for typed in given["shapes"]
        ]
    arguments |= {name: reader.samples(given[name]) for name in _SAMPLES if given.get(name)}
    return arguments | {"model": model, "inputs": inputs}


def _pretrained_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Tensors go to the model as they are, and any other file through its processor."""
    from qnn_passes.transformers.pretrained import arguments_for  # slow to import, and optional

    def are_tensors(paths: list[Path]) -> bool:
        paths = [path.expanduser() for path in paths]
        return all(tensor_files(path) if path.is_dir() else path.suffix.lower() in TENSORS for path in paths)

    named = {name: given[name] for name in ("inputs", *_SAMPLES) if given.get(name)}
    media = {name: paths for name, paths in named.items() if not are_tensors(paths)}
    arguments, notes = arguments_for(given["model"], media, given["shapes"], options_of(given))
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    reader = TensorReader.for_model(arguments["model"], arguments["inputs"])
    for name in named.keys() - media.keys():
        arguments[name] = reader.inputs(named[name]) if name == "inputs" else reader.samples(named[name])
    if "inputs" in named.keys() - media.keys() and not isinstance(tensors := arguments["inputs"], dict):
        arguments["inputs"] = dict(zip(reader.names, tensors, strict=False))
    return arguments


def written(path: Path, result: Any) -> str:
    """Returns the line that says what was written, and which runtime it needs."""
    runtime = result.report.runtime
    if path.suffix.lower() == ".onnx":
        return f"Wrote {path}. It needs an onnxruntime-qnn with QNN {runtime} or later."
    needs = f" An app needs com.qualcomm.qti:qnn-runtime:{runtime}.0 or later to load it." * bool(runtime)
    return f"Wrote {path} ({len(result.buffer):,} bytes).{needs}"
