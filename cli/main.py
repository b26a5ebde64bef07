"""The commands."""

import dataclasses
import importlib.metadata
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from . import programs
from .options import BUILD, ERROR, FAILED, FILE, FLAGS, MODEL, TARGET, Model, show, takes
from .start import start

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
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
@takes()
def doctor(**given: Any) -> None:
    """Check the installation, with a one-operator compile and run."""
    from .doctor import examine

    rows = examine()
    show(given, "\n".join(f"{row['check']:<22} {row['status']:<7} {row['detail']}" for row in rows), checks=rows)
    raise typer.Exit(FAILED * any(row["status"] == "failed" for row in rows))


@app.command()
@takes(*MODEL, *FILE, "require_full")
def check(model: Model, **given: Any) -> None:
    """List all that keeps a model off the HTP, without the final compile."""
    start(given := given | {"model": model})
    import qnn_passes
    from qnn_passes.report.page import render
    from qnn_passes.support.files import write_atomically

    from .arguments import model_arguments

    report = qnn_passes.check(**model_arguments(given))
    show(given, report, **report.to_dict())
    if given["html"]:
        write_atomically(given["html"], render(report).encode())
    raise typer.Exit(FAILED * bool(given["require_full"] and not report.fully_delegated))


@app.command()
@takes(*MODEL, *BUILD, *FLAGS, "samples", "require_full", "reproducer")
def lower(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write.")],
    save_plan: Annotated[Path | None, typer.Option(help="Also write the plan, with its repairs, as JSON.")] = None,
    **given: Any,
) -> None:
    """Compile a model to a .pte, and repair what is wrong. The file is written only if it verifies."""
    start(given := given | {"model": model, "output": output, "save_plan": save_plan})
    from qnn_passes.support.files import write_atomically

    from .arguments import lowered, model_arguments, written

    result = lowered(model_arguments(given))
    report, verdict = result.report, result.verdict
    if is_good := not report.gave_up and (report.fully_delegated or not given["require_full"]):
        result.save(output)
    if save_plan:
        write_atomically(save_plan, result.plan.to_json().encode())
    ending = written(output, result) if is_good else f"{output} was not written."
    text = "\n\n".join(str(part) for part in (report, verdict, ending) if part is not None)
    judged = None if verdict is None else verdict.to_dict()
    show(given, text, written=is_good, report=report.to_dict(), verification=judged)
    _write_findings(given, result, verdict)
    raise typer.Exit(FAILED * (not is_good))


@app.command()
@takes(*MODEL, *BUILD, *TARGET, "samples", "reproducer")
def verify(
    model: Model,
    pte: Annotated[Path | None, typer.Option(help="Judge this file, also one of stock's, and compile none.")] = None,
    **given: Any,
) -> None:
    """Compile a model, run it and compare it with PyTorch. If it differs, find the operator at fault."""
    start(given := given | {"model": model, "pte": pte})
    import qnn_passes

    from .arguments import lowered, model_arguments, target_of

    arguments = model_arguments(given)
    asked = {"samples": arguments.pop("samples", None), "method": given["method"], "target": target_of(given)}
    if pte and (given["html"] or given["reproducer"]):
        raise qnn_passes.QnnPassesError("A .pte holds no report. Leave out --pte, or --html and --reproducer.")
    if pte:
        goal: dict[str, Any] = {name: arguments.get(name) for name in ("metric", "tolerance")}
        result, verdict = None, qnn_passes.verify(pte, arguments["model"], arguments["inputs"], **asked, **goal)
    else:
        result = lowered(arguments | {"verify": False})
        verdict = result.verify(**asked, locate_fault=given["locate_fault"] is not False)
    show(given, verdict, **verdict.to_dict())
    _write_findings(given, result, verdict)
    raise typer.Exit(FAILED * (not verdict.ok))


@app.command()
@takes(*MODEL, *BUILD)
def estimate(
    model: Model,
    profile: Annotated[bool, typer.Option(help="Also by module, which takes a few times as long.")] = True,
    **given: Any,
) -> None:
    """The compiler's estimate of cycles and memory traffic."""
    start(given := given | {"model": model})
    from qnn_passes.api import FROM_EXAMPLES, lower

    from .arguments import model_arguments

    result = lower(**{"calibration": FROM_EXAMPLES, "verify": False, **model_arguments(given)})
    names = [given["method"]] if given["method"] else result.methods
    figures = [result.estimate(method=name, profile=profile) for name in names]
    methods = {own.method: own.to_dict() for own in figures if own.method}
    show(given, "\n\n".join(map(str, figures)), **figures[0].to_dict(), methods=methods)
    if given["html"]:
        result.save_html(given["html"], estimate=figures[0])


for command in (programs.run, programs.inspect, programs.generate, programs.selftest):
    app.command()(command)


@app.command()
@takes()
def rules(
    word: Annotated[str, typer.Argument(help="Part of a name, a family, a kind, an operator or a description.")] = "",
    **given: Any,
) -> None:
    """List or search the rules."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from qnn_passes._passes.phases import REGISTRY

    fields = "name", "family", "kind", "ops", "why"
    facts = ((r.name, r.family, str(r.kind), sorted(map(str, r.ops)), r.summary) for r in REGISTRY.values())
    rows = [dict(zip(fields, values, strict=True)) for values in facts]
    rows = [row for row in rows if word.strip().lower().replace("::", ".") in " ".join(map(str, row.values())).lower()]
    if given["as_json"] or not rows:
        show(given, f"No rule mentions {word!r}. `qnn-passes explain` shows who handles an operator.", rules=rows)
        raise typer.Exit(FAILED * (not rows))
    table = Table("Rule", "Family", "Kind", "Why", box=None, pad_edge=False)
    for column in table.columns[:3]:
        column.no_wrap = True
    for row in rows:
        table.add_row(*(Text(str(row[key])) for key in ("name", "family", "kind", "why")))
    Console().print(table)


@app.command()
@takes()
def explain(
    op: Annotated[
        str, typer.Argument(help="Such as aten.linspace.Tensor_Tensor, aten::reflection_pad3d, F.pad or nn.MaxPool3d.")
    ],
    **given: Any,
) -> None:
    """Show who handles an operator, with file and line: our rules, the stock backend and PyTorch."""
    start(given)
    from qnn_passes.report.explain import explain

    found = explain(op)
    show(given, "\n\n".join(map(str, found)), operators=list(map(dataclasses.asdict, found)))


def _write_findings(given: dict[str, Any], result: Any, verdict: Any) -> None:
    path, fault = given["reproducer"], None if verdict is None else verdict.fault
    if given["html"]:
        result.save_html(given["html"], verdict)
    if path and (fault or result.report.repairs):
        result.save_reproducer(path, fault)
    elif path:
        print(f"{path} was not written: no operator was found at fault.", file=sys.stderr)


def main() -> None:
    try:
        app()
    except Exception as error:
        from qnn_passes import QnnPassesError

        if not isinstance(error, QnnPassesError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(ERROR if error.nearest is None else FAILED)
