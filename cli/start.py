"""What every command that needs QNN does first."""

import logging
import sys
from typing import Any

import typer

from .options import ERROR
from .paths import problem_with_outputs


def start(given: dict[str, Any]) -> None:
    """Refuses a bad output path before the long work. Where no terminal can show a spinner, progress is lines."""
    if problem := problem_with_outputs(given):
        print(f"error: {problem}", file=sys.stderr)
        raise typer.Exit(ERROR)
    if "qnn_passes" not in sys.modules:
        print("Loading PyTorch and QNN", file=sys.stderr)
    from qnn_passes import sdk

    sdk.require()
    if not sys.stderr.isatty():
        logger = logging.getLogger("qnn_passes")
        logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
        logger.setLevel(logging.DEBUG)
