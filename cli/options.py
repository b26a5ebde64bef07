"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

FAILED, ERROR = 1, 2  # exit codes

Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A .pt2 file, or file.py:function that returns a module and its inputs. Both run code."
    ),
]
Inputs = Annotated[
    list[Path] | None,
    Option(
        "--input",
        "-i",
        help="A .npy for each input, or one .npz by name or in order. Default: the model's example inputs.",
    ),
]
Soc = Annotated[str | None, Option(help="The chip, such as SM8650. Default: the target's, or SM8650.")]
Precision = Annotated[
    list[str] | None,
    Option(help="fp16 (the default), 8a8w, 16a8w, 16a4w_block, auto, ... Repeat it as MODULE=PRECISION for a module."),
]
Calibration = Annotated[
    list[Path] | None, Option(help="A .npy or .npz for each sample, or a folder of them. Default: the inputs.")
]
Rules = Annotated[
    str | None, Option(help="Only these rules or families, separated by commas. '' is stock's behaviour.")
]
Skip = Annotated[list[str] | None, Option(help="Rules or families to switch off, separated by commas.")]
Strategy = Annotated[str | None, Option(help="How pads are built: auto (the default), index_select, slice or aligned.")]
ExtraRules = Annotated[list[Path] | None, Option(help="A Python file with rules of your own.")]
KeepOnCpu = Annotated[list[str] | None, Option(help="A module path, an operator or node:NAME to keep on the CPU.")]
Target = Annotated[str, Option(help="simulator, adb, adb:SERIAL or aihub:DEVICE.")]
AdbHost = Annotated[str | None, Option(help="A remote adb server, as HOST or HOST:PORT.", rich_help_panel="adb")]
BuildFolder = Annotated[Path | None, Option(help="ExecuTorch's build-android folder.", rich_help_panel="adb")]
DeviceSdk = Annotated[
    Path | None, Option(help="A QNN SDK with the Android libraries. Default: QNN_SDK_ROOT.", rich_help_panel="adb")
]
Samples = Annotated[
    list[Path] | None, Option(help="A .npy or .npz for each sample to verify on, or a folder. Default: the inputs.")
]
Metric = Annotated[
    str | None, Option(help="max_error, cosine, kl, top1, or file.py:function(got, want). It runs code.")
]
Tolerance = Annotated[float | None, Option(help="The greatest loss. With no metric: largest error over largest value.")]
SearchTimeout = Annotated[float, Option(help="Seconds after which --precision auto makes no new plan.")]
Plan = Annotated[Path | None, Option(help="A file from --save-plan: builds the same again, with no search.")]
Reproducer = Annotated[Path | None, Option(help="Write the operators at fault as a script with random weights.")]
RequireFull = Annotated[bool, Option("--require-full", help="Exit with 1 unless everything is on the HTP.")]
Html = Annotated[Path | None, Option(help="Also write the report as one HTML page.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show QNN's own log on standard error.")]
