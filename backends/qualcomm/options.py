"""Chips and precisions by name, and the compiler specs that they lead to."""

from collections.abc import Mapping
from typing import Any

from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec

from . import sdk
from ._passes.hardware import Hardware
from .errors import unknown_name
from .internals import SOC_INFO

SOCS = sorted(chip.name for chip in SOC_INFO)
PRECISIONS = ["fp16", *(name.removeprefix("use_") for name in QuantDtype.__members__)]


def soc_name(soc: object) -> str:
    name = soc.name if isinstance(soc, QcomChipset) else str(soc).strip().upper()
    if name not in SOCS:
        raise unknown_name("SoC", soc, SOCS)
    return name


def precision_name(precision: object) -> str:
    name = (
        (precision.name if isinstance(precision, QuantDtype) else str(precision)).strip().lower().removeprefix("use_")
    )
    if name not in PRECISIONS:
        raise unknown_name("precision", precision, PRECISIONS)
    return name


def precision_map(precision: object, default: str = "fp16") -> tuple[str, dict[str, str]]:
    """The default, and the exceptions by module path."""
    if not isinstance(precision, Mapping):
        return precision_name(precision), {}
    modules = {str(path).strip(): precision_name(each) for path, each in precision.items()}
    return modules.pop("", default), modules


def htp_arch(soc: str) -> int:
    return int(SOC_INFO[QcomChipset[soc]].htp_info.htp_arch)


def hardware_of(soc: str | None) -> Hardware:
    """That chip, with the QNN that is loaded."""
    return Hardware(soc, htp_arch(soc) if soc else None, ".".join(sdk.require().version.split(".")[:2]))


def compiler_specs(soc: str, precision: str, **options: Any) -> list[Any]:
    htp = generate_htp_compiler_spec(use_fp16=precision.startswith("fp16"))
    return generate_qnn_executorch_compiler_spec(QcomChipset[soc], htp, **options)
