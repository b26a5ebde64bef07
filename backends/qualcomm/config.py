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


NameList = Annotated[list[str] | None, BeforeValidator(_split_at_commas)]
FormatTexts = Annotated[str | dict[str, str] | None, BeforeValidator(_with_text_keys)]
Seconds = Annotated[float, Field(gt=0)]
Strings = list[str]
NMS_CANDIDATES = 300


class FileOptions(BaseModel, frozen=True, strict=True, extra="forbid"):
    """The options that shape the file, which a plan therefore stores.

    Args:
        soc: The chip, or several with commas.
        rules: The only rules, families or kinds to apply. None means all, and `[]` is stock's behaviour.
        skip: Rules, families or kinds to leave out.
        strategy: How pads are built: "auto", "index_select", "slice" or "aligned".
        share_weights: Whether methods and chips share one copy of the weights. With None, methods do and chips do not.
        contexts: Splits the model by layers into this many delegates, which the compiler takes one at a time.
        input_format: How the app passes inputs, as in "nhwc,uint8", or a mapping from inputs to formats.
        output_format: The same for outputs, by position.
        nms_candidates: How many of the best boxes `nms` chooses among, up to 1,024.
        htp_options: Stock's HTP options, as in {"performance_mode": "power_saver"}.
        vtcm_mb: The megabytes of VTCM to compile for. None means all.
        shared_buffer: Lets C++ pass tensors in memory that it shares with the DSP. The caller then provides that
            memory.
    """

    soc: Annotated[str, Flag(Strings, "The chip, or several with commas. Default: the target's, or SM8650.")] = "SM8650"
    rules: Annotated[NameList, Flag(Strings, "Only these rules or families, with commas. '' is stock's behaviour.")] = (
        None
    )
    skip: Annotated[NameList, Flag(Strings, "Rules or families to switch off, with commas.")] = None
    strategy: Annotated[str, Flag(str, "How pads are built: auto, index_select, slice or aligned.")] = "auto"
    share_weights: Annotated[
        bool | None, Flag(bool, "One copy of the weights for all methods and chips. Only a device loads that.")
    ] = None
    contexts: Annotated[int, Field(ge=1), Flag(int, "Split the model by layers into this many delegates.")] = 1
    input_format: Annotated[
        FormatTexts, Flag(Strings, "Such as nhwc,uint8,mean=0.5,std=0.25, or NAME:FORMAT.", ":")
    ] = None
    output_format: Annotated[FormatTexts, Flag(Strings, "Such as nhwc,uint8, or POSITION:FORMAT.", ":")] = None
    nms_candidates: Annotated[
        int, Field(ge=1, le=1024), Flag(int, "The best boxes among which `nms` chooses. Default: 300.")
    ] = NMS_CANDIDATES
    htp_options: Annotated[
        dict[str, Any],
        Flag(Strings, "One of stock's HTP options, as performance_mode=power_saver.", "=", "--htp-option"),
    ] = {}
    vtcm_mb: Annotated[int | None, Flag(int, "Megabytes of VTCM to use. Default: all.")] = None
    shared_buffer: Annotated[bool, Flag(bool, "Inputs and outputs may be in memory shared with the DSP.")] = False


class Config(FileOptions, frozen=True):
    """All options of `lower`.

    Args:
        precision: A precision, "auto", or a mapping from module paths to those.
        keep_on_cpu: Module paths ("encoder.mid"), operators ("aten.sin") or single nodes ("node:sin_1") to run on the
            CPU.
        extra_rules: Rules of your own, which go before the package's.
        tune: Asks the compiler for the cheaper form, where that depends on the shapes.
        verify: Runs the file on the simulator, and raises unless it matches PyTorch.
        repair: Repairs a file that does not verify. Without it, the first wrong result raises.
        metric: "max_error", "cosine", "kl", "top1", "boxes", "masks", or a function of (got, want). None means the
            default checks.
        tolerance: The greatest loss that passes. None means the metric's default. With no metric, it limits the largest
            error over the largest value.
        timeout: Seconds that one compile, or one run on the simulator, may take.
        repair_timeout: Seconds that repair may take, from the first verdict.
        search_timeout: Seconds after which `precision="auto"` makes no new plan.
        locate_fault: Whether an error names the operator at fault, where repair is off.
        cache: A folder in which results are kept. None means QNN_PASSES_CACHE, or no cache.
        cache_mb: Megabytes that the cache may hold.
        verbose: Prints QNN's own log to standard error.
    """

    precision: Annotated[
        Any, Flag(Strings, "fp16 (the default), 16a8w, 8a8w, auto, ... Repeat it as MODULE=PRECISION.", "=")
    ] = None
    keep_on_cpu: Annotated[
        Strings, BeforeValidator(_as_list), Flag(Strings, "A module path, an operator or node:NAME to keep on the CPU.")
    ] = []
    extra_rules: Annotated[list[Any], BeforeValidator(_as_list), Flag(Strings, "A Python file with your rules.")] = []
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
