"""The options of `lower`, checked once. The command's flags and a plan's `options` are made from these fields.

The command reads this file alone, so that `--help` needs no torch. So it imports nothing of the package.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field


class Flag(NamedTuple):
    """A field on the command line. With a `separator`, each of its values is KEY<separator>VALUE or a value alone."""

    kind: Any
    help: str
    separator: str = ""
    name: str = ""


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else given


def _split_at_commas(given: Any) -> Any:
    is_text = isinstance(items := _as_list(given), list) and all(isinstance(item, str) for item in items)
    return [name for item in items for name in item.split(",")] if is_text else items


def _with_text_keys(given: Any) -> Any:
    return {str(key): value for key, value in given.items()} if isinstance(given, Mapping) else given


Names = Annotated[list[str] | None, BeforeValidator(_split_at_commas)]
Formats = Annotated[str | dict[str, str] | None, BeforeValidator(_with_text_keys)]
Seconds = Annotated[float, Field(gt=0)]
Many = list[str]
NMS_CANDIDATES = 300


class FileOptions(BaseModel, frozen=True, strict=True, extra="forbid"):
    """Those that shape the file, which a plan therefore stores."""

    soc: Annotated[str, Flag(Many, "The chip, or several with commas. Default: the target's, or SM8650.")] = "SM8650"
    rules: Annotated[Names, Flag(Many, "Only these rules or families, with commas. '' is stock's behaviour.")] = None
    skip: Annotated[Names, Flag(Many, "Rules or families to switch off, with commas.")] = None
    strategy: Annotated[str, Flag(str, "How pads are built: auto, index_select, slice or aligned.")] = "auto"
    share_weights: Annotated[
        bool | None, Flag(bool, "Between methods, which is the default, and between chips. Only a device loads them.")
    ] = None
    contexts: Annotated[int, Field(ge=1), Flag(int, "Split the model by layers into this many delegates.")] = 1
    input_format: Annotated[Formats, Flag(Many, "Such as nhwc,uint8,mean=0.5,std=0.25, or NAME:FORMAT.", ":")] = None
    output_format: Annotated[Formats, Flag(Many, "Such as nhwc,uint8, or POSITION:FORMAT.", ":")] = None
    nms_candidates: Annotated[
        int, Field(ge=1, le=1024), Flag(int, "The best boxes among which `nms` chooses. Default: 300.")
    ] = NMS_CANDIDATES
    htp_options: Annotated[
        dict[str, Any], Flag(Many, "One of stock's HTP options, as performance_mode=power_saver.", "=", "--htp-option")
    ] = {}
    vtcm_mb: Annotated[int | None, Flag(int, "Megabytes of VTCM to use. Default: all.")] = None
    shared_buffer: Annotated[bool, Flag(bool, "Inputs and outputs may be in memory shared with the DSP.")] = False


class Config(FileOptions, frozen=True):
    """docs/reference.md describes each field."""

    precision: Annotated[
        Any, Flag(Many, "fp16 (the default), 16a8w, 8a8w, auto, ... Repeat it as MODULE=PRECISION.", "=")
    ] = None
    keep_on_cpu: Annotated[
        Many, BeforeValidator(_as_list), Flag(Many, "A module path, an operator or node:NAME to keep on the CPU.")
    ] = []
    extra_rules: Annotated[list[Any], BeforeValidator(_as_list), Flag(Many, "A Python file with your rules.")] = []
    tune: Annotated[bool, Flag(bool, "Ask the compiler for the cheaper form, where that depends on shapes.")] = False
    verify: Annotated[bool, Flag(bool, "Compare with PyTorch on the simulator, as is the default.")] = True
    repair: Annotated[bool, Flag(bool, "Repair what does not verify, as is the default.")] = True
    metric: Annotated[Any, Flag(str, "max_error, cosine, kl, top1, boxes, masks, or file.py:function.")] = None
    tolerance: Annotated[
        float | None, Field(ge=0), Flag(float, "The greatest loss. With no metric: largest error over largest value.")
    ] = None
    timeout: Annotated[Seconds, Flag(float, "Seconds for one compile or one run on the simulator.")] = 1800
    repair_timeout: Annotated[Seconds, Flag(float, "Seconds that repair may take.")] = 900
    search_timeout: Annotated[Seconds, Flag(float, "Seconds after which --precision auto makes no new plan.")] = 900
    locate_fault: Annotated[bool, Flag(bool, "Look for the operator at fault, as is the default.")] = True
    cache: Annotated[
        str | None,
        BeforeValidator(lambda given: os.fspath(given) if isinstance(given, os.PathLike) else given),
        Flag(str, "A folder in which results are kept. Default: QNN_PASSES_CACHE, or none."),
    ] = None
    cache_mb: Annotated[float, Field(gt=0), Flag(float, "Megabytes that the cache may hold.")] = 10_000
    verbose: Annotated[bool, Flag(bool, "Show QNN's own log on standard error.", name="--verbose -v")] = False
