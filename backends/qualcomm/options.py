"""Chips and precisions by name, and the compiler specs that they lead to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec

from . import sdk
from ._passes.hardware import Hardware
from ._passes.plan import Plan
from .errors import QnnPassesError, unknown_name
from .internals import SOC_INFO

AUTO = "auto"
SOCS = sorted(chip.name for chip in SOC_INFO)
PRECISIONS = ["fp16", *(name.removeprefix("use_") for name in QuantDtype.__members__)]


def soc_name(soc: object) -> str:
    name = soc.name if isinstance(soc, QcomChipset) else str(soc).strip().upper()
    if name not in SOCS:
        raise unknown_name("SoC", soc, SOCS)
    return name


def precision_name(precision: object, others: Sequence[str] = ()) -> str:
    name = (
        (precision.name if isinstance(precision, QuantDtype) else str(precision)).strip().lower().removeprefix("use_")
    )
    if name not in PRECISIONS:
        raise unknown_name("precision", precision, [*PRECISIONS, *others])
    return name


def precision_map(precision: object, default: str = "fp16") -> tuple[str, dict[str, str]]:
    """The default, and the exceptions by module path."""
    table = (
        {str(path).strip(): each for path, each in precision.items()}
        if isinstance(precision, Mapping)
        else {"": precision}
    )
    whole = table.pop("", default)
    if any(str(each).strip().lower() == AUTO for each in table.values()):
        raise QnnPassesError(
            "'auto' is for the whole model. Name the modules that it must leave: {'': 'auto', 'head': 'fp16'}."
        )
    modules = {path: precision_name(each) for path, each in table.items()}
    return AUTO if str(whole).strip().lower() == AUTO else precision_name(whole, [AUTO]), modules


def check_precisions(plan: Plan, soc: str) -> None:
    if any(each.startswith("fp16") for each in plan.used) and not hardware_of(soc).has_fp16:
        raise no_fp16(soc)


def no_fp16(soc: str) -> QnnPassesError:
    return QnnPassesError(
        f"The HTP of {soc} has no fp16. Quantize all of the model: precision='16a8w', '8a8w' or 'auto'."
    )


def htp_arch(soc: str) -> int:
    return int(SOC_INFO[QcomChipset[soc]].htp_info.htp_arch)


def hardware_of(soc: str | None) -> Hardware:
    """That chip, with the QNN that is loaded."""
    return Hardware(soc, htp_arch(soc) if soc else None, ".".join(sdk.require().version.split(".")[:2]))


def compiler_specs(soc: str, precision: str, **options: Any) -> list[Any]:
    return Chips((soc,)).specs(precision, **options)


@dataclass(frozen=True)
class Chips:
    """What a program is compiled for."""

    names: tuple[str, ...]

    @property
    def oldest(self) -> str:
        return min(self.names, key=htp_arch)

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.oldest)

    @property
    def shares_weights(self) -> bool:
        return htp_arch(self.oldest) >= 73

    def specs(self, precision: str, shares_weights: bool = False, **options: Any) -> list[Any]:
        htp = generate_htp_compiler_spec(use_fp16=precision.startswith("fp16"), use_weight_sharing=shares_weights)
        return generate_qnn_executorch_compiler_spec(QcomChipset[self.oldest], htp, **options)

    def __str__(self) -> str:
        return ", ".join(self.names)
