"""The commands that take no model file of the user's: they work on a .pte, a language model or a device."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from .options import FAILED, FLAGS, TARGET, Pte, document, show, takes
from .start import start


@takes("method", "timeout", *TARGET)
def run(
    program: Pte,
    files: Annotated[list[Path] | None, Argument(metavar="[INPUTS]...", help="A .npy for each, or one .npz.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .npz for the outputs, or a .npy for one.")] = None,
    **given: Any,
) -> None:
    """Run a .pte on the simulator or a device."""
    start(given | {"program": program, "files": files, "output": output})
    from qnn_passes.capture.inputs import describe
    from qnn_passes.runtime import resolve
    from qnn_passes.runtime.session import read_pte

    from .arguments import target_of
    from .loading import TensorReader, existing, save_tensors

    pte = read_pte(existing(program))
    tensors = TensorReader.for_file(pte, given["method"]).inputs(files or ())
    method, inputs = pte.call(given["method"], *(((), tensors) if isinstance(tensors, dict) else (tensors, {})))
    values = resolve(target_of(given)).run(pte.of(method), inputs)
    if output:
        save_tensors(output, values)
    types = list(map(describe, values))
    lines = [f"output {index}: {text}" for index, text in enumerate(types)]
    lines += [f"latency: {values.latency_ms:.3g} ms"] if values.latency_ms else []
    show(given, "\n".join(lines), outputs=types, latency_ms=values.latency_ms, profile=values.profile)


@takes()
def inspect(program: Pte, **given: Any) -> None:
    """Show the chips, the runtime, the methods and the CPU kernels that a .pte needs."""
    start(given)
    from qnn_passes.report.contents import contents
    from qnn_passes.runtime.session import read_pte

    found = contents(read_pte(program))
    show(given, found, **found.to_dict())


@takes(*(name for name in FLAGS if not name.endswith("_format")), *TARGET)
def generate(
    model: Annotated[str, Argument(help="A causal language model: its name on Hugging Face, or its folder.")],
    prompt: Annotated[str, Argument(help="The text to answer or to continue.")],
    max_new_tokens: Annotated[int, Option(min=1)] = 32,
    max_length: Annotated[int, Option(help="Tokens in the cache: the prompt and the new ones.")] = 128,
    prefill_length: Annotated[int, Option(help="Tokens in one call of prefill.")] = 32,
    chat: Annotated[bool, Option(help="Use the tokenizer's chat template, if it has one.")] = True,
    output: Annotated[Path | None, Option("--output", "-o", help="Also write the .pte.")] = None,
    calibration: Annotated[
        Path | None, Option(help="A UTF-8 file with a text on each line. Default: what the model writes itself.")
    ] = None,
    **given: Any,
) -> None:
    """Compile a language model of transformers, and let it write the likeliest tokens."""
    start(given := given | locals())
    from .writing import write

    result = write(given)
    if given["as_json"]:
        print(document(**result))


@takes(*TARGET)
def selftest(
    soc: Annotated[str | None, Option(help="The chip. Default: the target's, or SM8650.")] = None,
    only: Annotated[list[str] | None, Option(help="Only these work-arounds or families of operators.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Also write the result as JSON.")] = None,
    **given: Any,
) -> None:
    """Find which known faults a device has, whether each work-around holds, and its latency beside the estimate."""
    start(given | {"output": output})
    from qnn_passes.core.chips import soc_name
    from qnn_passes.runtime import resolve
    from qnn_passes.selftest import selftest
    from qnn_passes.support.files import write_atomically

    from .arguments import target_of

    names = only and [name.strip() for typed in only for name in typed.split(",")]
    result = selftest(resolve(target_of(given)), soc and soc_name(soc), names or None)
    show(given, result, **result.to_dict())
    if output:
        write_atomically(output, document(**result.to_dict()).encode())
    raise Exit(FAILED * (not result.ok))
