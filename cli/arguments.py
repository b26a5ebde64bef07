"""From the command line's values to the package's arguments."""

import functools
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import typer

import qnn_passes
from qnn_passes import QnnPassesError, sdk
from qnn_passes.errors import GoalMissed

from .loading import argument_names, load_inputs, load_metric, load_model, load_rules, load_samples
from .options import FAILED

_PASSED_ON = (
    "rules",
    "strategy",
    "plan",
    "tune",
    "tolerance",
    "search_timeout",
    "verbose",
    "share_weights",
    "contexts",
    "vtcm_mb",
    "shared_buffer",
)


def start(given: dict[str, Any]) -> None:
    """Refuses a bad output path before the long work.

    Where no terminal can show a spinner, stages go to standard error as lines.
    """
    sdk.require()
    for path in filter(None, map(given.get, ("output", "html", "save_plan", "reproducer"))):
        path = Path(path).expanduser()
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise QnnPassesError(
                f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
            )
    logger = logging.getLogger("qnn_passes")
    if not sys.stderr.isatty():
        logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
        logger.setLevel(logging.DEBUG)


def target_of(given: dict[str, Any]) -> Any:
    from qnn_passes.runtime import Adb, Simulator, resolve

    target = resolve(given.get("target", "simulator"))
    if isinstance(target, Adb):
        return Adb(target.serial, given["adb_host"], given["build_folder"], given["device_sdk"])
    return Simulator(verbose=given["verbose"]) if isinstance(target, Simulator) else target


def common_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Those of `lower` that do not depend on the model."""
    arguments = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
    if given["precision"]:
        arguments["precision"] = _table((each for typed in given["precision"] for each in typed.split(",")), "=")
    if given.get("htp_option"):
        arguments["htp_options"] = _table(given["htp_option"], "=")
    for name in filter(given.get, ("input_format", "output_format")):
        arguments[name] = _table(given[name], ":")
    if soc := given["soc"] or target_of(given).soc():
        arguments["soc"] = soc
    return arguments


def _table(pairs: Iterable[str], mark: str) -> dict[str, str]:
    return {key.strip(): value for key, _, value in (each.rpartition(mark) for each in pairs)}


def written(path: Path, result: Any) -> str:
    runtime = result.report.runtime
    needs = f" An app needs com.qualcomm.qti:qnn-runtime:{runtime}.0 or later to load it." * bool(runtime)
    return f"Wrote {path} ({len(result.buffer):,} bytes).{needs}"


def model_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """For `lower` and `check`."""
    start(given)
    model, inputs = load_model(given["model"])
    names = argument_names(model, inputs)
    if given["inputs"]:
        own = load_inputs(given["inputs"], names)
        if isinstance(model, Mapping) and given.get("method") not in model:
            raise QnnPassesError(f"--input needs --method here, to say which it is for: {', '.join(model)}.")
        inputs = {**inputs, given["method"]: own} if isinstance(model, Mapping) else own
    arguments = common_arguments(given)
    if given["shapes"]:
        arguments["shapes"] = [load_inputs([Path(each)], names) if ".np" in each else each for each in given["shapes"]]
    if given.get("calibration"):
        arguments["calibration"] = load_samples(given["calibration"], names)
    if given.get("samples"):
        arguments["samples"] = load_samples(given["samples"], names)
    if given.get("metric"):
        arguments["metric"] = load_metric(given["metric"])
    return arguments | {
        "model": model,
        "inputs": inputs,
        "skip": ",".join(given["skip"]) if given["skip"] else None,
        "extra_rules": load_rules(given["extra_rules"] or ()),
        "keep_on_cpu": given["keep_on_cpu"] or (),
    }


def lowered(given: dict[str, Any], **options: Any) -> tuple[qnn_passes.Lowered, Callable[..., Any]]:
    """The result, and its `verify` with the command's samples and goal."""
    arguments = model_arguments(given)
    samples = arguments.pop("samples", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Repair gave up")  # the report says so
        try:
            result = qnn_passes.lower(**arguments, **options)
        except GoalMissed as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(FAILED) from None
    return result, functools.partial(result.verify, samples=samples, tolerance=given.get("tolerance"))
