"""The commands that take no model file of the user's: they work on a .pte, a language model or a device."""

from pathlib import Path
from typing import Annotated

import typer

from . import options as o
from .options import FAILED, show


def run(
    program: Annotated[Path, typer.Argument(metavar="PTE", help="A .pte file.")],
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[INPUTS]...", help="A .npy for each input, or one .npz.")
    ] = None,
    inputs: Annotated[list[Path] | None, typer.Option("--input", "-i", help="The same as INPUTS.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz for the outputs, or a .npy for a single one.")
    ] = None,
    method: o.Method = None,
    target: o.Target = "simulator",
    adb_host: o.AdbHost = None,
    build_folder: o.BuildFolder = None,
    device_sdk: o.DeviceSdk = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Run a .pte on the simulator or a device."""
    given = dict(locals())
    from .arguments import start, target_of
    from .loading import existing, load_inputs, save_tensors

    start(given)
    from qnn_passes.capture.inputs import describe
    from qnn_passes.runtime.session import read_pte

    pte = read_pte(existing(program))
    tensors = load_inputs([*(files or ()), *(inputs or ())], (pte.of(method) if method else pte).input_names)
    values = target_of(given).run(*pte.call(method, *(((), tensors) if isinstance(tensors, dict) else (tensors, {}))))
    if output:
        save_tensors(output, values)
    types = list(map(describe, values))
    lines = [f"output {index}: {each}" for index, each in enumerate(types)]
    lines += [f"latency: {values.latency_ms:.3g} ms"] if values.latency_ms else []
    show(as_json, "\n".join(lines), outputs=types, latency_ms=values.latency_ms, profile=values.profile)


def inspect(
    program: Annotated[Path, typer.Argument(metavar="PTE", help="A .pte file.")], as_json: o.Json = False
) -> None:
    """Show the chips, the runtime, the methods and the CPU kernels that a .pte needs."""
    from qnn_passes import sdk

    sdk.require()
    from qnn_passes.report.contents import contents
    from qnn_passes.runtime.session import read_pte

    found = contents(read_pte(program))
    show(as_json, found, **found.to_dict())


def generate(
    model: Annotated[str, typer.Argument(help="A causal language model: its name on Hugging Face, or its folder.")],
    prompt: Annotated[str, typer.Argument(help="The text to answer or to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 32,
    max_length: Annotated[int, typer.Option(help="Tokens in the cache: the prompt and the new ones.")] = 128,
    prefill_length: Annotated[int, typer.Option(help="Tokens in one call of prefill.")] = 32,
    chat: Annotated[bool, typer.Option(help="Use the tokenizer's chat template, if it has one.")] = True,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the .pte.")] = None,
    soc: o.Soc = None,
    precision: o.Precision = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A UTF-8 file with a text on each line. Default: what the model writes itself.")
    ] = None,
    share_weights: o.ShareWeights = None,
    contexts: o.Contexts = None,
    target: o.Target = "simulator",
    adb_host: o.AdbHost = None,
    build_folder: o.BuildFolder = None,
    device_sdk: o.DeviceSdk = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Compile a language model of transformers, and let it write the likeliest tokens."""
    given = dict(locals())
    from .arguments import start

    start(given)
    from .writing import write

    result = write(given)
    if as_json:
        print(o.document(**result))


def selftest(
    target: o.Target = "simulator",
    soc: Annotated[str | None, typer.Option(help="The chip. Default: the target's, or SM8650.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Only these work-arounds or families of operators.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the result as JSON.")] = None,
    adb_host: o.AdbHost = None,
    build_folder: o.BuildFolder = None,
    device_sdk: o.DeviceSdk = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Find which known faults a device has, whether each mend holds there, and its latency beside the estimate."""
    given = dict(locals())
    from .arguments import start, target_of

    start(given)
    from qnn_passes.core.options import soc_name
    from qnn_passes.selftest import selftest
    from qnn_passes.support.files import write_atomically

    names = only and [each.strip() for typed in only for each in typed.split(",")]
    result = selftest(target_of(given), soc and soc_name(soc), names or None)
    show(as_json, result, **result.to_dict())
    if output:
        write_atomically(output, o.document(**result.to_dict()).encode())
    raise typer.Exit(FAILED * (not result.ok))
