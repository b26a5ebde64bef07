"""Inputs and outputs as an app has them: channels last, and in 8 or 16 bits."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from .._passes.precision import Precision
from ..capture.inputs import describe, input_names, input_values, output_values
from ..capture.method import Method
from ..config import NMS_CANDIDATES
from ..errors import QnnPassesError, unknown_name
from ..support.documents import VERSION, adapter

METHOD = "qnn_passes_formats"  # a constant method of the .pte, which returns them as JSON
# A method that needs shared state clamps its flag to this, which changes nothing. A target can find it and raise it.
LEAST_FLAG = -0x716E6E5F666C6167
DTYPES = {"uint8": torch.uint8, "uint16": torch.uint16}
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_EXAMPLE = "Write it as 'nhwc', 'nhwc,uint8,scale=1/255,zero_point=0' or 'uint8,mean=0.5,0.4,0.4,std=0.2'."
_NEEDS = "NHWC needs rank 4, a type float32 or bool, and mean= and std= one number, or one for each channel of axis 1."
_NUMBER = r"-?(?:\d+/0*[1-9]\d*|(?:\d*\.)?\d+(?:e-?\d\d?)?)"
_STATISTIC = re.compile(r"\b(mean|std)=[(\[]?((?:[-\d./,;:\s]|(?<=\d)e)*)[)\]]?")


@dataclass(frozen=True)
class Format:
    """How the file takes or gives one tensor.

    An integer stands for (integer - zero_point) * scale. Before compiling, a missing scale means that calibration
    chooses it. The graph itself goes on to (value - mean) / std, by channel. A mask is a bool tensor, held in bytes of
    0 and 1.
    """

    nhwc: bool = False
    dtype: str | None = None
    scale: float | None = None
    zero_point: int = 0
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    is_mask: bool = False

    @classmethod
    def parse(cls, text: str) -> "Format":
        """Reads text such as "nhwc,uint8,scale=1/255"."""
        plain = re.sub(r"\s*([=/])\s*", r"\1", str(text).lower())
        found: dict[str, Any] = {key: _numbers(typed, text) for key, typed in _STATISTIC.findall(plain)}
        for word in re.findall(r"[^,\s]+", _STATISTIC.sub(",", plain)):
            key, _, number = word.replace("zero-", "zero_").partition("=")
            if word in ("nhwc", "nchw", "float32", *DTYPES):
                found |= {"nhwc": word == "nhwc"} if word[0] == "n" else {"dtype": word if word in DTYPES else None}
            elif key in ("scale", "zero_point") and re.fullmatch(_NUMBER, number) and number[0] != "-":
                found[key] = float(Fraction(number))
            else:
                raise unknown_name(
                    "format", word, ["nhwc", *DTYPES, "scale=", "zero_point=", "mean=", "std="], _EXAMPLE
                )
        parsed = replace(cls(**found), zero_point=int(found.get("zero_point", 0)))
        if {"scale", "zero_point"} & found.keys() and not (
            parsed.dtype and parsed.scale and parsed.zero_point <= parsed.greatest
        ):
            raise QnnPassesError(f"{text!r} needs a type, a scale above 0 and a zero point in range. {_EXAMPLE}")
        if min(parsed.std, default=1) <= 0:
            raise QnnPassesError(f"In {text!r} each std must be above 0. {_EXAMPLE}")
        return parsed._for_pixels() if parsed.mean or parsed.std else parsed

    def _for_pixels(self) -> "Format":
        """No mean or deviation of values from 0 to 1 is above 1, so a greater one counts in the integers themselves."""
        filled = replace(self, mean=self.mean or (0.0,), std=self.std or (1.0,))
        scale = 1.0 if max(filled.mean + filled.std) > 1 else filled.dtype and 1 / filled.greatest
        return replace(filled, scale=scale) if filled.dtype and not filled.scale else filled  # type: ignore[arg-type]

    @property
    def greatest(self) -> int:
        """The greatest integer of its type."""
        return torch.iinfo(DTYPES[str(self.dtype)]).max

    def covering(self, low: float, high: float) -> "Format":
        """Returns the format with the scale and zero point that hold that range."""
        scale = (max(high, 0) - min(low, 0)) / self.greatest or 1.0
        return replace(self, scale=scale, zero_point=round(-min(low, 0) / scale))

    def encode(self, value: Tensor) -> Tensor:
        """Converts the model's tensor to the file's."""
        if self.dtype and self.scale:
            value = (value / self.scale + self.zero_point).round().clamp(0, self.greatest).to(DTYPES[self.dtype])
        value = value.to(torch.uint8) if self.is_mask else value
        return value.permute(TO_NHWC).clone(memory_format=torch.contiguous_format) if self.nhwc else value

    def decode(self, value: Tensor) -> Tensor:
        """Converts the file's tensor to the model's."""
        value = (value.float() - self.zero_point) * self.scale if self.scale else value
        value = value.bool() if self.is_mask else value
        return value.permute(TO_NCHW).contiguous() if self.nhwc else value

    def round_trip(self, value: Tensor) -> Tensor:
        """Returns the value as the format rounds and clips it."""
        return self.decode(self.encode(value))

    def clips(self, value: Tensor) -> str:
        """Describes how the value lies outside what the integers can stand for, or returns "" if it does not."""
        if not self.scale or not value.numel():
            return ""
        low, high = -self.zero_point * self.scale, (self.greatest - self.zero_point) * self.scale
        least, greatest = map(float, value.aminmax())
        is_outside = not low - self.scale <= least <= greatest <= high + self.scale
        return f"reaches from {least:.3g} to {greatest:.3g}, and its format from {low:.3g} to {high:.3g}" * is_outside

    def __bool__(self) -> bool:
        return self.nhwc or self.is_mask or bool(self.dtype or self.mean)


def _numbers(typed: str, text: str) -> tuple[float, ...]:
    """One slash makes a fraction, and more of them a list."""
    words = re.findall(r"[^,;:\s]+", typed)
    words = words[0].split("/") if len(words) == 1 and words[0].count("/") > 1 else words
    if not words or not all(re.fullmatch(_NUMBER, word) for word in words):
        raise QnnPassesError(f"In {text!r} mean= and std= take one number, or one for each channel. {_EXAMPLE}")
    return tuple(float(Fraction(word)) for word in words)


@dataclass(frozen=True)
class Formats:
    """The formats of one method, by the position among its flat inputs and outputs."""

    inputs: Mapping[int, Format] = field(default_factory=dict)
    outputs: Mapping[int, Format] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


@dataclass(frozen=True)
class FileFormats:
    """What a file says of itself, through a constant method. `precision` is the narrowest in a file compiled
    as fp16.
    """

    methods: Mapping[str, Formats] = field(default_factory=dict)
    precision: Precision | None = None
    nms_candidates: int = NMS_CANDIDATES
    version: int = VERSION

    def __bool__(self) -> bool:
        return bool(self.precision or any(self.methods.values()) or self.nms_candidates != NMS_CANDIDATES)

    def to_json(self) -> str:
        """Returns the text that the file stores."""
        return adapter(FileFormats).dump_json(self).decode()

    @classmethod
    def from_json(cls, text: str) -> "FileFormats":
        """Reads the text that a file stores."""
        if json.loads(text)["version"] != VERSION:
            raise QnnPassesError("This .pte comes from a later release. Upgrade qnn_passes.")
        return adapter(cls).validate_json(text)


def converted(values: Sequence[Any], formats: Mapping[int, Format], how: Callable[[Format, Tensor], Tensor]) -> Any:
    """Applies `how`, such as `Format.encode`, to each value that has a format."""
    return [how(formats[index], value) if index in formats else value for index, value in enumerate(values)]


@dataclass(frozen=True)
class RequestedFormats:
    """The formats that the user typed: by an input's name or by a position, and under "" for every tensor
    that it fits.
    """

    inputs: Mapping[str, Format] = field(default_factory=dict)
    outputs: Mapping[str, Format] = field(default_factory=dict)

    @classmethod
    def parse(cls, *sides: Any) -> "RequestedFormats":
        """Reads `input_format` and `output_format`."""
        tables = (given if isinstance(given, Mapping) else {"": given} if given else {} for given in sides)
        return cls(*({str(key).strip(): Format.parse(text) for key, text in table.items()} for table in tables))

    def needs_calibration(self, methods: Collection[Method]) -> bool:
        """Whether any tensor gets integers with no scale named."""
        sides = (side for formats in map(self.of, methods) for side in (formats.inputs, formats.outputs))
        return any(wanted.dtype and not wanted.scale for side in sides for wanted in side.values())

    def of(self, method: Method) -> Formats:
        """Returns the formats that apply to that method's tensors."""
        sides = zip((self.inputs, self.outputs), _ends(method), strict=True)
        fitted = (enumerate([_fitted(table, *end) for end in ends]) for table, ends in sides)
        return Formats(*({index: fitting for index, fitting in side if fitting} for side in fitted))

    def check(self, methods: Collection[Method]) -> None:
        """Raises for a name that no method has, or a format that fits no tensor."""
        if any(wanted.mean for wanted in self.outputs.values()):
            raise QnnPassesError("mean= and std= are for `input_format`. Take them out of `output_format`.")
        for side, (noun, table) in enumerate((("input", self.inputs), ("output", self.outputs))):
            ends = [end for method in methods for end in _ends(method)[side]]
            names = [name for aliases, _ in ends for name in aliases]
            if strangers := [key for key in table if key and key not in names]:
                raise unknown_name(f"{noun} in `{noun}_format`", strangers[0], names)
            whole = table.get("", Format())
            if whole and not any(
                (fitting := _fitted({"": whole}, *end)) and fitting.mean == whole.mean for end in ends
            ):
                raise QnnPassesError(f"No {noun} can take that format: {_NEEDS}")


