"""The options that several commands share. Those of `lower` come from the fields of Config."""

import importlib.util
import inspect
import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

FAILED, ERROR = 1, 2  # exit codes

_package: Any = importlib.util.find_spec("qnn_passes")
_config = runpy.run_path(str(Path(_package.origin).with_name("config.py")))  # an import would load torch
FLAGS = {name: field.metadata[-1] for name, field in _config["Config"].model_fields.items()}

Model = Annotated[
    str, Argument(help="A .pt2 file, or file.py:function that returns a module and its inputs. Both run code.")
]
Pte = Annotated[Path, Argument(metavar="PTE", help="A .pte file.")]
_Files = list[Path]
_OWN = {
    "inputs": (_Files, "A .npy for each input, or one .npz by name or in order. Default: the model's.", "--input -i"),
    "shapes": (list[str], "One more shape to compile, as 1x3x8x8, or a .npy or .npz with inputs.", "--shape"),
    "method": (str, "One of the program's methods: the one to run, or that --input is for.", ""),
    "calibration": (_Files, "A .npy or .npz for each sample, or a folder of them. Quantizing needs it.", ""),
    "samples": (_Files, "The same, to verify on. Default: the inputs, and some of calibration.", ""),
    "plan": (Path, "A file from --save-plan: builds the same again, with no search.", ""),
    "require_full": (bool, "Exit with 1 unless everything is on the HTP.", "--require-full"),
    "reproducer": (Path, "Write the operators at fault as a script with random weights.", ""),
    "html": (Path, "Also write the report as one HTML page.", ""),
    "target": (str, "simulator (the default), reference, adb, adb:SERIAL or aihub:DEVICE.", ""),
    "adb_host": (str, "A remote adb server, as HOST or HOST:PORT.", ""),
    "build_folder": (Path, "For adb: ExecuTorch's build-android folder.", ""),
    "device_sdk": (Path, "For adb: a QNN SDK with the Android libraries. Default: QNN_SDK_ROOT.", ""),
    "as_json": (bool, "Print the result as JSON.", "--json"),
}
_SHARED = _OWN | {name: (flag.kind, flag.help, flag.name) for name, flag in FLAGS.items()}

MODEL = "inputs", "shapes", "method", "html"
FILE = "precision", "keep_on_cpu", "extra_rules", "timeout", "verbose", *_config["FileOptions"].model_fields
BUILD = *(name for name in FLAGS if name not in ("verify", "repair", "repair_timeout")), "calibration", "plan"
TARGET = "target", "adb_host", "build_folder", "device_sdk", "verbose"


def takes(*names: str) -> Callable[[Any], Any]:
    """Gives a command these options, and --json, in its `**given`. One that the user leaves out is None."""

    def extend(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        for name in dict.fromkeys([*names, "as_json"]):
            kind, text, spellings = _SHARED[name]
            annotation = Annotated[kind | None, Option(*spellings.split(), help=text)]  # type: ignore[valid-type]
            own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
        command.__signature__ = inspect.Signature(own)
        return command

    return extend


def document(**data: Any) -> str:
    return json.dumps({"version": 1, **data}, indent=1)


def show(given: dict[str, Any], text: object, /, **data: Any) -> None:
    print(document(**data) if given["as_json"] else text)
