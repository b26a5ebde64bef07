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
    if (name := soc.name if isinstance(soc, QcomChipset) else str(soc).strip().upper()) not in SOCS:
        raise unknown_name("SoC", soc, SOCS)
    return name


def htp_arch(soc: str) -> int:
    return int(SOC_INFO[QcomChipset[soc]].htp_info.htp_arch)


def vtcm_mb(soc: str) -> int:
    return int(SOC_INFO[QcomChipset[soc]].htp_info.vtcm_size_in_mb)


def hardware_of(soc: str | None) -> Hardware:
    """That chip, with the QNN that is loaded."""
    version = ".".join(sdk.require().version.split(".")[:2])
    return Hardware(soc, htp_arch(soc), version, vtcm_mb(soc)) if soc else Hardware(qnn_version=version)


@dataclass(frozen=True)
class Chips:
    """`htp` has the fields of stock's QnnExecuTorchHtpBackendOptions that differ from its defaults.

    With `pool_weights` the chips share one copy of the weights.
    """

    names: tuple[str, ...]
    htp: Mapping[str, Any] = field(default_factory=dict)
    vtcm_mb: int | None = None
    shared_buffer: bool = False
    pool_weights: bool = False

    @classmethod
    def of(cls, options: FileOptions) -> "Chips":
        names, htp = chip_names(options.soc), htp_fields(options.htp_options)
        return cls(names, htp, options.vtcm_mb, options.shared_buffer, len(names) > 1 and bool(options.share_weights))

    def __post_init__(self) -> None:
        most = min(map(vtcm_mb, self.names))
        if self.vtcm_mb is not None and not 0 < self.vtcm_mb <= most:
            raise QnnPassesError(f"vtcm_mb must be a whole number from 1 to {most} for {self}, not {self.vtcm_mb!r}.")

    @property
    def weakest(self) -> str:
        """Every choice that depends on the chip is made for this one."""
        return min(self.names, key=lambda each: (hardware_of(each).has_fp16, htp_arch(each)))

    @property
    def hardware(self) -> Hardware:
        arch, memory = min(map(htp_arch, self.names)), self.vtcm_mb or min(map(vtcm_mb, self.names))
        newer = frozenset(map(htp_arch, self.names)) - {arch}
        return replace(hardware_of(self.weakest), arch=arch, vtcm_mb=memory, newer=newer)

    @property
    def oldest(self) -> str:
        return min(self.names, key=htp_arch)

    @property
    def shares_weights(self) -> bool:
        return htp_arch(self.oldest) >= 73

    def specs(self, precision: Precision, shares_weights: bool = False, **options: Any) -> list[Any]:
        backend = generate_htp_compiler_spec(not precision.is_quantized, use_weight_sharing=shares_weights)
        htp = backend.htp_options
        backend.htp_options = replace(htp, **{name: type(getattr(htp, name))(each) for name, each in self.htp.items()})
        chips = [QcomChipset[each] for each in sorted(self.names, key=htp_arch)]
        try:
            options |= {"shared_buffer": self.shared_buffer, "fcb_reference_weight_sharing": self.pool_weights}
            (spec,) = generate_qnn_executorch_compiler_spec(chips, [backend] * len(chips), **options)
        except ValueError as error:
            raise QnnPassesError(f"ExecuTorch refuses these chips or options: {error}.") from None
        if self.vtcm_mb:
            whole = flatbuffer_to_option(spec.value)
            for each in (whole, *(whole.target_options.targets if whole.target_options else ())):
                each.soc_info.htp_info.vtcm_size_in_mb = self.vtcm_mb
            spec = CompileSpec(spec.key, option_to_flatbuffer(whole))
        return [spec]

    def __str__(self) -> str:
        return ", ".join(self.names)


def chip_names(socs: Any) -> tuple[str, ...]:
    """From one name, a list, or names with commas between them."""
    typed = socs if isinstance(socs, Iterable) and not isinstance(socs, str) else [socs]
    parts = [part for each in typed for part in (re.findall(r"[^,\s]+", each) if isinstance(each, str) else [each])]
    return tuple(dict.fromkeys(map(soc_name, parts or [""])))


def htp_fields(given: Any) -> dict[str, Any]:
    """As plain data, from stock's options or from a mapping of their fields."""
    given = getattr(given, "htp_options", given)
    usual = dataclasses.asdict(generate_htp_compiler_spec(True).htp_options)
    if isinstance(given, QnnExecuTorchHtpBackendOptions):
        given = {name: each for name, each in dataclasses.asdict(given).items() if name not in _OURS}
    if not isinstance(given, Mapping):
        raise QnnPassesError("htp_options takes what stock's generate_htp_compiler_spec returns, or a mapping.")
    known, found = [name for name in usual if name not in _OURS], {}
    for name, value in given.items():
        if name not in known:
            raise unknown_name("HTP option", name, known)
        if (own := _value(name, value, type(usual[name]))) != usual[name]:
            found[name] = own
    return found


def _value(name: str, value: Any, kind: Any) -> int:
    if issubclass(kind, enum.Enum):
        choices = {re.sub(r"(?<!^)(?=[A-Z])", "_", each.name.removeprefix("kHtp")).lower(): int(each) for each in kind}
    else:
        choices = {"false": False, "true": True} if kind is bool else {}
    plain = re.sub(r"^khtp|[\s_-]", "", str(value).lower())
    for word, number in choices.items():
        if plain == word.replace("_", "") or value == number:
            return number
    if choices or not plain.isdecimal():
        raise unknown_name(name, value, choices, "" if choices else "It is a whole number.")
    return int(plain)
