"""Whole PyTorch models on the Snapdragon NPU: a plugin for ExecuTorch's Qualcomm backend."""

from typing import TYPE_CHECKING, Any

from . import sdk
from .native_log import capture_logs

with capture_logs():  # torch and QNN greet on import
    _has_sdk = isinstance(sdk.activate(), sdk.Sdk)

from ._passes.decompose_pad import DecomposePad
from ._passes.pipeline import rewrite
from ._passes.rule import Decline, rule
from .errors import QnnPassesError

if _has_sdk or TYPE_CHECKING:
    from .api import Lowered, check, lower
    from .lowering.partitioner import Partitioner
    from .lowering.quantizer import Quantizer
    from .targets import Adb, AiHub
else:

    class _NeedsSdk:
        """Stands in for each name that needs QNN, so that importing it works and using it says what is missing."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            sdk.require()

    Adb = AiHub = Lowered = Partitioner = Quantizer = check = lower = _NeedsSdk

__all__ = [
    "Adb",
    "AiHub",
    "Decline",
    "DecomposePad",
    "Lowered",
    "Partitioner",
    "QnnPassesError",
    "Quantizer",
    "capture_logs",
    "check",
    "lower",
    "rewrite",
    "rule",
]
