"""The arguments that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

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
Soc = Annotated[
    list[str] | None, Option(help="The chip, such as SM8650, or several with commas. Default: the target's, or SM8650.")
]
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
Tune = Annotated[bool, Option("--tune", help="Ask the compiler for the cheaper form, where that depends on shapes.")]
Reproducer = Annotated[Path | None, Option(help="Write the operators at fault as a script with random weights.")]
RequireFull = Annotated[bool, Option("--require-full", help="Exit with 1 unless everything is on the HTP.")]
Html = Annotated[Path | None, Option(help="Also write the report as one HTML page.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show QNN's own log on standard error.")]
Shapes = Annotated[
    list[str] | None, Option("--shape", help="One more shape to compile, as 1x3x8x8, or a .npy or .npz with inputs.")
]
Method = Annotated[str | None, Option(help="One of the program's methods. Default: each, or the one that inputs fit.")]
_APP = "For the app"
ShareWeights = Annotated[
    bool | None,
    Option(
        help="Between methods, which is the default, and between chips. Such a file needs a device.",
        rich_help_panel=_APP,
    ),
]
Contexts = Annotated[
    int | None, Option(help="Split the model by layers into this many delegates.", rich_help_panel=_APP)
]
InputFormat = Annotated[
    list[str] | None,
    Option(help="Such as nhwc,uint8,scale=1/255. Repeat it as NAME:FORMAT for one input.", rich_help_panel=_APP),
]
OutputFormat = Annotated[list[str] | None, Option(help="Such as nhwc,uint8, or POSITION:FORMAT.", rich_help_panel=_APP)]
HtpOption = Annotated[
    list[str] | None,
    Option(help="A field of stock's HTP options, as performance_mode=power_saver.", rich_help_panel=_APP),
]
VtcmMb = Annotated[int | None, Option(help="Megabytes of VTCM to use. Default: all.", rich_help_panel=_APP)]
SharedBuffer = Annotated[
    bool | None, Option(help="Inputs and outputs may be in memory shared with the DSP.", rich_help_panel=_APP)
]


def document(**data: Any) -> str:
    return json.dumps({"version": 1, **data}, indent=1)


def show(as_json: bool, text: object, **data: Any) -> None:
    print(document(**data) if as_json else text)
