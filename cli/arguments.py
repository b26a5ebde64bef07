"""From the command line's values to the package's arguments."""

import functools
import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

import qnn_passes
from qnn_passes import QnnPassesError, sdk
from qnn_passes.errors import GoalMissed

from .loading import argument_names, load_inputs, load_metric, load_model, load_rules, load_samples
from .options import FAILED

_PASSED_ON = ("rules", "strategy", "plan", "tolerance", "search_timeout", "verbose")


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
    from qnn_passes.targets import Adb, Simulator, resolve

    target = resolve(given.get("target", "simulator"))
    if isinstance(target, Adb):
        return Adb(target.serial, given["adb_host"], given["build_folder"], given["device_sdk"])
    return Simulator(verbose=given["verbose"]) if isinstance(target, Simulator) else target


def model_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """For `lower` and `check`."""
    start(given)
    model, inputs = load_model(given["model"])
    names = argument_names(model, inputs)
    arguments = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
    if given.get("calibration"):
        arguments["calibration"] = load_samples(given["calibration"], names)
    if given.get("samples"):
        arguments["samples"] = load_samples(given["samples"], names)
    if given["precision"]:
        pairs = (each.rpartition("=") for typed in given["precision"] for each in typed.split(","))
        arguments["precision"] = {path: precision for path, _, precision in pairs}
    if given.get("metric"):
        arguments["metric"] = load_metric(given["metric"])
    if soc := given["soc"] or target_of(given).soc():
        arguments["soc"] = soc
    return arguments | {
        "model": model,
        "inputs": load_inputs(given["inputs"], names) if given["inputs"] else inputs,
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
