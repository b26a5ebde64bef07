"""The commands and what each takes. Their work is in modules that are loaded only when one runs."""

import importlib
import importlib.metadata
import logging
import sys
from typing import Any

import typer

from .options import BUILD, ERROR, FAILED, FILE, FLAGS, GENERATE, MODEL, TARGET, signature
from .paths import problem_with_outputs

app = typer.Typer(
    help="Put a whole PyTorch model on the Snapdragon NPU (HTP), or learn which line is in the way.",
    epilog="Exit codes: 0 success, 1 a check failed, 2 bad input or an error, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"qnn-passes {importlib.metadata.version('executorch-qnn-passes')}")
        raise typer.Exit


@app.callback()
def _common(version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version.")) -> None:
    pass


def _command(path: str, text: str, *options: str, needs_qnn: bool = True) -> None:
    """`path` names a function that takes the options by name, and returns whether a check failed."""
    module, name = path.split(".")

    def run(**given: Any) -> None:
        if needs_qnn:
            _start(given)
        raise typer.Exit(FAILED * bool(getattr(importlib.import_module(f".{module}", __package__), name)(given)))

    run.__signature__ = signature(name, options)  # type: ignore[attr-defined]
    app.command(name, help=text)(run)


def _start(given: dict[str, Any]) -> None:
    """Refuses a bad output path before the long work. Where no terminal can show a spinner, progress is lines."""
    if problem := problem_with_outputs(given):
        print(f"error: {problem}", file=sys.stderr)
        raise typer.Exit(ERROR)
    if "qnn_passes" not in sys.modules:
        print("Loading PyTorch and QNN", file=sys.stderr)
    importlib.import_module("qnn_passes.sdk").require()
    if not sys.stderr.isatty():
        logger = logging.getLogger("qnn_passes")
        logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
        logger.setLevel(logging.DEBUG)


_LOWER = *MODEL, "output", "save_plan", *BUILD, *FLAGS, "samples", "require_full", "reproducer"
_VERIFY = *MODEL, "pte", *BUILD, *TARGET, "samples", "reproducer"
_RUN = "program", "files", "output", "method", "timeout", *TARGET
_command("doctor.doctor", "Check the installation, with a one-operator compile and run.", needs_qnn=False)
_command("models.check", "List all that keeps a model off the HTP, without compiling.", *MODEL, *FILE, "require_full")
_command("models.lower", "Compile a model to a .pte and repair what is wrong. Write it only if it verifies.", *_LOWER)
_command("models.verify", "Compile a model, compare it with PyTorch, and find the operator at fault.", *_VERIFY)
_command(
    "models.estimate", "Predict the time and memory on a chip, with the cycles by module.", *MODEL, "profile", *BUILD
)
_command("programs.run", "Run a .pte on the simulator or a device.", *_RUN)
_command("programs.inspect", "Show the chips, runtime, methods and CPU kernels that a .pte needs.", "program")
_command("writing.generate", "Compile a language model of transformers, and let it write.", *GENERATE, *TARGET)
_command(
    "programs.selftest", "Try the known faults and their work-arounds.", "soc", "only", "output", "export", *TARGET
)
_command("rules.rules", "List or search the rules.", "word", needs_qnn=False)
_command("programs.explain", "Show who handles an operator, with file and line: our rules, stock and PyTorch.", "op")


def main() -> None:
    """Runs the command, and prints one of our errors as a single message."""
    try:
        app()
    except Exception as error:
        if not isinstance(error, importlib.import_module("qnn_passes").QnnPassesError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(ERROR if error.nearest is None else FAILED)
