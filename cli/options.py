"""The arguments and options of the commands. Those of `lower` come from the fields of Config."""

import importlib.util
import inspect
import json
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

FAILED, ERROR = 1, 2  # exit codes

_package: Any = importlib.util.find_spec("qnn_passes")
_config = runpy.run_path(str(Path(_package.origin).with_name("config.py")))  # an import would load torch
FLAGS = {name: field.metadata[-1] for name, field in _config["Config"].model_fields.items()}

_Files, _REQUIRED = list[Path], inspect.Parameter.empty


def _option(kind: Any, text: str, spellings: str = "", default: Any = None, **limits: Any) -> tuple[Any, Any]:
    return Annotated[kind | None, Option(*spellings.split(), help=text, **limits)], default


def _argument(kind: Any, text: str, metavar: str | None = None, default: Any = _REQUIRED) -> tuple[Any, Any]:
    return Annotated[kind, Argument(metavar=metavar, help=text)], default


# By name, or by command and name where one command reads it in its own way.
_PARAMETERS = {name: _option(flag.kind, flag.help, flag.name) for name, flag in FLAGS.items()} | {
    "model": _argument(
        str,
        "A name on Hugging Face, or a folder of transformers, timm or sentence-transformers. Or a .pt2 file, or "
        "file.py:function that returns a module and its inputs, both of which run code.",
    ),
    "program": _argument(Path, "A .pte file.", "PTE"),
    "files": _argument(_Files | None, "A .npy for each, or one .npz.", "[INPUTS]...", None),
    "word": _argument(str, "Part of a name, a family, a kind, an operator or a description.", default=""),
    "op": _argument(str, "Such as aten.linspace.Tensor_Tensor, aten::reflection_pad3d, F.pad or nn.MaxPool3d."),
    "inputs": _option(_Files, "A .npy for each input, or one .npz by name or in order.", "--input -i"),
    "shapes": _option(
        list[str],
        "One more shape to compile, as 1x3x8x8, or a .npy or .npz with inputs. For a model by name: its only shapes.",
        "--shape",
    ),
    "method": _option(str, "One of the program's methods: the one to run, or that --input is for."),
    "calibration": _option(
        _Files,
        "A .npy or .npz for each sample, or a folder. For a model by name also images, recordings, or text with a "
        "sample on each line. Quantizing needs it.",
    ),
    "samples": _option(_Files, "The same, to verify on. Default: the inputs, and some of calibration."),
    "plan": _option(Path, "A file from --save-plan: builds the same again, with no search."),
    "save_plan": _option(Path, "Also write the plan, with its repairs, as JSON."),
    "pte": _option(Path, "Judge this file, also one of stock's, and compile none."),
    "profile": _option(bool, "Also by module, which takes a few times as long.", default=True),
    "require_full": _option(bool, "Exit with 1 unless everything is on the HTP.", "--require-full"),
    "reproducer": _option(Path, "Write the operators at fault as a script with random weights."),
    "html": _option(Path, "Also write the report as one HTML page."),
    "target": _option(str, "simulator (the default), reference, onnxruntime, adb, adb:SERIAL or aihub:DEVICE."),
    "adb_host": _option(str, "A remote adb server, as HOST or HOST:PORT."),
    "build_folder": _option(Path, "For adb: ExecuTorch's build-android folder."),
    "device_sdk": _option(Path, "For adb: a QNN SDK with the Android libraries. Default: QNN_SDK_ROOT."),
    "as_json": _option(bool, "Print the result as JSON.", "--json"),
    "prompt": _argument(str, "The text to answer or to continue."),
    "max_new_tokens": _option(int, "How many of the likeliest tokens to write.", default=32, min=1),
    "max_length": _option(int, "Tokens in the cache: the prompt and the new ones.", default=128),
    "prefill_length": _option(int, "Tokens in one call of prefill.", default=32),
    "chat": _option(bool, "Use the tokenizer's chat template, if it has one.", default=True),
    "only": _option(list[str], "Only these work-arounds or families of operators."),
    "export": _option(Path, "Run nothing, and write the cases to a new folder for ONNX Runtime on a device."),
    "lower.output": _option(Path, "The .pte to write, or a .onnx for ONNX Runtime.", "--output -o", _REQUIRED),
    "run.output": _option(Path, "A .npz for the outputs, or a .npy for one.", "--output -o"),
    "generate.output": _option(Path, "Also write the .pte, and tokenizer.json beside it.", "--output -o"),
    "generate.model": _argument(str, "A causal or an encoder-decoder model: its name on Hugging Face, or its folder."),
    "generate.calibration": _option(Path, "A UTF-8 file with a text on each line. Default: what the model writes."),
    "selftest.output": _option(Path, "Also write the result as JSON.", "--output -o"),
    "selftest.soc": _option(str, "The chip. Default: the target's, or SM8650."),
}

MODEL = "model", "inputs", "shapes", "method", "html"
FILE = "precision", "keep_on_cpu", "extra_rules", "timeout", "verbose", *_config["FileOptions"].model_fields
BUILD = *(name for name in FLAGS if name not in ("verify", "repair", "repair_timeout")), "calibration", "plan"
TARGET = "target", "adb_host", "build_folder", "device_sdk", "verbose"
_TEXT = "model", "prompt", "max_new_tokens", "max_length", "prefill_length", "chat", "output", "calibration"
GENERATE = *_TEXT, *(name for name in FLAGS if not name.endswith(("_format", "_candidates")))


def signature(command: str, names: Iterable[str]) -> inspect.Signature:
    """Returns a command's signature for Typer, with --json. An option that is left out is None, unless it has a
    default.
    """
    parameters = []
    for name in dict.fromkeys([*names, "as_json"]):
        annotation, default = _PARAMETERS.get(f"{command}.{name}") or _PARAMETERS[name]
        parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)]
    return inspect.Signature(parameters)


def document(**data: Any) -> str:
    """Returns the data as JSON, with the format's version."""
    return json.dumps({"version": 1, **data}, indent=1)


def show(given: dict[str, Any], text: object, /, **data: Any) -> None:
    """Prints the data as JSON if --json was given, and else the text."""
    print(document(**data) if given["as_json"] else text)
