"""Chips and precisions by name."""

from collections.abc import Mapping, Sequence

from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

from .. import sdk
from .._passes.hardware import Hardware
from .._passes.plan import Plan
from ..errors import QnnPassesError, unknown_name
from ..internals import SOC_INFO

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


def vtcm_mb(soc: str) -> int:
    return int(SOC_INFO[QcomChipset[soc]].htp_info.vtcm_size_in_mb)


def hardware_of(soc: str | None) -> Hardware:
    """That chip, with the QNN that is loaded."""
    version = ".".join(sdk.require().version.split(".")[:2])
    return Hardware(soc, htp_arch(soc), version, vtcm_mb(soc)) if soc else Hardware(qnn_version=version)