def _ends(method: Method) -> list[list[tuple[list[str], Any]]]:
    """The names and the value of each input and output. A written input comes back first, and has no name."""
    names = input_names(method.exported)
    inputs, skipped = enumerate(input_values(method.exported).values()), method.written_inputs
    return [
        [([str(n), names[n]], value) for n, value in inputs],
        [
            ([], None) if n < 0 else ([str(n)], value)
            for n, value in enumerate(output_values(method.exported), -skipped)
        ],
    ]


def _fitted(table: Mapping[str, Format], names: list[str], value: Any) -> Format:
    name = next((name for name in names if name in table), "")
    wanted, is_tensor = table.get(name, Format()), isinstance(value, Tensor)
    fitted = replace(wanted, nhwc=wanted.nhwc and is_tensor and value.dim() == 4)
    if is_tensor and value.dtype == torch.bool and wanted.dtype == "uint8":
        return Format(fitted.nhwc, is_mask=True)
    fits = is_tensor and value.dtype == torch.float32
    fits = fits and {len(wanted.mean), len(wanted.std)} <= {0, 1, *value.shape[1:2]}
    fitted = fitted if fits else Format(fitted.nhwc)
    if name and fitted != wanted:
        raise QnnPassesError(f"{name} is {describe(value)}. {_NEEDS}")
    return fitted
