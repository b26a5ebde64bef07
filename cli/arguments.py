"""From the command line's values to the package's arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qnn_passes import QnnPassesError
from qnn_passes.config import Config
from qnn_passes.runtime import Adb, is_reference, resolve

from .loading import TensorReader, load_metric, load_model, load_rules
from .options import FLAGS
from .paths import TENSORS

_FROM_FILES: dict[str, Any] = {"metric": load_metric, "extra_rules": load_rules}


def target_of(given: dict[str, Any]) -> Any:
    if is_reference(typed := given.get("target") or "simulator"):
        return typed
    target = resolve(typed, given.get("timeout") or Config().timeout, bool(given["verbose"]))
    if isinstance(target, Adb):
        return Adb(target.serial, given["adb_host"], given["build_folder"], given["device_sdk"])
    return target


def options_of(given: dict[str, Any]) -> dict[str, Any]:
    """The fields of Config that the user has given, and the plan."""
    options = {name: given[name] for name in (*FLAGS, "plan") if given.get(name) is not None}
    if "precision" in options:
        options["precision"] = ",".join(options["precision"]).split(",")
    for name, flag in FLAGS.items():
        if flag.separator and name in options:
            pairs = (typed.rpartition(flag.separator) for typed in options[name])
            options[name] = {key.strip(): value for key, _, value in pairs}
    options |= {name: load(options[name]) for name, load in _FROM_FILES.items() if name in options}
    if "soc" not in options and not is_reference(target := target_of(given)):
        options["soc"] = target.soc()
    return options


def model_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """For `lower` and `check`."""
    arguments, (model, inputs) = options_of(given), load_model(given["model"])
    reader = TensorReader.for_model(model, inputs)
    if given["inputs"]:
        if isinstance(model, Mapping) and given["method"] not in model:
            raise QnnPassesError(f"--input needs --method here, to say which it is for: {', '.join(model)}.")
        own = reader.inputs(given["inputs"])
        inputs = {**inputs, given["method"]: own} if isinstance(model, Mapping) else own
    if given["shapes"]:
        arguments["shapes"] = [
            reader.inputs([Path(typed)]) if typed.lower().endswith(TENSORS) else typed for typed in given["shapes"]
        ]
    arguments |= {name: reader.samples(given[name]) for name in ("calibration", "samples") if given.get(name)}
    return arguments | {"model": model, "inputs": inputs}


def written(path: Path, result: Any) -> str:
    runtime = result.report.runtime
    needs = f" An app needs com.qualcomm.qti:qnn-runtime:{runtime}.0 or later to load it." * bool(runtime)
    return f"Wrote {path} ({len(result.buffer):,} bytes).{needs}"
