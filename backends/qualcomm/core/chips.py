"""What a program is compiled for: one chip or several, and the HTP's options."""

import dataclasses
import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset, QnnExecuTorchHtpBackendOptions
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option, option_to_flatbuffer
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec
from executorch.exir.backend.compile_spec_schema import CompileSpec

from .. import sdk
from .._passes.hardware import Hardware
from .._passes.precision import Precision
from ..config import FileOptions
from ..errors import QnnPassesError, unknown_name
from ..internals import SOC_INFO

_OURS = ("precision", "use_weight_sharing")  # they follow from the plan and the methods
SOCS = sorted(chip.name for chip in SOC_INFO)


def soc_name(soc: object) -> str:
    """Returns the name of a chip as ExecuTorch spells it, from any letter case, or raises."""
    if (name := soc.name if isinstance(soc, QcomChipset) else str(soc).strip().upper()) not in SOCS:
        raise unknown_name("SoC", soc, SOCS)
    return name


def htp_arch(soc: str) -> int:
    """Returns the version of the chip's HTP, such as 75."""
    return int(SOC_INFO[QcomChipset[soc]].htp_info.htp_arch)


def vtcm_mb(soc: str) -> int:
    """Returns the megabytes of the chip's fast memory."""
    return int(SOC_INFO[QcomChipset[soc]].htp_info.vtcm_size_in_mb)


def hardware_of(soc: str | None) -> Hardware:
    """Describes that chip, with the QNN that is loaded."""
    version = ".".join(sdk.require().version.split(".")[:2])
    return Hardware(soc, htp_arch(soc), version, vtcm_mb(soc)) if soc else Hardware(qnn_version=version)


@dataclass(frozen=True)
class Chips:
    """The chips of one file, and their options.

    `htp` has the fields of stock's QnnExecuTorchHtpBackendOptions that differ from its defaults. With `pool_weights`
    the chips share one copy of the weights.
    """

    names: tuple[str, ...]
    htp: Mapping[str, Any] = field(default_factory=dict)
    vtcm_mb: int | None = None
    shared_buffer: bool = False
    pool_weights: bool = False

    @classmethod
    def of(cls, options: FileOptions) -> "Chips":
        """Reads them from the options of `lower`."""
        names, htp = chip_names(options.soc), htp_fields(options.htp_options)
        return cls(names, htp, options.vtcm_mb, options.shared_buffer, len(names) > 1 and bool(options.share_weights))

    def __post_init__(self) -> None:
        most = min(map(vtcm_mb, self.names))
        if self.vtcm_mb is not None and not 0 < self.vtcm_mb <= most:
            raise QnnPassesError(f"vtcm_mb must be a whole number from 1 to {most} for {self}, not {self.vtcm_mb!r}.")

    @property
    def weakest(self) -> str:
        """The least able chip, for which every choice is made."""
        return min(self.names, key=lambda soc: (hardware_of(soc).has_fp16, htp_arch(soc)))

    @property
    def hardware(self) -> Hardware:
        """What the rules must suit, so that the result is right on all these chips."""
        arch, memory = min(map(htp_arch, self.names)), self.vtcm_mb or min(map(vtcm_mb, self.names))
        newer = frozenset(map(htp_arch, self.names)) - {arch}
        return replace(hardware_of(self.weakest), arch=arch, vtcm_mb=memory, newer=newer)

    @property
    def oldest(self) -> str:
        """The chip with the earliest HTP."""
        return min(self.names, key=htp_arch)

    @property
    def shares_weights(self) -> bool:
        """Whether methods can share their weights on all these chips."""
        return htp_arch(self.oldest) >= 73

    def specs(self, precision: Precision, shares_weights: bool = False, **options: Any) -> list[Any]:
        """Returns ExecuTorch's compile specs. `options` go to stock's `generate_qnn_executorch_compiler_spec`."""
        backend = generate_htp_compiler_spec(not precision.is_quantized, use_weight_sharing=shares_weights)
        htp = backend.htp_options
        backend.htp_options = replace(
            htp, **{name: type(getattr(htp, name))(value) for name, value in self.htp.items()}
        )
        chips = [QcomChipset[soc] for soc in sorted(self.names, key=htp_arch)]
        try:
            options |= {"shared_buffer": self.shared_buffer, "fcb_reference_weight_sharing": self.pool_weights}
            (spec,) = generate_qnn_executorch_compiler_spec(chips, [backend] * len(chips), **options)
        except ValueError as error:
            raise QnnPassesError(f"ExecuTorch refuses these chips or options: {error}.") from None
        if self.vtcm_mb:
            whole = flatbuffer_to_option(spec.value)
            for target in (whole, *(whole.target_options.targets if whole.target_options else ())):
                target.soc_info.htp_info.vtcm_size_in_mb = self.vtcm_mb
            spec = CompileSpec(spec.key, option_to_flatbuffer(whole))
        return [spec]

    def __str__(self) -> str:
        return ", ".join(self.names)


def chip_names(socs: Any) -> tuple[str, ...]:
    """Reads one name, a list, or names with commas between them."""
    typed = socs if isinstance(socs, Iterable) and not isinstance(socs, str) else [socs]
    parts = [part for entry in typed for part in (re.findall(r"[^,\s]+", entry) if isinstance(entry, str) else [entry])]
    return tuple(dict.fromkeys(map(soc_name, parts or [""])))


def htp_fields(given: Any) -> dict[str, Any]:
    """Returns the HTP options that are not the default, as plain data, from stock's options or a mapping of their
    fields.
    """
    given = getattr(given, "htp_options", given)
    usual = dataclasses.asdict(generate_htp_compiler_spec(True).htp_options)
    if isinstance(given, QnnExecuTorchHtpBackendOptions):
        given = {name: value for name, value in dataclasses.asdict(given).items() if name not in _OURS}
    if not isinstance(given, Mapping):
        raise QnnPassesError("htp_options takes what stock's generate_htp_compiler_spec returns, or a mapping.")
    known, found = [name for name in usual if name not in _OURS], {}
    for name, value in given.items():
        if name not in known:
            raise unknown_name("HTP option", name, known)
        if (parsed := _value(name, value, type(usual[name]))) != usual[name]:
            found[name] = parsed
    return found


def _value(name: str, value: Any, kind: Any) -> int:
    if issubclass(kind, enum.Enum):
        choices = {
            re.sub(r"(?<!^)(?=[A-Z])", "_", member.name.removeprefix("kHtp")).lower(): int(member) for member in kind
        }
    else:
        choices = {"false": False, "true": True} if kind is bool else {}
    plain = re.sub(r"^khtp|[\s_-]", "", str(value).lower())
    for word, number in choices.items():
        if plain == word.replace("_", "") or value == number:
            return number
    if choices or not plain.isdecimal():
        raise unknown_name(name, value, choices, "" if choices else "It is a whole number.")
    return int(plain)
