"""The commands. Each passes its `locals()` on, as most of them take the same options."""

import dataclasses
import importlib.metadata
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from . import options as o
from . import programs
from .options import ERROR, FAILED, show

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
def doctor(as_json: o.Json = False) -> None:
    """Check the installation, with a one-operator compile and run."""
    from .doctor import examine

    rows = examine()
    show(as_json, "\n".join(f"{row['check']:<22} {row['status']:<7} {row['detail']}" for row in rows), checks=rows)
    raise typer.Exit(FAILED * any(row["status"] == "failed" for row in rows))


@app.command()
def check(
    model: o.Model,
    inputs: o.Inputs = None,
    shapes: o.Shapes = None,
    soc: o.Soc = None,
    precision: o.Precision = None,
    rules: o.Rules = None,
    skip: o.Skip = None,
    strategy: o.Strategy = None,
    extra_rules: o.ExtraRules = None,
    keep_on_cpu: o.KeepOnCpu = None,
    require_full: o.RequireFull = False,
    html: o.Html = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """List all that keeps a model off the HTP, without the final compile."""
    given = dict(locals())
    import qnn_passes
    from qnn_passes.report.page import render
    from qnn_passes.support.files import write_atomically

    from .arguments import model_arguments

    report = qnn_passes.check(**model_arguments(given))
    show(as_json, report, **report.to_dict())
    if html:
        write_atomically(html, render(report).encode())
    raise typer.Exit(FAILED * (require_full and not report.fully_delegated))


@app.command()
def lower(
    model: o.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write.")],
    inputs: o.Inputs = None,
    shapes: o.Shapes = None,
    soc: o.Soc = None,
    precision: o.Precision = None,
    calibration: o.Calibration = None,
    rules: o.Rules = None,
    skip: o.Skip = None,
    strategy: o.Strategy = None,
    extra_rules: o.ExtraRules = None,
    keep_on_cpu: o.KeepOnCpu = None,
    require_full: o.RequireFull = False,
    verify: Annotated[bool, typer.Option(help="Compare with PyTorch on the simulator before writing.")] = True,
    samples: o.Samples = None,
    metric: o.Metric = None,
    tolerance: o.Tolerance = None,
    search_timeout: o.SearchTimeout = 900,
    repair: Annotated[bool, typer.Option(help="Mend what does not verify. --no-verify turns it off too.")] = True,
    repair_timeout: Annotated[float, typer.Option(help="Seconds that repair may take.")] = 900,
    plan: o.Plan = None,
    tune: o.Tune = False,
    share_weights: o.ShareWeights = None,
    contexts: o.Contexts = None,
    input_format: o.InputFormat = None,
    output_format: o.OutputFormat = None,
    htp_option: o.HtpOption = None,
    vtcm_mb: o.VtcmMb = None,
    shared_buffer: o.SharedBuffer = None,
    save_plan: Annotated[Path | None, typer.Option(help="Also write the plan, with its repairs, as JSON.")] = None,
    reproducer: o.Reproducer = None,
    html: o.Html = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Compile a model to a .pte, and repair what is wrong. The file is written only if it verifies."""
    given = dict(locals())
    from qnn_passes.support.files import write_atomically

    from .arguments import lowered, written

    result, judged = lowered(given, repair=repair and verify, repair_timeout=repair_timeout)
    report = result.report
    verdict = judged() if verify and not report.missing_kernels else None
    good = (not verify or bool(verdict)) and (report.fully_delegated or not require_full)
    if good:
        result.save(output)
    if save_plan:
        write_atomically(save_plan, result.plan.to_json().encode())
    ending = written(output, result) if good else f"{output} was not written."
    text = "\n\n".join(str(each) for each in (report, verdict, ending) if each is not None)
    show(
        as_json,
        text,
        written=good,
        report=report.to_dict(),
        verification=None if verdict is None else verdict.to_dict(),
    )
    if html:
        result.save_html(html, verdict)
    _write_reproducer(reproducer, result, verdict)
    raise typer.Exit(FAILED * (not good))


@app.command()
def verify(
    model: o.Model,
    inputs: o.Inputs = None,
    shapes: o.Shapes = None,
    method: o.Method = None,
    target: o.Target = "simulator",
    soc: o.Soc = None,
    precision: o.Precision = None,
    calibration: o.Calibration = None,
    rules: o.Rules = None,
    skip: o.Skip = None,
    strategy: o.Strategy = None,
    extra_rules: o.ExtraRules = None,
    keep_on_cpu: o.KeepOnCpu = None,
    samples: o.Samples = None,
    metric: o.Metric = None,
    tolerance: o.Tolerance = None,
    search_timeout: o.SearchTimeout = 900,
    plan: o.Plan = None,
    tune: o.Tune = False,
    share_weights: o.ShareWeights = None,
    contexts: o.Contexts = None,
    input_format: o.InputFormat = None,
    output_format: o.OutputFormat = None,
    htp_option: o.HtpOption = None,
    vtcm_mb: o.VtcmMb = None,
    shared_buffer: o.SharedBuffer = None,
    reproducer: o.Reproducer = None,
    adb_host: o.AdbHost = None,
    build_folder: o.BuildFolder = None,
    device_sdk: o.DeviceSdk = None,
    html: o.Html = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Compile a model, run it and compare it with PyTorch. If it differs, find the operator at fault."""
    given = dict(locals())
    from .arguments import lowered, target_of

    result, judged = lowered(given)
    verdict = judged(target=target_of(given), method=method)
    show(as_json, verdict, **verdict.to_dict())
    if html:
        result.save_html(html, verdict)
    _write_reproducer(reproducer, result, verdict)
    raise typer.Exit(FAILED * (not verdict.ok))


@app.command()
def estimate(
    model: o.Model,
    inputs: o.Inputs = None,
    shapes: o.Shapes = None,
    soc: o.Soc = None,
    precision: o.Precision = None,
    calibration: o.Calibration = None,
    rules: o.Rules = None,
    skip: o.Skip = None,
    strategy: o.Strategy = None,
    extra_rules: o.ExtraRules = None,
    keep_on_cpu: o.KeepOnCpu = None,
    method: o.Method = None,
    profile: Annotated[bool, typer.Option(help="Also by module, which takes a few times as long.")] = True,
    html: o.Html = None,
    metric: o.Metric = None,
    tolerance: o.Tolerance = None,
    search_timeout: o.SearchTimeout = 900,
    plan: o.Plan = None,
    tune: o.Tune = False,
    share_weights: o.ShareWeights = None,
    contexts: o.Contexts = None,
    input_format: o.InputFormat = None,
    output_format: o.OutputFormat = None,
    htp_option: o.HtpOption = None,
    vtcm_mb: o.VtcmMb = None,
    shared_buffer: o.SharedBuffer = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """The compiler's estimate of cycles and memory traffic."""
    given = dict(locals())
    from .arguments import lowered

    result = lowered(given)[0]
    figures = [result.estimate(method=each, profile=profile) for each in ([method] if method else result.methods)]
    methods = {each.method: dataclasses.asdict(each) for each in figures if each.method}
    show(as_json, "\n\n".join(map(str, figures)), **dataclasses.asdict(figures[0]), methods=methods)
    if html:
        result.save_html(html, estimate=figures[0])


for command in (programs.run, programs.inspect, programs.generate, programs.selftest):
    app.command()(command)


@app.command()
def rules(
    word: Annotated[str, typer.Argument(help="Part of a name, a family, a kind, an operator or a description.")] = "",
    as_json: o.Json = False,
) -> None:
    """List or search the rules."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from qnn_passes._passes.phases import REGISTRY

    rows = [
        {
            "name": each.name,
            "family": each.family,
            "kind": str(each.kind),
            "ops": sorted(map(str, each.ops)),
            "why": each.summary,
        }
        for each in REGISTRY.values()
    ]
    rows = [row for row in rows if word.strip().lower().replace("::", ".") in " ".join(map(str, row.values())).lower()]
    if as_json or not rows:
        show(as_json, f"No rule mentions {word!r}. `qnn-passes explain` shows who handles an operator.", rules=rows)
        raise typer.Exit(FAILED * (not rows))
    table = Table("Rule", "Family", "Kind", "Why", box=None, pad_edge=False)
    for column in table.columns[:3]:
        column.no_wrap = True
    for row in rows:
        table.add_row(*(Text(str(row[key])) for key in ("name", "family", "kind", "why")))
    Console().print(table)


@app.command()
def explain(
    op: Annotated[
        str, typer.Argument(help="Such as aten.linspace.Tensor_Tensor, aten::reflection_pad3d, F.pad or nn.MaxPool3d.")
    ],
    as_json: o.Json = False,
) -> None:
    """Show who handles an operator, with file and line: our rules, the stock backend and PyTorch."""
    from qnn_passes import sdk

    sdk.require()
    from qnn_passes.report.explain import explain

    found = explain(op)
    show(as_json, "\n\n".join(map(str, found)), operators=list(map(dataclasses.asdict, found)))


def _write_reproducer(path: Path | None, result: Any, verdict: Any) -> None:
    fault = None if verdict is None else verdict.fault
    if path and (fault or result.plan.repairs):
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
        sys.exit(ERROR)
